"""The detector file: safetensors with a JSON header and a checksum. It holds no code."""

import hashlib
import json
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from scoreguard.errors import DetectorFileError, describe
from scoreguard.files import PathLike, write_bytes
from scoreguard.records import from_json, to_text
from scoreguard.scores.provenance import Provenance

FORMAT_VERSION = 2
MAX_BYTES = 2**33
Arrays = dict[str, NDArray[np.floating]]
NETWORKS = "networks."


class Header(Struct, frozen=True):
    method: str
    fpr: float
    classes: int
    passes: int
    info: Provenance
    attacked: list[str] = []


def write(path: PathLike, header: Header, arrays: Arrays, *, private: bool) -> None:
    text = to_text(header)
    arrays = {
        name: np.asarray(values, np.float32 if name.startswith(NETWORKS) else np.float64, order="C")
        for name, values in arrays.items()
    }
    metadata = {
        "format": "scoreguard",
        "version": str(FORMAT_VERSION),
        "header": text,
        "sha256": _checksum(text, arrays),
    }
    write_bytes(path, save(arrays, metadata), private=private)


def read(path: PathLike) -> tuple[Header, Arrays]:
    if not Path(path).is_file():
        raise DetectorFileError(f"there is no detector file at {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "scoreguard" or Path(path).stat().st_size > MAX_BYTES:
                raise DetectorFileError(
                    f"{path} is a safetensors file, but not a scoreguard detector"
                )
            if (version := int(metadata["version"])) > FORMAT_VERSION:
                raise DetectorFileError(
                    f"{path} has format version {version}, and this scoreguard reads up to "
                    f"{FORMAT_VERSION}; upgrade scoreguard"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["sha256"] != _checksum(metadata["header"], arrays):
            raise ValueError("its checksum does not match")
        return from_json(json.loads(metadata["header"]), Header), arrays
    except DetectorFileError:
        raise
    except (SafetensorError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise DetectorFileError(
            f"{path} is damaged, or not a detector file ({describe(error)})"
        ) from error


def _checksum(header: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(header.encode())
    for name, values in sorted(arrays.items()):
        digest.update(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()
