"""Rates with their uncertainty, as plain values for metrics.json."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964


def rate(hits: NDArray[np.bool_]) -> dict[str, Any]:
    """A share with its 95% Wilson interval; all None where there is nothing to count."""
    if not len(hits):
        return {"rate": None, "low": None, "high": None, "count": 0}
    return {**_wilson(float(hits.mean()), len(hits)), "count": len(hits)}


def _wilson(share: float, trials: float) -> dict[str, float]:
    centre = (share * trials + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(trials * share * (1 - share) + _Z**2 / 4) / (trials + _Z**2)
    return {
        "rate": share,
        "low": min(max(centre - half, 0), share),
        "high": max(min(centre + half, 1), share),
    }


def mean_rate(
    hits: list[NDArray[np.bool_]],
    sources: list[NDArray[np.int64]],
    weights: list[float] | None = None,
) -> dict[str, Any]:
    """The mean of several shares, with a 95% interval that lets them share source images."""
    groups = zip(hits, sources, weights or [1.0] * len(hits), strict=True)
    counted = [group for group in groups if len(group[0])]
    if not counted:
        return rate(np.zeros(0, dtype=bool))
    total = sum(weight for *_, weight in counted)
    mean = min(float(sum(found.mean() * weight for found, _, weight in counted) / total), 1)
    residuals = np.concatenate(
        [(found - found.mean()) / len(found) * weight / total for found, _, weight in counted]
    )
    _, images = np.unique(np.concatenate([source for _, source, _ in counted]), return_inverse=True)
    variance = float((np.bincount(images, residuals) ** 2).sum())
    # The number of independent trials that would give this variance goes into Wilson's formula.
    count = mean * (1 - mean) / variance if variance > 1e-12 else float(images.max() + 1)
    return {**_wilson(mean, count), "count": len(residuals)}


def auroc(clean: NDArray[np.float64], attacked: NDArray[np.float64]) -> float | None:
    """The chance that an attacked image outscores a clean one; ties count half."""
    if not len(clean) or not len(attacked):
        return None
    ordered = np.sort(clean)
    ranks = np.searchsorted(ordered, attacked, "left") + np.searchsorted(ordered, attacked, "right")
    return float(ranks.mean() / 2 / len(clean))


def accuracy_and_f1(
    called_adversarial: NDArray[np.bool_], adversarial: NDArray[np.bool_]
) -> tuple[float, float]:
    """The paper's two figures. Its positive class, and so F1's, is the clean one."""
    right = called_adversarial == adversarial
    clean_found = int((right & ~adversarial).sum())
    return float(right.mean()), 2 * clean_found / max(2 * clean_found + int((~right).sum()), 1)
