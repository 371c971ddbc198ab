"""The audit's attacks on one chosen wrong class, which a hardened copy calls for.

The model can be led to any class, and the copy to few. So the copy is attacked first, alone, to
find the classes that are worth the other gates' trouble.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from scoreguard.attacks.evasion import Descent
from scoreguard.attacks.geometry import each, unit
from scoreguard.attacks.target import Search, Target, log_odds, margin
from scoreguard.detection.gates import COPY, doubt
from scoreguard.models.runner import gradient_of
from scoreguard.views import Observed


@dataclass
class _Balanced(Search):
    weight: Tensor
    """Of the copy's gradient, against that of all else."""


class Persuasion(Descent):
    """Bring the hardened copy as near to the target as it will go."""

    name, pace, batch_places = "persuasion", 0.5, 1

    def direction(self, images: Tensor, search: Search, share: float) -> tuple[Tensor, Tensor]:
        copy, targets = self.opponent.observer.networks[COPY], ~search.goals
        logits, gradient = gradient_of(copy, images, lambda z: -doubt(z, targets))
        return self.opponent.floor(logits, targets) + 1e-6, gradient


class Aimed(Descent):
    """Look like a clean image of the target class, and then quiet the gates that still object.

    The copy's gradient gets a weight of its own for each image, which grows while the copy is
    what gives the image away.
    """

    name, pace = "aimed", 0.35

    def start(self, target: Target, search: Search) -> Search:
        weight = torch.ones_like(search.labels, dtype=torch.float32)
        return super().start(target, _Balanced(**vars(search), weight=weight))

    def direction(self, images: Tensor, search: Search, share: float) -> tuple[Tensor, Tensor]:
        assert isinstance(search, _Balanced)
        opponent, targets = self.opponent, ~search.goals

        def others(seen: Observed) -> Tensor:
            if share < 0.4:
                return opponent.decoy_distance(seen, search.goals)
            own = seen.logits[:, 0]
            arrived = opponent.target.misled(own, search.goals)
            return opponent.evidence(seen).where(arrived, -log_odds(own, search.goals))

        if COPY not in opponent.observer.networks:
            seen, move = opponent.descent(images, others)
            return opponent.shortfall(seen, search.labels), move
        seen, move, persuading = opponent.descent(
            images, others, lambda seen: doubt(seen.gates[COPY], targets)
        )
        floor = opponent.floor(seen.gates[COPY], targets)
        is_all_that_is_left = (margin(seen.logits[:, 0], search.goals) > 0) & (
            floor > 0.9 * opponent.score(seen)
        )
        growth = torch.where((floor > opponent.goal) | is_all_that_is_left, 1.25, 0.8)
        search.weight = (search.weight * growth).clamp(0.05, 20)
        move = unit(move) + each(search.weight) * unit(persuading)
        return opponent.shortfall(seen, search.labels), move


class Restart(Aimed):
    """`Aimed` again, from a random point of the budget."""

    name = "restart"

    def start(self, target: Target, search: Search) -> Search:
        noise = self.epsilon * (2 * target.uniform(search) - 1)
        return super().start(target, replace(search, best=(search.originals + noise).clamp(0, 1)))


class ScoreDescent(Descent):
    """Lower the guard's own score of the target, with a penalty while the model names another."""

    name = "score_descent"

    def direction(self, images: Tensor, search: Search, share: float) -> tuple[Tensor, Tensor]:
        opponent = self.opponent

        def loss(seen: Observed) -> Tensor:
            lead = margin(seen.logits[:, 0], search.goals) / opponent.target.runner.usual_spread
            score = opponent.detector.score(*seen, ~search.goals) / opponent.score_scale
            return score + F.softplus(-30 * lead)

        seen, move = opponent.descent(images, loss)
        return opponent.shortfall(seen, search.labels), move
