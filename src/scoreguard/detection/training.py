"""From the fitting part of a score table to weighted rows of features."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection import search
from scoreguard.detection.svm import Floats, Rows
from scoreguard.errors import InputError
from scoreguard.scores.sides import sides_of
from scoreguard.scores.table import CLEAN, HARMLESS, OWN_HARMLESS, ScoreTable

# Noise is what looks most like an attack, so it counts most.
_HONEST_WEIGHTS = {
    CLEAN: 1.0,
    OWN_HARMLESS: 1.0,
    f"{HARMLESS}noise": 1.0,
    f"{HARMLESS}strong-noise": 0.7,
    f"{HARMLESS}jpeg": 0.5,
}
_OTHER_HARMLESS_WEIGHT = 0.25
FEWEST_ROWS = 5
_MOST_FEATURE_VALUES = 40_000_000
_SAMPLE_VALUES = 4_000_000


def in_blocks(function: Callable[[Any], Any], logits: NDArray[Any]) -> NDArray[np.float64]:
    """Apply `function` in float64 to as many rows at a time as fit in the processor's cache."""
    size = max(1, min(256, 2**18 // (logits.shape[1] * logits.shape[2])))
    starts = range(0, max(len(logits), 1), size)
    return np.concatenate([function(logits[i : i + size].astype(np.float64)) for i in starts])


def spread_sample(values: NDArray[Any]) -> NDArray[np.float64]:
    return values[:: max(1, values.size // _SAMPLE_VALUES)].astype(np.float64)


def usable_rows(
    table: ScoreTable, with_harmless: bool, width: int, seed: int, most: int = search.MAX_ROWS
) -> ScoreTable:
    """The clean rows and successful attacks, as many as are worth fitting `width` features on."""
    table = table[
        table.success & table.is_finite & (with_harmless | table.is_clean | table.is_attacked)
    ]
    clean, attacked = int(table.is_clean.sum()), int(table.is_attacked.sum())
    if min(clean, attacked) < FEWEST_ROWS:
        raise InputError(
            f"fitting needs at least {FEWEST_ROWS} clean and {FEWEST_ROWS} successfully attacked "
            f"images, and has {clean} and {attacked}; use more images or stronger attacks"
        )
    return _thinned(table, min(most, max(_MOST_FEATURE_VALUES // width, 2000)), seed)


def weighted_rows(table: ScoreTable, features: Floats) -> Rows:
    """Honest and attacked rows weigh the same in all, and so do the sides, and each attack."""
    names, groups, counts = np.unique(table.attack, return_inverse=True, return_counts=True)
    adversarial = table.is_attacked
    honest = np.array(
        [_HONEST_WEIGHTS.get(name, _OTHER_HARMLESS_WEIGHT) for name in names.tolist()]
    )
    # An attack with a handful of successes must not hang a whole share on each of them.
    weights = (honest / counts)[groups]
    for side in sides_of(table).values():
        rows = side & adversarial
        weights[rows] = 1 / np.maximum(np.bincount(groups[rows]), 30)[groups[rows]]
        for rows in (side & adversarial, side & ~adversarial):
            weights[rows] /= weights[rows].sum()
    for side in (adversarial, ~adversarial):
        weights[side] *= len(table) / 2 / weights[side].sum()
    changed = np.where(table.is_clean | adversarial, 0, groups + 1)
    return Rows(features, adversarial, weights, table.source, changed)


def _thinned(table: ScoreTable, most: int, seed: int) -> ScoreTable:
    """At most `most` rows, taken from the commonest kinds so that rare attacks stay whole."""
    if len(table) <= most:
        return table
    order = np.random.default_rng(seed).permutation(len(table))
    _, groups = np.unique(table.attack[order], return_inverse=True)
    turn = np.empty(len(table))
    attacked = table.is_attacked[order]
    for group in range(groups.max() + 1):
        members = np.flatnonzero(groups == group)
        turn[members] = np.arange(len(members))
    # Clean rows are one kind against all the attacks, so they are taken that much faster.
    turn[~attacked] /= len(np.unique(groups[attacked]))
    return table[np.sort(order[np.argsort(turn, kind="stable")[:most]])]
