"""The Open Inference Protocol (KServe V2) over REST, with Triton's binary tensor extension."""

import json
import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError, describe
from scoreguard.monitor.verdicts import MonitoredVerdicts
from scoreguard.records import Json

MODEL, VERSION = "scoreguard", "1"
HEADER_LENGTH = "Inference-Header-Content-Length"
_TYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "UINT8": "u1", "BOOL": "?", "INT64": "<i8"}
_OUTPUTS = {
    "logits": "FP32",
    "score": "FP32",
    "p_value": "FP32",
    "flagged": "BOOL",
    "recovered_label": "INT64",
    "reason": "BYTES",
    "repeat": "BOOL",
    "caller_alarm": "BOOL",
    "monitor_out": "BOOL",
}
MAX_JSON_BYTES = 2**25
_SLICE_BYTES, _LONGEST_LIST_BYTES = 2**16, 2**12


# Whatever could be long stays raw until its size is known, and unknown keys are never built.
class _Parameters(msgspec.Struct):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: msgspec.Raw
    data: msgspec.Raw = msgspec.Raw(b"[]")
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Request(msgspec.Struct):
    inputs: tuple[_Input]
    outputs: msgspec.Raw = msgspec.Raw(b"[]")
    id: str | int | None = None
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class Inference:
    images: NDArray[Any]
    as_binary: dict[str, bool]
    """The outputs asked for, and whether each goes after the JSON as raw bytes."""
    id: str | None


def outputs(*, is_monitored: bool) -> list[str]:
    fields = (MonitoredVerdicts if is_monitored else Verdicts).fields
    return [name for name in _OUTPUTS if name in ("logits", *fields)]


def metadata(shape: tuple[int, ...], classes: int, names: list[str]) -> Json:
    return {
        "name": MODEL,
        "versions": [VERSION],
        "platform": "scoreguard",
        "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, *shape]}],
        "outputs": [
            {"name": name, "datatype": kind, "shape": [-1, classes] if name == "logits" else [-1]}
            for name, kind in _OUTPUTS.items()
            if name in names
        ],
    }


def parse(
    body: bytes, header_length: str | None, shape: tuple[int, ...], names: list[str]
) -> Inference:
    try:
        split = len(body) if header_length is None else int(header_length)
        if body and split == 0:
            return _raw_request(body, shape, names)
        if not 0 < split <= len(body):
            raise InputError(f"the body is empty, or {HEADER_LENGTH} does not lie within it")
        if split > MAX_JSON_BYTES:
            raise InputError(
                f"the JSON is over the limit of {MAX_JSON_BYTES:,} bytes; send the tensor as binary"
            )
        request = msgspec.json.decode(memoryview(body)[:split], type=_Request)
        if request.inputs[0].name != "images":
            raise InputError("the request needs exactly one input, named 'images'")
        images = _tensor(request.inputs[0], memoryview(body)[split:], shape)
        asked = _short(request.outputs, list[_Output] | None) or map(_Output, names)
    except InputError:
        raise
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not a valid inference request ({describe(error)})") from error
    default = (request.parameters or _Parameters()).binary_data_output
    wishes = {output.name: (output.parameters or _Parameters()).binary_data for output in asked}
    if not set(wishes) <= set(names):
        raise InputError(f"unknown output; the outputs are {', '.join(names)}")
    as_binary = {name: default if wish is None else wish for name, wish in wishes.items()}
    return Inference(images, as_binary, None if request.id is None else str(request.id))


def answer(inference: Inference, verdicts: Verdicts) -> tuple[bytes, dict[str, str]]:
    """The response's body and headers."""
    outputs, raw = [], []
    for name, is_binary in inference.as_binary.items():
        values, kind = getattr(verdicts, name), _OUTPUTS[name]
        output = {"name": name, "datatype": kind, "shape": values.shape}
        if is_binary:
            raw.append(_as_bytes(values, kind))
            output["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            output["data"] = _as_list(values, kind)
        outputs.append(output)
    response = {"model_name": MODEL, "model_version": VERSION, "outputs": outputs}
    text = json.dumps(response | ({} if inference.id is None else {"id": inference.id})).encode()
    if not raw:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return b"".join([text, *raw]), headers


def _as_list(values: NDArray[Any], kind: str) -> list[Any]:
    if kind == "BYTES":
        return [word or "" for word in values]
    numbers = values.astype(_TYPES[kind]).ravel().tolist()
    return [number if math.isfinite(number) else None for number in numbers]  # JSON has no NaN.


def _as_bytes(values: NDArray[Any], kind: str) -> bytes:
    if kind != "BYTES":
        return values.astype(_TYPES[kind]).tobytes()
    words = map(str.encode, _as_list(values, kind))
    return b"".join(len(word).to_bytes(4, "little") + word for word in words)


def _raw_request(body: bytes, shape: tuple[int, ...], names: list[str]) -> Inference:
    """Triton's request without any JSON: one FP32 image in, and every output as bytes."""
    if len(body) != (size := 4 * math.prod(shape)):
        raise InputError(f"a raw request is one FP32 image of {size} bytes, not {len(body)}")
    images = np.frombuffer(body, _TYPES["FP32"]).reshape(1, *shape)
    return Inference(images, dict.fromkeys(names, True), None)


def _tensor(tensor: _Input, raw: memoryview, shape: tuple[int, ...]) -> NDArray[Any]:
    kind = tensor.datatype
    if kind in ("BOOL", "INT64") or kind not in _TYPES:
        raise InputError("'images' must be FP32, FP16 or FP64 in [0, 1], or UINT8")
    count, *sides = _short(tensor.shape, list[int]) or [0]
    if tuple(sides) != shape or count < 1:
        raise InputError(f"'images' must be shaped [N, {str(shape)[1:-1]}], with N at least 1")
    if (size := (tensor.parameters or _Parameters()).binary_data_size) is None:
        values = _numbers(tensor.data, kind)
    elif size != len(raw):
        raise InputError(f"binary_data_size does not match the {len(raw)} bytes after the JSON")
    else:
        values = np.frombuffer(raw, _TYPES[kind])
    if values.size != count * math.prod(shape):
        raise InputError(f"'images' holds {values.size} values, which do not fill its shape")
    return values.reshape(count, *shape)


def _numbers(data: msgspec.Raw, kind: str) -> NDArray[Any]:
    """Flat or nested, a slice at a time, so that no thread waits long and no list is large."""
    text, parts, start = bytes(data).translate(None, b"[]"), [], 0
    number, dtype = (
        (Annotated[int, msgspec.Meta(ge=0, le=255)], "u1") if kind == "UINT8" else (float, "f4")
    )
    while start <= len(text):
        end = text.find(b",", start + _SLICE_BYTES)
        end = len(text) if end < 0 else end
        try:
            numbers = msgspec.json.decode(b"[%b]" % text[start:end], type=list[number])  # type: ignore[valid-type]
        except msgspec.DecodeError:
            raise InputError(f"the data of 'images' must be {kind} numbers") from None
        with np.errstate(over="ignore"):
            parts.append(np.array(numbers, dtype))
        start = end + 1
    return np.concatenate(parts)


def _short(raw: msgspec.Raw, kind: Any) -> Any:
    if len(raw) > _LONGEST_LIST_BYTES:
        raise ValueError(f"a shape or a list of outputs is over {_LONGEST_LIST_BYTES} bytes")
    return msgspec.json.decode(raw, type=kind)
