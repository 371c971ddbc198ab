import json

import material
import numpy as np
import pytest
import torch

import scoreguard
from scoreguard.attacks import evasion
from scoreguard.attacks.opponent import Opponent

IMAGES, LABELS = (part[600:] for part in material.digits())


@pytest.fixture(scope="module")
def opponent(guard):
    return Opponent.of(guard, guard.observer.pixels(guard.runner, IMAGES))


def test_knowing_the_detector_pays(guard, tmp_path):
    options = {"epsilons": [8 / 255, 96 / 255], "limit": 20, "out": tmp_path}
    result = scoreguard.audit(guard, IMAGES[:300], LABELS[:300], **options)
    assert result == json.loads((tmp_path / "audit.json").read_text())
    small, large = ({k: v["rate"] for k, v in b["attackers"].items()} for b in result["budgets"])
    assert small["undefended"] < 0.3
    assert large["unaware"] < 0.5 < large["own_detector"]
    assert result["budgets"][1]["evasion_rate"] >= 0.95


def test_the_audit_finds_the_closed_form_on_a_linear_model():
    """A budget moves the logit by epsilon times the weights' L1 norm. To evade a margin
    detector, it must carry an image across the boundary and then past the threshold."""
    weights = torch.tensor(np.random.default_rng(0).choice([-1.0, 1], 64)).float()
    levels = np.random.default_rng(1).integers(100, 156, (400, 1, 8, 8))
    images = torch.tensor(levels / 255).float()

    def model(images):
        return ((images.flatten(1) - 0.5) @ weights)[:, None]

    guard = scoreguard.fit(
        model, images[:300], method="margin", fpr=0.4, attacks="ddn", audit=False
    )
    margins, passing = (
        model(images[300:]).abs(),
        guard.detector.rule.threshold - guard.detector.threshold,
    )
    result = scoreguard.audit(
        guard, images[300:], epsilons=[1 / 255, 2 / 255, 4 / 255], attacker_guard=guard
    )
    for budget in result["budgets"]:
        reach, found = 64 * budget["epsilon"], budget["attackers"]
        assert found["undefended"]["rate"] == pytest.approx(
            (margins < reach).numpy().mean(), abs=0.03
        )
        assert budget["evasion_rate"] == pytest.approx(
            (margins < reach - passing).numpy().mean(), abs=0.03
        )
    assert 0.3 < budget["evasion_rate"] < found["undefended"]["rate"] - 0.06


def test_the_attackers_score_is_the_real_one(guard, opponent, mixed):
    scores = opponent.score(opponent.observe(torch.tensor(mixed, device=guard.runner.device))).cpu()
    np.testing.assert_allclose(scores, guard.check(mixed).score, atol=1e-2)


@pytest.mark.parametrize("kind", [evasion.LogitMatching, evasion.Selective, evasion.Orthogonal])
def test_each_attack_evades_the_real_check_within_its_budget(guard, opponent, kind):
    found = kind(epsilon=80 / 255, opponent=opponent, steps=60)(
        guard.classifier, IMAGES[:16], LABELS[:16]
    )
    assert np.abs(found.images - IMAGES[:16]).max() <= 80 / 255 + 1e-6
    assert (~guard.check(found.images).flagged & found.success).mean() > 0.4


def test_the_gradient_free_search_makes_progress(guard, opponent):
    images, labels = (torch.tensor(a[:16], device=guard.runner.device) for a in (IMAGES, LABELS))
    search = evasion.RandomSearch(epsilon=0.4, opponent=opponent, steps=100)
    found = search(guard.classifier, images, labels).images.to(images)
    before, after = (opponent.shortfall(opponent.observe(x), labels) for x in (images, found))
    assert after.mean() < 0.7 * before.mean()
