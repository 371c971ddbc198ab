"""A small network of a fixed shape that imitates the model's scores.

It is a poor classifier, and only its gradients are used. Their texture is that of networks which
pool early, and they can be had where the model gives none.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoreguard.models.trainer import Trainer
from scoreguard.texture.draws import Draws

_BATCH, _MOST_STEPS = 32, 100


def distilled(images: Tensor, logits: Tensor, draws: Draws) -> nn.Module:
    def block(width_in: int, width: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(width_in, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]

    network = nn.Sequential(
        *block(images.shape[1], 24, 1),
        nn.MaxPool2d(3, 2, 1),
        *block(24, 48, 1),
        *block(48, 64, 2),
        *block(64, 96, 2),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, logits.shape[1])),
    )
    steps = min(_MOST_STEPS, 10 + len(images) // 4)
    trainer = Trainer(network, torch.device("cpu"), steps, rate=1e-2, warm_up=10)
    # Scaled, since some models' scores are too close together for a softmax.
    targets = (4 * logits / logits.std(dim=1).mean().clamp_min(1e-12)).softmax(dim=1)
    for step in range(steps):
        rows = draws.below(len(images), _BATCH)
        trainer.step(step, images[rows], targets[rows], F.cross_entropy)
    return network.eval()
