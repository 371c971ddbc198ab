"""The RBF support vector machine: its decision function, and two ways to fit it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from scoreguard.errors import InputError
from scoreguard.scores.kinds import Array

Floats = NDArray[np.floating[Any]]

EXACT_ROWS = 4000
"""Up to here libsvm solves the SVM itself. Its time grows with the square of the rows."""
LANDMARKS = 768
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class SVM:
    """sum_i weights[i] * exp(-gamma * |x - centres[i]|^2) + bias; positive means adversarial."""

    centres: Array
    weights: Array
    bias: float
    gamma: float
    C: float

    def __call__(self, features: Array) -> Array:
        return kernel(features, self.centres, self.gamma) @ self.weights + self.bias


@dataclass(frozen=True)
class Tuning:
    seed: int = 0
    C: float | None = None
    gamma: float | None = None
    fpr: float = 0.05
    for_accuracy: bool = False
    """Aim at accuracy, as the paper measures it, and not at few false alarms."""
    keeps_gates: bool = False
    """Keep the networks' gates whatever validation says of them."""
    passes_on: float | None = None
    """The share of clean images that get more than the first view. By default it is validated."""

    def __post_init__(self) -> None:
        if (self.C is None) != (self.gamma is None):
            raise InputError("give both C and gamma, or neither")


@dataclass(frozen=True)
class Rows:
    """Training rows. Those with one `source` came from one image, and are never split up."""

    features: Floats
    adversarial: NDArray[np.bool_]
    weights: Floats
    sources: NDArray[np.int64]
    changed: NDArray[np.int64]
    """Zero, or a number for each kind of harmless change."""

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Any) -> Rows:
        return Rows(*(values[rows] for values in vars(self).values()))


def kernel(features: Array, centres: Array, gamma: float) -> Array:
    """exp(-gamma * squared distance), with the whole exponent from one matrix product."""
    xp = array_namespace(features, centres)
    own = xp.sum(features * features, axis=1, keepdims=True)
    theirs = xp.sum(centres * centres, axis=1, keepdims=True)
    left = xp.concat([features, own, xp.ones_like(own)], axis=1)
    right = xp.concat([2 * centres, -xp.ones_like(theirs), -theirs], axis=1)
    return xp.exp(left @ (gamma * right).T)


def gram(features: Floats, centres: Floats, gamma: float) -> Floats:
    """`kernel` in blocks, so that it needs no more memory than its result."""
    result = np.empty((len(features), len(centres)))
    for block in _blocks(len(features)):
        result[block] = kernel(features[block], centres, gamma)
    return result


def _blocks(rows: int) -> list[slice]:
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, rows, _BLOCK_ROWS)]


def fit_fixed(rows: Rows, C: float, gamma: float) -> SVM:
    from sklearn.svm import SVC

    if len(rows) > EXACT_ROWS:
        return Nystroem(rows, gamma).fit(C)
    solved = SVC(C=C, gamma=gamma, cache_size=32).fit(rows.features, rows.adversarial, rows.weights)
    return SVM(solved.support_vectors_, solved.dual_coef_[0], float(solved.intercept_[0]), gamma, C)


class Nystroem:
    """The SVM with its centres limited to a sample of the rows, at a cost linear in the rows.

    The loss is the squared hinge, which Newton's method solves in a few steps (Keerthi, Chapelle
    and DeCoste, 2006). The kernel work is done once and shared by every C.
    """

    def __init__(self, rows: Rows, gamma: float, landmarks: int = LANDMARKS) -> None:
        self._rows, self._gamma = rows, gamma
        chosen = np.random.default_rng(0).permutation(len(rows))[:landmarks]
        self._centres = rows.features[chosen].astype(np.float64)
        values, vectors = np.linalg.eigh(kernel(self._centres, self._centres, gamma))
        # Weaker directions are noise in float32, and would blow up the weights.
        kept = values > 1e-7 * values[-1]
        self._whitening = vectors[:, kept] / np.sqrt(values[kept])
        self._design = np.ones((len(rows), kept.sum() + 1), dtype=np.float32)
        centres, whitening = self._centres.astype(np.float32), self._whitening.astype(np.float32)
        for block in _blocks(len(rows)):
            features = rows.features[block].astype(np.float32)
            self._design[block, :-1] = kernel(features, centres, gamma) @ whitening
        self._solution = np.zeros(self._design.shape[1])

    def fit(self, C: float) -> SVM:
        """Starts from the previous C's solution."""
        design, weights = self._design, self._rows.weights
        signs = np.where(self._rows.adversarial, 1.0, -1.0)
        solution = self._solution
        outputs = design @ solution.astype(np.float32)

        def cost(solution: Floats, outputs: Floats) -> float:
            return float(
                solution @ solution / (2 * C) + weights @ np.maximum(0, 1 - signs * outputs) ** 2
            )

        for _ in range(20):
            inside = np.flatnonzero(signs * outputs < 1)
            hessian, descent = np.eye(len(solution)) / (2 * C), -solution / (2 * C)
            for block in np.array_split(inside, 1 + len(inside) // 4096):
                root = np.sqrt(weights[block]).astype(np.float32)
                scaled = design[block] * root[:, None]
                hessian += scaled.T @ scaled
                descent += scaled.T @ (root * (signs[block] - outputs[block])).astype(np.float32)
            move = np.linalg.solve(hessian, descent)
            shift = design @ move.astype(np.float32)
            before = cost(solution, outputs)
            after, size = min(
                (cost(solution + t * move, outputs + t * shift), t) for t in (1, 0.5, 0.2, 0.05, 0)
            )
            solution, outputs = solution + size * move, outputs + size * shift
            if after > before * (1 - 2e-3):
                break
        self._solution = solution
        return SVM(
            self._centres, self._whitening @ solution[:-1], float(solution[-1]), self._gamma, C
        )
