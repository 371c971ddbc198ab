"""The images of each training step, as a function of the seed and the step's number."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.attacks.sample import Sample
from scoreguard.hardening.pool import Pool
from scoreguard.images import harmless
from scoreguard.models.runner import Runner

_MOST_WATCHED, _MOST_REPEATS = 128, 8
_JPEG_SHARE, _JPEG_QUALITIES = 0.05, (35, 90)


class Batches:
    def __init__(self, pool: Pool, size: int, seed: int) -> None:
        self._pool, self._size, self._seed = pool, size, seed
        order = np.random.default_rng([seed, 0]).permutation(len(pool))
        held = min(_MOST_WATCHED, len(pool) // 16)
        self._held_back, self._trained_on = order[:held], order[held:]
        # A rare class comes more often, or the copy would learn to doubt it.
        classes = pool.predicted[self._trained_on]
        counts = np.bincount(classes)
        repeats = np.rint(np.sqrt(counts.max() / counts[classes])).clip(max=_MOST_REPEATS)
        self._rows = np.repeat(self._trained_on, repeats.astype(int))
        self._epoch, self._order = -1, self._rows

    def at(self, step: int, noise: float) -> tuple[Tensor, Tensor]:
        """Images as another camera might give them, and the model's logits of the originals.

        `noise` is the most that is added to a pixel.
        """
        rng, rows = np.random.default_rng([self._seed, 2, step]), self._rows_at(step)
        pixels, logits = self._pool.read(rows)
        for place, row in enumerate(rows):
            image = harmless.shifted(pixels[place], rng)
            if self._pool.mirrors[row] and rng.random() < 0.5:
                image = image[:, :, ::-1]
            if rng.random() < _JPEG_SHARE:
                image = harmless.compressed(image, int(rng.integers(*_JPEG_QUALITIES)))
            pixels[place] = image
        pixels += noise * (2 * rng.random(pixels.shape, np.float32) - 1)
        return torch.from_numpy(pixels).clamp_(0, 1), logits

    def sample(self, runner: Runner, *, held_back: bool) -> Sample:
        """Some plain images that training shows the copy, or never does."""
        rows = self._held_back if held_back else self._trained_on[:_MOST_WATCHED]
        pixels, logits = self._pool.read(rows)
        return Sample(runner, torch.from_numpy(pixels), logits.argmax(dim=1), logits)

    def _rows_at(self, step: int) -> NDArray[np.int64]:
        epoch, turn = divmod(step, max(len(self._rows) // self._size, 1))
        if epoch != self._epoch:
            rng = np.random.default_rng([self._seed, 1, epoch])
            self._epoch, self._order = epoch, rng.permutation(self._rows)
        return self._order[turn * self._size : (turn + 1) * self._size]
