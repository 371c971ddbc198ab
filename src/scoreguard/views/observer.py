"""Everything that a detector reads of an image: the logits under its views, and its gates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scoreguard.detection.gates import COPY, Columns
from scoreguard.images.decode import Pixels
from scoreguard.models.runner import Runner
from scoreguard.scores.kinds import Array
from scoreguard.views.view import View

Network = Callable[[Tensor], Tensor]


class Observed(NamedTuple):
    logits: Array
    """Shaped (N, 1 + views, classes)."""
    gates: Columns


@dataclass(frozen=True)
class Observer:
    views: Sequence[View] = ()
    networks: Mapping[str, Network] = field(default_factory=dict)
    """For each gate that reads the pixels, from images to a score or to logits."""

    def __call__(self, model: Network, images: Tensor, own: Tensor | None = None) -> Observed:
        """On tensors, from one batch of the images and all their views. `own` holds the images'
        own logits, where they are known."""
        parts = [] if own is None else [own[:, None]]
        if shown := [images] * (own is None) + [view(images) for view in self.views]:
            logits = model(torch.stack(shown, dim=1).flatten(0, 1))
            parts.append(logits.reshape(-1, len(shown), logits.shape[-1]))
        gates = {name: network(images) for name, network in self.networks.items()}
        return Observed(torch.cat(parts, dim=1), gates)

    def pixels(self, runner: Runner, pixels: Pixels, own: Array = None) -> Observed:
        """On any number of NumPy images; NaN for one that is not finite."""
        found = self.blank(len(pixels), runner.classes)
        usable = np.flatnonzero(np.isfinite(pixels).all(axis=(1, 2, 3)))

        def score(batch: slice) -> None:
            given = [each[usable[batch]] for each in (pixels, own) if each is not None]
            with runner.turn:
                tensors = (torch.from_numpy(each).to(runner.device) for each in given)
                logits, gates = self(runner.logits, *tensors)
                gates = {name: scores.cpu().numpy() for name, scores in gates.items()}
                fill(found, usable[batch], Observed(logits.cpu().numpy(), gates))

        runner.in_batches(score, len(usable), max((own is None) + len(self.views), 1))
        return found

    def blank(self, count: int, classes: int) -> Observed:
        logits = np.full((count, 1 + len(self.views), classes), np.nan, np.float32)
        shapes = {name: (count, classes) if name == COPY else count for name in self.networks}
        return Observed(logits, {k: np.full(v, np.nan, np.float32) for k, v in shapes.items()})


def fill(whole: Observed, rows: Array, part: Observed) -> None:
    whole.logits[rows] = part.logits
    for name, scores in part.gates.items():
        whole.gates[name][rows] = scores
