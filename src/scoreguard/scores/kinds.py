"""Telling logits from probabilities, and turning either into logits."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

Array = Any
"""A NumPy array or a PyTorch tensor. Code that takes one is written against the Array API."""

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log-probabilities"
PERCENTAGES, CUT = "percentages", "scores cut to the top few classes"
LOOKS = (LOGITS, PROBABILITIES, LOG_PROBABILITIES, PERCENTAGES, CUT)
_SMALLEST = 1e-37
_LOG_OF_ZERO = -104.0
_SMALLEST_SIGMOID = 2.0**-24
_BLOCK_VALUES = 2**18


def looks_of(scores: NDArray[Any]) -> NDArray[np.int8]:
    """For each row of a (rows, classes) array, its position in `LOOKS`; -1 if it is not finite."""
    size = max(1, _BLOCK_VALUES // scores.shape[1])
    return np.concatenate([_looks(scores[i : i + size]) for i in range(0, len(scores) or 1, size)])


def _looks(rows: NDArray[Any]) -> NDArray[np.int8]:
    classes = rows.shape[1]
    # Wide enough for half precision, and for tables rounded to two decimals.
    tolerance = 0.0055 * min(classes, 10)
    with np.errstate(all="ignore"):
        low, high, total = rows.min(axis=1), rows.max(axis=1), rows.sum(axis=1)
        is_log = high <= 0
        is_log[is_log] = np.abs(np.exp(rows[is_log]).sum(axis=1) - 1) <= tolerance
        # What was cut away is filled with zero, or with one low value.
        fillers = np.maximum((rows == 0).sum(axis=1), (rows == low[:, None]).sum(axis=1))
        tests = {
            PROBABILITIES: (low >= 0) & (np.abs(total - 1) <= tolerance),
            PERCENTAGES: (low >= 0) & (np.abs(total / 100 - 1) <= tolerance),
            LOG_PROBABILITIES: is_log,
            CUT: ((low == 0) & (total <= (100 if classes > 2 else 1)))
            | (fillers >= max(3, classes / 2)),
        }
        is_finite = np.isfinite(high) & (np.isfinite(low) | is_log)
    if classes == 1:
        tests = {PROBABILITIES: (low >= 0) & (high <= 1)}
    looks = np.select(list(tests.values()), [LOOKS.index(name) for name in tests])
    return np.where(is_finite, looks, -1).astype(np.int8)


def shares_of(looks: NDArray[np.int8]) -> dict[str, float]:
    """How much of the finite rows has each look."""
    counts = np.bincount(looks[looks >= 0], minlength=len(LOOKS))
    return dict(zip(LOOKS, (counts / max(int(counts.sum()), 1)).tolist(), strict=True))


def usual_looks(scores: NDArray[Any]) -> list[str]:
    """The looks that are no accident in these (rows, classes) scores."""
    return [name for name, share in shares_of(looks_of(scores)).items() if share >= 0.02]


def kind_of(scores: NDArray[Any]) -> str:
    """How to read a (..., classes) array: as logits, or as what nearly all its rows look like."""
    rows = scores.reshape(-1, scores.shape[-1])
    rows = rows[:: max(1, rows.size // 1_000_000)]
    shares = shares_of(looks_of(rows))
    if rows.shape[1] == 1:
        return PROBABILITIES if shares[PROBABILITIES] == 1 else LOGITS
    # Rounding or cutting leaves some rows of probabilities short of their sum.
    kind = max((PROBABILITIES, PERCENTAGES, LOG_PROBABILITIES), key=lambda name: shares[name])
    return kind if shares[kind] >= 0.2 and shares[kind] + shares[CUT] >= 0.9 else LOGITS


def to_logits(scores: Array, kind: str) -> Array:
    """Logits shaped (..., classes). A single output becomes the second of two classes."""
    xp = array_namespace(scores)
    is_single = scores.shape[-1] == 1
    if kind == PERCENTAGES:
        scores, kind = scores / 100, PROBABILITIES
    if kind == PROBABILITIES:
        floor = xp.full_like(scores, _SMALLEST_SIGMOID if is_single else _SMALLEST)
        logits = xp.log(xp.where(scores > floor, scores, floor))
        if is_single:
            logits = logits - xp.log(xp.where(1 - scores > floor, 1 - scores, floor))
        # A value outside [0, 1] is no probability, and must not be clipped into looking like one.
        scores = xp.where((scores >= 0) & (scores <= 1.001), logits, xp.full_like(logits, xp.nan))
    elif kind == LOG_PROBABILITIES:
        scores = xp.where(scores == -xp.inf, xp.full_like(scores, _LOG_OF_ZERO), scores)
    return xp.concat([-scores / 2, scores / 2], axis=-1) if is_single else scores


def as_output(logits: Array, outputs: int) -> Array:
    """Logits as many as the model has outputs, so that a single one is single again."""
    return logits[..., 1:] - logits[..., :1] if outputs == 1 else logits
