"""The unit of work: a few images, one thing done to them, and their scores under the views."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from scoreguard.attacks import Attack
from scoreguard.attacks.driver import Sample, run
from scoreguard.attacks.geometry import length
from scoreguard.data import harmless
from scoreguard.data.decode import Pixels
from scoreguard.detection.splits import FIT
from scoreguard.detection.table import HARMLESS, ScoreTable
from scoreguard.models.context import neutral
from scoreguard.models.runner import Runner
from scoreguard.views import logits_under


@dataclass(frozen=True)
class Shard:
    """Everything that decides a shard's rows, other than the model and the pixels."""

    name: str
    """"clean", "harmless:KIND", or an attack's name."""
    attack: Attack | None
    rows: NDArray[np.int64]
    """Positions in the image set that the pixels come from."""
    sources: NDArray[np.int64]
    labels: NDArray[np.int64]
    parts: NDArray[np.str_]
    views: tuple[str, ...]
    seed: int
    copy: int = 0
    """Above 0, the images are first shifted and shaded a little, to stand in for further ones."""

    def select(self, rows: NDArray[np.int64]) -> "Shard":
        return Shard(*(v[rows] if isinstance(v, np.ndarray) else v for v in vars(self).values()))  # type: ignore[arg-type]

    @property
    def key(self) -> str:
        values = [v.tolist() if isinstance(v, np.ndarray) else v for v in vars(self).values()]
        return hashlib.sha256(repr(values).encode()).hexdigest()[:24]

    @property
    def cost(self) -> int:
        """Roughly in forward passes, so that the progress bar's time left means something."""
        steps = 0
        if self.attack:
            settings = vars(self.attack)
            steps = (
                settings.get("steps", 1)
                * settings.get("samples", 1)
                * min(settings.get("rounds", 1), 4)
            )
            steps *= 2 if self.attack.needs_gradients else 1
        return len(self.rows) * (1 + len(self.views) + steps)


Work = Iterable[tuple[Shard, Pixels]]
Workers = Callable[[Work], Iterator[tuple[Shard, ScoreTable]]]
"""Runs shards somewhere, and yields each with its table in any order."""


def local_workers(runner: Runner) -> Workers:
    return lambda work: ((shard, score_shard(runner, shard, pixels)) for shard, pixels in work)


@neutral()
def score_shard(runner: Runner, shard: Shard, pixels: Pixels) -> ScoreTable:
    """The one shard function, for local runs and Ray alike."""
    originals = images = torch.tensor(pixels)
    success = kept = torch.ones(len(images), dtype=torch.bool)
    if shard.attack:
        if shard.copy:
            rng = np.random.default_rng([shard.seed, shard.copy, zlib.crc32(shard.name.encode())])
            originals = torch.from_numpy(
                np.stack([harmless.another_shot(image, rng) for image in pixels])
            )
        sample = Sample.of(runner, originals, torch.tensor(shard.labels))
        result, kept = run(shard.attack, sample), sample.correct if shard.copy else kept
        images, success = result.images, result.success
    elif shard.name.startswith(HARMLESS):
        kind = shard.name.removeprefix(HARMLESS)
        changed = [
            harmless.change(
                kind, image, np.random.default_rng([shard.seed, source]), varied=part == FIT
            )
            for image, source, part in zip(pixels, shard.sources, shard.parts, strict=True)
        ]
        images = torch.from_numpy(np.stack(changed))
    return ScoreTable.of(
        view_logits(runner, shard.views, images.numpy()),
        shard.sources,
        shard.parts,
        shard.name,
        success=success.numpy(),
        label=shard.labels,
        l2=length(images - originals).numpy(),
        linf=length(images - originals, torch.inf).numpy(),
    )[kept.numpy()]


def view_logits(runner: Runner, views: Sequence[str], pixels: Pixels) -> NDArray[np.float32]:
    """Logits shaped (N, 1 + views, classes); NaN for an image that is not finite."""
    logits = np.full((len(pixels), 1 + len(views), runner.classes), np.nan, dtype=np.float32)
    usable = np.flatnonzero(np.isfinite(pixels).all(axis=(1, 2, 3)))

    def score(batch: slice) -> None:
        images = torch.from_numpy(pixels[usable[batch]]).to(runner.device)
        with runner.turn:
            logits[usable[batch]] = logits_under(views, runner.scores, images).cpu().numpy()

    runner.in_batches(score, len(usable), 1 + len(views))
    return logits
