"""From the fitting rows of a score table to features and a decision rule."""

from collections.abc import Sequence

import numpy as np

from scoreguard.detection import search
from scoreguard.detection.features import Features, fit_features, in_blocks
from scoreguard.detection.margin import Stump, fit_stump
from scoreguard.detection.sides import sides_of
from scoreguard.detection.svm import SVM, Rows, fit_fixed
from scoreguard.detection.table import CLEAN, HARMLESS, ScoreTable
from scoreguard.errors import InputError

# Noise is what looks most like an attack, so it counts most.
_HONEST_WEIGHTS = {CLEAN: 1.0, f"{HARMLESS}noise": 1.0, f"{HARMLESS}jpeg": 0.5}
_OTHER_HARMLESS_WEIGHT = 0.25
_FEWEST_ROWS = 5
_MOST_FEATURE_VALUES = 40_000_000


def train(
    table: ScoreTable,
    method: str,
    seed: int,
    *,
    C: float | None = None,
    gamma: float | None = None,
    for_accuracy: bool = False,
) -> tuple[Features, SVM | Stump]:
    """The method `views` aims at few false alarms, unless it is to be judged by accuracy."""
    features, rows = training_rows(table, method, seed)
    if method == "margin":
        return features, fit_stump(rows.features[:, 0], rows.adversarial, rows.weights)
    if C is not None and gamma is not None:
        return features, fit_fixed(rows, C, gamma)
    if method == "paper" or for_accuracy:
        return features, search.fit_svm(rows, search.accuracy, seed)
    return features, search.fit_svm(rows, search.low_alarm_recall, seed, _with_outliers)


def training_rows(table: ScoreTable, method: str, seed: int) -> tuple[Features, Rows]:
    """Honest and attacked rows weigh the same in all, and so do the sides, and each attack."""
    usable = table.success & table.is_finite
    table = table[usable if method == "views" else usable & (table.is_clean | table.is_attacked)]
    clean, attacked = int(table.is_clean.sum()), int(table.is_attacked.sum())
    if min(clean, attacked) < _FEWEST_ROWS:
        raise InputError(
            f"fitting needs at least {_FEWEST_ROWS} clean and {_FEWEST_ROWS} successfully attacked "
            f"images, and has {clean} and {attacked}; use more images or stronger attacks"
        )
    width = table.logits.shape[2] if method == "paper" else 1
    table = _thinned(table, min(search.MAX_ROWS, max(_MOST_FEATURE_VALUES // width, 2000)), seed)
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
    features = fit_features(method, table.logits, table.is_clean)
    changed = np.where(table.is_clean | adversarial, 0, groups + 1)
    return features, Rows(
        in_blocks(features, table.logits), adversarial, weights, table.source, changed
    )


def choose_views(table: ScoreTable, most: int, seed: int) -> list[int]:
    """Add the view that helps most, `most` times, judged on held-out source images.

    The result holds positions among the table's views, best first.
    """
    chosen: list[int] = []

    def quality(views: Sequence[int]) -> float:
        _, rows = training_rows(table.with_views(views), "views", seed)
        return search.quick_quality(rows, search.low_alarm_recall)

    best = quality(chosen)
    while len(chosen) < most and (
        left := [v for v in range(table.logits.shape[1] - 1) if v not in chosen]
    ):
        qualities = search.in_parallel(quality, [[*chosen, view] for view in left])
        # The estimate is noisy, so a view is turned down only if it plainly does harm.
        if max(qualities) < best - 0.015:
            break
        best = max(best, *qualities)
        chosen.append(left[int(np.argmax(qualities))])
    return chosen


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


def _with_outliers(rows: Rows) -> Rows:
    """Add far-flung rows as attacks. An RBF SVM answers with its bias wherever it saw no data,
    and without these that answer could be "clean" for an attack stronger than any in the fit."""
    rng = np.random.default_rng(0)
    extra = rows[rng.integers(len(rows), size=max(10, len(rows) // 50))]
    scatter = rng.normal(size=extra.features.shape) * rng.uniform(1.5, 6, (len(extra), 1))
    scatter *= rows.features.std(axis=0)
    ones = np.ones(len(extra))
    outliers = Rows(extra.features + scatter, ones > 0, ones, extra.sources, 0 * extra.changed)
    return Rows(
        *map(np.concatenate, zip(vars(rows).values(), vars(outliers).values(), strict=True))
    )
