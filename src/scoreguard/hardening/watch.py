"""Noticing that a copy cannot be trained on these images, before much time is spent."""

from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from scoreguard.attacks.geometry import box
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import log_odds
from scoreguard.errors import HardeningError
from scoreguard.hardening.pool import Pool, leads
from scoreguard.models.runner import Forward, gradient_of

_FEWEST_IMAGES = 100
_FEWEST_PER_CLASS, _MOST_UNCOVERED, _LEAST_LEAD = 10, 0.25, 0.45
_LEAST_SKILL, _WIDEST_GAP = 0.4, 0.3
_STRONG_STEPS, _COLLAPSE = 6, 0.45
_OTHER_KIND = "the training images are not of the kind that the model gets"


def require_images(pool: Pool, fewest: int) -> None:
    if len(pool) < fewest:
        left_out = "".join(f" {notice}" for notice in pool.notices)
        _stop(f"it needs at least {fewest} training images, and there are {len(pool)}.{left_out}")


def require_suitable(pool: Pool, probe: Sample) -> None:
    """Compare the model's opinion of the training images with that of the clean ones in `probe`."""
    require_images(pool, _FEWEST_IMAGES)
    counts, count = np.bincount(pool.predicted, minlength=probe.runner.classes), len(pool)
    theirs, usual = float(np.median(pool.leads)), float(leads(probe.logits).median())
    if theirs < _LEAST_LEAD * usual:
        _stop(
            f"{_OTHER_KIND}: its first class usually leads by {theirs:.2g} on them, and by "
            f"{usual:.2g} on the clean images"
        )
    predicted = probe.logits.argmax(dim=1).numpy()
    if (uncovered := (counts[predicted] < _FEWEST_PER_CLASS).mean()) > _MOST_UNCOVERED:
        classes = max(int(np.count_nonzero(counts)), len(np.unique(predicted)))
        is_few = count < 2 * _FEWEST_PER_CLASS * classes
        cause = _too_few(count, len(counts)) if is_few else f"{_OTHER_KIND}, or lack classes"
        _stop(
            f"{cause}: {uncovered:.0%} of {len(predicted)} clean images are of a class with under "
            f"{_FEWEST_PER_CLASS} training images"
        )


@dataclass(frozen=True)
class Watch:
    """Looks at the copy now and then. Each sample holds the model's own labels."""

    clean: Sample
    trained_on: Sample
    held_back: Sample
    images: int
    epsilon: float

    def __call__(self, copy: Forward) -> None:
        clean, trained, held = (
            _agreement(copy, each) for each in (self.clean, self.trained_on, self.held_back)
        )
        chance = 1 / max(len(self.clean.labels.unique()), 2)
        found = (
            f"the copy agrees with the model on {clean:.0%} of {len(self.clean.labels)} clean "
            f"images, {held:.0%} of {len(self.held_back.labels)} training images that it was not "
            f"shown, and {trained:.0%} of {len(self.trained_on.labels)} that it was"
        )
        is_poor = clean < chance + _LEAST_SKILL * (1 - chance)
        if is_poor or trained - clean > _WIDEST_GAP:
            if held - clean > max(trained - held, _WIDEST_GAP / 2):
                _stop(f"{_OTHER_KIND}: {found}")
            if trained - clean > _WIDEST_GAP / 2:
                _stop(f"{_too_few(self.images, self.clean.runner.classes)}: {found}")
            _stop(f"training does not take: {found}. Try a smaller --harden-epsilon")
        part = self.trained_on.select(slice(32))
        weak, strong = self._resisting(copy, part)
        if weak - strong > _COLLAPSE and weak - strong > self._usual_gap(part) + _WIDEST_GAP:
            _stop(
                f"one-step training has collapsed: of {len(part.labels)} images the copy holds "
                f"{weak:.0%} against one step, and {strong:.0%} against {_STRONG_STEPS}. "
                "Try a smaller --harden-epsilon"
            )

    def _usual_gap(self, sample: Sample) -> float:
        """An ordinary model also withstands one step more often than several."""
        weak, strong = self._resisting(sample.runner.forward, sample)
        return weak - strong

    def _resisting(self, network: Forward, sample: Sample) -> tuple[float, float]:
        """The shares of the images that keep their label against one step, and against several."""
        runner, epsilon = sample.runner, self.epsilon

        def attack(rows: slice, steps: int) -> Tensor:
            originals, labels = (t[rows].to(runner.device) for t in (sample.images, sample.labels))
            images, size = originals, epsilon * min(1, 2 / steps)
            for _ in range(steps):
                _, gradient = gradient_of(network, images, lambda logits: log_odds(logits, labels))
                images = (images + size * gradient.sign()).clamp(*box(originals, epsilon))
            return network(images).argmax(dim=1) == labels

        weak, strong = (
            torch.cat(runner.in_batches(partial(attack, steps=steps), len(sample.images)))
            for steps in (1, _STRONG_STEPS)
        )
        return float(weak.float().mean()), float(strong.float().mean())


def _agreement(copy: Forward, sample: Sample) -> float:
    """A mean over the classes, so that naming the commonest one is no success."""
    runner = sample.runner
    parts = runner.in_batches(
        lambda rows: copy(sample.images[rows].to(runner.device)).argmax(dim=1).cpu(),
        len(sample.images),
    )
    _, classes, counts = np.unique(sample.labels, return_inverse=True, return_counts=True)
    # A class with a handful of images must not weigh as much as one with many.
    weights = 1 / np.maximum(counts, 8)[classes]
    return float(np.average(torch.cat(parts) == sample.labels, weights=weights))


def _too_few(images: int, classes: int) -> str:
    return f"{images:,} training images are too few for {classes:,} classes"


def _stop(cause: str) -> NoReturn:
    raise HardeningError(f"no copy can be hardened, since {cause}")
