"""The early exit: an image that looks plainly clean under the first view needs no other."""

from dataclasses import dataclass, replace

import numpy as np
from array_api_compat import array_namespace

from scoreguard.detection import search
from scoreguard.detection.gates import SCORES, Gate, joined, scores_of
from scoreguard.detection.methods.base import Fitted, Method
from scoreguard.detection.svm import SVM, Nystroem, Tuning
from scoreguard.detection.training import usable_rows
from scoreguard.scores.kinds import Array
from scoreguard.scores.table import ScoreTable

PASSES = 2
"""The image and its first view."""
_SHARES, _TOLERATED_LOSS = (0.2, 0.35, 0.5), 0.015
_MOST_ROWS, _LANDMARKS = 20_000, 256


@dataclass(frozen=True)
class Screen:
    """A rule on the first view alone, whose scores are on the scale of the rule on all views."""

    features: Fitted
    rule: Fitted
    limit: float
    """Up to here its score stands."""
    width: float
    """Over this much more, the full rule takes over. A jump would let rounding move a score."""

    def blend(self, early: Array, full: Array) -> Array:
        xp = array_namespace(early)
        beyond = (early - self.limit) / self.width
        share = xp.minimum(xp.maximum(beyond, xp.zeros_like(early)), xp.ones_like(early))
        return early + share * (full - early)


def fit_screen(
    table: ScoreTable, method: Method, full: SVM, gates: dict[str, Gate], tuning: Tuning
) -> Screen | None:
    """The screen that passes on `tuning.passes_on` of the clean images or, if that is not set, the
    fewest at which held-out images lose next to no detection."""
    table = usable_rows(table, method.learns_harmless, 1, tuning.seed, _MOST_ROWS)
    features, rows = method.rows(table.with_views([0]), tuning.seed)
    C, gamma = search.middling(rows)
    early, late = (
        search.held_out(each, [cost], width, _LANDMARKS)[0]
        for each, cost, width in (
            (rows, C, gamma),
            (method.rows(table, tuning.seed)[1], full.C, full.gamma),
        )
    )
    (centre, top), (wanted, wanted_top) = (
        np.quantile(each[table.is_clean], [0.5, 0.9]).tolist() for each in (early, late)
    )
    spread = max(wanted_top - wanted, 0.1)
    scale = spread / max(top - centre, 0.1)
    early, svm = (early - centre) * scale + wanted, Nystroem(rows, gamma, _LANDMARKS).fit(C)
    rule = replace(svm, weights=svm.weights * scale, bias=(svm.bias - centre) * scale + wanted)

    def passing_on(share: float) -> Screen:
        limit = float(np.quantile(early[table.is_clean], 1 - share))
        return Screen(features, rule, limit, spread / 8)

    def quality(scores: Array) -> float:
        everything = {**scores_of(table.gates, table.logits), SCORES: scores}
        return search.low_alarm_recall(rows, joined(gates, everything), tuning.fpr)

    if tuning.passes_on is not None:
        return passing_on(tuning.passes_on)
    least = quality(late) - _TOLERATED_LOSS
    return next(
        (s for s in map(passing_on, _SHARES) if quality(s.blend(early, late)) >= least), None
    )
