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


class Saturating(torch.nn.Module):
    """Scores that level off away from the plane, as label smoothing makes them."""

    def forward(self, logits):
        lead = 2 * torch.nn.functional.softsign(300 * (logits[:, :1] - logits[:, 1:]))
        return torch.cat([lead, -lead], dim=1)


@pytest.mark.parametrize(
    "attack",
    [attacks.CarliniWagner(quantize=False), attacks.DDN(steps=12, quantize=False)],
    ids=lambda attack: attack.name,
)
def test_the_plane_is_found_from_where_the_scores_are_flat(problem, attack):
    model, images, normal = problem
    distance = lead(model, images, model(images).argmax(dim=1)) / normal.norm()
    result = attack(torch.nn.Sequential(model, Saturating()), images)
    assert result.success.all()
    assert (result.norm / distance).median() < 1.1


class Band(torch.nn.Module):
    """Nearly flat at first, then wrong. An image with a marked corner is right again further on."""

    def forward(self, images):
        brightness, marked = images[..., 1:].mean(dim=(1, 2, 3)), images[:, 0, 0, 0] > 0.5
        is_wrong = (brightness > 0.3) & ~(marked & (brightness > 0.5))
        wrong = brightness - 1 + 2 * is_wrong
        return torch.stack([0 * wrong, wrong], dim=1)


def test_tuning_is_not_misled_by_a_step_that_overshoots():
    images = torch.linspace(0.2, 0.29, 100).view(-1, 1, 1, 1).repeat(1, 1, 8, 8)
    images[::3, 0, 0, 0] = 1
    tuned = attacks.tune_epsilon(attacks.FGSM(quantize=False), Band(), images, success=0.5)
    assert tuned(Band(), images).success.float().mean() == pytest.approx(0.5, abs=0.02)
