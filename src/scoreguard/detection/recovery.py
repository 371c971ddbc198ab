"""The best guess at a flagged image's true class: a weighted vote of the views and the copy."""

from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from scoreguard.scores.kinds import Array

Voters = NDArray[np.floating]
_MOST_VALUES = 1_000_000
_JITTER, _MOST_LEAD, _COPY_SHARE = 0.5, 3, 0.8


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
    logits: Voters, labels: NDArray[np.int64], clean: Voters, passes: int, seed: int
) -> Recovery:
    """A conditional logit model of the true class, from flagged rows and from `clean` ones that the
    model gets right. The first `passes` voters are the model's."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    count, voters, classes = logits.shape
    if not count:
        return Recovery.plain(voters)
    rng = np.random.default_rng(seed)
    rows = rng.permutation(count)[: _MOST_VALUES // logits[0].size + 200]
    logits, labels = logits[rows].astype(np.float64), np.tile(labels[rows], 2)
    spreads = np.maximum(logits.std(axis=2).mean(axis=0), 1e-12)
    # A transferred attack survives the views, and few fitting attacks do.
    unmoved = logits.copy()
    unmoved[:, :passes] = logits[:, :1]
    clean = clean[rng.choice(len(clean), len(rows) if len(clean) else 0)]
    pushed = _pushed_over(clean / spreads[:, None], passes, rng) * spreads[:, None]
    logits, labels = np.r_[logits, unmoved, pushed], np.r_[labels, clean[:, 0].argmax(axis=1)]
    features = _features(logits, spreads).transpose(0, 2, 1, 3)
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


def _pushed_over(clean: Voters, passes: int, rng: np.random.Generator) -> Voters:
    """Standardised clean rows as a weak transferred attack leaves them: a near class has passed the
    true one, which stays close behind. An attack on the model itself pushes that one far down."""
    count, voters, classes = clean.shape
    every, truth = np.arange(count), clean[:, 0].argmax(axis=1)
    push = rng.normal(0, _JITTER, (count, classes))
    rivals = clean[:, 0] + push
    rivals[every, truth] = -np.inf
    gap = clean[every, 0, truth] - rivals.max(axis=1) + rng.uniform(0, _MOST_LEAD, count)
    push[every, rivals.argmax(axis=1)] += gap / 2
    push[every, truth] = -gap / 2
    shares = rng.uniform(0.5, 1, (count, voters, 1))
    shares[:, 0] = 1
    shares[:, passes:] *= _COPY_SHARE
    return clean + shares * push[:, None]
