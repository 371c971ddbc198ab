"""The best guess at a flagged image's true class: a weighted vote of the views and the copy."""

from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from scoreguard.scores.kinds import Array

_MOST_VALUES = 1_000_000


@dataclass(frozen=True)
class Recovery:
    """Reads logits shaped (N, voters, classes): of the image, its views, and any hardened copy."""

    spreads: Array
    """Each voter's usual spread over the classes."""
    weights: Array
    """Shaped (voters, 3), for how far a class trails, how near it is, and whether it leads."""

    @staticmethod
    def plain(voters: int) -> Recovery:
        """With no labels to learn from: the views' favourite, other than the model's own label."""
        weights = np.zeros((voters, 3))
        weights[min(1, voters - 1) :, 0], weights[0, 2] = 1, -1e6
        return Recovery(np.ones(voters), weights)

    def __call__(self, logits: Array) -> Array:
        xp = array_namespace(logits)
        votes = _features(logits, self.spreads) * self.weights[:, None, :]
        return xp.argmax(xp.sum(votes, axis=(1, 3)), axis=1)


def _features(logits: Array, spreads: Array) -> Array:
    xp = array_namespace(logits)
    gaps = (logits - xp.max(logits, axis=2, keepdims=True)) / spreads[:, None]
    return xp.stack([gaps, xp.exp(2 * gaps), xp.astype(gaps == 0, gaps.dtype)], axis=3)


def fit_recovery(
    logits: NDArray[np.floating], labels: NDArray[np.int64], passes: int, seed: int
) -> Recovery:
    """A conditional logit model of the true class, from flagged rows. The first `passes` voters are
    the model's."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    count, voters, classes = logits.shape
    if not count:
        return Recovery.plain(voters)
    rows = np.random.default_rng(seed).permutation(count)[: _MOST_VALUES // logits[0].size + 200]
    logits, labels = logits[rows].astype(np.float64), np.tile(labels[rows], 2)
    spreads = np.maximum(logits.std(axis=2).mean(axis=0), 1e-12)
    # A transferred attack survives the views, and few fitting attacks do.
    unmoved = logits.copy()
    unmoved[:, :passes] = logits[:, :1]
    features = _features(np.concatenate([logits, unmoved]), spreads).transpose(0, 2, 1, 3)
    features, every = features.reshape(-1, voters * 3), np.arange(len(labels))
    # Where there are few rows: any copy is heard most, and the model's own label is doubted.
    usual = np.zeros((voters, 3))
    usual[1:passes, 0], usual[passes:, 0], usual[0, 2] = 1 / passes, 4, -1.5

    def loss(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        likelihoods = log_softmax((features @ weights).reshape(-1, classes), axis=1)
        errors = np.exp(likelihoods)
        errors[every, labels] -= 1
        unusual = weights - usual.ravel()
        gradient = errors.ravel() @ features + 2 * unusual
        return unusual @ unusual - likelihoods[every, labels].sum(), gradient

    found = minimize(loss, usual.ravel(), jac=True, method="L-BFGS-B", tol=1e-7)
    return Recovery(spreads, found.x.reshape(voters, 3))
