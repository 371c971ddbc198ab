"""Score tables that users bring: CSV, parquet or .npy. docs/scores.md gives the layout."""

import os
import re
import tokenize
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scoreguard.errors import InputError, describe
from scoreguard.files import PathLike
from scoreguard.scores import marks
from scoreguard.scores import table as own
from scoreguard.scores.delimited import NUMBER, as_numbers, read_delimited
from scoreguard.scores.marks import Columns
from scoreguard.tensors import to_numpy

_NUMBERED = re.compile(
    r"(?:view_?(\d+)_)?((?:score|logit|prob|probability|class|output|[spzc])s?)?_?\[?(\d+)\]?"
)
_NAMES = ("path", "file", "filename", "file_name", "image", "name", "id", "image_id")
_NOT_SCORES = re.compile(
    r"(|unnamed.*|__.*|#|nr?|no|idx|index|row|source|attack(_.*)?|success|epsilon|eps"
    r"|l_?([012]|inf)(_.*)?|(.*_)?(norm|dist(ance)?)|margin|part|queries|steps|seed|p_value|flagged"
    r"|confidence|time(stamp)?|date|split|y(_.*)?|truth|target|class|(.*_)?(label|id|index)s?"
    r"|pred(iction|icted)?(_.*)?|(true|label)_.*)"
)


@dataclass(frozen=True)
class UserTable:
    outputs: NDArray[Any]
    """As the model gave them, shaped (rows, 1 + views, outputs)."""
    class_names: tuple[str, ...] | None = None
    names: list[str] | None = None
    attack: NDArray[np.str_] | None = None
    """"clean" or an attack's name, where the table says which rows are which."""
    source: NDArray[np.str_] | None = None
    success: NDArray[np.bool_] | None = None

    def __getitem__(self, rows: NDArray[np.bool_]) -> UserTable:
        arrays: Any = {k: v[rows] for k, v in vars(self).items() if hasattr(v, "shape")}
        return replace(self, **arrays, names=self.names and list(compress(self.names, rows)))


def open_scores(
    scores: Any, outputs: int | None = None, *, labelled: bool = False
) -> UserTable | own.ScoreTable:
    """A table's path, or an array. A flat array is one row if the model has that many `outputs`."""
    if isinstance(scores, str | os.PathLike):
        return read_scores(scores, labelled=labelled)
    array = to_numpy(scores)
    return UserTable(as_score_array(array[None] if array.shape == (outputs,) else array))


def read_scores(path: PathLike, *, labelled: bool = False) -> UserTable | own.ScoreTable:
    """With `labelled`, also read which rows are attacked and which image each came from, and
    leave out the rows that are empty in every column."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"the score table {path} does not exist")
    if path.suffix.lower() == ".npy":
        return UserTable(_read_npy(path))
    if path.suffix.lower() in (".parquet", ".pq"):
        table = own.read_parquet(path)
        if own.is_ours(table):
            return own.from_arrow(table, path)
        header, cells = table.column_names, list(map(_plain, table.columns))
    else:
        header, cells = read_delimited(path)
    if not cells or not len(cells[0]):
        raise InputError(f"{path} has no rows")
    titles = header or [f"column {position + 1}" for position in range(len(cells))]
    columns = _by_key(titles, cells, path)
    scores, class_keys = _scores(columns, path)
    originals = {_key(title): title for title in titles}
    name = next((key for key in _NAMES if key in columns), None)
    given = UserTable(
        scores,
        tuple(originals[key] for key in class_keys) if header and class_keys else None,
        marks.text(columns[name]).to_pylist() if name else None,
    )
    return _marked(given, columns, path) if labelled else given


def _marked(given: UserTable, columns: Columns, path: Path) -> UserTable:
    filled = ~np.isnan(given.outputs).all(axis=(1, 2))
    if not filled.all():
        for column in columns.values():
            filled |= pc.not_equal(marks.text(column), "").to_numpy()
    attack = marks.read_attacks(columns, filled, path)
    success = None if attack is None else marks.read_success(columns, attack != own.CLEAN, path)
    given = replace(
        given, attack=attack, source=marks.read_sources(columns, filled, path), success=success
    )
    return given if filled.all() else given[filled]


def as_score_array(scores: NDArray[Any], what: str = "scores") -> NDArray[Any]:
    if scores.dtype.kind not in "fiu" or scores.ndim not in (1, 2, 3) or 0 in scores.shape[1:]:
        raise InputError(
            f"{what} must be numbers shaped (images, classes) or (images, 1 + views, classes), "
            f"not {scores.dtype} shaped {scores.shape}"
        )
    scores = scores[:, None] if scores.ndim == 1 else scores
    scores = scores[:, None] if scores.ndim == 2 else scores
    return scores if scores.dtype in (np.float32, np.float64) else scores.astype(np.float64)


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise InputError(f"{path} is not a readable .npy array ({describe(error)})") from error
    own.require_within_limit(array.size, path)
    if array.offset + array.nbytes != path.stat().st_size:
        raise InputError(f"{path} is damaged: its size does not match its header")
    scores = as_score_array(np.asarray(array), str(path))
    _refuse_counting_column(scores[:, 0], [f"column {i + 1}" for i in range(scores.shape[2])], path)
    return scores


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_text = pa.types.is_large_string(column.type) or pa.types.is_dictionary(column.type)
    return column.cast(pa.string()) if is_text else column


def _key(title: str) -> str:
    return re.sub(r"[\s.\-_]+", "_", title.strip().casefold()) if title[:2] != "__" else title


def _by_key(titles: list[str], cells: list[pa.ChunkedArray], path: Path) -> Columns:
    columns: Columns = {}
    for title, column in zip(titles, cells, strict=True):
        is_empty = pa.types.is_string(column.type) and not pc.any(pc.not_equal(column, "")).as_py()
        if not title or (is_empty and title.startswith("column ")):
            continue
        if _key(title) in columns:
            raise InputError(f"{path} has two columns named {title!r}")
        columns[_key(title)] = column
    return columns


def _scores(columns: Columns, path: Path) -> tuple[NDArray[Any], list[str]]:
    """The scores, and their columns' keys where those are class names."""
    for key in ("logits", "scores", "probabilities"):
        if key in columns and hasattr(columns[key].type, "value_type"):
            return _from_lists(columns[key], key, path), []
    if views := _numbered(columns, path):
        keys = [key for view in views for key in view]
        return _matrix(columns, keys, path).reshape(-1, len(views), len(views[0])), []
    keys = [
        key
        for key, column in columns.items()
        if not (_NOT_SCORES.fullmatch(key) or key in _NAMES + marks.FLAGS)
        and _holds_numbers(column)
    ]
    if not keys:
        raise InputError(f"{path} has no score columns; name them score_0, score_1 and so on")
    scores = _matrix(columns, keys, path)
    _refuse_counting_column(scores, keys, path)
    return scores[:, None], keys if len(keys) > 1 else []


