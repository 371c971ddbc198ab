"""The whole job, offline: train a small network on scikit-learn's digits, and guard it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from scoreguard.files import PathLike
from scoreguard.guard import Guard
from scoreguard.images.decode import Pixels
from scoreguard.models.classifier import Classifier
from scoreguard.models.context import neutral
from scoreguard.pipeline.fit import fit

__all__ = ["digits", "train_network"]
TRAINING_IMAGES = 700


def digits() -> tuple[Pixels, NDArray[np.int64]]:
    """The 1,797 handwritten digits of Alpaydin and Kaynak, shuffled, as 8-bit 16x16 images.

    >>> demo.digits()[0].shape
    (1797, 1, 16, 16)
    """
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    small = torch.tensor(data.images[order, None] / 16, dtype=torch.float32)
    large = nn.functional.interpolate(small, scale_factor=2, mode="bilinear")
    return ((large * 255).round() / 255).numpy(), data.target[order].astype(np.int64)


def train_network(images: Pixels, labels: NDArray[np.int64], seed: int = 0) -> nn.Module:
    """A small convolutional network, trained on 16x16 grey images in a few seconds.

    >>> demo.train_network(*(part[:100] for part in demo.digits())).training
    False
    """
    epochs, size = 20, 50
    inputs, targets = torch.tensor(images), torch.tensor(labels)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        network = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
        )
        optimiser = torch.optim.SGD(network.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-3)
        for _ in range(epochs):
            for rows in torch.randperm(len(inputs)).split(size):
                optimiser.zero_grad()
                nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
                optimiser.step()
    return network.eval()


@neutral()
def run_demo(
    out: PathLike | None, *, seed: int = 0, device: str | None = None, overwrite: bool = False
) -> Guard:
    images, labels = digits()
    network = train_network(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES], seed)
    classifier = Classifier(network, device=device)
    classifier.name = "a small network on handwritten digits"
    unseen = images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:]
    return fit(classifier, *unseen, seed=seed, out=out, overwrite=overwrite)
