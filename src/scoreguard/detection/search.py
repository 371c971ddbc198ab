"""Choosing C and gamma: a coarse grid on few rows, then a fine one around its best on more.

Validation is by source image, so an image and its attacked copies are never on both sides.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from scoreguard.detection import svm
from scoreguard.detection.calibration import HARMLESS_ALLOWANCE
from scoreguard.detection.svm import LANDMARKS, SVM, Floats, Nystroem, Rows, Tuning, fit_fixed, gram

MAX_ROWS = 150_000
"""The SVM is fitted on a sample of this many rows at most; more add time and nothing else."""
_COARSE_ROWS = 2000
_FINE_ROWS = 20_000
_FOLDS, _USUAL_RATE, _FEWEST_ALARMS = 3, 0.05, 5
_COSTS = (0.1, 1.0, 10.0, 100.0)
_WIDTHS = (0.05, 0.2, 0.8, 3.2, 12.8)
"""Gamma, in units of one over the features' total variance."""

Quality = Callable[[Rows, Floats], float]
"""How good held-out decision values are; larger is better."""


def accuracy(rows: Rows, decisions: Floats) -> float:
    """The paper's measure, softened near the boundary so that single rows do not decide."""
    signs = np.where(rows.adversarial, 1, -1)
    return float(np.average(np.tanh(8 * signs * decisions), weights=rows.weights))


def low_alarm_recall(rows: Rows, decisions: Floats, fpr: float = _USUAL_RATE) -> float:
    """The detection rate, averaged over false-alarm rates from 0.4 to 2 times `fpr`, or as near to
    that as the clean rows can tell.

    Each threshold also keeps false alarms on harmlessly changed images within their allowance, so
    nothing is gained by mistaking noise for an attack.
    """
    honest, attacked = ~rows.adversarial, rows.adversarial

    def threshold(kind: np.int64) -> Floats:
        values = decisions[honest & (rows.changed == kind)]
        rate = min(max(fpr, _FEWEST_ALARMS / len(values)), _USUAL_RATE)
        rate *= HARMLESS_ALLOWANCE if kind else 1
        return np.quantile(values, 1 - rate * np.linspace(0.4, 2, 9))

    thresholds = list(map(threshold, np.unique(rows.changed[honest])))
    caught = decisions[attacked, None] > np.max(thresholds, axis=0)
    return float(np.average(caught.mean(axis=1), weights=rows.weights[attacked]))


def fit_svm(
    rows: Rows, quality: Quality, tuning: Tuning, extend: Callable[[Rows], Rows] = lambda rows: rows
) -> SVM:
    """Search C and gamma, then fit on all of `extend(rows)`."""
    if tuning.C is not None and tuning.gamma is not None:
        return fit_fixed(rows, tuning.C, tuning.gamma)
    everything, seed = extend(rows), tuning.seed
    # The search uses the solver that the final fit will.
    rough, close = (
        (None, None) if len(everything) <= svm.EXACT_ROWS else (LANDMARKS // 3, LANDMARKS // 2)
    )
    gammas = [width / _variance(rows) for width in _WIDTHS]
    C, gamma = _best(_sample(rows, _COARSE_ROWS, seed), _COSTS, gammas, quality, rough)
    costs, gammas = (C / 4, C, C * 4), [gamma / 2, gamma, gamma * 2]
    return fit_fixed(
        everything, *_best(_sample(rows, _FINE_ROWS, seed), costs, gammas, quality, close)
    )


def quick_quality(rows: Rows, quality: Quality) -> float:
    """Cross-validated quality at one middling C and gamma, for comparing sets of features."""
    C, gamma = middling(rows)
    return quality(rows, held_out(rows, [C], gamma, 160)[0])


def middling(rows: Rows) -> tuple[float, float]:
    """A C and a gamma that are seldom far from the best."""
    return 3.0, 0.3 / _variance(rows)


def in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """One item a core. libsvm and the matrix products release the interpreter's lock."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        if len(items) == 1:
            return [work(items[0])]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            return list(pool.map(work, items))


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _best(
    rows: Rows,
    costs: Sequence[float],
    gammas: Sequence[float],
    quality: Quality,
    landmarks: int | None,
) -> tuple[float, float]:
    decisions = in_parallel(lambda gamma: held_out(rows, costs, gamma, landmarks), gammas)
    table = np.array([[quality(rows, row) for row in each] for each in decisions])
    gamma, cost = divmod(int(np.argmax(table)), len(costs))
    return costs[cost], gammas[gamma]


def held_out(rows: Rows, costs: Sequence[float], gamma: float, landmarks: int | None) -> Floats:
    """Each row's decision value from the folds that did not see it, for each cost."""
    decisions = np.zeros((len(costs), len(rows)))
    for fitting, held in _folds(rows):
        train = rows[fitting]
        if landmarks:
            solver = Nystroem(train, gamma, landmarks)
            fitted = [solver.fit(C) for C in costs]
            shared = gram(rows.features[held], fitted[0].centres, gamma)
            decisions[:, held] = [shared @ each.weights + each.bias for each in fitted]
            continue
        decisions[:, held] = _exactly(train, rows.features[held], costs, gamma)
    return decisions


def _exactly(train: Rows, unseen: Floats, costs: Sequence[float], gamma: float) -> list[Floats]:
    from sklearn.svm import SVC

    within, across = (
        gram(features, train.features, gamma) for features in (train.features, unseen)
    )
    solvers = [SVC(C=C, kernel="precomputed", tol=1e-2, cache_size=8) for C in costs]
    return [
        solver.fit(within, train.adversarial, train.weights).decision_function(across)
        for solver in solvers
    ]


def _folds(rows: Rows) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    from sklearn.model_selection import PredefinedSplit

    sources, positions = np.unique(rows.sources, return_inverse=True)
    folds = PredefinedSplit(np.random.default_rng(0).permutation(len(sources))[positions] % _FOLDS)
    return [fold for fold in folds.split() if len(np.unique(rows.adversarial[fold[0]])) == 2]


def _sample(rows: Rows, count: int, seed: int) -> Rows:
    """At most `count` rows, taken so that a rare class stays in, with the same class balance."""
    if len(rows) <= count:
        return rows
    rng = np.random.default_rng(seed)
    chosen = np.sort(
        rng.choice(len(rows), count, replace=False, p=rows.weights / rows.weights.sum())
    )
    sample = rows[chosen]
    weights = sample.weights.copy()
    for side in (True, False):
        wanted = rows.weights[rows.adversarial == side].sum() * count / rows.weights.sum()
        weights[sample.adversarial == side] *= wanted / weights[sample.adversarial == side].sum()
    return replace(sample, weights=weights)


def _variance(rows: Rows) -> float:
    return max(float(rows.features.var(axis=0).sum()), 1e-12)
