"""Xu, Evans and Qi, "Feature Squeezing", 2018: how far squeezing an image moves its softmax."""

from dataclasses import dataclass
from itertools import combinations

from array_api_compat import array_namespace

from scoreguard.detection.methods.base import Method
from scoreguard.detection.search import low_alarm_recall
from scoreguard.detection.svm import Rows, Tuning
from scoreguard.errors import InputError
from scoreguard.scores.kinds import Array
from scoreguard.scores.table import ScoreTable


@dataclass(frozen=True)
class SoftmaxChanges:
    """The L1 distance from the image's softmax to each view's."""

    def __call__(self, logits: Array) -> Array:
        if logits.shape[1] == 1:
            raise InputError("feature-squeezing needs the scores under at least one view")
        xp = array_namespace(logits)
        powers = xp.exp(logits - xp.max(logits, axis=2, keepdims=True))
        shares = powers / xp.sum(powers, axis=2, keepdims=True)
        return xp.sum(xp.abs(shares[:, 1:] - shares[:, :1]), axis=2)


@dataclass(frozen=True)
class Largest:
    def __call__(self, changes: Array) -> Array:
        return array_namespace(changes).max(changes, axis=1)


class FeatureSqueezing(Method):
    name, features, rule = "feature-squeezing", SoftmaxChanges, Largest
    views = ("four-bits", "five-bits", "median", "non-local-means-2", "non-local-means-4")

    def fit_rule(self, rows: Rows, tuning: Tuning) -> Largest:
        return Largest()

    def choose_views(self, table: ScoreTable, most: int, seed: int) -> list[int]:
        """The best joint detector of up to three squeezers, as in the paper."""
        _, rows = self.rows(table, seed)
        positions, sizes = range(rows.features.shape[1]), range(1, min(most, 3) + 1)
        choices = [list(choice) for size in sizes for choice in combinations(positions, size)]
        return max(choices, key=lambda c: low_alarm_recall(rows, rows.features[:, c].max(axis=1)))
