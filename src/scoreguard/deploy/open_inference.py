"""The Open Inference Protocol (KServe V2) over REST, with Triton's binary tensor extension."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError, describe

MODEL, VERSION = "scoreguard", "1"
HEADER_LENGTH = "Inference-Header-Content-Length"
_TYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "UINT8": "u1", "BOOL": "?"}
_OUTPUTS = {"logits": "FP32", "score": "FP32", "p_value": "FP32", "flagged": "BOOL"}


@dataclass(frozen=True)
class Inference:
    images: NDArray[Any]
    as_binary: dict[str, bool]
    """The outputs asked for, and whether each goes after the JSON as raw bytes."""
    id: str | None


def metadata(shape: tuple[int, ...], classes: int) -> dict[str, Any]:
    return {
        "name": MODEL,
        "versions": [VERSION],
        "platform": "scoreguard",
        "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, *shape]}],
        "outputs": [
            {"name": name, "datatype": kind, "shape": [-1, classes] if name == "logits" else [-1]}
            for name, kind in _OUTPUTS.items()
        ],
    }


def parse(body: bytes, header_length: str | None, shape: tuple[int, ...]) -> Inference:
    try:
        split = len(body) if header_length is None else int(header_length)
        if not 0 < split <= len(body):
            raise InputError(f"the body is empty, or {HEADER_LENGTH} does not lie within it")
        request = json.loads(body[:split])
        if [tensor["name"] for tensor in request["inputs"]] != ["images"]:
            raise InputError("the request needs exactly one input, named 'images'")
        images = _tensor(request["inputs"][0], memoryview(body)[split:], shape)
        default = _parameters(request).get("binary_data_output", False)
        as_binary = {
            output["name"]: bool(_parameters(output).get("binary_data", default))
            for output in request.get("outputs") or [{"name": name} for name in _OUTPUTS]
        }
    except InputError:
        raise
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(f"not a valid inference request ({describe(error)})") from error
    if not set(as_binary) <= set(_OUTPUTS):
        raise InputError(f"unknown output; the outputs are {', '.join(_OUTPUTS)}")
    return Inference(images, as_binary, str(request["id"]) if "id" in request else None)


def answer(inference: Inference, verdicts: Verdicts) -> tuple[bytes, dict[str, str]]:
    """The response's body and headers."""
    outputs, raw = [], []
    for name, is_binary in inference.as_binary.items():
        values = getattr(verdicts, name).astype(_TYPES[_OUTPUTS[name]])
        output = {"name": name, "datatype": _OUTPUTS[name], "shape": values.shape}
        if is_binary:
            raw.append(values.tobytes())
            output["parameters"] = {"binary_data_size": values.nbytes}
        else:  # JSON has no NaN.
            output["data"] = [v if math.isfinite(v) else None for v in values.ravel().tolist()]
        outputs.append(output)
    response = {"model_name": MODEL, "model_version": VERSION, "outputs": outputs}
    text = json.dumps(response | ({} if inference.id is None else {"id": inference.id})).encode()
    if not raw:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return b"".join([text, *raw]), headers


def _parameters(part: dict[str, Any]) -> dict[str, Any]:
    return part.get("parameters") or {}


def _tensor(tensor: dict[str, Any], raw: memoryview, shape: tuple[int, ...]) -> NDArray[Any]:
    kind, (count, *sides) = tensor["datatype"], tensor["shape"]
    if kind == "BOOL" or kind not in _TYPES:
        raise InputError("'images' must be FP32, FP16 or FP64 in [0, 1], or UINT8")
    if tuple(sides) != shape or not isinstance(count, int) or count < 1:
        raise InputError(f"'images' must be shaped [N, {str(shape)[1:-1]}], with N at least 1")
    if (size := _parameters(tensor).get("binary_data_size")) is None:
        values = np.array(tensor["data"])
        if values.dtype.kind not in ("i" if kind == "UINT8" else "if"):
            raise InputError(f"the data of 'images' must be {kind} numbers")
        values = values if kind == "UINT8" else values.astype(np.float64)
    elif size != len(raw):
        raise InputError(f"binary_data_size does not match the {len(raw)} bytes after the JSON")
    else:
        values = np.frombuffer(raw, _TYPES[kind])
    if values.size != count * math.prod(shape):
        raise InputError(f"'images' holds {values.size} values, which do not fill its shape")
    return values.reshape(count, *shape)
