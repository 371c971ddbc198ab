"""The images that one run of an attack works on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scoreguard.attacks.target import Search, Target
from scoreguard.errors import InputError, UnreadableImageError
from scoreguard.images.labels import class_indices
from scoreguard.images.sources import open_images
from scoreguard.models.classifier import as_classifier
from scoreguard.models.runner import Runner
from scoreguard.tensors import to_numpy


@dataclass(frozen=True)
class Sample:
    """Images in memory on the CPU, with their labels and the model's view of them."""

    runner: Runner
    images: Tensor
    labels: Tensor
    logits: Tensor
    starts: Tensor | None = None
    """Where an attack that goes on from another finds its first `best`."""
    targets: Tensor | None = None

    @staticmethod
    def of(runner: Runner, images: Tensor, labels: Tensor) -> Sample:
        return Sample(runner, images, labels, _scores(runner, images))

    @staticmethod
    def read(model: Any, images: Any, labels: Any) -> Sample:
        classifier = as_classifier(model)
        opened = open_images(images, labels, channels=classifier.inputs.channels)
        runner = classifier.runner_for(opened)
        batch = opened.read(range(len(opened)), runner.frame)
        for index, error in enumerate(batch.errors):
            if error:
                raise UnreadableImageError(f"image {opened.name(index)}: {error}")
        pixels = torch.from_numpy(batch.pixels)
        logits = _scores(runner, pixels)
        names = opened.class_names, runner.class_names
        indices = class_indices(batch.labels, logits.argmax(dim=1).numpy(), runner.classes, *names)
        return Sample(runner, pixels, torch.from_numpy(indices), logits)

    @property
    def correct(self) -> Tensor:
        return (self.logits.argmax(dim=1) == self.labels) & self.logits.isfinite().all(dim=1)

    def aimed_at(self, targets: Any) -> Sample:
        """`targets` is one class, or one for each image, as indices or as the model's names."""
        given, names = (
            np.ravel(to_numpy(targets) if torch.is_tensor(targets) else targets),
            self.runner.class_names or (),
        )
        if len(given) not in (1, len(self.labels)):
            raise InputError(f"there are {len(given)} targets for {len(self.labels)} images")
        known: dict[int | str, int] = {name: place for place, name in enumerate(names)}
        known |= {place: place for place in range(self.runner.classes)}
        if unknown := [each for each in given.tolist() if each not in known]:
            raise InputError(
                f"the target {unknown[0]!r} is not one of the model's {self.runner.classes} classes"
            )
        classes = torch.tensor([known[each] for each in given.tolist()]).expand_as(self.labels)
        if same := (classes == self.labels).nonzero()[:, 0].tolist():
            raise InputError(
                f"the target of image {same[0]} equals its label, {int(self.labels[same[0]])}; "
                "give it another, or leave it out"
            )
        return replace(self, targets=classes)

    def select(self, rows: Tensor | slice) -> Sample:
        chosen: Any = {k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **chosen)

    def search(self, rows: Tensor, seed: int) -> Search:
        """These images on the model's device, before an attack's first step."""
        part, device = self.select(rows), self.runner.device
        goals = part.labels if part.targets is None else ~part.targets
        search = Search.begin(part.images, part.labels.to(device), goals.to(device), seed)
        return search if part.starts is None else replace(search, best=part.starts.to(device))

    def target(self) -> Target:
        classes, firsts = np.unique(self.logits.argmax(dim=1).numpy(), return_index=True)
        useful = firsts[:3] if self.targets is None else firsts[np.isin(classes, self.targets)]
        donors = self.images[useful].to(self.runner.device)
        return Target(self.runner, [donor[None] for donor in donors])


def _scores(runner: Runner, images: Tensor) -> Tensor:
    parts = images.split(runner.batch_size)
    return torch.cat([runner.logits(part.to(runner.device)).cpu() for part in parts])
