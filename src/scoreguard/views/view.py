"""One view, the library's or a user's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scoreguard.errors import InputError, describe
from scoreguard.models.fingerprint import probe_images
from scoreguard.views.library import LIBRARY


@dataclass(frozen=True)
class View:
    name: str
    own: Callable[[Tensor], Any] | None = None
    """A user's function, from float32 tensors in [0, 1] shaped (N, C, H, W) to the same."""

    def __call__(self, images: Tensor) -> Tensor:
        if self.own is None:
            return LIBRARY[self.name](images).clamp(0, 1)
        try:
            viewed = self._of(images)
        except RuntimeError, TypeError:
            if images.is_cpu and not images.requires_grad:
                raise
            viewed = self._of(images.detach().cpu()).to(images)  # It may be written in NumPy.
        # Where it gives no gradient, the audit's attacks pass theirs straight through.
        is_cut = images.requires_grad and not viewed.requires_grad
        return (viewed + (images - images.detach()) if is_cut else viewed).clamp(0, 1)

    def fingerprint(self, shape: tuple[int, int, int]) -> list[float]:
        """What it does to fixed images, in 16 numbers. Part of the detector format."""
        probes = probe_images(shape)[-2:]
        places = np.arange(probes.size, dtype=float).reshape(probes.shape)
        images = torch.tensor(
            probes + np.rint(20 * np.sin(places**2)) / 255, dtype=torch.float32
        ).clamp(0, 1)
        try:
            viewed, again = (self._of(images) for _ in range(2))
        except Exception as error:  # The user's code may raise anything.
            raise InputError(
                f"the view {self.name} fails on a tensor ({describe(error)})"
            ) from error
        if viewed.shape != images.shape or not (viewed - 0.5).abs().max() < 5:
            raise InputError(
                f"the view {self.name} must return images of the same shape, in [0, 1]"
            )
        if not torch.allclose(viewed, again, atol=1e-5):
            raise InputError(f"the view {self.name} is random, so its verdicts would be too")
        change = (viewed.clamp(0, 1) - images).numpy().ravel()
        return [float(change @ np.sin(turn * places.ravel() ** 1.5)) for turn in range(1, 17)]

    def _of(self, images: Tensor) -> Tensor:
        assert self.own is not None
        viewed = self.own(images.clone())
        return (viewed if isinstance(viewed, Tensor) else torch.tensor(np.array(viewed))).to(images)
