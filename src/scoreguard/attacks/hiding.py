"""A transferred attack by someone who knows of the texture gate, and has trained their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from scoreguard.attacks.geometry import box, each, round_within_box, unit
from scoreguard.attacks.momentum import Momentum
from scoreguard.attacks.target import Search, Target
from scoreguard.models.runner import Forward, gradient_of

_QUIET = -3.0
"""Log-odds at which a texture network adds next to no evidence."""


@dataclass(frozen=True, kw_only=True)
class HiddenTransfer(Momentum):
    """`imitated` finds the perturbation. The last image that `texture` lets pass is sent."""

    imitated: Momentum = field(repr=False)
    texture: Forward | None = field(repr=False)

    name = "hidden_transfer"

    def source(self, target: Target) -> Callable[[Tensor], Tensor]:
        return self.imitated.source(target)

    def start(self, target: Target, search: Search) -> Search:
        if self.texture is None:
            return super().start(target, search)
        latent = best = originals = search.originals
        source, (low, high) = self.source(target), box(originals, self.epsilon)
        limit = self.texture(originals).clamp_min(_QUIET)
        velocity, weight = torch.zeros_like(originals), torch.full_like(limit, 0.5)
        for step in range(self.steps):
            images = round_within_box(latent, originals, self.epsilon)
            odds, louder = gradient_of(self.texture, images, lambda odds: odds)
            best = images.where(each(odds <= limit), best)
            weight = (weight * torch.where(odds <= limit, 0.8, 1.3)).clamp(0.05, 20)
            velocity = 0.8 * velocity + 0.2 * unit(self.ascent(source, target, search, images))
            move = unit(velocity) - each(weight) * unit(louder)
            size = 0.2 * self.epsilon * (0.6 + 0.4 * math.cos(math.pi * step / self.steps))
            latent = (latent + size * move.sign()).clamp_(low, high)
        return search.finished(best, 0)
