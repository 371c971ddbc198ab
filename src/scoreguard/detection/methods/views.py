"""The default method: an RBF SVM on the ranked scores, and on how each view moves them.

The features are part of the detector format.
"""

from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device
from numpy.typing import NDArray

from scoreguard.detection import search
from scoreguard.detection.methods.base import Method
from scoreguard.detection.svm import SVM, Rows, Tuning
from scoreguard.detection.training import spread_sample
from scoreguard.scores.kinds import Array
from scoreguard.scores.table import ScoreTable

_AXES = 8
_FIRST_PRICE, _LATER_PRICE = 0.02, 0.004
"""How much more a view must catch if it filters, which takes up to half as long as a small model.
Every image pays for the first view, and one in five for the others."""


@dataclass(frozen=True)
class RankedViews:
    """The scores in rank order and how each view moves them, standardised.

    Their number depends on the views alone. Each row is centred and then divided by `spread`,
    the clean logits' usual deviation, so that the model's offset and scale do not matter.
    """

    spread: float
    axes: Array
    """The logits' first principal axes, which say roughly what class an image is in."""
    mean: Array
    deviation: Array

    def __call__(self, logits: Array) -> Array:
        xp = array_namespace(logits)
        centred = (logits - xp.mean(logits, axis=2, keepdims=True)) / self.spread
        own = centred[:, :1]
        ranks = top_three(own)
        # Under every view, the scores of the classes that lead in the image itself.
        first, second, third = (xp.sum(centred * rank, axis=2) for rank in ranks)
        lead = first - xp.max(centred - 1e6 * ranks[0], axis=2)
        size = _root_mean_square(centred)
        columns = [first[:, :1], second[:, :1], third[:, :1], size[:, :1]]
        columns += [xp.log(xp.abs(lead[:, :1]) + 0.005), own[:, 0] @ self.axes]
        if logits.shape[1] > 1:
            columns += [
                _squash(3 * (value[:, 1:] - value[:, :1])) for value in (first, second, lead)
            ]
            columns += [_squash(2 * lead[:, 1:]), size[:, 1:] - size[:, :1]]
            for a, b in combinations(range(logits.shape[1]), 2):
                gap = _root_mean_square(centred[:, a : a + 1] - centred[:, b : b + 1])
                columns.append(xp.log(gap + 0.01))
        return (xp.concat(columns, axis=1) - self.mean) / self.deviation


class Views(Method):
    name, features, rule = "views", RankedViews, SVM
    learns_harmless = takes_gates = True
    views = (
        *("mirror", "mirror-reverse", "reverse-faint", "reverse-strong", "reverse-colour"),
        *("five-bits", "median", "zoom", "blur", "reverse-coarse"),
    )

    def candidates(self, channels: int, has_rare: bool) -> list[str]:
        # One large step wipes out a rare class, and only the coarse view brings it back.
        suits = {"reverse-colour": channels > 1, "reverse-coarse": has_rare}
        return [name for name in self.views if suits.get(name, True)]

    def choose_views(self, table: ScoreTable, most: int, seed: int) -> list[int]:
        """Add the view that helps most for its cost, `most` times, judged on held-out images."""

        def quality(views: list[int]) -> float:
            _, rows = self.rows(table.with_views(views), seed)
            return search.quick_quality(rows, search.low_alarm_recall)

        chosen, left, best = list[int](), list(range(table.logits.shape[1] - 1)), quality([])
        is_dear = np.array(["reverse" in name for name in table.provenance.views])
        while len(chosen) < most and left:
            qualities = search.in_parallel(quality, [[*chosen, view] for view in left])
            # The estimate is noisy, so a view is turned down only if it plainly does harm.
            if max(qualities) < best - 0.015:
                break
            best = max(best, *qualities)
            prices = is_dear[left] * (_LATER_PRICE if chosen else _FIRST_PRICE)
            chosen.append(left.pop(int(np.argmax(qualities - prices))))
        return chosen

    def fit_features(self, logits: NDArray[Any], clean: NDArray[np.bool_]) -> RankedViews:
        own = spread_sample(logits[clean, 0])
        own -= own.mean(axis=1, keepdims=True)
        spread = float(own.std()) or 1.0
        axes = _principal_axes(own / spread)
        raw = RankedViews(spread, axes, 0.0, 1.0)(spread_sample(logits))
        return RankedViews(spread, axes, raw.mean(axis=0), np.maximum(raw.std(axis=0), 1e-3))

    def fit_rule(self, rows: Rows, tuning: Tuning) -> SVM:
        if tuning.for_accuracy:
            return search.fit_svm(rows, search.accuracy, tuning)
        quality = partial(search.low_alarm_recall, fpr=tuning.fpr)
        return search.fit_svm(rows, quality, tuning, _with_outliers)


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


def _principal_axes(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    from sklearn.utils.extmath import randomized_svd

    count = min(_AXES, rows.shape[1] - 1, len(rows))
    _, _, axes = randomized_svd(rows - rows.mean(axis=0), count, random_state=0)
    return np.pad(axes.T, ((0, 0), (0, _AXES - count)))


def top_three(own: Array) -> list[Array]:
    """One-hot masks of the three largest scores. With two classes the third is all zero."""
    xp = array_namespace(own)
    classes = xp.arange(own.shape[2], dtype=xp.int64, device=device(own))
    masks = []
    for _ in range(min(3, own.shape[2])):
        chosen = classes == xp.argmax(own, axis=2, keepdims=True)
        masks.append(xp.astype(chosen, own.dtype))
        own = xp.where(chosen, xp.full_like(own, -xp.inf), own)
    return [*masks, 0 * masks[0]][:3]


def _root_mean_square(values: Array) -> Array:
    xp = array_namespace(values)
    # sqrt(mean + 1e-8), scaled since an ONNX optimiser drops a term that small as a zero.
    return xp.sqrt(1e4 * xp.mean(values * values, axis=2) + 1e-4) / 100


def _squash(values: Array) -> Array:
    return array_namespace(values).asinh(values)
