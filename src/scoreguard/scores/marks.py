"""The columns of a user's table that say which rows are attacked, and from which image."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scoreguard.errors import InputError
from scoreguard.scores.table import CLEAN

Columns = dict[str, pa.ChunkedArray]

FLAGS = (
    "adversarial",
    "is_adversarial",
    "adv",
    "is_adv",
    "attacked",
    "is_attacked",
    "is_attack",
    "perturbed",
)
_ATTACK_NAMES = ("attack", "attack_name", "attack_type")
_CLEAN_WORDS = (
    "clean",
    "natural",
    "nat",
    "benign",
    "original",
    "orig",
    "normal",
    "genuine",
    "legitimate",
    "real",
    "unperturbed",
    "unattacked",
    "vanilla",
    "no attack",
)
_ATTACKED_WORDS = ("adversarial", "adv", "attacked", "attack", "perturbed")
_YES, _NO = ("1", "true", "yes", "y"), ("0", "false", "no", "n")
_NOTHING = ("", "-", "none", "null", "nan", "na", "n/a")


def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        return pa.chunked_array([list(map(str, range(len(column))))])


def read_attacks(
    columns: Columns, filled: NDArray[np.bool_], path: Path
) -> NDArray[np.str_] | None:
    """ "clean" or an attack's name for each row, or None where the table does not say."""
    names = None
    if key := next((key for key in _ATTACK_NAMES if key in columns), None):
        values, codes = _categories(columns[key])
        clean = (*_CLEAN_WORDS, *_NO, *_NOTHING)
        names = np.array([CLEAN if _word(v) in clean else v[:60] for v in values])[codes]
    key = next((key for key in FLAGS if key in columns), None)
    if key is None and names is None:
        key = next((key for key, column in columns.items() if _says_attacked(column)), None)
    if key is None:
        return names
    attacked = _answers(columns, key, _YES + _ATTACKED_WORDS, _NO + _CLEAN_WORDS, filled, path)
    names = np.array(CLEAN) if names is None else names
    return np.where(attacked, np.where(names == CLEAN, "adversarial", names), CLEAN)


def read_success(
    columns: Columns, attacked: NDArray[np.bool_], path: Path
) -> NDArray[np.bool_] | None:
    if "success" not in columns:
        return None
    return _answers(columns, "success", _YES + _NOTHING, _NO, attacked, path) | ~attacked


def read_sources(
    columns: Columns, filled: NDArray[np.bool_], path: Path
) -> NDArray[np.str_] | None:
    if "source" not in columns:
        return None
    values, codes = _categories(columns["source"])
    # One table may have 7 where another has 7.0.
    sources = np.array([re.sub(r"^(\d+)[.,]0+$", r"\1", value)[-200:] for value in values])[codes]
    if (missing := (sources == "") & filled).any():
        raise InputError(f"{path}: the source column is empty in data row {missing.argmax() + 1}")
    return sources


def _categories(column: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int64]]:
    encoded = text(column).combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)


def _word(value: str) -> str:
    return re.sub(r"[.,]0+$", "", value.strip().lower()).replace("_", " ")


def _says_attacked(column: pa.ChunkedArray) -> bool:
    """A column of any name that holds nothing but words such as "natural" and "adversarial"."""
    known = {*_CLEAN_WORDS, *_ATTACKED_WORDS, ""}
    if not pa.types.is_string(column.type) or _word(column[0].as_py() or "") not in known:
        return False
    words = set(map(_word, _categories(column)[0]))
    return words <= known and bool(words & set(_ATTACKED_WORDS))


def _answers(
    columns: Columns,
    key: str,
    yes: tuple[str, ...],
    no: tuple[str, ...],
    needed: NDArray[np.bool_],
    path: Path,
) -> NDArray[np.bool_]:
    values, codes = _categories(columns[key])
    words = list(map(_word, values))
    if (unclear := ~np.isin(words, yes + no)[codes] & needed).any():
        row = int(unclear.argmax())
        raise InputError(
            f"{path}: {values[codes[row]]!r} in column {key!r}, data row {row + 1}, "
            "should be 0 or 1"
        )
    return np.isin(words, yes)[codes]
