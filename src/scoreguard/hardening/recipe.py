"""What to train a copy on, and for how long."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from scoreguard.attacks import FGSM
from scoreguard.errors import InputError
from scoreguard.hardening.pool import MOST_BYTES, record_of
from scoreguard.images.image_set import ImageSet
from scoreguard.images.sources import open_images, training_split
from scoreguard.models.runner import Runner
from scoreguard.terminal import notify

EPSILON = 2 / 255
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 10, 100, 8000
_MOST_IMAGES = 1_000_000
"""The detector file names each of them, in a header of limited size."""


@dataclass(frozen=True)
class Hardening:
    images: ImageSet
    steps: int | None = None
    epsilon: float = EPSILON
    is_watched: bool = True
    """Whether to stop when training fails. An attacker makes do with a poor copy."""

    def __post_init__(self) -> None:
        FGSM(epsilon=self.epsilon)
        if not len(self.images):
            raise InputError("there are no images to harden a copy on")
        if self.steps is not None and not (isinstance(self.steps, Integral) and self.steps > 0):
            raise InputError(f"hardening takes a whole, positive number of steps, not {self.steps}")

    @staticmethod
    def on(
        source: Any, channels: int | None, steps: int | None, epsilon: float = EPSILON
    ) -> Hardening:
        """Of a data set with splits, the training split is read."""
        images = training_split(source) or open_images(source, channels=channels)
        return Hardening(images, steps, epsilon)

    @property
    def files(self) -> Sequence[Path]:
        return self.images.files

    def steps_for(self, images: int, runner: Runner) -> int:
        usual = _EPOCHS * images // batch_size(runner)
        return self.steps or min(max(usual, _FEWEST_STEPS), _MOST_STEPS)

    def usable(self, runner: Runner, seed: int) -> ImageSet:
        """No more images than training can get to, or than the temporary file may hold."""
        reached = max(self.steps or _MOST_STEPS, _FEWEST_STEPS) * batch_size(runner)
        most = min(reached, MOST_BYTES // record_of(runner).itemsize, _MOST_IMAGES)
        if most < len(self.images):
            notify(f"The copy trains on a random {most:,} of the {len(self.images):,} images.")
        return self.images.sample(most, seed)


def batch_size(runner: Runner) -> int:
    """It follows the images alone, so that steps mean the same on every device."""
    return 64 if runner.frame.is_small else 32
