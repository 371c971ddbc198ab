"""The method of Uelwer, Michels and De Candido: an RBF SVM on the raw logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection import search
from scoreguard.detection.methods.base import Method
from scoreguard.detection.svm import SVM, Rows, Tuning
from scoreguard.detection.training import spread_sample
from scoreguard.scores.kinds import Array


@dataclass(frozen=True)
class RawLogits:
    """An RBF kernel ignores the shift, which only spares float32."""

    mean: Array

    def __call__(self, logits: Array) -> Array:
        return logits[:, 0] - self.mean


class Paper(Method):
    name, features, rule, is_raw = "paper", RawLogits, SVM, True

    def fit_features(self, logits: NDArray[Any], clean: NDArray[np.bool_]) -> RawLogits:
        return RawLogits(spread_sample(logits)[:, 0].mean(axis=0))

    def fit_rule(self, rows: Rows, tuning: Tuning) -> SVM:
        return search.fit_svm(rows, search.accuracy, tuning)
