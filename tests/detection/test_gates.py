"""Gates on simulated scores, where the right answer is known."""

import material
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from scipy import stats

import scoreguard
from scoreguard.detection.gates import Gate, doubt, joined
from scoreguard.detection.methods import METHODS
from scoreguard.detection.splits import split_table
from scoreguard.detection.svm import Tuning
from scoreguard.detection.validation import validated_gates
from scoreguard.scores.pairing import combine
from scoreguard.scores.table import ScoreTable

NETWORKS = {"texture": {"weight": np.arange(3, dtype=np.float32)}}
COUNT = 1600


def honest(count, seed):
    return np.random.default_rng(seed).normal(-5, 1.5, count).astype(np.float32)


def table_with(shift):
    """The texture of an attacked row stands `shift` above that of a clean one."""
    table = split_table(combine(*material.scores(COUNT)), 0.05, 0, test=False)
    column = honest(len(table), 0) + np.float32(shift) * table.is_attacked
    provenance = structs.replace(table.provenance, gates={"texture": "digest"})
    return ScoreTable(**vars(table) | {"gates": {"texture": column}, "provenance": provenance})


@pytest.fixture(scope="module")
def gated():
    return scoreguard.Detector.from_table(table_with(9), "views", 0.05, Tuning(), NETWORKS)


def test_evidence_is_minus_the_logarithm_of_a_logistic_tail():
    scores = np.array([-1e4, -3, 0, 2, 40, 1e4])
    expected = -stats.logistic.logsf(scores, 2, 0.5)
    np.testing.assert_allclose(Gate(2, 0.5).evidence(scores), expected)


@given(st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=3))
def test_no_gate_can_talk_another_round(values):
    gates = {"scores": Gate(0, 1), "texture": Gate(-2, 1), "copy": Gate(1, 2, veto=2.5)}
    scores = dict(zip(gates, np.array(values)[:, None], strict=True))
    assert all(joined(gates, scores) >= gate.evidence(scores[k]) for k, gate in gates.items())
    assert joined(gates, scores) >= 2.5 + gates["copy"].evidence(scores["copy"]) - 1e-6


def test_doubt_is_the_lead_of_the_best_other_class():
    copy = np.array([[3.0, 1, 0], [3, 1, 0], [3, np.nan, 0]])
    np.testing.assert_array_equal(doubt(copy, np.array([0, 2, 0])), [-2, 3, np.nan])


@pytest.mark.parametrize("fpr", [0.01, 0.05, 0.2])
def test_joined_gates_hold_the_false_alarm_rate(gated, fpr):
    def alarms(seed):
        logits, column = material.scores(2000, seed)[0][:, None], honest(2000, seed)
        renewed = gated.calibrated_on(logits[:499], {"texture": column[:499]}, fpr)
        return renewed.judge(logits[499:], {"texture": column[499:]}).flagged.mean()

    assert np.mean([alarms(seed) for seed in range(1, 41)]) == pytest.approx(fpr, rel=0.2)


def test_either_gate_alone_can_flag(gated):
    clean, attacked = (logits[:, None] for logits in material.scores(500, seed=1))
    assert gated.judge(clean, {"texture": honest(500, 1) + 12}).flagged.mean() > 0.95
    assert gated.judge(attacked, {"texture": honest(500, 1)}).flagged.mean() > 0.8


@pytest.mark.parametrize(("fpr", "scale"), [(0.05, 1), (0.01, 1), (0.001, 1.8), (0.0001, 1.8)])
def test_a_sure_network_counts_for_less_at_a_low_rate(fpr, scale):
    table, tuning = table_with(9), Tuning(C=1, gamma=0.05, fpr=fpr, keeps_gates=True)
    assert validated_gates(table, METHODS["views"], tuning, NETWORKS)["texture"].scale == scale


def test_a_gate_that_misleads_is_left_out():
    table = table_with(-3)
    table.gates["texture"][:] += 8
    detector = scoreguard.Detector.from_table(table, "views", 0.05, Tuning(), NETWORKS)
    assert not detector.gates
    assert not detector.provenance.gates
    kept = scoreguard.Detector.from_table(table, "views", 0.05, Tuning(keeps_gates=True), NETWORKS)
    assert list(kept.gates) == ["scores", "texture"]


def test_a_gate_without_a_score_flags(gated):
    verdicts = gated.judge(material.scores(1)[0][:, None], {"texture": np.array([np.nan])})
    assert (verdicts.flagged[0], verdicts.label[0]) == (True, -1)


def test_scores_without_images_are_judged_at_the_same_rate_with_a_notice(gated, capsys):
    assert gated.check(material.scores(4000, seed=2)[0]).flagged.mean() == pytest.approx(
        0.05, abs=0.025
    )
    assert "texture gate needs the images" in capsys.readouterr().err


