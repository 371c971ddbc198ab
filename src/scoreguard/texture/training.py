"""Training the texture network. It runs on the CPU, so that a seed gives one result."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoreguard.attacks.sample import Sample
from scoreguard.models.classifier import Classifier
from scoreguard.models.trainer import Trainer, Weights
from scoreguard.terminal import progress
from scoreguard.texture.draws import Draws
from scoreguard.texture.examples import Examples
from scoreguard.texture.network import TextureNetwork
from scoreguard.texture.perturbations import TILE, perturbations

MOST_PIXELS = 2**24
"""More training images than hold this many add time and nothing else."""
_PAIRS, _STEPS_PER_DRAW, _MOST_STEPS = 32, 16, 3000
LOW_RATE = 0.01
"""From here down, the few honest images that look most like attacks set the threshold."""
_LONGER, _STEEPER = 2.5, 3.0


def train(
    sample: Sample, surrogate: Classifier | None, seed: int, show: bool, for_low_rate: bool = False
) -> Weights:
    count, channels, height, width = sample.images.shape
    # The time follows the amount of data, as that of the rest of a fit does.
    tiles = count * max(1, height * width // TILE**2)
    steps = min(3 * tiles, round(42 * tiles**0.5), _MOST_STEPS)
    steps = round(steps * _LONGER) if for_low_rate else steps
    loss = _against_false_alarms if for_low_rate else F.binary_cross_entropy_with_logits
    with progress("Learning texture", steps, show=show) as advance, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed % 2**63)
        draws, network = Draws(seed), TextureNetwork(channels, nn.BatchNorm2d)
        levels = sample.images.mul(255).round_().byte()
        examples = Examples(levels, *perturbations(sample, surrogate, draws), draws)
        trainer = Trainer(network, torch.device("cpu"), steps, rate=1e-2, warm_up=20)
        targets = torch.tensor([0.0, 1.0]).repeat(_PAIRS)
        for first in range(0, steps, _STEPS_PER_DRAW):
            numbers = range(steps)[first : first + _STEPS_PER_DRAW]
            batches = examples.pairs(_PAIRS * len(numbers)).flatten(0, 1).split(2 * _PAIRS)
            for number, batch in zip(numbers, batches, strict=True):
                trainer.step(number, batch, targets, loss)
            advance(len(numbers))
    if for_low_rate:  # That loss squeezes the log-odds together.
        for weights in network.head.parameters():
            weights.detach().mul_(_STEEPER)
    return network.weights()


def _against_false_alarms(odds: Tensor, targets: Tensor) -> Tensor:
    """An honest crop that is taken for a perturbation costs the square of the usual too."""
    mistaken = (1 - targets) * F.softplus(odds).square()
    return F.binary_cross_entropy_with_logits(odds, targets) + 2 * mistaken.mean()
