"""Real perturbations to learn from, cut into tiles."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from scoreguard.attacks import FGSM, PGD, Attack, Momentum, Square
from scoreguard.attacks.driver import run
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.tuning import epsilon_for
from scoreguard.models.classifier import Classifier
from scoreguard.texture.draws import Draws
from scoreguard.texture.student import distilled

TILE = 32
_TILES_PER_ATTACK = 40
_SIGNED = (
    FGSM(epsilon=8 / 255),
    Momentum(steps=6, diversity=0),
    Momentum(steps=6),
    Momentum(steps=6, diversity=1, mirror=True),
)


def perturbations(
    sample: Sample, surrogate: Classifier | None, draws: Draws
) -> tuple[Tensor, float]:
    """Tiles, and the largest strength in levels that an attack on this model is likely to have.

    They are made on a distilled network, and on the model itself or else on its `surrogate`.
    """
    side = min(TILE, *sample.images.shape[2:])
    small = F.adaptive_avg_pool2d(sample.images, side)
    student = Classifier(distilled(small, sample.logits, draws), device="cpu")
    sources = [Sample.read(student, small, None)]
    if sample.runner.has_gradients:
        sources.append(sample)
    elif surrogate:
        sources.append(Sample.read(surrogate, sample.images[: 2 * _TILES_PER_ATTACK], None))
    side = min(side, *sources[-1].images.shape[2:])
    tiles = [_tiles(source, _SIGNED, _TILES_PER_ATTACK, side, draws) for source in sources]
    tiles.append(_tiles(sources[0], [Square(epsilon=4 / 255, steps=60)], 24, side, draws))
    channels = sample.images.shape[1]
    tiles = [part[:, torch.arange(channels) % part.shape[1]] for part in tiles]
    return torch.cat(tiles), _strongest(sources[-1])


def _tiles(
    sample: Sample, attacks: Sequence[Attack], count: int, side: int, draws: Draws
) -> Tensor:
    """`count` for each attack. A large image gives many, so fewer of those are attacked."""
    images = max(4, count * side**2 // sample.images[0, 0].numel())
    parts = [sample.select(draws.order(len(sample.images))[:images]) for _ in attacks]
    changes = [run(a, part).images - part.images for a, part in zip(attacks, parts, strict=True)]
    return draws.crops(torch.cat(changes), count * len(attacks), side)


def _strongest(sample: Sample) -> float:
    """Most models fall to a few levels. One that resists, as on digits, meets larger changes."""
    few = sample.select(slice(16 if sample.images[0, 0].numel() <= 4 * TILE**2 else 4))
    if not few.correct.any():
        return 16
    return max(16, 3 * 255 * epsilon_for(PGD(steps=4), few, 0.5).epsilon)
