"""Perturbations that do not depend on exact pixels, and so carry over to other models."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from scoreguard.attacks.base import FixedBudgetAttack
from scoreguard.attacks.geometry import box, unit
from scoreguard.attacks.target import Search, Target, log_odds
from scoreguard.errors import InputError
from scoreguard.models.runner import Forward, gradient_of

_SMALLEST_SCALE = 0.875


@dataclass(frozen=True, kw_only=True)
class Momentum(FixedBudgetAttack):
    """Signed steps along a running sum of gradients, each taken on a varied copy of the image.

    Momentum is from Dong et al. (2018). `diversity` is the chance that a step shrinks and shifts
    the image (Xie et al., 2019); with `mirror`, half of those are mirrored too. `smoothing` blurs
    the gradient by a Gaussian of that many pixels (Dong et al., 2019).

    >>> attacks.Momentum(epsilon=0.4)(model, images[:3]).success
    array([ True,  True,  True])
    """

    epsilon: float = 8 / 255
    steps: int = 10
    relative_step: float | None = None
    """The step's length as a share of `epsilon`. By default all steps add up to twice that."""
    decay: float = 1.0
    diversity: float = 0.7
    mirror: bool = False
    smoothing: float = 0.0

    name = "momentum"
    order = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.decay <= 1 and 0 <= self.diversity <= 1 and 0 <= self.smoothing <= 100):
            raise InputError(
                f"{self.name}: decay and diversity are from 0 to 1, and smoothing from 0 to 100"
            )

    def source(self, target: Target) -> Callable[[Tensor], Tensor]:
        """The logits whose gradient it follows."""
        return lambda images: target.runner.forward(images, rough=True)

    def start(self, target: Target, search: Search) -> Search:
        images, source = search.originals, self.source(target)
        low, high = box(images, self.epsilon)
        step = self.epsilon * (self.relative_step or 2 / max(self.steps, 2))
        velocity = torch.zeros_like(images)
        for _ in range(self.steps):
            velocity = self.decay * velocity + unit(self.ascent(source, target, search, images), 1)
            images = (images + step * velocity.sign()).clamp_(low, high)
        return search.finished(images, self.steps * self.needs_gradients)

    def ascent(self, source: Forward, target: Target, search: Search, images: Tensor) -> Tensor:
        _, gradient = gradient_of(
            lambda x: source(self._varied(x, target.draws(search, 5))),
            images,
            lambda logits: log_odds(logits, search.goals),
        )
        return self._smoothed(gradient)

    def _varied(self, images: Tensor, draws: Tensor) -> Tensor:
        """Each image shrunk by its own factor, at its own place on black."""
        if not self.diversity:
            return images
        chance, size, side, *place = draws.unbind(dim=1)
        is_varied = chance < self.diversity
        zoom = 1 / (1 - (1 - _SMALLEST_SCALE) * size * is_varied)
        across = zoom.where(~is_varied | (side < 0.5) | (not self.mirror), -zoom)
        left, top = ((zoom - 1) * (2 * share - 1) for share in place)
        matrix = torch.stack([across, 0 * zoom, left, 0 * zoom, zoom, top], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(matrix, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)

    def _smoothed(self, gradient: Tensor) -> Tensor:
        if not self.smoothing:
            return gradient
        reach, channels = math.ceil(3 * self.smoothing), gradient.shape[1]
        offsets = torch.arange(-reach, reach + 1, device=gradient.device)
        row = (-((offsets / self.smoothing) ** 2) / 2).exp().expand(channels, 1, 1, -1)
        for taps in (row, row.mT):
            gradient = F.conv2d(gradient, taps, padding="same", groups=channels)
        return gradient
