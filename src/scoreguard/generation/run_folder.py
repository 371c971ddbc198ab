"""A run's folder: locked while in use, resumable, and careful with what is already there."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from scoreguard.errors import InputError, OutputError
from scoreguard.files import PARTIAL_SUFFIX, PathLike, refuse_existing, refuse_inputs, write_bytes
from scoreguard.records import to_json, write_json
from scoreguard.scores.table import ScoreTable

FORMAT_VERSION = 1
DETECTOR, SCORES = "detector.safetensors", "scores.parquet"
METRICS, REPORT = "metrics.json", "report.html"
FIT_OUTPUTS = (SCORES, METRICS, REPORT, DETECTOR)
AUDIT_OUTPUTS = ("audit.json", "audit.html")
UNFINISHED = ".scoreguard-unfinished"
_PUBLISHING = "publishing"
Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class RunFolder:
    """With no `path`, nothing is stored and everything is computed."""

    path: Path | None
    overwrite: bool = False
    outputs: Sequence[str] = ()

    @property
    def scratch(self) -> Path | None:
        """Where a claimed run may keep files until it is published."""
        return self.path and self.path / UNFINISHED

    def spare(self, inputs: Iterable[Any]) -> None:
        """Refuse to go on if one of these files would be replaced."""
        if self.path is not None:
            refuse_inputs((self.path / name for name in self.outputs), inputs)

    def claim(self, identity: Mapping[str, object]) -> None:
        """Resume the unfinished run here if it has this model, data and settings, or start one."""
        if self.path is None:
            return
        identity = to_json({"run format": FORMAT_VERSION, **identity})
        manifest = self.path / UNFINISHED / "run.json"
        if manifest.exists():
            stored = _read_json(manifest) or {}
            different = [key for key in identity if not _same(key, identity[key], stored.get(key))]
            if not different:
                return
            if not self.overwrite:
                raise OutputError(
                    f"{self.path} holds an unfinished run with another {', '.join(different)}; "
                    "choose another folder, or start afresh with --overwrite (overwrite=True)"
                )
        shutil.rmtree(manifest.parent, ignore_errors=True)
        write_json(manifest, identity)

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """A JSON value that is computed once in a run, however often the run is resumed."""
        if self.path is None:
            return compute()
        file = self.path / UNFINISHED / f"{name}.json"
        if (value := _read_json(file)) is None:
            write_json(file, value := compute())
        return value

    def trained(self, name: str, train: Callable[[], Arrays]) -> Arrays:
        """As `remembered`, for a network's weights."""
        if self.path is None:
            return train()
        file = self.path / UNFINISHED / f"{name}.safetensors"
        with suppress(FileNotFoundError, SafetensorError):
            return load_file(file)
        write_bytes(file, save(dict(weights := train())), private=True)
        return weights

    def shard(self, key: str) -> ScoreTable | None:
        try:
            return ScoreTable.read(self.path / UNFINISHED / f"{key}.parquet") if self.path else None
        except InputError:
            return None

    def store(self, key: str, table: ScoreTable) -> None:
        if self.path:
            table.write(self.path / UNFINISHED / f"{key}.parquet")

    def publish(self, outputs: Mapping[str, Callable[[Path], object]]) -> None:
        """Write the results, then drop the shards. A kill in between leaves a resumable run."""
        if self.path is None:
            return
        _refuse_outputs(self.path, list(outputs), self.overwrite)
        write_json(self.path / UNFINISHED / _PUBLISHING, list(outputs))
        if DETECTOR in outputs and (self.path / DETECTOR).exists():
            for name in AUDIT_OUTPUTS:  # They describe the detector that is being replaced.
                (self.path / name).unlink(missing_ok=True)
        for name, write in outputs.items():
            write(self.path / name)
        for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        shutil.rmtree(self.path / UNFINISHED)


@contextmanager
def open_run(
    out: PathLike | None, outputs: Sequence[str], *, overwrite: bool
) -> Iterator[RunFolder]:
    if out is None:
        yield RunFolder(None)
        return
    path = Path(out)
    if path.exists() and not path.is_dir():
        raise OutputError(f"{path} is a file, and a run needs a folder")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".scoreguard-lock").acquire(timeout=0)
    except Timeout:
        raise OutputError(
            f"another process is using {path}; wait, or choose another folder"
        ) from None
    with lock:
        if (
            REPORT in outputs
            and DETECTOR not in outputs
            and (path / DETECTOR).exists()
            and (path / REPORT).exists()
        ):
            raise OutputError(
                f"{path} holds a detector and the report of its fit; choose another folder"
            )
        _refuse_outputs(path, outputs, overwrite)
        yield RunFolder(path, overwrite, outputs)


def _refuse_outputs(path: Path, outputs: Sequence[str], overwrite: bool) -> None:
    ours = set(_read_json(path / UNFINISHED / _PUBLISHING) or [])
    refuse_existing(*(path / name for name in outputs if name not in ours), overwrite=overwrite)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return None


def _same(key: str, now: Any, stored: Any) -> bool:
    if key != "model behaviour" or np.shape(now) != np.shape(stored):
        return bool(now == stored)
    # Another thread count or processor rounds differently.
    return bool(np.allclose(now, stored, rtol=0, atol=1e-4 * np.ptp(now)))
