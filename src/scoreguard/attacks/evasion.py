"""The audit's attacks, which try to be misclassified and unflagged at once.

Each goes on from `search.best`, and tries only 8-bit images.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from scoreguard.attacks.base import Attack, FixedBudgetAttack
from scoreguard.attacks.geometry import box, each, length, round_within_ball, round_within_box, unit
from scoreguard.attacks.opponent import Opponent
from scoreguard.attacks.target import Search, Target


@dataclass(frozen=True, kw_only=True)
class _Knowing(Attack):
    opponent: Opponent = field(repr=False)
    steps: int

    @property
    def batch_places(self) -> int:
        return self.opponent.detector.passes


@dataclass(frozen=True, kw_only=True)
class _Evasion(_Knowing, FixedBudgetAttack):
    order = math.inf


class Descent(_Evasion):
    """Signed steps with momentum, the first `pace` times epsilon long. Keeps each image's best."""

    pace = 0.15

    @abstractmethod
    def direction(self, images: Tensor, search: Search, share: float) -> tuple[Tensor, Tensor]:
        """How far each image is from its aim, and where to move. `share` of the steps are done."""

    def start(self, target: Target, search: Search) -> Search:
        active, latent, best = search, search.best, search.best.clone()
        momentum, least = torch.zeros_like(best), torch.full_like(length(best), torch.inf)
        rows = torch.arange(len(best), device=best.device)
        for step in range(self.steps):
            images = round_within_box(latent, active.originals, self.epsilon)
            shortfall, move = self.direction(images, active, step / self.steps)
            better = shortfall < least[rows]
            best[rows[better]], least[rows[better]] = images[better], shortfall[better]
            momentum = 0.6 * momentum + unit(move)
            size = self.pace * self.epsilon * (0.55 + 0.45 * math.cos(math.pi * step / self.steps))
            latent = (latent + size * momentum.sign()).clamp(*box(active.originals, self.epsilon))
            if not (is_open := shortfall > 0).any():
                break
            active = active.select(is_open)
            rows, latent, momentum = rows[is_open], latent[is_open], momentum[is_open]
        return search.finished(best, self.steps)


class LogitMatching(Descent):
    """Copy the logits of a clean image of another class, in every view.

    Tramer, Carlini, Brendel and Madry, "On Adaptive Attacks to Adversarial Example Defenses", 2020.
    """

    name, pace = "logit_matching", 0.5

    def direction(self, images: Tensor, search: Search, share: float) -> tuple[Tensor, Tensor]:
        opponent, labels = self.opponent, search.labels
        seen, move = opponent.descent(images, lambda z: opponent.decoy_distance(z, labels))
        return opponent.shortfall(seen, labels), move


class Selective(Descent):
    """Work on whichever is unmet: first the wrong label, then the detector's score.

    Bryniarski et al., "Evading Adversarial Example Detection Defenses with Orthogonal Projected
    Gradient Descent", 2021.
    """

    name = "selective"

    def direction(self, images: Tensor, search: Search, share: float) -> tuple[Tensor, Tensor]:
        opponent, labels = self.opponent, search.labels
        seen, move = opponent.descent(images, lambda z: opponent.unmet(z, labels))
        return opponent.shortfall(seen, labels), move


class Orthogonal(Descent):
    """As `Selective`, but at right angles to the other goal's gradient, so as not to undo it."""

    name = "orthogonal"

    def direction(self, images: Tensor, search: Search, share: float) -> tuple[Tensor, Tensor]:
        target, labels = self.opponent.target, search.labels
        seen, hiding = self.opponent.descent(images, self.opponent.score)
        _, misleading = target.ascent(images, labels)
        misled = each(target.misled(seen.logits[:, 0], labels))
        wanted, other = hiding.where(misled, misleading), unit(misleading.where(misled, hiding))
        move = wanted - other * each((wanted * other).flatten(1).sum(dim=1))
        return self.opponent.shortfall(seen, labels), move


class RandomSearch(_Evasion):
    """Repaint one random square at a time and keep what helps, without any gradient.

    After Andriushchenko et al., "Square Attack", 2020. Started where the gradient attacks gave up,
    it shows whether they were misled by their gradients.
    """

    name = "random_search"

    def start(self, target: Target, search: Search) -> Search:
        generator, opponent = torch.Generator().manual_seed(self.seed), self.opponent
        count, channels, height, width = search.originals.shape
        best, least = search.best, opponent.shortfall(opponent.observe(search.best), search.labels)
        for step in range(self.steps):
            side = max(1, round(min(height, width) * 0.25 * (1 - step / self.steps)))
            top, left = (
                int(torch.randint(n - side + 1, (), generator=generator)) for n in (height, width)
            )
            signs = 2 * torch.randint(2, (count, channels, 1, 1), generator=generator).to(best) - 1
            trial = best.clone()
            trial[..., top : top + side, left : left + side] += 2 * self.epsilon * signs
            trial = round_within_box(trial, search.originals, self.epsilon)
            shortfall = opponent.shortfall(opponent.observe(trial), search.labels)
            best, least = trial.where(each(shortfall < least), best), least.minimum(shortfall)
        return search.finished(best, self.steps)


class Shrink(_Knowing):
    """Bring evading images as close to their originals in L2 as they stay evading, as DDN does."""

    name = "shrink"

    def start(self, target: Target, search: Search) -> Search:
        originals, labels, opponent = search.originals, search.labels, self.opponent
        best, change = search.best, search.best - originals
        radius, momentum = 0.8 * length(change), torch.zeros_like(change)
        for step in range(self.steps):
            annealing = (1 + math.cos(math.pi * step / self.steps)) / 2
            images = round_within_ball(originals + each(radius) * unit(change), originals, radius)
            seen, move = opponent.descent(images, lambda z: opponent.unmet(z, labels))
            evades = opponent.shortfall(seen, labels) == 0
            closer = evades & (length(images - originals) < length(best - originals))
            best = images.where(each(closer), best)
            momentum = 0.6 * momentum + 0.4 * unit(move)
            change = unit(change) + (0.04 + 0.25 * annealing) * momentum
            radius = radius * torch.where(evades, 0.97 - 0.12 * annealing, 1.005)
            radius = radius.minimum(length(best - originals))
        return search.finished(best, self.steps)
