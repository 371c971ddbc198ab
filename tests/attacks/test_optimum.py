"""On a linear model of two classes, the best perturbation is known in closed form."""

import pytest
import torch

from scoreguard import attacks


@pytest.fixture(scope="module")
def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2)).requires_grad_(False)
    model[1].bias.copy_(-model[1].weight.sum(dim=1) / 2)
    images = 0.35 + 0.3 * torch.rand(24, 1, 8, 8)
    return model, images, model[1].weight[0] - model[1].weight[1]


def lead(model, images, labels):
    logits = model(images)
    return (logits[:, 0] - logits[:, 1]) * (1 - 2 * labels)


@pytest.mark.parametrize(
    ("attack", "tolerance"),
    [
        (attacks.FGSM(epsilon=0.02, quantize=False), 1e-3),
        (attacks.PGD(epsilon=0.02, quantize=False), 1e-3),
        (attacks.BIM(epsilon=0.2, quantize=False), 1e-3),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_fixed_budget_lowers_the_lead_by_the_dual_norm(problem, attack, tolerance):
    model, images, normal = problem
    labels = model(images).argmax(dim=1)
    result = attack(model, images)
    drop = lead(model, images, labels) - lead(model, result.images, labels)
    best = attack.epsilon * normal.norm(2 if attack.order == 2 else 1)
    assert drop.numpy() == pytest.approx(float(best), rel=tolerance)
    assert result.norm.max() <= attack.epsilon * 1.0001


@pytest.mark.parametrize(
    ("attack", "tolerance"),
    [
        (attacks.CarliniWagner(quantize=False), 0.03),
        (attacks.CarliniWagner(confidence=0.1, quantize=False), 0.03),
        (attacks.DDN(quantize=False), 0.01),
        (attacks.Boundary(steps=3000, quantize=False), 0.03),
        (attacks.HopSkipJump(quantize=False), 0.03),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_minimising_attack_finds_the_distance_to_the_plane(problem, attack, tolerance):
    model, images, normal = problem
    gap = lead(model, images, model(images).argmax(dim=1)) + getattr(attack, "confidence", 0)
    result = attack(model, images)
    ratio = result.norm / (gap / normal.norm())
    assert result.success.all()
    assert ratio.min() > 0.999
    assert ratio.median() < 1 + tolerance
