"""What the texture network learns from: crops of clean images, honestly changed or perturbed.

It trusts only what it has been shown, so both sides are varied widely. With perturbations of one
strength, on the images that they were made for, it would learn that strength alone.
"""

import io
import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from scoreguard.attacks.geometry import each, length, rounded, squares
from scoreguard.texture.draws import Draws
from scoreguard.views.library import blur

_FAINTEST, _FAINTEST_IN_JPEG = 2.8, 4.5
"""In levels. A fainter perturbation looks like a camera's noise, and is left to the views."""


@dataclass(frozen=True)
class Examples:
    images: Tensor
    """Clean, as uint8."""
    perturbations: Tensor
    strongest: float
    """The largest root mean square of a perturbation or of noise, in levels."""
    draws: Draws

    def pairs(self, count: int) -> Tensor:
        """Shaped (count, 2, C, side, side): each crop as an honest and as a perturbed image."""
        side = self._side
        # In a small image, too little of a perturbation is left after JPEG to be worth the steps.
        saved = math.ceil(count * (0.45 if self._is_large else 0.05))
        faintest = each(torch.where(torch.arange(count) < saved, _FAINTEST_IN_JPEG, _FAINTEST))
        honest = self._scenes(count, side)
        pairs = torch.stack([honest, honest + self._perturbations(count, side, faintest)], dim=1)
        self._change_honestly(pairs[saved:, 0])
        # Both sides get the same JPEG, so that only the perturbation's remains tell them apart.
        self.draws.some(0.1, pairs[:saved, 0], self._noisy)
        pairs[:saved] = self._jpeg(pairs[:saved].flatten(0, 1), 78).view_as(pairs[:saved])
        return rounded(pairs[self.draws.order(count)])

    @property
    def _side(self) -> int:
        return min(self.perturbations.shape[2], max(8, min(self.images.shape[2:]) * 3 // 4))

    @property
    def _is_large(self) -> bool:
        return min(self.images.shape[2:]) >= 2 * self._side

    def _scenes(self, count: int, side: int) -> Tensor:
        draws = self.draws

        def crops(count: int, side: int) -> Tensor:
            return self._turned(draws.crops(self.images, count, side)) / 255

        scenes = crops(count, side)
        if self._is_large:  # More fine detail than a few hundred photographs hold by themselves.
            draws.some(0.3, scenes, lambda x: F.avg_pool2d(crops(len(x), 2 * side), 2))
            draws.some(0.2, scenes, lambda x: 0.75 * (x + crops(len(x), side)) - 0.25)
        draws.some(0.5, scenes, self._shaded)
        draws.some(0.3, scenes, lambda x: x.mean(1, True).lerp(x, draws.between(x, 0, 1.6)))
        return scenes.clamp_(0, 1)

    def _perturbations(self, count: int, side: int, faintest: Tensor) -> Tensor:
        draws = self.draws
        changes = self._turned(draws.crops(self.perturbations, count, side))
        draws.some(0.5, changes, torch.neg)
        draws.some(0.5, changes, lambda x: x[:, draws.order(x.shape[1])])
        draws.some(0.2, changes, self._blotches)
        draws.some(0.25, changes, blur)
        draws.some(0.3, changes, torch.sign)
        size = each(length(changes)).clamp_min(1e-9) / changes[0].numel() ** 0.5
        changes *= draws.levels(changes, faintest, self.strongest) / size
        draws.some(0.06, changes, self._patches)
        return changes

    def _blotches(self, like: Tensor) -> Tensor:
        """What signed steps on an unknown network have in common: saturated, and locally smooth."""
        field = blur(self.draws.noise(like))
        self.draws.some(0.5, field, lambda x: blur(x, 5))
        return (field + self.draws.between(like, 0, 2) * field.mean(1, True)).sign()

    def _patches(self, changes: Tensor) -> Tensor:
        side = changes.shape[2]
        places = torch.cat([self.draws.between(changes, 0, 1) for _ in range(2)], dim=1).flatten(1)
        sides = (self.draws.between(changes, 0.22, 0.5).flatten() * side).ceil()
        strength = self.draws.levels(changes, 60, 200)
        return changes.sign() * strength * squares(places, sides, side, side)

    def _change_honestly(self, crops: Tensor) -> None:
        draws = self.draws
        draws.some(0.1, crops, lambda x: x.lerp(blur(x), draws.between(x, -1, 1)))
        draws.some(0.08, crops, self._resampled)
        draws.some(0.35, crops, self._noisy)
        draws.some(0.03, crops, self._specked)
        draws.some(0.04, crops, self._banded)
        draws.some(0.22, crops, lambda x: self._jpeg(x, 30))

    def _turned(self, crops: Tensor) -> Tensor:
        for turn in (lambda x: x.flip(3), lambda x: x.flip(2), lambda x: x.mT):
            self.draws.some(0.4, crops, turn)
        return crops

    def _shaded(self, crops: Tensor) -> Tensor:
        contrast, middle = self.draws.between(crops, 0.7, 1.2), self.draws.between(crops, 0.4, 0.6)
        return (crops - 0.5) * contrast + middle

    def _resampled(self, crops: Tensor) -> Tensor:
        side = crops.shape[2]
        small = F.interpolate(
            crops, max(1, side - int(self.draws.below(side // 2 + 1))), mode="area"
        )
        enlarged = F.interpolate(small, side, mode="nearest-exact")
        return enlarged.where(self.draws.between(crops, 0, 1) < 0.5, blur(enlarged))

    def _noisy(self, crops: Tensor) -> Tensor:
        noise = self.draws.noise(crops)
        self.draws.some(0.2, noise, lambda x: x[:, :1].expand_as(x))
        return crops + noise * self.draws.levels(crops, 2, self.strongest)

    def _specked(self, crops: Tensor) -> Tensor:
        """With dead and hot pixels."""
        noise = self.draws.noise(crops)
        return crops.where(noise.abs() < self.draws.between(crops, 2, 3.2), (noise > 0).float())

    def _banded(self, crops: Tensor) -> Tensor:
        """In coarse steps of colour, as from a palette or a codec."""
        grey, step = crops.mean(1, True), self.draws.levels(crops, 2, 10)
        return grey + ((crops - grey) / step).round() * step

    def _jpeg(self, crops: Tensor, worst: int) -> Tensor:
        """A few crops at a time as one tall file, in which each starts on a block's edge."""
        channels, side = crops.shape[1:3]
        padded = F.pad(crops, (0, -side % 16) * 2, "replicate").clamp(0, 1).mul(255).round().byte()
        tiles = padded.permute(0, 2, 3, 1) if channels == 3 else padded
        for part in tiles.split(16):
            tall = part.flatten(0, 1 if channels == 3 else 2).numpy()
            quality, halves = worst + int(self.draws.below(96 - worst)), self.draws.below(4) > 0
            file = io.BytesIO()
            Image.fromarray(tall).save(file, "JPEG", quality=quality, subsampling=2 * int(halves))
            part.copy_(torch.from_numpy(np.array(Image.open(file))).view(part.shape))
        return padded[..., :side, :side] / 255
