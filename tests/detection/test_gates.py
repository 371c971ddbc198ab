"""Gates on simulated scores, where the right answer is known."""

import material
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from scipy import stats

import scoreguard
from scoreguard.detection.gates import Gate, joined
from scoreguard.detection.splits import split_table
from scoreguard.detection.svm import Tuning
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


@given(st.floats(-1e6, 1e6), st.floats(-1e6, 1e6))
def test_no_gate_can_talk_another_round(first, second):
    gates = {"scores": Gate(0, 1), "texture": Gate(-2, 1)}
    scores = {"scores": np.array([first]), "texture": np.array([second])}
    assert all(joined(gates, scores) >= gate.evidence(scores[k]) for k, gate in gates.items())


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
