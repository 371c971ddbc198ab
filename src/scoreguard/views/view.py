"""One view, the library's or a user's, and running a model under several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.errors import InputError, describe
from scoreguard.images.decode import Pixels
from scoreguard.models.fingerprint import probe_images
from scoreguard.models.runner import Runner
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
        except (RuntimeError, TypeError):
            if not images.requires_grad:
                raise
            viewed = self._of(images.detach())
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


def logits_under(
    views: Sequence[View], model: Callable[[Tensor], Tensor], images: Tensor
) -> Tensor:
    """Logits shaped (N, 1 + views, classes), from one batch of the images and all their views."""
    logits = model(torch.stack([images, *(view(images) for view in views)], dim=1).flatten(0, 1))
    return logits.reshape(-1, 1 + len(views), logits.shape[-1])


def view_logits(runner: Runner, views: Sequence[View], pixels: Pixels) -> NDArray[np.float32]:
    """`logits_under` for any number of images; NaN for one that is not finite."""
    logits = np.full((len(pixels), 1 + len(views), runner.classes), np.nan, dtype=np.float32)
    usable = np.flatnonzero(np.isfinite(pixels).all(axis=(1, 2, 3)))

    def score(batch: slice) -> None:
        images = torch.from_numpy(pixels[usable[batch]]).to(runner.device)
        with runner.turn:
            logits[usable[batch]] = logits_under(views, runner.logits, images).cpu().numpy()

    runner.in_batches(score, len(usable), 1 + len(views))
    return logits