def test_the_detector_and_its_table_come_back_whole(gated, tmp_path):
    gated.save(tmp_path / "detector")
    (table := table_with(9)).write(tmp_path / "scores.parquet")
    loaded = scoreguard.load(tmp_path / "detector")
    np.testing.assert_array_equal(loaded.networks["texture"]["weight"], [0, 1, 2])
    expected = gated.suspicion(table.logits, table.gates)
    np.testing.assert_allclose(loaded.check(tmp_path / "scores.parquet").score, expected, atol=1e-4)


def opinions(classes, seed):
    """The logits of a copy that mostly names these classes."""
    noise = np.random.default_rng(seed).normal(0, 1, (len(classes), 10))
    return (noise + 3.5 * np.eye(10)[classes]).astype(np.float32)


def with_copy():
    """The copy sees through an attack, to the next class, which is the true one."""
    table = table_with(9)
    labels = (table.logits[:, 0].argmax(axis=1) + table.is_attacked) % 10
    copy = opinions(labels, 0)
    provenance = structs.replace(table.provenance, gates={"texture": "digest", "copy": "other"})
    changes = {"gates": {**table.gates, "copy": copy}, "provenance": provenance, "label": labels}
    table = ScoreTable(**vars(table) | changes)
    networks = NETWORKS | {"copy": {}}
    return table, scoreguard.Detector.from_table(table, "views", 0.05, Tuning(), networks)


@pytest.fixture(scope="module")
def hardened():
    return with_copy()[1]


@pytest.mark.parametrize("fpr", [0.01, 0.05])
def test_a_copy_holds_the_false_alarm_rate_over_many_splits(hardened, fpr):
    def alarms(seed):
        logits = material.scores(2000, seed)[0][:, None]
        columns = {"texture": honest(2000, seed), "copy": opinions(logits[:, 0].argmax(1), seed)}
        first, rest = ({k: v[s] for k, v in columns.items()} for s in np.s_[:499, 499:])
        return hardened.calibrated_on(logits[:499], first, fpr).judge(logits[499:], rest).flagged

    assert np.mean([alarms(seed) for seed in range(1, 41)]) == pytest.approx(fpr, rel=0.2)


def test_the_copy_flags_whatever_the_other_gates_say_and_gives_the_label_back(hardened):
    logits = material.scores(1000, seed=1)[0][:, None]
    truth, quiet = (logits[:, 0].argmax(axis=1) + 1) % 10, np.full(1000, -50.0)
    verdicts = hardened.judge(logits, {"texture": quiet, "copy": opinions(truth, 1)})
    flagged = verdicts.flagged
    assert 0.97 < flagged.mean() < 1
    # The copy alone would name 96%. The model's second class has a say, and here knows nothing.
    assert (verdicts.recovered_label == truth)[flagged].mean() > 0.87
    np.testing.assert_array_equal(verdicts.recovered_label[~flagged], verdicts.label[~flagged])


def test_the_texture_still_catches_what_the_copy_believes(gated, hardened):
    logits, texture = material.scores(2000, seed=1)[0][:, None], honest(2000, 1) + 9
    columns = {"texture": texture, "copy": opinions(logits[:, 0].argmax(axis=1), 1)}
    without, beside = (each.judge(logits, columns).flagged.mean() for each in (gated, hardened))
    assert beside > without - 0.03 > 0.9


def test_a_copy_that_would_cost_detection_is_left_out(gated):
    table, _ = with_copy()
    copy = table.gates["copy"]
    copy[:] = opinions(table.logits[:, 0].argmax(axis=1), 0)
    # It doubts a thirtieth of the honest images, by more than any other gate could make up for.
    doubted = table.is_clean & (np.arange(len(table)) % 30 == 0)
    copy[doubted] = 1000 * np.roll(copy[doubted], 1, axis=1)
    networks = NETWORKS | {"copy": {}}
    detector = scoreguard.Detector.from_table(table, "views", 0.05, Tuning(), networks)
    assert list(detector.provenance.gates) == ["texture"]
    np.testing.assert_array_equal(detector.calibration, gated.calibration)


def test_a_copys_logits_come_back_from_the_table(tmp_path):
    table, detector = with_copy()
    table.write(tmp_path / "scores.parquet")
    detector.save(tmp_path / "detector")
    found = scoreguard.load(tmp_path / "detector").check(tmp_path / "scores.parquet")
    expected = detector.judge(table.logits, table.gates)
    np.testing.assert_allclose(found.score, expected.score, atol=1e-4)
    np.testing.assert_array_equal(found.recovered_label, expected.recovered_label)
