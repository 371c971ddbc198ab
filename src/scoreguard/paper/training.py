"""A resumable training recipe for the paper's networks, far shorter than its 100 epochs of SGD."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F

from scoreguard.errors import InputError, OutputError
from scoreguard.files import atomic, write_bytes
from scoreguard.images.decode import Frame
from scoreguard.images.image_set import ImageSet
from scoreguard.images.labels import class_indices
from scoreguard.models.trainer import Trainer
from scoreguard.paper.growth import grown, halved
from scoreguard.paper.networks import CLASSES, MEAN, STD, network
from scoreguard.terminal import progress

_BATCH = 125
_STEPS_BETWEEN_CHECKPOINTS = 100
_LOSS = partial(F.cross_entropy, label_smoothing=0.1)
_NARROW_SHARE = 0.97
_EARLY_SIDES = {"googlenet": ((0.45, 16), (0.7, 24))}
"""Until which share of the steps a network sees images of which side, where that saves time."""


def train(
    name: str,
    images: ImageSet,
    path: Path,
    *,
    epochs: int,
    grow: bool,
    seed: int,
    device: torch.device,
    show: bool = True,
) -> None:
    """Train `network(name)` and write its weights to `path`. The same call resumes.

    With `grow`, all but the last steps go to a half-width network, at first on shrunk images.
    """
    pixels, labels = _in_memory(images)
    per_epoch = max(1, len(pixels) // _BATCH)
    steps, checkpoint = epochs * per_epoch, path.with_suffix(".checkpoint")
    narrow_steps = int(_NARROW_SHARE * steps) if grow else 0
    sides = _EARLY_SIDES.get(name, ()) if grow else ()
    plan = [name, steps, narrow_steps, seed, int(pixels.sum()), int(labels.sum())]
    with torch.random.fork_rng(), progress(f"Training {name}", steps, show=show) as advance:
        torch.manual_seed(seed)
        first, state = _stored(checkpoint, plan, device)
        is_narrow = narrow_steps > 0 and first <= narrow_steps
        untrained = halved(network(name)) if is_narrow else network(name)
        start = partial(Trainer, device=device, steps=steps, rate=3e-3, warm_up=50)
        trainer = start(_started_near_identity(untrained))
        if state:
            trainer.restore(*state)
        advance(first)
        for step in range(first, steps):
            # Every draw follows from the step's number, so a resumed run equals an unbroken one.
            epoch, turn = divmod(step, per_epoch)
            order = np.random.default_rng([seed, epoch]).permutation(len(pixels))
            rows = torch.from_numpy(order[turn * _BATCH : (turn + 1) * _BATCH])
            torch.manual_seed(seed * steps + step)
            if is_narrow and step == narrow_steps:
                trainer = start(grown(trainer.network, network(name)))
            batch = _augmented(pixels[rows], (rows + epoch) % 2 == 0)
            side = next((side for share, side in sides if step < share * steps), 32)
            batch = F.interpolate(batch, side, mode="bicubic", antialias=True)
            trainer.step(step, batch, labels[rows], _LOSS)
            if (step + 1) % _STEPS_BETWEEN_CHECKPOINTS == 0:
                with atomic(checkpoint) as file:
                    torch.save([plan, step + 1, *trainer.state()], file)
            advance(1)
    weights = trainer.network.state_dict()
    write_bytes(path, save({key: value.cpu().contiguous() for key, value in weights.items()}))
    checkpoint.unlink(missing_ok=True)


def _stored(checkpoint: Path, plan: list[object], device: torch.device) -> tuple[int, list[Any]]:
    """How many steps are done, and the trainer's state after them."""
    if not checkpoint.exists():
        return 0, []
    stored, step, *state = torch.load(checkpoint, device, weights_only=True)
    if stored != plan:
        raise OutputError(
            f"{checkpoint} is from training with other data, epochs or seed; "
            "repeat that command, or delete the file"
        )
    return step, state


def _started_near_identity(untrained: nn.Module) -> nn.Module:
    """Filters that pass their input on let a deep network learn as quickly as a shallow one."""
    for layer in untrained.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            nn.init.dirac_(layer.weight.data[: layer.weight.shape[1]])
    return untrained


def _in_memory(images: ImageSet) -> tuple[Tensor, Tensor]:
    parts, labels = [], []
    for batch in images.batches(Frame(3, 32, 32), 1000):
        for index, error, label in zip(batch.indices, batch.errors, batch.labels, strict=True):
            if error or label is None:
                raise InputError(f"training image {images.name(index)}: {error or 'no label'}")
        parts.append(torch.from_numpy(batch.pixels).mul(255).round().byte())
        labels += batch.labels
    unused = np.zeros(len(labels), dtype=np.int64)
    indices = class_indices(labels, unused, len(CLASSES), images.class_names, CLASSES)
    return torch.cat(parts), torch.from_numpy(indices)


def _augmented(levels: Tensor, mirrored: Tensor) -> Tensor:
    """Normalised, and shifted by up to two pixels. Each image is mirrored in every other epoch."""
    images = (levels / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    padded = F.pad(images.flip(3).where(mirrored.view(-1, 1, 1, 1), images), (2,) * 4, "reflect")
    top, left = torch.randint(5, (2, len(images)))
    return padded.unfold(2, 32, 1).unfold(3, 32, 1)[torch.arange(len(images)), :, top, left]
