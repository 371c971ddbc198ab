"""Running the audit's attackers over a range of budgets, with the real check as the judge."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.attacks import FGSM, PGD, Attack
from scoreguard.attacks.driver import run
from scoreguard.attacks.evasion import LogitMatching, Orthogonal, RandomSearch, Selective, Shrink
from scoreguard.attacks.geometry import length
from scoreguard.attacks.opponent import Opponent
from scoreguard.attacks.sample import Sample
from scoreguard.evaluation.metrics import FORMAT_VERSION, Audit, Budget
from scoreguard.evaluation.rates import mean_rate
from scoreguard.generation.scoring import Scored
from scoreguard.generation.survey import Survey
from scoreguard.scores.table import TEST
from scoreguard.terminal import progress
from scoreguard.views import Observed
from scoreguard.views.readings import Checker

UNDEFENDED, UNAWARE, OWN_DETECTOR, FULL = "undefended", "unaware", "own_detector", "full_knowledge"
_LADDER = (UNAWARE, OWN_DETECTOR, FULL, UNDEFENDED)
"""Each can do whatever those before it can, so it inherits their successes."""


class _Ledger:
    """For one batch: the smallest budget at which each attacker won each image."""

    def __init__(self, checker: Checker, sample: Sample) -> None:
        self.checker, self.sample, self.credit = checker, sample, Counter[str]()
        self.closest, self.distance = (
            sample.images.clone(),
            torch.full((len(sample.images),), torch.inf),
        )
        self.budgets = {name: self.distance.double() for name in _LADDER}

    def attempt(
        self, attacker: str, attack: Attack, starts: Tensor, is_open: Tensor | None = None
    ) -> None:
        """Attack the images that `attacker` has not won yet. `starts` moves on to the results."""
        rows = (self.budgets[attacker].isinf() if is_open is None else is_open).nonzero()[:, 0]
        if not len(rows):
            return
        sample = replace(self.sample.select(rows), starts=starts[rows])
        starts[rows] = images = run(attack, sample).images
        verdicts, distance = self.checker.pixels(images.numpy()), length(images - sample.images)
        wrong = torch.from_numpy((verdicts.label != sample.labels.numpy()) & (verdicts.label >= 0))
        evades = wrong & ~torch.from_numpy(verdicts.flagged)
        is_first = evades & self.budgets[FULL][rows].isinf()
        self.credit[attack.name if attacker == FULL else attacker] += int(is_first.sum())
        for name in _LADDER[_LADDER.index(attacker) :]:
            won = rows[wrong if name == UNDEFENDED else evades]
            self.budgets[name][won] = self.budgets[name][won].clamp_max(attack.budget)
        closer = evades & (distance < self.distance[rows])
        self.closest[rows[closer]], self.distance[rows[closer]] = images[closer], distance[closer]


@dataclass(frozen=True)
class Campaign:
    checker: Checker
    opponents: dict[str, Opponent]
    """The detector that each attacker holds: the real one, and perhaps one of their own."""
    epsilons: Sequence[float]
    steps: int
    thorough: bool = False
    seed: int = 0

    def run(
        self, survey: Survey, victims: NDArray[np.int64], rare: Sequence[int], show: bool
    ) -> Audit:
        """Audit these correctly classified images. Both sides weigh the same."""
        detector, count = self.checker.detector, len(victims)
        with progress("Auditing", count * len(self.epsilons), show=show) as advance:
            ledgers = survey.runner.in_batches(
                lambda rows: self._attack(survey.sample(victims[rows]), advance),
                count,
                detector.passes,
            )
        needed = {
            name: torch.cat([budgets[name] for budgets, _, _ in ledgers]).numpy()
            for name in _LADDER
            if name != OWN_DETECTOR or name in self.opponents
        }
        is_rare = np.isin(survey.labels[victims], rare)

        def budget(epsilon: float) -> Budget:
            sources = [victims[is_rare], victims[~is_rare]]
            rates = {
                name: mean_rate([least[is_rare] <= epsilon, least[~is_rare] <= epsilon], sources)
                for name, least in needed.items()
            }
            return Budget(epsilon, rates[FULL].rate or 0.0, rates)

        median = float(torch.cat([distance for _, distance, _ in ledgers]).median())
        credit = Counter[str]()
        for *_, each in ledgers:
            credit.update(each)
        return Audit(
            *(FORMAT_VERSION, detector.method, detector.fpr, count, self.steps),
            budgets=list(map(budget, self.epsilons)),
            median_l2=median if self.thorough and np.isfinite(median) else None,
            first_evaded_by=dict(credit),
            rare_images=int(is_rare.sum()),
        )

    def _attack(
        self, sample: Sample, advance: Callable[[int], None]
    ) -> tuple[dict[str, Tensor], Tensor, Counter[str]]:
        """Each attack takes up the images that are left, where the one before it stopped."""
        ledger, steps = _Ledger(self.checker, sample), self.steps
        reached = {name: sample.images.clone() for name in _LADDER}
        for epsilon in self.epsilons:
            for attack in (
                FGSM(epsilon=epsilon),
                PGD(epsilon=epsilon, steps=min(steps, 20), seed=self.seed),
            ):
                ledger.attempt(UNAWARE, attack, reached[UNAWARE])
            for attacker, opponent in self.opponents.items():
                stages: dict[Any, int] = {LogitMatching: steps, Selective: steps}
                if self.thorough and attacker == FULL:
                    stages |= {Orthogonal: steps, RandomSearch: 2 * steps}
                for kind, count in stages.items():
                    attack = kind(epsilon=epsilon, opponent=opponent, steps=count, seed=self.seed)
                    starts = (
                        reached[attacker].clone() if kind is RandomSearch else reached[attacker]
                    )
                    ledger.attempt(attacker, attack, starts)
            advance(len(sample.images))
        if self.thorough:
            shrink = Shrink(opponent=self.opponents[FULL], steps=2 * steps)
            ledger.attempt(FULL, shrink, ledger.closest.clone(), ledger.distance.isfinite())
        return ledger.budgets, ledger.distance, ledger.credit


def short_audit(checker: Checker, scored: Scored, show: bool) -> Audit | None:
    """The audit in every fit's report, sized to take about a tenth of the fit's time."""
    table, survey, rare = scored.table, scored.survey, scored.table.provenance.rare or ()
    victims = survey.balanced((scored.parts == TEST) & survey.correct, rare, 0)
    if not (len(victims) and checker.runner.has_gradients):
        return None
    rows = table[table.is_clean & (table.part == TEST)]
    clean = Observed(rows.logits[:, : checker.detector.passes], rows.gates)
    campaign = Campaign(
        checker, {FULL: Opponent.of(checker, clean)}, (2 / 255, 4 / 255, 8 / 255), 15
    )
    return campaign.run(survey, np.sort(victims[: min(max(8, len(table) // 400), 64)]), rare, show)
