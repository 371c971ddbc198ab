"""The SVM against scikit-learn, and the stump against trying every split."""

import material
import numpy as np
import pytest
from sklearn.svm import SVC

from scoreguard import Detector
from scoreguard.detection import search
from scoreguard.detection.stump import fit_stump
from scoreguard.detection.svm import Rows, Tuning, fit_fixed
from scoreguard.scores.table import ScoreTable


def labelled(count, seed=0):
    return np.concatenate(material.scores(count, seed)), np.repeat([False, True], count)


def rows_of(features, adversarial):
    count = len(features)
    return Rows(
        features, adversarial, np.ones(count), np.arange(count) % (count // 2), np.zeros(count)
    )


@pytest.mark.parametrize(("C", "gamma"), [(1, 0.01), (30, 0.1)])
def test_decision_values_equal_scikit_learn(C, gamma):
    logits, adversarial = labelled(300)
    source = np.arange(600) % 300
    part = np.where(source < 200, "fit", "calibration")
    table = ScoreTable.of(logits[:, None], source, part, np.where(adversarial, "a", "clean"))
    detector = Detector.from_table(table, "paper", 0.05, Tuning(0, C, gamma))
    reference = SVC(C=C, gamma=gamma).fit(logits[source < 200], adversarial[source < 200])
    new = labelled(200, 1)[0]
    # libsvm stops at a tolerance of 1e-3, so rounding may end it on another step.
    np.testing.assert_allclose(
        detector.suspicion(new[:, None], {}), reference.decision_function(new), atol=2e-3
    )


def test_the_bounded_solver_is_as_accurate_as_the_exact_one():
    (logits, adversarial), (new, truth) = labelled(2500), labelled(3000, 1)
    ours = fit_fixed(rows_of(logits, adversarial), 1, 0.02)
    exact = SVC(C=1, gamma=0.02).fit(logits, adversarial)
    assert len(ours.centres) <= 768
    assert ((ours(new) > 0) == truth).mean() > exact.score(new, truth) - 0.005


def test_the_search_finds_a_kernel_narrow_enough_for_a_chequerboard():
    points = np.random.default_rng(0).uniform(0, 4, (1600, 2))
    black = points.astype(int).sum(axis=1) % 2 == 1
    svm = search.fit_svm(rows_of(points[:1000], black[:1000]), search.accuracy, Tuning())
    assert ((svm(points[1000:]) > 0) == black[1000:]).mean() > 0.9


@pytest.mark.parametrize("seed", range(10))
def test_the_stump_is_the_split_with_the_least_gini_impurity(seed):
    rng = np.random.default_rng(seed)
    adversarial, side = rng.random(200) < 0.4, rng.choice([-1, 1])
    margins = rng.normal(2 * side * adversarial, 1)

    def impurity(threshold):
        halves = adversarial[margins <= threshold], adversarial[margins > threshold]
        return sum(len(half) * half.var() for half in halves if len(half))

    stump = fit_stump(rows_of(margins[:, None], adversarial))
    assert impurity(stump.threshold) == pytest.approx(min(map(impurity, margins)))
    assert stump.sign == side
