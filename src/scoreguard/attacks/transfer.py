"""Attacking similar models, and sending the result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scoreguard.attacks.base import Attack
from scoreguard.attacks.momentum import Momentum
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import Target
from scoreguard.errors import InputError
from scoreguard.models.classifier import Classifier
from scoreguard.models.surrogate import Surrogate, as_classifiers
from scoreguard.records import Scalars


@dataclass(frozen=True)
class Transfer(Momentum):
    """`Momentum` on a surrogate, or on the mean logits of a list of them.

    The attacked model only judges the result. A surrogate is anything that `Classifier` takes, with
    its own size and preprocessing. Its classes are matched by name, or by position where either
    model names none.

    >>> attacks.Transfer(model, epsilon=0.4)(model, images[:3]).queries
    array([1, 1, 1])
    """

    surrogate: Any = field(repr=False)

    name = "transfer"
    needs_gradients = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "surrogate", as_classifiers(self.surrogate))
        if not self.surrogate:
            raise InputError(f"{self.name} needs a similar model; give --surrogate, or surrogates=")

    def settings(self) -> Scalars:
        return {**super().settings(), "surrogate": ", ".join(each.name for each in self.surrogate)}

    def identity(self) -> str:
        return f"{super().identity()} {self._digests}"

    def require(self, sample: Sample) -> None:
        for each in self.surrogate:
            surrogate = Surrogate.of(each, sample.runner)
            surrogate.require_gradients()
            surrogate.require_agreement(sample.images, sample.logits)

    def source(self, target: Target) -> Callable[[Tensor], Tensor]:
        surrogates = [Surrogate.of(each, target.runner) for each in self.surrogate]
        return lambda images: torch.stack([each(images) for each in surrogates]).mean(dim=0)

    @cached_property
    def _digests(self) -> list[str]:
        return [
            f"{each.weights_digest()} {each.inputs.mean, each.inputs.std, each.inputs.size}"
            for each in self.surrogate
        ]


def surrogates_of(attacks: Iterable[Attack]) -> list[Classifier]:
    return [model for each in attacks if isinstance(each, Transfer) for model in each.surrogate]
