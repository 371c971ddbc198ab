import tracemalloc

import material
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from scoreguard import Detector
from scoreguard.detection.calibration import p_values
from scoreguard.errors import InputError

CLEAN, ATTACKED = material.scores(400, seed=1)


@pytest.mark.parametrize(("method", "fpr"), [("margin", 0.02), ("paper", 0.05), ("views", 0.1)])
def test_the_mean_false_alarm_rate_is_the_one_asked_for(method, fpr):
    rates = [
        Detector.fit(*material.scores(200, seed), method, fpr, seed, C=10, gamma=0.05)
        .check(material.scores(300, 1000 + seed)[0])
        .flagged.mean()
        for seed in range(200)
    ]
    assert np.mean(rates) == pytest.approx(fpr, abs=3 * np.std(rates) / np.sqrt(len(rates)))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(-1, 10))
def test_a_p_value_is_a_rank_in_which_ties_count_as_clean(calibration, score):
    expected = (1 + sum(value >= score for value in calibration)) / (1 + len(calibration))
    assert p_values(np.array([score], float), np.sort(calibration).astype(float)) == expected


@pytest.mark.parametrize(("fpr", "threshold"), [(0.01, -1), (0.05, -5), (0.059, -5), (0.5, -50)])
def test_the_threshold_on_margins_of_1_to_99(fpr, threshold):
    """With 99 clean margins, one below the k-th smallest has the p-value k / 100."""
    detector = Detector.fit(*material.scores(400), "margin")
    margins = np.arange(1.0, 100)[:, None] * np.eye(10)[0] - np.arange(-1, 9).clip(0)
    renewed = detector.calibrate(margins, fpr)
    assert renewed.threshold - detector.rule.threshold == pytest.approx(threshold)
    rows = margins[[-threshold - 1] * 2] - [[0], [1e-6]] * np.eye(10)[0]
    assert renewed.check(rows).flagged.tolist() == [False, True]


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e3, 0), (1, 500), (40, -900)])
def test_views_ignores_the_scale_and_offset_of_the_logits(detector, scale, offset):
    moved = Detector.fit(*(scale * part + offset for part in material.scores(400)))
    np.testing.assert_allclose(
        moved.check(scale * ATTACKED + offset).score, detector.check(ATTACKED).score, atol=0.02
    )


def test_the_number_of_features_does_not_depend_on_the_classes():
    fitted = [Detector.fit(*material.scores(60, classes=count)) for count in (2, 10, 21_000)]
    assert len({detector.rule.centres.shape[1] for detector in fitted}) == 1


def test_one_sigmoid_output_is_two_classes():
    rng = np.random.default_rng(0)
    clean = rng.normal(6, 2, (2, 300)) * rng.choice([-1, 1], (2, 300))
    detector = Detector.fit(expit(clean[0]), expit(rng.normal(0, 0.5, 300)))
    np.testing.assert_array_equal(detector.check(expit(clean[1, :, None])).label, clean[1] > 0)
    assert detector.check(np.array([0.51, 0.999, 0.0])).flagged.tolist()[:2] == [True, False]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_a_row_that_is_not_finite_is_never_clean(detector, value):
    scores = CLEAN[:5].copy()
    scores[2, 3] = value
    verdicts = detector.check(scores)
    assert verdicts.flagged[2]
    assert [error is not None for error in verdicts.error] == [False, False, True, False, False]
    np.testing.assert_allclose(verdicts.score[3:], detector.check(CLEAN[3:5]).score)


def test_scores_far_from_any_that_were_fitted_are_flagged(detector):
    assert detector.check(1000 * CLEAN).flagged.all()


@pytest.mark.parametrize(
    ("scores", "cause"),
    [(softmax(CLEAN, axis=1), "look like probabilities"), (CLEAN[:, :9], "9 classes")],
)
def test_scores_of_another_kind_are_refused(detector, scores, cause):
    with pytest.raises(InputError, match=cause):
        detector.check(scores)


def test_too_few_rows_are_refused_with_the_number_needed(detector):
    with pytest.raises(InputError, match="at least 198 distinct clean images"):
        Detector.fit(*material.scores(100), fpr=0.01)
    with pytest.raises(InputError, match="at least 999 clean"):
        detector.check(CLEAN, fpr=0.001)


def test_calibrating_restores_the_rate_after_a_drift(detector):
    drifted = material.scores(4000, seed=2)[0] + np.random.default_rng(0).normal(0, 1.5, (4000, 10))
    assert detector.check(drifted[2000:]).flagged.mean() > 0.12
    renewed = detector.calibrate(drifted[:2000])
    assert renewed.check(drifted[2000:]).flagged.mean() == pytest.approx(0.05, abs=0.02)


def test_a_million_rows_are_checked_in_bounded_memory(detector):
    scores = np.tile(ATTACKED.astype(np.float32), (2500, 1))
    tracemalloc.start()
    flagged = detector.check(scores).flagged
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * scores.nbytes
    np.testing.assert_array_equal(flagged[-400:], detector.check(ATTACKED).flagged)


def test_scores_need_no_torch(tmp_path):
    code = """
import sys
class Block:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ImportError("torch is blocked")
sys.meta_path.insert(0, Block())
import material, numpy, scoreguard
from scoreguard.cli.main import main
clean, attacked = material.scores(200)
scoreguard.Detector.fit(clean, attacked).save("detector")
print(scoreguard.load("detector").check(attacked).flagged.mean())
numpy.save("clean", clean), numpy.save("attacked", attacked)
assert main("fit --scores clean.npy --adversarial attacked.npy --out run".split()) == 0
assert main("check run/detector.safetensors --scores attacked.npy".split()) == 1
"""
    prefix = f"import sys; sys.path.append({str(material.ROOT / 'tests')!r})"
    assert float(material.python(prefix + code, cwd=tmp_path).split()[0]) > 0.6
