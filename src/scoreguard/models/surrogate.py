"""Another model, made to take this one's images and to answer in this one's classes."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from scoreguard.errors import InputError, ModelError, WrongModelError
from scoreguard.images.arrays import from_array
from scoreguard.images.decode import Frame
from scoreguard.images.labels import matched_classes
from scoreguard.models.classifier import Classifier, as_classifier
from scoreguard.models.fingerprint import probe_images
from scoreguard.models.runner import Forward, Runner

_FEWEST_IMAGES, _MOST_IMAGES = 20, 64


def as_classifiers(models: Any) -> tuple[Classifier, ...]:
    """None, one model or a list of them."""
    given = models if isinstance(models, list | tuple) else [] if models is None else [models]
    return tuple(map(as_classifier, given))


@dataclass(frozen=True)
class Surrogate:
    name: str
    runner: Runner
    columns: list[int]
    """For each class of the other model, its position among this one's scores."""
    is_named: bool

    @staticmethod
    def of(model: Classifier, other: Runner, role: str = "surrogate") -> Surrogate:
        runner, name = _runner(model, other), f"the {role} {model.name}"
        try:
            if other.class_names and runner.class_names:
                columns = matched_classes(other.class_names, runner.class_names)
                return Surrogate(name, runner, columns, is_named=True)
            if runner.classes != other.classes:
                raise ValueError(f"it has {runner.classes} classes, and the model {other.classes}")
        except ValueError as error:
            raise InputError(
                f"the classes of {name} cannot be matched: {error}; "
                "use another, or give both models their class names"
            ) from error
        return Surrogate(name, runner, list(range(other.classes)), is_named=False)

    @staticmethod
    def known(model: Classifier, other: Runner, role: str, columns: list[int]) -> Surrogate:
        """With the `columns` that `of` found earlier."""
        runner, name = _runner(model, other), f"the {role} {model.name}"
        if runner.classes <= max(columns):
            raise WrongModelError(f"{name} has only {runner.classes} classes")
        return Surrogate(name, runner, columns, is_named=True)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits whose gradient points the right way."""
        return self.through(partial(self.runner.forward, rough=True), images)

    def through(self, forward: Forward, images: Tensor) -> Tensor:
        """`forward` takes this model's own images, and gives logits in its own classes."""
        own = framed(images.to(self.runner.device), self.runner.frame)
        return forward(own)[:, self.columns].to(images.device)

    def require_gradients(self) -> None:
        if not self.runner.has_gradients:
            raise ModelError(f"{self.name} gives no gradients")

    def require_agreement(self, images: Tensor, logits: Tensor) -> None:
        """Without names, only the two models' answers can show that the order is another."""
        if self.is_named or len(images) < _FEWEST_IMAGES:
            return
        rows = slice(0, None, max(1, len(images) // _MOST_IMAGES))
        own = self.through(self.runner.logits, images[rows])
        share = float((own.argmax(dim=1) == logits[rows].argmax(dim=1)).float().mean())
        if share < (chance := 1 / len(self.columns)) + 0.15 * (1 - chance):
            raise InputError(
                f"{self.name} agrees with the model on {share:.0%} of {len(own)} "
                "images, so its classes cannot be matched by position; give both models their "
                "class names, and this one its own preprocessing"
            )


def framed(images: Tensor, frame: Frame) -> Tensor:
    if images.shape[1] != frame.channels:
        images = images.mean(dim=1, keepdim=True).expand(-1, frame.channels, -1, -1)
    if images.shape[2:] == frame.shape[1:]:
        return images
    return F.interpolate(images, frame.shape[1:], mode="bilinear", antialias=True)


def _runner(model: Classifier, other: Runner) -> Runner:
    return model.runner_for(from_array(probe_images(other.frame.shape), other.frame.channels))
