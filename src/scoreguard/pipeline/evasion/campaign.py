"""Running the audit's attackers over a range of budgets, with the real check as the judge."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.attacks import FGSM, PGD
from scoreguard.attacks.driver import Sample, run
from scoreguard.attacks.geometry import length, rounded
from scoreguard.detection.metrics import mean_rate, rate
from scoreguard.detection.splits import TEST
from scoreguard.detection.table import ScoreTable
from scoreguard.pipeline.evasion import adaptive
from scoreguard.pipeline.evasion.adaptive import Victims
from scoreguard.pipeline.evasion.opponent import Opponent
from scoreguard.pipeline.guard import Guard
from scoreguard.pipeline.survey import Survey
from scoreguard.terminal import progress

FORMAT_VERSION = 1
UNDEFENDED, UNAWARE, OWN_DETECTOR, FULL = "undefended", "unaware", "own_detector", "full_knowledge"
_LADDER = (UNAWARE, OWN_DETECTOR, FULL, UNDEFENDED)
"""Each can do whatever those before it can, so it inherits their successes."""
_SHORT_EPSILONS = (2 / 255, 4 / 255, 8 / 255)
_GRADIENT_STAGES = (
    ("logit_matching", adaptive.logit_matching, 0.5),
    ("selective", adaptive.selective, 0.15),
    ("orthogonal", adaptive.orthogonal, 0.15),
)


@dataclass
class _Ledger:
    """For one batch: the smallest budget at which each attacker won each image."""

    guard: Guard
    sample: Sample
    budgets: dict[str, Tensor]
    closest: Tensor
    distance: Tensor
    credit: Counter[str]

    def open_rows(self, attacker: str) -> Tensor:
        return self.budgets[attacker].isinf().nonzero()[:, 0]

    def submit(
        self, attacker: str, attack: str, rows: Tensor, images: Tensor, epsilon: float
    ) -> None:
        images = rounded(images.cpu())
        verdicts = self.guard.check_pixels(images.numpy())
        change = images - self.sample.images[rows]
        wrong = torch.from_numpy(verdicts.label) != self.sample.labels[rows]
        wrong &= torch.from_numpy(verdicts.label >= 0) & (
            length(change, torch.inf) <= epsilon + 1e-5
        )
        evades = wrong & ~torch.from_numpy(verdicts.flagged)
        self.credit[attack if attacker == FULL else attacker] += int(
            (evades & self.budgets[FULL][rows].isinf()).sum()
        )
        for name in _LADDER[_LADDER.index(attacker) :]:
            won = rows[wrong if name == UNDEFENDED else evades]
            self.budgets[name][won] = self.budgets[name][won].clamp_max(epsilon)
        closer = evades & (length(change) < self.distance[rows])
        self.closest[rows[closer]], self.distance[rows[closer]] = (
            images[closer],
            length(change)[closer],
        )


@dataclass(frozen=True)
class Campaign:
    guard: Guard
    opponent: Opponent
    copy: Opponent | None
    """The attacker's own detector, if that attacker takes part."""
    epsilons: Sequence[float]
    steps: int
    thorough: bool
    seed: int

    def run(
        self, seen: Survey, victims: NDArray[np.int64], rare: Sequence[int], show: bool
    ) -> dict[str, Any]:
        """Audit these correctly classified images. The result is audit.json."""
        runner, count = self.guard.runner, len(victims)
        budgets: dict[str, list[Tensor]] = {name: [] for name in _LADDER}
        distances, credit = [], Counter[str]()
        with progress("Auditing", count * len(self.epsilons), show=show) as advance:

            def attack(rows: slice) -> None:
                ledger = self._attack(seen.sample(runner, victims[rows]), advance)
                for name in _LADDER:
                    budgets[name].append(ledger.budgets[name])
                distances.append(ledger.distance)
                credit.update(ledger.credit)

            runner.in_batches(attack, count, self.guard.detector.passes)
        is_rare = np.isin(seen.labels[victims], rare)

        def evaded(hits: NDArray[np.bool_]) -> dict[str, Any]:
            """Both sides weigh the same."""
            if not is_rare.any():
                return rate(hits)
            return mean_rate([hits[is_rare], hits[~is_rare]], [victims[is_rare], victims[~is_rare]])

        needed = {
            name: torch.cat(parts).numpy()
            for name, parts in budgets.items()
            if self.copy or name != OWN_DETECTOR
        }
        median = float(torch.cat(distances).median())
        return {
            "format_version": FORMAT_VERSION,
            "method": self.guard.detector.method,
            "fpr": self.guard.detector.fpr,
            "images": count,
            "rare_images": int(is_rare.sum()),
            "steps": self.steps,
            "budgets": [
                {
                    "epsilon": epsilon,
                    "evasion_rate": evaded(needed[FULL] <= epsilon)["rate"],
                    "attackers": {name: evaded(least <= epsilon) for name, least in needed.items()},
                }
                for epsilon in self.epsilons
            ],
            "median_l2": median if self.thorough and np.isfinite(median) else None,
            "first_evaded_by": dict(credit),
        }

    def _attack(self, sample: Sample, advance: Any) -> _Ledger:
        never = torch.full((len(sample.images),), torch.inf, dtype=torch.float64)
        budgets = {name: never.clone() for name in _LADDER}
        ledger = _Ledger(
            self.guard, sample, budgets, sample.images.clone(), never.float(), Counter()
        )
        progress_of = {OWN_DETECTOR: sample.images.clone(), FULL: sample.images.clone()}
        for epsilon in self.epsilons:
            for attack in (
                FGSM(epsilon=epsilon),
                PGD(epsilon=epsilon, steps=min(self.steps, 20), seed=self.seed),
            ):
                if len(rows := ledger.open_rows(UNAWARE)):
                    ledger.submit(
                        UNAWARE, attack.name, rows, run(attack, sample.select(rows)).images, epsilon
                    )
            for attacker, opponent in ((OWN_DETECTOR, self.copy), (FULL, self.opponent)):
                if opponent:
                    self._adapt(ledger, attacker, opponent, progress_of[attacker], epsilon)
            advance(len(sample.images))
        if self.thorough and len(rows := ledger.distance.isfinite().nonzero()[:, 0]):
            victims = self._victims(sample, rows, 1.0)
            closest = adaptive.shrink(
                self.opponent, victims, ledger.closest[rows].to(victims.originals), 2 * self.steps
            )
            ledger.submit(FULL, "shrink", rows, closest, 1.0)
        return ledger

    def _adapt(
        self, ledger: _Ledger, attacker: str, opponent: Opponent, images: Tensor, epsilon: float
    ) -> None:
        """Each attack takes up the images that are left, where the one before it stopped."""
        stages = _GRADIENT_STAGES if self.thorough and attacker == FULL else _GRADIENT_STAGES[:2]
        for name, direction, pace in stages:
            if len(rows := ledger.open_rows(attacker)):
                victims = self._victims(ledger.sample, rows, epsilon)
                start = images[rows].to(victims.originals)
                images[rows] = adaptive.follow(
                    direction, opponent, victims, start, self.steps, pace
                ).cpu()
                ledger.submit(attacker, name, rows, images[rows], epsilon)
        if self.thorough and attacker == FULL and len(rows := ledger.open_rows(FULL)):
            victims = self._victims(ledger.sample, rows, epsilon)
            found = adaptive.random_search(
                opponent, victims, images[rows].to(victims.originals), 2 * self.steps, self.seed
            )
            ledger.submit(FULL, "random_search", rows, found, epsilon)

    def _victims(self, sample: Sample, rows: Tensor, epsilon: float) -> Victims:
        device = self.guard.runner.device
        return Victims(sample.images[rows].to(device), sample.labels[rows].to(device), epsilon)


def short_audit(
    guard: Guard, seen: Survey, usable: NDArray[np.bool_], table: ScoreTable, show: bool
) -> dict[str, Any]:
    """The audit in every fit's report, sized to take about a tenth of the fit's time."""
    count = min(max(8, len(table) // 400), 64)
    victims = seen.balanced(usable & seen.correct, table.info["rare"], 0)[:count]
    opponent = Opponent.of(
        guard, table.logits[table.is_clean & (table.part == TEST), : guard.detector.passes]
    )
    campaign = Campaign(guard, opponent, None, _SHORT_EPSILONS, 15, False, 0)
    return campaign.run(seen, np.sort(victims), table.info["rare"], show)
