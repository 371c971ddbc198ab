"""Adversarial training of a copy on the model's own opinions, so that no labels are needed.

Each batch gets one noisy, signed step (N-FGSM; de Jorge et al., 2022). Every draw follows from the
step's number, so a resumed run equals an unbroken one.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoreguard.attacks.sample import Sample
from scoreguard.errors import ModelError, describe
from scoreguard.files import atomic
from scoreguard.hardening.batches import Batches
from scoreguard.hardening.copy import Copy
from scoreguard.hardening.pool import Pool
from scoreguard.hardening.recipe import Hardening, batch_size
from scoreguard.hardening.watch import Watch, require_images, require_suitable
from scoreguard.models.context import kept_memory
from scoreguard.models.runner import Forward, gradient_of
from scoreguard.models.trainer import Trainer, Weights
from scoreguard.terminal import progress

_LOOKS, _FEWEST_STEPS_BETWEEN_LOOKS = 16, 40
_SECONDS_BETWEEN_CHECKPOINTS = 30
_FEWEST_UNWATCHED = 16
_ANGLE, _RATE, _NOISE = 0.007, 3e-3, 0.5
_WITHOUT_BATCH_NORM = 0.25
"""Nothing there takes up the shift in the activations that a long step makes."""
_SOFTENED_LEAD = 4
"""The model is sure of its training images. Softened, its scores tell which classes are near."""


def train(
    network: nn.Module,
    pool: Pool,
    probe: Sample,
    recipe: Hardening,
    seed: int,
    checkpoint: Path | None,
    show: bool,
) -> Weights:
    """Harden `network` in place. `probe` holds clean images of the kind that will be checked."""
    runner = probe.runner
    if recipe.is_watched:
        require_suitable(pool, probe)
    else:
        require_images(pool, _FEWEST_UNWATCHED)
    batches, steps = Batches(pool, batch_size(runner), seed), recipe.steps_for(len(pool), runner)
    watch = Watch(
        Sample(runner, probe.images, probe.logits.argmax(dim=1), probe.logits),
        batches.sample(runner, held_back=False),
        batches.sample(runner, held_back=True),
        len(pool),
        recipe.epsilon,
    )
    logits_of = runner.as_logits(runner.adapter.around(network))
    norms = [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    pace, warm_up = 1 if norms else _WITHOUT_BATCH_NORM, min(60, steps // 10 + 1)
    # A network that takes `view` of its maps has failed on the fast path, and would here.
    layout = torch.channels_last if runner.is_accelerated else torch.preserve_format
    trainer = Trainer(network, runner.device, steps, pace * _RATE, warm_up, pace * _ANGLE, layout)
    temperature = max(float(np.median(pool.leads)), 1e-12) / _SOFTENED_LEAD

    def forward(images: Tensor) -> Tensor:
        return logits_of(images).float() / temperature

    first, saved = 0, time.monotonic()
    if checkpoint and checkpoint.exists():
        first, *state = torch.load(checkpoint, runner.device, weights_only=True)
        trainer.restore(*state)
    between = max(steps // _LOOKS, _FEWEST_STEPS_BETWEEN_LOOKS)
    with (
        progress("Hardening a copy", steps, show=show) as advance,
        _repeatable(runner.device),
        kept_memory(),
    ):
        advance(first)
        for step in range(first, steps):
            images, logits = batches.at(step, _NOISE * recipe.epsilon)
            for norm in norms:  # Dropout stays off.
                norm.train()
            try:
                _step(trainer, forward, step, images, logits / temperature, recipe.epsilon)
            except (RuntimeError, ValueError) as error:
                raise ModelError(f"the model cannot be trained ({describe(error)})") from error
            for norm in norms:
                norm.eval()
            if recipe.is_watched and ((step + 1) % between == 0 or step + 1 == steps):
                watch(forward)
            if checkpoint and time.monotonic() > saved + _SECONDS_BETWEEN_CHECKPOINTS:
                with atomic(checkpoint, private=True) as file:
                    torch.save([step + 1, *trainer.state()], file)
                saved = time.monotonic()
            advance(1)
    return Copy.around(network, runner).stored(runner, with_weights=True)


def _step(
    trainer: Trainer,
    forward: Forward,
    number: int,
    images: Tensor,
    opinions: Tensor,
    epsilon: float,
) -> None:
    images = images.to(trainer.device, memory_format=trainer.layout)
    opinions = opinions.to(trainer.device)
    labels = opinions.argmax(dim=1, keepdim=True)
    trainer.network.requires_grad_(False)
    with trainer.precision():
        _, gradient = gradient_of(forward, images, partial(_wrong_classes, labels))
    trainer.network.requires_grad_(True)
    attacked = (images + epsilon * gradient.sign()).clamp_(0, 1)
    trainer.step(number, attacked, opinions.softmax(dim=1), F.cross_entropy, forward)
    trainer.network.requires_grad_(False)


def _wrong_classes(labels: Tensor, logits: Tensor) -> Tensor:
    """What an attacker has to raise, to be believed by the gate."""
    return logits.scatter(1, labels, -torch.inf).logsumexp(dim=1) - logits.mean(dim=1)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """A GPU's backward passes otherwise add in any order."""
    before = torch.get_deterministic_debug_mode()
    if device.type != "cpu" and not before:
        torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
