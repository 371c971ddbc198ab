"""A short, resumable training recipe for the paper's networks.

Convolutions take Muon's orthogonalised steps (Jordan et al., 2024), which need far fewer epochs
than the paper's 100 of plain SGD. Everything else takes Adam's.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F

from scoreguard.data.decode import Frame
from scoreguard.data.image_set import ImageSet
from scoreguard.data.labels import class_indices
from scoreguard.errors import InputError, OutputError
from scoreguard.files import atomic, write_bytes
from scoreguard.models.fast import has_fast_bfloat16
from scoreguard.paper.networks import CLASSES, MEAN, STD, network
from scoreguard.terminal import progress

_BATCH = 250
_STEPS_BETWEEN_CHECKPOINTS = 50
_CONVOLUTION_RATE, _OTHER_RATE, _MOMENTUM = 0.06, 2e-3, 0.8


def train(
    name: str,
    images: ImageSet,
    path: Path,
    *,
    epochs: int,
    seed: int,
    device: torch.device,
    show: bool = True,
) -> None:
    """Train `network(name)` and write its weights to `path`. The same call resumes."""
    pixels, labels = _in_memory(images)
    per_epoch = max(1, len(pixels) // _BATCH)
    steps, checkpoint = epochs * per_epoch, path.with_suffix(".checkpoint")
    plan = [name, steps, seed, int(pixels.sum()), int(labels.sum())]
    with torch.random.fork_rng(), progress(f"Training {name}", steps, show=show) as advance:
        torch.manual_seed(seed)
        trainer = _Trainer(network(name), device)
        first = trainer.restore(checkpoint, plan) if checkpoint.exists() else 0
        advance(first)
        for step in range(first, steps):
            # Every draw follows from the step's number, so a resumed run equals an unbroken one.
            epoch, turn = divmod(step, per_epoch)
            rows = np.random.default_rng([seed, epoch]).permutation(len(pixels))
            rows = rows[turn * _BATCH : (turn + 1) * _BATCH]
            torch.manual_seed(seed * steps + step)
            batch = _augmented(pixels[rows], torch.from_numpy((rows + epoch) % 2 == 0))
            trainer.step(batch, labels[rows], min((step + 1) / 20, 1) * (1 - step / steps))
            if (step + 1) % _STEPS_BETWEEN_CHECKPOINTS == 0:
                trainer.store(checkpoint, plan, step + 1)
            advance(1)
    state = trainer.network.state_dict()
    write_bytes(path, save({key: value.cpu().contiguous() for key, value in state.items()}))
    checkpoint.unlink(missing_ok=True)


class _Trainer:
    def __init__(self, untrained: nn.Module, device: torch.device) -> None:
        self.network = untrained.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device, self.is_rough = device, has_fast_bfloat16(device)
        self.filters = [p for p in self.network.parameters() if p.ndim == 4]
        self.momenta = [torch.zeros_like(p) for p in self.filters]
        others = [p for p in self.network.parameters() if p.ndim != 4]
        self.adam = torch.optim.Adam([{"params": [p]} for p in others], fused=True)

    def step(self, batch: Tensor, labels: Tensor, pace: float) -> None:
        inputs = batch.to(self.device, memory_format=torch.channels_last)
        self.network.zero_grad()
        with torch.enable_grad():
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_rough):
                logits = self.network(inputs)
            F.cross_entropy(logits.float(), labels.to(self.device)).backward()
        for group in self.adam.param_groups:
            # A wide layer adds up the steps of all its inputs, so each must be smaller.
            group["lr"] = pace * _OTHER_RATE * min(1, 256 / group["params"][0][0].numel())
        self.adam.step()
        with torch.no_grad():
            for weight, momentum in zip(self.filters, self.momenta, strict=True):
                momentum.mul_(_MOMENTUM).add_(weight.grad)
                move = self._orthogonalised((weight.grad + _MOMENTUM * momentum).flatten(1))
                # Batch norm ignores a filter's length, so fix it and let the rate be an angle.
                weight.mul_(min(move.shape) ** 0.5 / weight.norm())
                weight.sub_(move.view(weight.shape), alpha=pace * _CONVOLUTION_RATE)

    def _orthogonalised(self, matrix: Tensor) -> Tensor:
        """Singular values brought near one by Newton-Schulz steps, with Jordan's coefficients."""
        if len(matrix) > matrix.shape[1]:
            return self._orthogonalised(matrix.T).T.contiguous()
        matrix = matrix / (matrix.norm() + 1e-12)
        matrix = matrix.bfloat16() if self.is_rough else matrix
        for _ in range(3):
            gram = matrix @ matrix.T
            matrix = matrix.addmm(
                gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
            )
        return matrix.float()

    def store(self, path: Path, plan: list[object], step: int) -> None:
        state = [plan, step, self.network.state_dict(), self.adam.state_dict(), self.momenta]
        with atomic(path) as partial:
            torch.save(state, partial)

    def restore(self, path: Path, plan: list[object]) -> int:
        stored, step, weights, adam, momenta = torch.load(path, self.device, weights_only=True)
        if stored != plan:
            raise OutputError(
                f"{path} is from training with other data, epochs or seed; "
                "repeat that command, or delete the file"
            )
        self.network.load_state_dict(weights)
        self.adam.load_state_dict(adam)
        self.momenta = momenta
        return int(step)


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
