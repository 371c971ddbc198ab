"""Rates with their uncertainty."""

import math

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

_Z = 1.959964


class Rate(Struct, frozen=True):
    """A share with its 95% interval; all None where there is nothing to count."""

    rate: float | None = None
    low: float | None = None
    high: float | None = None
    count: int = 0


def rate(hits: NDArray[np.bool_]) -> Rate:
    return _wilson(float(hits.mean()), len(hits), len(hits)) if len(hits) else Rate()


def widened(given: Rate, z: float, other_trials: float) -> Rate:
    """With an interval of `z` deviations, which also allows for a second sample of this size."""
    assert given.rate is not None and given.low is not None and given.high is not None
    end = given.low if given.rate > 0.5 else given.high
    trials = _Z**2 * end * (1 - end) / (given.rate - end) ** 2
    return _wilson(given.rate, 1 / (1 / trials + 1 / other_trials), given.count, z)


def _wilson(share: float, trials: float, count: int, z: float = _Z) -> Rate:
    centre = (share * trials + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(trials * share * (1 - share) + z**2 / 4) / (trials + z**2)
    return Rate(share, min(max(centre - half, 0), share), max(min(centre + half, 1), share), count)


def mean_rate(
    hits: list[NDArray[np.bool_]],
    sources: list[NDArray[np.int64]],
    weights: list[float] | None = None,
) -> Rate:
    """The mean of several shares, with a 95% interval that lets them share source images."""
    groups = zip(hits, sources, weights or [1.0] * len(hits), strict=True)
    counted = [group for group in groups if len(group[0])]
    if not counted:
        return Rate()
    total = sum(weight for *_, weight in counted)
    mean = min(float(sum(found.mean() * weight for found, _, weight in counted) / total), 1)
    residuals = np.concatenate(
        [(found - found.mean()) / len(found) * weight / total for found, _, weight in counted]
    )
    _, images = np.unique(np.concatenate([source for _, source, _ in counted]), return_inverse=True)
    variance = float((np.bincount(images, residuals) ** 2).sum())
    # The number of independent trials that would give this variance goes into Wilson's formula.
    count = mean * (1 - mean) / variance if variance > 1e-12 else float(images.max() + 1)
    # A small group whose images all agree shows no variance, and is still uncertain.
    most = total**2 / sum(weight**2 / len(found) for found, _, weight in counted)
    return _wilson(mean, min(count, most), len(residuals))


def auroc(clean: NDArray[np.float64], attacked: NDArray[np.float64]) -> float | None:
    """The chance that an attacked image outscores a clean one; ties count half."""
    from sklearn.metrics import roc_auc_score

    is_attacked = np.repeat([False, True], [len(clean), len(attacked)])
    return (
        float(roc_auc_score(is_attacked, np.r_[clean, attacked]))
        if len(clean) and len(attacked)
        else None
    )


def accuracy_and_f1(
    called_adversarial: NDArray[np.bool_], adversarial: NDArray[np.bool_]
) -> tuple[float, float]:
    """The paper's two figures. Its positive class, and so F1's, is the clean one."""
    right = called_adversarial == adversarial
    clean_found = int((right & ~adversarial).sum())
    return float(right.mean()), 2 * clean_found / max(2 * clean_found + int((~right).sum()), 1)
