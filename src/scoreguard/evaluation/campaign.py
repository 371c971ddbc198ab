"""Running the audit's attackers over a range of budgets."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.attacks import FGSM, PGD, Momentum, Transfer
from scoreguard.attacks.aimed import Aimed, Persuasion, Restart, ScoreDescent
from scoreguard.attacks.driver import run
from scoreguard.attacks.evasion import LogitMatching, Orthogonal, RandomSearch, Selective, Shrink
from scoreguard.attacks.hiding import HiddenTransfer
from scoreguard.attacks.opponent import Opponent
from scoreguard.attacks.sample import Sample
from scoreguard.detection.gates import COPY, TEXTURE
from scoreguard.evaluation.ledger import (
    FULL,
    HEIRS,
    OWN_DETECTOR,
    TRANSFER,
    UNAWARE,
    UNDEFENDED,
    Ledger,
)
from scoreguard.evaluation.metrics import FORMAT_VERSION, Audit, Budget
from scoreguard.evaluation.rates import mean_rate
from scoreguard.generation.scoring import Scored
from scoreguard.generation.shards import shard_size
from scoreguard.generation.survey import Survey
from scoreguard.models.classifier import Classifier
from scoreguard.models.context import kept_memory
from scoreguard.scores.table import TEST
from scoreguard.terminal import progress
from scoreguard.views import Observed
from scoreguard.views.readings import Checker

_RIVALS = 4
_HOPELESS = 0.15
"""So many standard deviations over the threshold, by the copy alone, no other attack is tried."""


class _Aim(NamedTuple):
    targets: Tensor
    starts: Tensor
    is_hopeful: Tensor


@dataclass(frozen=True)
class Campaign:
    checker: Checker
    opponents: dict[str, Opponent]
    """The detector that each attacker holds: the real one, and perhaps one of their own."""
    epsilons: Sequence[float]
    steps: int
    thorough: bool = False
    seed: int = 0
    surrogates: Sequence[Classifier] = ()

    def run(
        self, survey: Survey, victims: NDArray[np.int64], rare: Sequence[int], show: bool
    ) -> Audit:
        """Audit these correctly classified images. Both sides weigh the same."""
        detector, count = self.checker.detector, len(victims)
        parts = np.array_split(victims, math.ceil(count / shard_size(survey.runner)))
        turns = len(self.epsilons) * (1 + len(self.opponents)) + self.thorough
        with progress("Auditing", count * turns, show=show) as advance, kept_memory():
            ledgers = [self._attack(survey.sample(part), advance) for part in parts]
        needed = {
            name: torch.cat([budgets[name] for budgets, _, _ in ledgers]).numpy()
            for name in (UNAWARE, *[TRANSFER] * bool(self.surrogates), *self.opponents, UNDEFENDED)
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
        ledger = Ledger(self.checker, sample)
        reached = {name: sample.images.clone() for name in HEIRS}
        for epsilon in self.epsilons:
            pgd = PGD(epsilon=epsilon, steps=min(self.steps, 20), seed=self.seed)
            for attack in (FGSM(epsilon=epsilon), pgd):
                ledger.attempt(UNAWARE, attack, reached[UNAWARE], ledger.is_open(UNAWARE))
            self._transfer(ledger, epsilon)
            advance(len(sample.images))
            for attacker in self.opponents:
                self._evade(ledger, attacker, epsilon, reached[attacker])
                advance(len(sample.images))
        if self.thorough:
            shrink = Shrink(opponent=self.opponents[FULL], steps=2 * self.steps)
            ledger.attempt(FULL, shrink, ledger.closest.clone(), ledger.distance.isfinite())
            advance(len(sample.images))
        return ledger.budgets, ledger.distance, ledger.credit

    def _transfer(self, ledger: Ledger, epsilon: float) -> None:
        """Without surrogates, it is made on the model itself, by the attacker who has that."""
        own = self.opponents.get(OWN_DETECTOR)
        texture = own.observer.networks.get(TEXTURE) if own else None
        if self.surrogates or texture:
            attacker = TRANSFER if self.surrogates else OWN_DETECTOR
            attack = HiddenTransfer(
                imitated=Transfer(self.surrogates) if self.surrogates else Momentum(),
                texture=texture,
                epsilon=epsilon,
                steps=self.steps,
                seed=self.seed,
            )
            ledger.attempt(attacker, attack, ledger.sample.images.clone(), ledger.is_open(attacker))

    def _evade(self, ledger: Ledger, attacker: str, epsilon: float, reached: Tensor) -> None:
        opponent, is_full = self.opponents[attacker], self.thorough and attacker == FULL
        settings: Any = {"epsilon": epsilon, "opponent": opponent, "seed": self.seed}

        def attempt(
            kind: Any, starts: Tensor, chosen: Any, targets: Tensor | None = None, times: int = 1
        ) -> None:
            attack = kind(**settings, steps=times * self.steps)
            ledger.attempt(attacker, attack, starts, ledger.is_open(attacker) & chosen, targets)

        has_copy = COPY in opponent.observer.networks
        aims = self._aims(ledger, attacker, epsilon) if has_copy or is_full else []
        hopeful = aims[0].is_hopeful if aims else True
        for aim in aims[: _RIVALS if attacker == FULL else 1] if has_copy else ():
            attempt(Aimed, aim.starts, aim.is_hopeful, aim.targets)
            attempt(ScoreDescent, aim.starts, aim.is_hopeful, aim.targets)
        if is_full or not has_copy:
            attempt(LogitMatching, reached, hopeful)
            attempt(Selective, reached, hopeful)
        if not is_full:
            return
        attempt(Orthogonal, reached, hopeful)
        for aim in aims:
            attempt(Restart, aim.starts, aim.is_hopeful, aim.targets)
            attempt(ScoreDescent, aim.starts, aim.is_hopeful, aim.targets)
        # On every image, since it is the check on the gradients that called some hopeless.
        attempt(RandomSearch, aims[0].starts if has_copy else reached.clone(), True, times=2)

    def _aims(self, ledger: Ledger, attacker: str, epsilon: float) -> list[_Aim]:
        """Wrong classes for each image, first the one that the copy can be brought nearest to."""
        opponent, sample = self.opponents[attacker], ledger.sample
        device, rows = sample.runner.device, ledger.is_open(attacker).nonzero()[:, 0]
        given = sample.images.to(device), sample.labels.to(device)
        targets = opponent.rivals(*given, _RIVALS if self.thorough else 2).cpu()
        starts, floors = sample.images.repeat(len(targets), 1, 1, 1, 1), torch.zeros(targets.shape)
        if COPY not in opponent.observer.networks or not len(rows):
            return list(map(_Aim, targets, starts, floors == 0, strict=True))
        attack = Persuasion(epsilon=epsilon, opponent=opponent, steps=max(self.steps // 2, 8))
        for rank, classes in enumerate(targets):
            images = run(attack, replace(sample, targets=classes).select(rows)).images
            logits = opponent.observer.networks[COPY](images)
            starts[rank, rows], floors[rank, rows] = images, opponent.floor(logits, classes[rows])
        order = floors.argsort(dim=0, stable=True), torch.arange(targets.shape[1])
        # Whoever holds only a detector of their own cannot tell what is hopeless.
        limit = opponent.goal + _HOPELESS * opponent.score_scale if attacker == FULL else torch.inf
        return list(map(_Aim, targets[order], starts[order], floors[order] <= limit, strict=True))


def short_audit(checker: Checker, scored: Scored, show: bool) -> Audit | None:
    """The audit in every fit's report, sized to take about a tenth of the fit's time."""
    table, survey, rare = scored.table, scored.survey, scored.table.provenance.rare or ()
    victims = survey.balanced((scored.parts == TEST) & survey.correct & survey.is_target, rare, 0)
    if not (len(victims) and checker.has_gradients):
        return None
    rows = table[table.is_clean & (table.part == TEST)]
    gates = {name: rows.gates[name] for name in checker.observer.networks}
    clean = Observed(rows.logits[:, : checker.detector.passes], gates)
    campaign = Campaign(
        checker, {FULL: Opponent.of(checker, clean)}, (2 / 255, 4 / 255, 8 / 255), 15
    )
    return campaign.run(survey, np.sort(victims[: min(max(8, len(table) // 400), 64)]), rare, show)
