"""The fast gradient sign method."""

import math
from dataclasses import dataclass

from torch import Tensor

from scoreguard.attacks.base import FixedBudgetAttack
from scoreguard.attacks.target import Search, Target


@dataclass(frozen=True, kw_only=True)
class FGSM(FixedBudgetAttack):
    """One step of `epsilon` along the sign of the cross-entropy's gradient.

    Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples", 2015.

    >>> attacks.FGSM(epsilon=0.4)(model, images[:3]).success
    array([ True,  True,  True])
    """

    epsilon: float = 8 / 255

    name = "fgsm"
    order = math.inf

    def start(self, target: Target, search: Search) -> Search:
        _, gradient = target.ascent(search.originals, search.goals)
        return search.finished(self.stepped(search.originals, gradient), 1)

    def stepped(self, originals: Tensor, gradient: Tensor) -> Tensor:
        return (originals + self.epsilon * gradient.sign()).clamp(0, 1)
