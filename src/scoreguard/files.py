"""Writing files so that a crash never leaves half of one, and nothing is replaced unasked."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scoreguard.errors import OutputError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".scoreguard-partial"


@contextmanager
def atomic(path: PathLike, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` once it is completely on disk.

    A `private` file is at no time readable by anyone but its owner.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        if private:
            partial.touch(0o600)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: PathLike, content: bytes, *, private: bool = False) -> None:
    with atomic(path, private=private) as partial:
        partial.write_bytes(content)


def refuse_existing(*paths: PathLike, overwrite: bool) -> None:
    for path in paths:
        if not overwrite and os.path.lexists(path):
            raise OutputError(
                f"{path} already exists; choose another place, "
                "or replace it with --overwrite (overwrite=True)"
            )


def require_writable(path: PathLike) -> None:
    """For a file that is written only after long work."""
    if os.path.isdir(path):
        raise OutputError(f"{path} is a folder; name a file")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=Path(path).parent).close()


def refuse_inputs(outputs: Iterable[PathLike], inputs: Iterable[Any]) -> None:
    """No option replaces an input. Of `inputs`, only the paths count, under whatever name."""
    taken = {_identity(path): path for path in outputs if os.path.exists(path)}
    for path in inputs if taken else ():
        if (
            isinstance(path, str | os.PathLike)
            and os.path.exists(path)
            and _identity(path) in taken
        ):
            raise OutputError(
                f"{taken[_identity(path)]} is an input, and would be replaced; choose another place"
            )


def _identity(path: PathLike) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
