import json

import material
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scoreguard
from scoreguard.scores.sides import rare_classes
from scoreguard.scores.table import ScoreTable

IMAGES, LABELS = material.digits()
IS_EIGHT = (LABELS == 8).astype(int)


class Eights(torch.nn.Module):
    """One logit: eights against the other digits."""

    def __init__(self):
        super().__init__()
        self.network = material.network()

    def forward(self, images):
        logits = self.network(images)
        return logits[:, 8:9] - torch.cat([logits[:, :8], logits[:, 9:]], 1).amax(1, keepdim=True)


@pytest.fixture(scope="module")
def rare_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("rare")
    options = {"views": 2, "texture": False, "out": out}
    return scoreguard.fit(Eights(), IMAGES[:700], IS_EIGHT[:700], **options), out


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([900, 100], [1]),
        ([40, 1960], [0]),
        ([600, 400], []),
        ([7, 1], []),
        ([300, 300, 20, 300], [2]),
    ],
)
def test_which_classes_are_rare(counts, expected):
    assert rare_classes(np.repeat(np.arange(len(counts)), counts)) == expected


@given(st.integers(2, 1000), st.integers(40, 5000), st.integers(0, 99))
def test_chance_makes_no_class_rare(classes, images, seed):
    assert not rare_classes(np.random.default_rng(seed).integers(classes, size=images))


def test_budgets_stay_imperceptible(rare_run):
    metrics = rare_run[0].metrics
    assert metrics["rare_classes"] == ["1"]
    for attack in metrics["attacks"].values():
        for settings in (attack["settings"], attack["rare_settings"]):
            scale = 16 if settings["attack"] == "bim" else 1
            assert settings.get("epsilon", 0) / scale <= 8.05 / 255
    assert [round(255 * budget["epsilon"]) for budget in metrics["audit"]["budgets"]] == [2, 4, 8]
    assert 2 * metrics["audit"]["rare_images"] == pytest.approx(metrics["audit"]["images"], abs=1)


def test_the_headline_is_the_mean_of_both_sides_as_the_table_shows_them(rare_run):
    guard, out = rare_run
    table = ScoreTable.read(out / "scores.parquet")
    flagged, measured = (
        guard.detector.check(out / "scores.parquet").flagged,
        table.success & (table.part != "fit"),
    )
    sides = [
        np.mean(
            [
                flagged[rows].mean()
                for name in table.attacks()
                if (rows := measured & (table.attack == name) & (table.label == label)).any()
            ]
        )
        for label in (0, 1)
    ]
    own = json.loads((out / "metrics.json").read_text())["methods"]["views"]
    assert own["sides"]["rare"]["detection_rate"]["rate"] == pytest.approx(sides[1])
    assert own["detection_rate"]["rate"] == pytest.approx(np.mean(sides))
    assert "the rare class 1" in (out / "report.html").read_text()
    assert len(set(zip(table.source, table.part, strict=True))) == 700


def test_fresh_attacks_out_of_the_rare_class_are_caught(rare_run):
    eights = IMAGES[700:][IS_EIGHT[700:] == 1]
    result = scoreguard.attacks.DDN(steps=12)(Eights(), eights, np.ones(len(eights), int))
    assert rare_run[0].check(result.images[result.success]).flagged.mean() > 0.8


def test_a_table_without_labels_shows_its_rare_side(tmp_path):
    rng = np.random.default_rng(0)
    sign = np.where(np.arange(2000) < 100, 1, -1)
    np.save(tmp_path / "clean.npy", sign * rng.normal(8, 1, 2000))
    # Attacks out of the rare class land among the clean scores, and the others do not.
    np.save(
        tmp_path / "attacked.npy",
        np.where(sign > 0, rng.normal(-8, 1, 2000), rng.uniform(0.1, 2, 2000)),
    )
    own = scoreguard.fit_scores(tmp_path / "clean.npy", tmp_path / "attacked.npy")[1]["methods"][
        "views"
    ]
    assert own["sides"]["common"]["detection_rate"]["rate"] > 0.95
    assert own["detection_rate"]["rate"] < 0.65


def test_every_interface_returns_the_one_logit(rare_run):
    guard, expected = rare_run[0], material.logits_of(Eights(), IMAGES[:5])
    module = scoreguard.deploy.GuardModule(guard)
    for logits in (module(torch.tensor(IMAGES[:5])).logits, guard.check(IMAGES[:5]).logits):
        assert logits.shape == (5, 1)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
