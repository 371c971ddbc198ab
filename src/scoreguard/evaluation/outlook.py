"""What a threshold catches, from the scores of attacks that were made earlier."""

from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from scoreguard.detection.attack_scores import AttackScores
from scoreguard.detection.calibration import clean_images_needed
from scoreguard.detection.detector import Detector
from scoreguard.evaluation.attackers import attackers_of, flagged_at, mean_over, worst_first
from scoreguard.evaluation.metrics import Outlook
from scoreguard.evaluation.rates import Rate, rate
from scoreguard.scores.table import ScoreTable

_USUAL_RATES = (0.05, 0.01, 0.001)


def operating_points(test: ScoreTable, detector: Detector) -> list[Outlook]:
    """The usual rates and the detector's own, on this table's attacks and clean images."""
    provenance = structs.replace(detector.provenance, attacks=test.provenance.attacks)
    attacked = AttackScores.of(test, detector, most=len(test))
    detector, clean = (
        replace(detector, provenance=provenance, attacked=attacked),
        test[test.is_clean],
    )
    scores = detector.suspicion(clean.logits, clean.gates)

    def point(fpr: float) -> Outlook:
        flagged = flagged_at(detector, scores, fpr)
        alarms = Rate() if flagged is None else rate(flagged)
        return structs.replace(outlook_of(detector, fpr), false_alarm_rate=alarms)

    return list(map(point, sorted({*_USUAL_RATES, detector.fpr}, reverse=True)))


def outlook_of(detector: Detector, fpr: float | None = None) -> Outlook:
    fpr, attacked = detector.fpr if fpr is None else fpr, detector.attacked
    if (missing := clean_images_needed(fpr) - len(detector.calibration)) > 0:
        return Outlook(fpr, missing)
    attack, sources, is_rare, scores, _ = attacked.rows.T
    flagged = detector.with_fpr(fpr).verdict(scores)[1]
    caught = partial(mean_over, sources.astype(np.int64), [is_rare == 0, is_rare == 1], flagged)
    rows = {name: attack == place for place, name in enumerate(attacked.names)}
    attackers = attackers_of(rows, detector.provenance)
    return Outlook(
        fpr,
        0,
        worst_first({who: caught(*(rows[n] for n in own)) for who, own in attackers.items()}),
        worst_first({name: caught(each) for name, each in rows.items()}),
    )
