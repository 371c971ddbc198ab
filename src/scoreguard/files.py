"""Writing files so that a crash never leaves half of one, and nothing is replaced unasked."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scoreguard.errors import OutputError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".scoreguard-partial"


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` once it is completely on disk."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: PathLike, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def refuse_existing(*paths: PathLike, overwrite: bool) -> None:
    for path in paths:
        if not overwrite and os.path.lexists(path):
            raise OutputError(
                f"{path} already exists; choose another place, "
                "or replace it with --overwrite (overwrite=True)"
            )
