"""Rates by attacker: who would make an attack, given what they hold."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.calibration import clean_images_needed, is_flagged, p_values
from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import Columns
from scoreguard.evaluation.metrics import Attacker
from scoreguard.evaluation.rates import Rate, mean_rate
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.sides import sides_of
from scoreguard.scores.table import ScoreTable

Mask = NDArray[np.bool_]
_ATTACKS = {
    "white-box": ("fgsm", "bim", "pgd", "apgd", "momentum", "cw", "ddn"),
    "transfer": ("transfer",),
    "query": ("square", "boundary", "hsj"),
    "patch": ("patch",),
}
_OTHER = "other"


def attackers_of(names: Iterable[str], provenance: Provenance) -> dict[str, list[str]]:
    attacks = defaultdict(list)
    for name in names:
        kind = provenance.attacks.get(name, {}).get("attack")
        attacks[next((who for who, own in _ATTACKS.items() if kind in own), _OTHER)].append(name)
    return attacks


def worst_first(rates: dict[str, Rate]) -> dict[str, Rate]:
    return dict(sorted(rates.items(), key=lambda each: (each[1].rate is None, each[1].rate)))


def mean_over(
    sources: NDArray[np.int64], sides: Collection[Mask], hits: Mask, *groups: Mask
) -> Rate:
    """The mean over the sides, of each side's mean over the groups of rows."""
    cells = [[cell for rows in groups if (cell := rows & side).any()] for side in sides]
    return mean_rate(
        [hits[cell] for side in cells for cell in side],
        [sources[cell] for side in cells for cell in side],
        [1 / len(side) for side in cells for _ in side],
    )


def flagged_at(detector: Detector, scores: NDArray[np.float64], fpr: float) -> Mask | None:
    """None where there are too few calibration images for that rate."""
    is_enough = len(detector.calibration) >= clean_images_needed(fpr)
    return detector.with_fpr(fpr).verdict(scores)[1] if is_enough else None


def by_attacker(
    test: ScoreTable,
    scores: NDArray[np.float64],
    gates: Columns,
    is_recovered: Mask,
    detector: Detector,
) -> dict[str, Attacker]:
    """The attacker who is caught least often comes first. `test` holds failed attempts too."""
    attacks = attackers_of(test.attacks(), test.provenance)
    flagged = detector.verdict(scores)[1]
    mean = partial(mean_over, test.source, sides_of(test).values())
    stricter = [flagged_at(detector, scores, fpr) for fpr in (0.01, 0.001)]
    alone = {
        name: is_flagged(p_values(gates[name].astype(float), gate.calibration), detector.fpr)
        for name, gate in detector.gates.items()
    }

    def measured(names: list[str]) -> Attacker:
        tried = [test.attack == name for name in names]
        fooled = [rows & test.success for rows in tried]
        percent, permille = (None if f is None else mean(f, *fooled) for f in stricter)
        through = mean(test.success & ~flagged, *tried)
        each = {name: mean(hits, *fooled) for name, hits in alone.items()}
        recovered = mean(is_recovered, *(rows & (test.label >= 0) for rows in fooled))
        return Attacker(mean(flagged, *fooled), percent, permille, through, names, each, recovered)

    found = {who: measured(names) for who, names in attacks.items()}
    order = worst_first({who: each.detection_rate for who, each in found.items()})
    return {who: found[who] for who in order}
