"""Setting two runs side by side."""

import json
import os
from pathlib import Path

from scoreguard.errors import InputError, describe
from scoreguard.evaluation.comparison import compared
from scoreguard.evaluation.metrics import FORMAT_VERSION, Metrics
from scoreguard.files import PathLike
from scoreguard.generation.run_folder import METRICS
from scoreguard.records import Json, from_json, to_json

MAX_BYTES = 2**26


def compare(first: PathLike | Json, second: PathLike | Json) -> Json:
    """Whether the `second` run `is_worse` beyond chance, with the `rows` that show it.

    Each is the folder of a fit or an evaluation, its metrics.json, or the metrics themselves. Runs
    with other rates, attacks or protected classes are refused.

    >>> scoreguard.compare(guard.metrics, guard.metrics)["is_worse"]
    False
    """
    given = {"first": first, "second": second}
    names = [name if isinstance(run, dict) else os.fspath(run) for name, run in given.items()]
    runs = list(map(_read, given.values(), names, strict=True))
    try:
        return to_json(compared(runs, names))
    except InputError:
        raise
    except (KeyError, ValueError, ArithmeticError, AssertionError) as error:
        raise InputError(f"a run's metrics are damaged ({describe(error)})") from error


def _read(run: PathLike | Json, name: str) -> Metrics:
    try:
        stored = run if isinstance(run, dict) else json.loads(_content(Path(run)))
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{name} was written by a newer scoreguard; upgrade to read it")
        return from_json(stored, Metrics)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{name} does not hold the metrics of a fit or an evaluation ({describe(error)})"
        ) from error


def _content(path: Path) -> bytes:
    path = path / METRICS if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"there is no {path}; name the folder of a finished fit or evaluation")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes")
    return path.read_bytes()
