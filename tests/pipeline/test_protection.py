import json

import material
import numpy as np
import pytest
import torch

import scoreguard
from scoreguard import attacks, deploy
from scoreguard.errors import InputError
from scoreguard.scores.table import ScoreTable

IMAGES, LABELS = material.digits()
NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
QUICK = {"views": ["median"], "texture": False, "attacks": "ddn:steps=6", "progress": False}


def named():
    return scoreguard.Classifier(material.network(), class_names=NAMES)


@pytest.fixture(scope="module")
def protected(tmp_path_factory):
    out = tmp_path_factory.mktemp("protected")
    return scoreguard.fit(
        named(), IMAGES[:500], LABELS[:500], protect="Eight", out=out, **QUICK
    ), out


def test_only_attacks_out_of_the_class_are_made_and_reported(protected):
    guard, out = protected
    table = ScoreTable.read(out / "scores.parquet")
    assert set(table.label[table.is_attacked]) == {8}
    assert guard.metrics["protected"] == ["eight"]
    assert "attacks out of the class eight" in (out / "report.html").read_text()
    assert guard.metrics["audit"]["images"] <= (table.label[table.part == "test"] == 8).sum()


def test_the_class_needs_no_alarm_and_the_overall_rate_holds(protected):
    guard = scoreguard.load(protected[1] / "detector.safetensors", named())
    into = attacks.DDN(steps=6)(named(), IMAGES[LABELS == 3][:20], targets=8)
    assert into.success.any()
    assert (guard.check(into.images[into.success]).p_value == 1).all()
    assert guard.check([b"no image"]).flagged.all()
    renewed = guard.calibrate(IMAGES[500:], fpr=0.1)
    verdicts = renewed.check(IMAGES[500:])
    assert verdicts.flagged.mean() == pytest.approx(0.1, abs=0.005)
    assert not verdicts.flagged[verdicts.label == 8].any()
    module = deploy.GuardModule(renewed)(torch.tensor(IMAGES[500:600]))
    np.testing.assert_allclose(module.score, verdicts.score[:100], atol=1e-3)
    out_of = attacks.DDN(steps=6)(named(), IMAGES[500:][LABELS[500:] == 8])
    assert guard.check(out_of.images[out_of.success]).flagged.mean() > 0.8


def test_evaluation_and_audit_keep_to_that_direction(protected):
    guard, images, labels = protected[0], IMAGES[500:530], LABELS[500:530]
    eights = int((labels == 8).sum())
    metrics = scoreguard.evaluate(guard, images, labels, attacks="ddn:steps=6")
    assert metrics["protected"] == ["eight"]
    assert 0 < scoreguard.audit(guard, images, labels, epsilons=[0.3], steps=3)["images"] <= eights
    for job in (scoreguard.evaluate, scoreguard.audit):
        with pytest.raises(InputError, match="too few images of a protected class"):
            job(guard, images[labels != 8], labels[labels != 8])


@pytest.mark.parametrize(
    ("protect", "cause"),
    [
        ("ate", "no class 'ate' to protect.*zero, one"),
        ([10], "no class 10 "),
        (-1, "no class -1 "),
        ([1.5], "no class 1.5 "),
        (range(10), "every class is protected"),
        (["8"], "too few images of the protected class eight.* at least 20"),
    ],
)
def test_a_bad_choice_is_refused_before_any_attack(protect, cause):
    def attack(model, images, labels):
        pytest.fail("an attack ran")

    with pytest.raises(InputError, match=cause):
        scoreguard.fit(named(), IMAGES[:60], LABELS[:60], protect=protect, attacks=attack)


def test_with_several_classes_an_attack_may_end_in_another_of_them(run, cli, tmp_path):
    words = "--scores", run / "scores.parquet", "--protect", "three", "--protect", "5"
    assert cli("fit", *words, "--method", "margin", "--out", tmp_path).status == 0
    table = ScoreTable.read(tmp_path / "scores.parquet")
    assert set(table.label[table.is_attacked]) == {3, 5}
    assert json.loads((tmp_path / "metrics.json").read_text())["protected"] == ["three", "five"]
    verdicts = scoreguard.load(tmp_path / "detector.safetensors").check(run / "scores.parquet")
    assert verdicts.flagged[verdicts.label == 5].any()
