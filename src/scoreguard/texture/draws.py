"""Seeded random choices, made for each image of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor


class Draws:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed % 2**63)

    def below(self, limit: int, count: int = 1) -> Tensor:
        return torch.randint(limit, (count,), generator=self._generator)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def between(self, images: Tensor, low: float, high: float) -> Tensor:
        """One number for each image, shaped to broadcast over it."""
        return low + (high - low) * torch.rand(len(images), 1, 1, 1, generator=self._generator)

    def levels(self, images: Tensor, low: float | Tensor, high: float) -> Tensor:
        """From `low` to `high` 8-bit levels, evenly in the logarithm, on the [0, 1] scale."""
        return low * (high / low) ** self.between(images, 0, 1) / 255

    def noise(self, images: Tensor) -> Tensor:
        return torch.randn(images.shape, generator=self._generator)

    def some(self, share: float, images: Tensor, change: Callable[[Tensor], Tensor]) -> None:
        """Change about `share` of the images, in place."""
        rows = (self.between(images, 0, 1).flatten() < share).nonzero()[:, 0]
        if len(rows):
            images[rows] = change(images[rows])

    def crops(self, images: Tensor, count: int, side: int) -> Tensor:
        """Squares from anywhere in any of the images."""
        windows = images.unfold(2, side, 1).unfold(3, side, 1)
        rows, tops, lefts = (self.below(windows.shape[axis], count) for axis in (0, 2, 3))
        return windows[rows, :, tops, lefts].contiguous()
