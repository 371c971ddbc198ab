"""An adversarial patch, made for one image and one place."""

import math
from dataclasses import dataclass

import torch

from scoreguard.attacks.base import Attack
from scoreguard.attacks.geometry import each, squares
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import Search, Target, log_odds
from scoreguard.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Patch(Attack):
    """Give any colours to a square at a random place, over `area` of the image or `side` pixels.

    Karmon, Zoran and Goldberg, "LaVAN: Localized and Visible Adversarial Noise", 2018, with signed
    steps that shrink. It is not made to survive printing. Its norm counts the changed values.

    >>> result = attacks.Patch(side=6)(model, images[:3])
    >>> bool(result.norm.max() <= 36)
    True
    """

    area: float = 0.05
    side: int | None = None
    steps: int = 40

    name = "patch"
    order = 0

    def require(self, sample: Sample) -> None:
        height, width = sample.images.shape[2:]
        if (side := self._side(height, width)) > min(height, width) or self.area > 1:
            raise InputError(
                f"{self.name}: a patch of {side} x {side} pixels is larger than the image, "
                f"{height} x {width}"
            )

    def start(self, target: Target, search: Search) -> Search:
        originals, (height, width) = search.originals, search.originals.shape[2:]
        side = torch.full_like(search.labels, self._side(height, width))
        inside = squares(target.draws(search, 2), side, height, width)
        images = best = target.uniform(search).where(inside, originals)
        peak = torch.full_like(side, -torch.inf, dtype=torch.float32)
        for step in range(self.steps):
            logits, gradient = target.ascent(images, search.goals, rough=True)
            loss = log_odds(logits, search.goals)
            best, peak = images.where(each(loss > peak), best), peak.maximum(loss)
            size = 0.02 + 0.15 * (1 + math.cos(math.pi * step / self.steps))
            images = (images + size * gradient.sign()).clamp_(0, 1).where(inside, originals)
        return search.finished(best, self.steps)

    def _side(self, height: int, width: int) -> int:
        return self.side or max(1, round(math.sqrt(self.area * height * width)))
