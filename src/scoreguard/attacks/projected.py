"""Projected gradient ascent on the cross-entropy: BIM in L2, and PGD in L-infinity."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from scoreguard.attacks.base import FixedBudgetAttack
from scoreguard.attacks.geometry import each, length, unit
from scoreguard.attacks.target import Search, Target


@dataclass(frozen=True, kw_only=True)
class _Projected(FixedBudgetAttack):
    steps: int
    relative_step: float | None = None
    """The step's length as a share of `epsilon`."""
    random_start: bool = True

    def start(self, target: Target, search: Search) -> Search:
        originals = search.originals
        step = self.epsilon * (self.relative_step or 2.5 / max(self.steps, 2.5))
        images = originals
        if self.random_start:
            images = (originals + self.epsilon * self._point_in_unit_ball(target, search)).clamp(
                0, 1
            )
        for _ in range(self.steps):
            _, gradient = target.ascent(images, search.goals, rough=True)
            change = (images - originals).add_(self._steepest(gradient), alpha=step)
            images = self._project(change).add_(originals).clamp_(0, 1)
        return search.finished(images, self.steps)

    @abstractmethod
    def _point_in_unit_ball(self, target: Target, search: Search) -> Tensor: ...

    @abstractmethod
    def _steepest(self, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def _project(self, change: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class BIM(_Projected):
    """The basic iterative method in an L2 ball of radius `epsilon`. Returns the last iterate.

    Kurakin, Goodfellow and Bengio, "Adversarial Examples in the Physical World", 2017. The
    defaults are those of Uelwer, Michels and De Candido.

    >>> bool(attacks.BIM(epsilon=0.25, steps=10)(model, images[:3]).norm.max() <= 0.25)
    True
    """

    epsilon: float = 0.5
    steps: int = 100
    relative_step: float | None = 0.2

    name = "bim"

    def _point_in_unit_ball(self, target: Target, search: Search) -> Tensor:
        radius = target.uniform(search)[:, 0, 0, 0] ** (1 / search.originals[0].numel())
        return each(radius) * unit(target.noise(search))

    def _steepest(self, gradient: Tensor) -> Tensor:
        return unit(gradient)

    def _project(self, change: Tensor) -> Tensor:
        return change.mul_(each((self.epsilon / length(change)).clamp_max(1)))


@dataclass(frozen=True, kw_only=True)
class PGD(_Projected):
    """Signed steps in an L-infinity box of radius `epsilon`, by default of 2.5 epsilon in all.

    Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018.

    >>> attacks.PGD(epsilon=0.3, steps=10)(model, images[:3]).success
    array([ True,  True,  True])
    """

    epsilon: float = 8 / 255
    steps: int = 20

    name = "pgd"
    order = math.inf

    def _point_in_unit_ball(self, target: Target, search: Search) -> Tensor:
        return 2 * target.uniform(search) - 1

    def _steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign_()

    def _project(self, change: Tensor) -> Tensor:
        return change.clamp_(-self.epsilon, self.epsilon)
