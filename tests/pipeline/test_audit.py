import json

import material
import numpy as np
import pytest
import torch

import scoreguard
from scoreguard.pipeline.evasion import adaptive
from scoreguard.pipeline.evasion.opponent import Opponent
from scoreguard.pipeline.shards import view_logits

IMAGES, LABELS = (part[600:] for part in material.digits())


@pytest.fixture(scope="module")
def opponent(guard):
    return Opponent.of(guard, view_logits(guard.runner, guard.views, IMAGES))


def test_the_curves_are_sane(guard, tmp_path):
    epsilons = [8 / 255, 32 / 255, 96 / 255]
    result = scoreguard.audit(
        guard, IMAGES[:150], LABELS[:150], epsilons=epsilons, limit=20, out=tmp_path
    )
    assert result == json.loads((tmp_path / "audit.json").read_text())
    order = ["unaware", "own_detector", "full_knowledge", "undefended"]
    rates = np.array([[b["attackers"][name]["rate"] for name in order] for b in result["budgets"]])
    assert [budget["evasion_rate"] for budget in result["budgets"]] == rates[:, 2].tolist()
    assert (np.diff(rates, axis=0) >= 0).all()
    assert (np.diff(rates, axis=1) >= 0).all()
    assert rates[0, 2] < 0.3
    assert rates[-1, 2] >= 0.95
    assert rates[-1, 0] < 0.5


def test_the_attackers_score_is_the_real_one(guard, opponent, mixed):
    scores = opponent.detector.decide(opponent.logits(torch.tensor(mixed)))
    np.testing.assert_allclose(scores, guard.check(mixed).score, atol=1e-2)


@pytest.mark.parametrize(
    "direction", [adaptive.logit_matching, adaptive.selective, adaptive.orthogonal]
)
def test_each_attack_evades_the_real_check_within_its_budget(guard, opponent, direction):
    images, labels, epsilon = torch.tensor(IMAGES[:16]), torch.tensor(LABELS[:16]), 80 / 255
    found = adaptive.follow(
        direction, opponent, adaptive.Victims(images, labels, epsilon), images, 60, 0.2
    )
    verdicts = guard.check(found)
    assert (found - images).abs().max() <= epsilon + 1e-6
    assert (~verdicts.flagged & (verdicts.label != LABELS[:16])).mean() > 0.4


def test_the_gradient_free_search_makes_progress(opponent):
    images, labels = torch.tensor(IMAGES[:16]), torch.tensor(LABELS[:16])
    found = adaptive.random_search(opponent, adaptive.Victims(images, labels, 0.4), images, 100, 0)
    before, after = (opponent.shortfall(opponent.logits(x), labels) for x in (images, found))
    assert (after <= before + 1e-4).all()
    assert after.mean() < 0.7 * before.mean()
