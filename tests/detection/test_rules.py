"""The SVM, the stump and the metrics, against scikit-learn and SciPy."""

import material
import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from scoreguard import Detector
from scoreguard.detection import metrics, search
from scoreguard.detection.margin import fit_stump
from scoreguard.detection.svm import Rows, fit_fixed
from scoreguard.detection.table import ScoreTable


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
    detector = Detector.from_table(table, "paper", 0.05, 0, C=C, gamma=gamma)
    reference = SVC(C=C, gamma=gamma).fit(logits[source < 200], adversarial[source < 200])
    new = labelled(200, 1)[0]
    # libsvm stops at a tolerance of 1e-3, so rounding may end it on another step.
    np.testing.assert_allclose(
        detector.scores(new[:, None]), reference.decision_function(new), atol=2e-3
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
    svm = search.fit_svm(rows_of(points[:1000], black[:1000]), search.accuracy, 0)
    assert ((svm(points[1000:]) > 0) == black[1000:]).mean() > 0.9


@pytest.mark.parametrize("seed", range(20))
def test_the_stump_equals_a_gini_tree_of_depth_one(seed):
    rng = np.random.default_rng(seed)
    adversarial = rng.random(200) < 0.4
    margins = rng.normal(adversarial * rng.choice([-2, 2]), 1).astype(np.float32).astype(float)
    weights = rng.uniform(0.5, 2, 200)
    tree = DecisionTreeClassifier(max_depth=1).fit(margins[:, None], adversarial, weights)
    stump = fit_stump(margins, adversarial, weights)
    assert stump.threshold == pytest.approx(tree.tree_.threshold[0])
    np.testing.assert_array_equal(stump(margins[:, None]) > 0, tree.predict(margins[:, None]))


def test_metrics_equal_the_libraries():
    rng = np.random.default_rng(0)
    truth = rng.random(300) < 0.5
    scores = rng.normal(truth).round(1)
    assert metrics.auroc(scores[~truth], scores[truth]) == pytest.approx(
        roc_auc_score(truth, scores)
    )
    assert metrics.accuracy_and_f1(scores > 0.5, truth)[1] == pytest.approx(
        f1_score(~truth, scores <= 0.5)
    )
    interval, rate = (
        binomtest(int(truth.sum()), 300).proportion_ci(method="wilson"),
        metrics.rate(truth),
    )
    assert (rate["low"], rate["high"]) == pytest.approx(interval)


def test_rows_that_share_an_image_do_not_narrow_the_interval():
    hits, sources = np.arange(100) < 80, np.arange(100)
    thrice = metrics.mean_rate([hits] * 3, [sources] * 3)
    assert thrice["low"] == pytest.approx(metrics.rate(hits)["low"])
