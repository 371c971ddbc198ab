"""The unit of work: a few images, one thing done to them, and their scores under the views."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scoreguard.attacks.base import COUNTS, Attack
from scoreguard.attacks.driver import run
from scoreguard.attacks.geometry import length
from scoreguard.attacks.sample import Sample
from scoreguard.generation.networks import Networks
from scoreguard.images import harmless
from scoreguard.images.decode import Pixels
from scoreguard.models.context import neutral
from scoreguard.models.runner import Runner
from scoreguard.records import to_text
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.table import FIT, HARMLESS, OWN_HARMLESS, ScoreTable
from scoreguard.views import Observer, View
from scoreguard.views.observer import Network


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
    logits: NDArray[np.float32]
    """Of the pixels as they are, from the survey."""
    seed: int
    views: tuple[View, ...] = ()
    gates: Mapping[str, str] = field(default_factory=dict)
    """The digest of each gate's network."""
    copy: int = 0
    """Above 0, the images are first shifted and shaded a little, to stand in for further ones."""

    def select(self, rows: NDArray[np.int64]) -> Shard:
        chosen: Any = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **chosen)

    @cached_property
    def key(self) -> str:
        seen_by = [*(view.name for view in self.views), *self.gates.values()]
        what = self.name, self.attack and self.attack.identity(), seen_by
        text = to_text(
            [what, self.rows, self.sources, self.labels, self.parts, self.seed, self.copy]
        )
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    @property
    def cost(self) -> int:
        """Roughly in forward passes, so that the progress bar's time left means something."""
        steps = 0
        if attack := self.attack:
            steps, rounds, samples = (getattr(attack, name, None) or 1 for name in COUNTS)
            steps *= min(rounds, 4) * samples * (1 + attack.needs_gradients)
        return len(self.rows) * (1 + len(self.views) + steps)


Work = Iterable[tuple[Shard, Pixels]]
Workers = Callable[[Work, Networks], Iterator[tuple[Shard, ScoreTable]]]
"""Runs shards somewhere, and yields each with its table in any order."""


def shard_size(runner: Runner) -> int:
    """Four batches, so that an attack can refill its batch, of at most 400 MB."""
    most = 2**25 // (runner.frame.height * runner.frame.width)
    return max(min(4 * runner.batch_size, most, 512 if runner.device.type == "cpu" else most), 8)


@contextmanager
def local_workers(runner: Runner) -> Iterator[Workers]:
    def workers(work: Work, networks: Networks) -> Iterator[tuple[Shard, ScoreTable]]:
        built = networks.built(runner)
        return ((shard, score_shard(runner, shard, pixels, built)) for shard, pixels in work)

    yield workers


@neutral()
def score_shard(
    runner: Runner, shard: Shard, pixels: Pixels, networks: Mapping[str, Network]
) -> ScoreTable:
    """The one shard function, for local runs and Ray alike."""
    originals = images = torch.tensor(pixels)
    success = kept = torch.ones(len(images), dtype=torch.bool)
    labels = torch.tensor(shard.labels)
    own: NDArray[np.float32] | None = shard.logits
    if shard.attack:
        sample = Sample(runner, originals, labels, torch.tensor(shard.logits))
        if shard.copy:
            rng = np.random.default_rng([shard.seed, shard.copy, zlib.crc32(shard.name.encode())])
            originals = torch.from_numpy(
                np.stack([harmless.another_shot(image, rng) for image in pixels])
            )
            kept = (sample := Sample.of(runner, originals, labels)).correct
        result = run(shard.attack, sample)
        images, success, own = result.images, result.success, result.logits.numpy()
    elif shard.name.startswith(HARMLESS) and shard.name != OWN_HARMLESS:
        kind = shard.name.removeprefix(HARMLESS)
        changed = [
            harmless.change(
                kind, image, np.random.default_rng([shard.seed, source]), varied=part == FIT
            )
            for image, source, part in zip(pixels, shard.sources, shard.parts, strict=True)
        ]
        images, own = torch.from_numpy(np.stack(changed)), None
    logits, gates = Observer(shard.views, networks).pixels(runner, images.numpy(), own)
    table = ScoreTable.of(
        logits,
        shard.sources,
        shard.parts,
        shard.name,
        success=success.numpy(),
        label=-1 if shard.name == HARMLESS + harmless.OFF_TOPIC else shard.labels,
        l2=length(images - originals).numpy(),
        linf=length(images - originals, torch.inf).numpy(),
    )
    return replace(table, gates=gates, provenance=Provenance(gates=dict(shard.gates)))[kept.numpy()]