def _numbered(columns: Columns, path: Path) -> list[list[str]]:
    """Keys such as score_3 and view1_score_3, by view and in class order."""
    families: dict[str, dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in columns:
        if match := _NUMBERED.fullmatch(key):
            families[match[2] or ""][int(match[1] or 0)][int(match[3])] = key
    if not families:
        return []
    if len(families) > 1:
        raise InputError(
            f"{path} has several sets of score columns ({', '.join(map(repr, families))}); keep one"
        )
    (views,) = families.values()
    numbers = sorted(views[0])
    if not numbers or numbers[0] > 1 or numbers[-1] - numbers[0] != len(numbers) - 1:
        raise InputError(
            f"{path}: the score columns are numbered {numbers[:12]}, so some are missing"
        )
    if any(sorted(views[view]) != numbers for view in range(len(views))):
        raise InputError(f"{path}: views must count from view1, each with every score column")
    return [[views[view][number] for number in numbers] for view in range(len(views))]


def _matrix(columns: Columns, keys: list[str], path: Path) -> NDArray[np.float64]:
    numbers = as_numbers({key: columns[key] for key in keys}, path)
    return np.stack([column.to_numpy() for column in numbers], axis=1)


def _from_lists(column: pa.ChunkedArray, key: str, path: Path) -> NDArray[Any]:
    values, shape = column.combine_chunks(), [len(column)]
    while hasattr(values.type, "value_type"):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise InputError(f"{path}: the lists in column {key!r} are empty or differ in length")
        values = values.flatten()
        shape += lengths
    return as_score_array(values.to_numpy(zero_copy_only=False).reshape(shape), f"column {key!r}")


def _holds_numbers(column: pa.ChunkedArray) -> bool:
    if pa.types.is_string(column.type):
        return bool(pc.any(pc.match_substring_regex(column[:1000], NUMBER)).as_py())
    return bool(pa.types.is_floating(column.type) or pa.types.is_integer(column.type))


def _refuse_counting_column(scores: NDArray[Any], keys: list[str], path: Path) -> None:
    whole = (np.isnan(scores) | (scores == np.round(scores))).all(axis=0) & (
        np.fmax.reduce(scores, initial=0) > 0
    )
    if whole.any() and len(scores) > 2:
        raise InputError(
            f"{path}: {keys[int(whole.argmax())]!r} holds only whole numbers, so it may be an "
            "index or a label; remove it, or name the score columns score_0, score_1 and so on"
        )
