"""Evening out false alarms across the predicted classes."""

import numpy as np
from numpy.typing import NDArray

_FEWEST_IMAGES, _TAIL = 30, 0.35


def class_shifts(
    scores: NDArray[np.float64], predicted: NDArray[np.int64], classes: int
) -> NDArray[np.float64]:
    """How far the upper tail of each class's clean scores lies above that of all.

    Each shift is shrunk by the share of the classes' differences that chance explains, so few
    images give none.
    """
    shifts, counts = np.zeros(classes), np.bincount(predicted, minlength=classes)
    if len(known := np.flatnonzero(counts >= _FEWEST_IMAGES)) < 2:
        return shifts
    tails, noise = np.array([_tail(scores[predicted == label]) for label in known]).T
    tails -= np.average(tails, weights=counts[known])
    real = max(float(tails.var(ddof=1) - noise.mean()), 0)
    shifts[known] = tails * real / (real + noise + 1e-12)
    return shifts


def _tail(scores: NDArray[np.float64]) -> tuple[float, float]:
    """The mean of the highest scores, and its variance."""
    start = np.quantile(scores, 1 - _TAIL)
    excess = np.maximum(scores - start, 0) / _TAIL
    return float(start + excess.mean()), float(excess.var() / len(scores))
