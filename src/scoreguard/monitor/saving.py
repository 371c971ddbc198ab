"""The monitor's state as a file, which holds no code."""

import hashlib
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from scoreguard.errors import InputError, describe
from scoreguard.files import PathLike, write_bytes
from scoreguard.monitor.entries import ENTRY, FORMAT_VERSION, Entries
from scoreguard.monitor.stores import Callers

_FORMAT = "scoreguard monitor"


def write(path: PathLike, entries: Entries, callers: Callers) -> None:
    parts = {"entries": entries.tobytes(), "callers": msgspec.json.encode(callers)}
    metadata = {"format": _FORMAT, "version": str(FORMAT_VERSION), "sha256": _checksum(parts)}
    arrays = {name: np.frombuffer(content, np.uint8) for name, content in parts.items()}
    write_bytes(path, save(arrays, metadata), private=True)


def read(path: PathLike) -> tuple[Entries, Callers]:
    try:
        with safe_open(Path(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError("it is another kind of safetensors file")
            if int(metadata["version"]) > FORMAT_VERSION:
                raise ValueError("a newer scoreguard wrote it; upgrade to read it")
            parts = {name: file.get_tensor(name).tobytes() for name in ("entries", "callers")}
        if metadata["sha256"] != _checksum(parts):
            raise ValueError("its checksum does not match")
        callers = msgspec.json.decode(parts["callers"], type=Callers)
        return np.frombuffer(parts["entries"], ENTRY), callers
    except (
        SafetensorError,
        KeyError,
        ValueError,
        TypeError,
        OSError,
        msgspec.DecodeError,
    ) as error:
        raise InputError(f"{path} is no usable state of a monitor ({describe(error)})") from error


def _checksum(parts: dict[str, bytes]) -> str:
    return hashlib.sha256(b"".join(parts.values())).hexdigest()
