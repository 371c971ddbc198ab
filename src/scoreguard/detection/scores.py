"""Telling logits from probabilities, and turning either into logits."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

Array = Any
"""A NumPy array or a PyTorch tensor. Code that takes one is written against the Array API."""

KINDS = ("logits", "probabilities", "log-probabilities")
_SMALLEST = 1e-37
_LOG_OF_ZERO = -104.0
_SMALLEST_SIGMOID = 2.0**-24


def kind_of(scores: NDArray[Any]) -> str:
    """Which of `KINDS` the finite rows of a (..., classes) array look like."""
    rows = scores.reshape(-1, scores.shape[-1])
    rows = rows[:: max(1, rows.size // 1_000_000)]
    rows = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)
    if rows.size == 0:
        return "logits"
    # Wide enough for half precision, and for tables rounded to two decimals.
    # A few logits can sum to one by chance, so they get less room.
    tolerance = 0.05 if rows.size >= 20 else 0.011
    if rows.min() >= 0 and rows.max() <= 1:
        if rows.shape[1] == 1 or np.allclose(rows.sum(axis=1), 1, atol=tolerance):
            return "probabilities"
    elif rows.max() <= 0 and np.allclose(np.exp(rows).sum(axis=1), 1, atol=tolerance):
        return "log-probabilities" if rows.shape[1] > 1 else "logits"
    return "logits"


def to_logits(scores: Array, kind: str) -> Array:
    """Logits shaped (..., classes). A single output becomes the second of two classes."""
    xp = array_namespace(scores)
    is_single = scores.shape[-1] == 1
    if kind == "probabilities":
        floor = _SMALLEST_SIGMOID if is_single else _SMALLEST
        logits = xp.log(xp.clip(scores, min=floor))
        if is_single:
            logits = logits - xp.log(xp.clip(1 - scores, min=floor))
        # A value outside [0, 1] is no probability, and must not be clipped into looking like one.
        scores = xp.where((scores >= 0) & (scores <= 1.001), logits, xp.full_like(logits, xp.nan))
    elif kind == "log-probabilities":
        scores = xp.where(scores == -xp.inf, xp.full_like(scores, _LOG_OF_ZERO), scores)
    return xp.concat([-scores / 2, scores / 2], axis=-1) if is_single else scores
