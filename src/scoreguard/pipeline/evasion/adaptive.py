"""Attacks that try to be misclassified and unflagged at once. Every image tried is 8-bit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from scoreguard.attacks.geometry import each, length, round_within_ball, round_within_box, unit
from scoreguard.attacks.target import log_odds
from scoreguard.pipeline.evasion.opponent import Opponent

Direction = Callable[[Opponent, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From images and labels to their logits under the views, and the direction to move in."""


@dataclass(frozen=True)
class Victims:
    originals: Tensor
    labels: Tensor
    epsilon: float


def logit_matching(opponent: Opponent, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Copy the logits of a clean image of another class, in every view.

    Tramer, Carlini, Brendel and Madry, "On Adaptive Attacks to Adversarial Example Defenses", 2020.
    """
    return _descent(opponent, images, lambda logits: opponent.decoy_distance(logits, labels))


def selective(opponent: Opponent, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Work on whichever is unmet: first the wrong label, then the detector's score.

    Bryniarski et al., "Evading Adversarial Example Detection Defenses with Orthogonal Projected
    Gradient Descent", 2021.
    """

    def loss(logits: Tensor) -> Tensor:
        misled = opponent.target.misled(logits[:, 0], labels)
        return opponent.detector.decide(logits).where(misled, -log_odds(logits[:, 0], labels))

    return _descent(opponent, images, loss)


def orthogonal(opponent: Opponent, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """As `selective`, but at right angles to the other goal's gradient, so as not to undo it."""
    logits, hiding = _descent(opponent, images, opponent.detector.decide)
    _, misleading = opponent.target.ascent(images, labels)
    misled = each(opponent.target.misled(logits[:, 0], labels))
    wanted, other = hiding.where(misled, misleading), unit(misleading.where(misled, hiding))
    return logits, wanted - other * each((wanted * other).flatten(1).sum(dim=1))


def _descent(
    opponent: Opponent, images: Tensor, loss: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits = opponent.logits(images)
        (gradient,) = torch.autograd.grad(loss(logits).sum(), images)
    return logits.detach(), -gradient.nan_to_num(0, 0, 0)


def follow(
    direction: Direction,
    opponent: Opponent,
    victims: Victims,
    start: Tensor,
    steps: int,
    pace: float,
) -> Tensor:
    """Signed steps with momentum, the first `pace` times epsilon long. Keeps each image's best."""
    originals, epsilon = victims.originals, victims.epsilon
    latent, momentum, best = start.clone(), torch.zeros_like(start), start.clone()
    least = torch.full_like(length(start), torch.inf)
    rows = torch.arange(len(start), device=start.device)
    for step in range(steps):
        images = round_within_box(latent[rows], originals[rows], epsilon)
        logits, move = direction(opponent, images, victims.labels[rows])
        shortfall = opponent.shortfall(logits, victims.labels[rows])
        better = shortfall < least[rows]
        best[rows[better]], least[rows[better]] = images[better], shortfall[better]
        momentum[rows] = 0.6 * momentum[rows] + unit(move)
        size = pace * epsilon * (0.55 + 0.45 * math.cos(math.pi * step / steps))
        latent = (
            (latent + size * momentum.sign())
            .clamp(originals - epsilon, originals + epsilon)
            .clamp(0, 1)
        )
        rows = rows[shortfall > 0]
        if not len(rows):
            break
    return best


def random_search(
    opponent: Opponent, victims: Victims, start: Tensor, steps: int, seed: int
) -> Tensor:
    """Repaint one random square at a time and keep what helps, without any gradient.

    After Andriushchenko et al., "Square Attack", 2020. Started where the gradient attacks gave up,
    it shows whether they were misled by their gradients.
    """
    generator = torch.Generator().manual_seed(seed)
    count, channels, height, width = start.shape
    best, least = start, opponent.shortfall(opponent.logits(start), victims.labels)
    for step in range(steps):
        side = max(1, round(min(height, width) * 0.25 * (1 - step / steps)))
        top, left = (
            int(torch.randint(size - side + 1, (), generator=generator)) for size in (height, width)
        )
        signs = 2 * torch.randint(2, (count, channels, 1, 1), generator=generator).to(start) - 1
        trial = best.clone()
        trial[..., top : top + side, left : left + side] += 2 * victims.epsilon * signs
        trial = round_within_box(trial, victims.originals, victims.epsilon)
        shortfall = opponent.shortfall(opponent.logits(trial), victims.labels)
        best, least = trial.where(each(shortfall < least), best), least.minimum(shortfall)
    return best


def shrink(opponent: Opponent, victims: Victims, evading: Tensor, steps: int) -> Tensor:
    """Bring evading images as close to their originals in L2 as they stay evading, as DDN does."""
    originals, labels = victims.originals, victims.labels
    best, change = evading, evading - originals
    radius, momentum = 0.8 * length(change), torch.zeros_like(change)
    for step in range(steps):
        annealing = (1 + math.cos(math.pi * step / steps)) / 2
        images = round_within_ball(originals + each(radius) * unit(change), originals, radius)
        logits, move = selective(opponent, images, labels)
        evades = opponent.shortfall(logits, labels) == 0
        closer = evades & (length(images - originals) < length(best - originals))
        best = images.where(each(closer), best)
        momentum = 0.6 * momentum + 0.4 * unit(move)
        change = unit(change) + (0.04 + 0.25 * annealing) * momentum
        radius = (radius * torch.where(evades, 0.97 - 0.12 * annealing, 1.005)).minimum(
            length(best - originals)
        )
    return best
