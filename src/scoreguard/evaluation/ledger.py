"""Which of the audit's attackers has won which image, with the real check as the judge."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from scoreguard.attacks import Attack
from scoreguard.attacks.driver import run
from scoreguard.attacks.geometry import length
from scoreguard.attacks.sample import Sample
from scoreguard.views.readings import Checker

UNDEFENDED, UNAWARE, OWN_DETECTOR, FULL = "undefended", "unaware", "own_detector", "full_knowledge"
TRANSFER = "transfer"
HEIRS = {
    UNAWARE: (OWN_DETECTOR, FULL),
    TRANSFER: (OWN_DETECTOR, FULL),
    OWN_DETECTOR: (FULL,),
    FULL: (),
}
"""Those who can do whatever each attacker can, and so inherit their successes."""


class Ledger:
    """For one batch: the smallest budget at which each attacker won each image."""

    def __init__(self, checker: Checker, sample: Sample) -> None:
        self.checker, self.sample, self.credit = checker, sample, Counter[str]()
        self.closest = sample.images.clone()
        self.distance = torch.full((len(sample.images),), torch.inf)
        self.budgets = {name: self.distance.double() for name in (*HEIRS, UNDEFENDED)}

    def is_open(self, attacker: str) -> Tensor:
        return self.budgets[attacker].isinf()

    def attempt(
        self,
        attacker: str,
        attack: Attack,
        starts: Tensor,
        chosen: Tensor,
        targets: Tensor | None = None,
    ) -> None:
        """Attack the `chosen` images. `starts` moves on to the results."""
        if not len(rows := chosen.nonzero()[:, 0]):
            return
        sample = replace(self.sample, starts=starts, targets=targets).select(rows)
        starts[rows] = images = run(attack, sample).images
        verdicts, distance = self.checker.pixels(images.numpy()), length(images - sample.images)
        wrong = torch.from_numpy((verdicts.label != sample.labels.numpy()) & (verdicts.label >= 0))
        evades = wrong & ~torch.from_numpy(verdicts.flagged)
        is_first = evades & self.is_open(FULL)[rows]
        self.credit[attack.name if attacker == FULL else attacker] += int(is_first.sum())
        for name in (attacker, *HEIRS[attacker], UNDEFENDED):
            won = rows[wrong if name == UNDEFENDED else evades]
            self.budgets[name][won] = self.budgets[name][won].clamp_max(attack.budget)
        closer = evades & (distance < self.distance[rows])
        self.closest[rows[closer]], self.distance[rows[closer]] = images[closer], distance[closer]
