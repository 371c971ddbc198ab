"""One pass of a model over a set of images."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scoreguard.images.image_set import Batch, ImageSet
from scoreguard.models.runner import Runner
from scoreguard.terminal import progress


class Opinions(NamedTuple):
    batch: Batch
    pixels: Tensor
    """With zeros for values that are not finite."""
    logits: Tensor
    failures: dict[int, str]
    """The name of each unusable image and the cause, by its position in the set."""


def opinions(images: ImageSet, runner: Runner, title: str, show: bool) -> Iterator[Opinions]:
    with progress(title, len(images), show=show) as advance:
        for batch in images.batches(runner.frame, runner.batch_size):
            pixels = torch.from_numpy(batch.pixels).nan_to_num(0, 0, 0)
            logits = runner.logits(pixels.to(runner.device)).cpu()
            is_finite = np.isfinite(logits.numpy()).all(axis=1)
            rows = zip(batch.indices.tolist(), batch.errors, is_finite, strict=True)
            failures = {
                index: f"{images.name(index)}: {error or 'its scores are not finite'}"
                for index, error, finite in rows
                if error or not finite
            }
            yield Opinions(batch, pixels, logits, failures)
            advance(len(pixels))
