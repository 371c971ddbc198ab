"""The one place where typed records become JSON, and come back from it."""

import json
from typing import Any

import msgspec

from scoreguard.files import PathLike, write_bytes

Json = dict[str, Any]
"""A record as its file holds it. Public functions return this; all code behind them is typed."""
Scalars = dict[str, str | bool | int | float | None]
"""The settings of an attack or an experiment, whose names are open."""


def to_text(record: Any, indent: int | None = None) -> str:
    # msgspec's own encoder refuses the surrogates that stand for a file name's odd bytes.
    plain = msgspec.to_builtins(record, enc_hook=lambda numpy_value: numpy_value.tolist())
    return json.dumps(plain, indent=indent)


def to_json(record: Any) -> Any:
    return json.loads(to_text(record))


def from_json[Record](stored: Any, kind: type[Record]) -> Record:
    """Raises ValueError, with the path of the key, where `stored` is not a `kind`."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def write_json(path: PathLike, content: Any) -> None:
    write_bytes(path, (to_text(content, indent=1) + "\n").encode())
