"""Measuring detectors on the test part of a score table."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import SCORES
from scoreguard.detection.methods import BASELINES, Method
from scoreguard.detection.svm import Tuning
from scoreguard.evaluation import metrics as m
from scoreguard.evaluation.attackers import by_attacker, flagged_at, mean_over
from scoreguard.evaluation.outlook import operating_points
from scoreguard.evaluation.rates import Rate, auroc, rate
from scoreguard.scores.kinds import Array
from scoreguard.scores.sides import RARE, sides_of, with_rare_classes
from scoreguard.scores.table import CALIBRATION, FIT, HARMLESS, OWN, OWN_HARMLESS, TEST, ScoreTable
from scoreguard.terminal import notify

_UNUSED = "The {} gate was not seen to help on the validation images, and was left out."
_ROC_ALARMS = np.geomspace(0.002, 1, 40)
_STRENGTH_BINS = 8


def fit_beside_baselines(
    table: ScoreTable,
    method: Method,
    fpr: float,
    tuning: Tuning,
    networks: Mapping[str, Mapping[str, Array]] | None = None,
) -> tuple[Detector, m.Metrics]:
    """The detector asked for, and its metrics beside those of the baselines."""
    names = dict.fromkeys([*BASELINES, method.name])
    detectors = {name: Detector.from_table(table, name, fpr, tuning, networks) for name in names}
    chosen = detectors[method.name]
    notices = [_UNUSED.format(name) for name in networks or () if name not in chosen.gates]
    for notice in notices:
        notify(notice)
    return chosen, replace(measure(table, chosen, list(detectors.values())), notices=notices)


def without_harmless(
    table: ScoreTable, networks: Mapping[str, Mapping[str, Array]], like: Detector, tuning: Tuning
) -> m.MethodMetrics:
    """Of a detector that is only measured on the user's harmless images."""
    others = table[table.attack != OWN_HARMLESS]
    plain = Detector.from_table(others, like.method, like.fpr, tuning, networks)
    return measure(table, plain).own


def measure(table: ScoreTable, chosen: Detector, compared: Sequence[Detector] = ()) -> m.Metrics:
    table, attacks = with_rare_classes(table), table.attacks()
    # A rare class has few images, so those that calibrate are attacked too.
    test = table[(table.part == TEST) | ((table.part == CALIBRATION) & table.is_attacked)]
    return m.Metrics(
        format_version=m.FORMAT_VERSION,
        method=chosen.method,
        fpr=chosen.fpr,
        views=chosen.provenance.views,
        passes_per_image=chosen.passes,
        early_exits=_early_exits(test[test.is_clean], chosen),
        gates=list(chosen.gates) or [SCORES],
        images={
            FIT: int((table.is_clean & (table.part == FIT)).sum()),
            CALIBRATION: len(chosen.calibration),
            TEST: int(test.is_clean.sum()),
        },
        attacks={name: _attack(table, name) for name in attacks},
        methods={d.method: _method(test, d, attacks) for d in compared or [chosen]},
        notices=[],
        classes=chosen.classes,
        protected=list(map(chosen.provenance.class_name, chosen.provenance.protected)),
        operating_points=operating_points(test, chosen),
        rare_classes=list(map(chosen.provenance.class_name, table.provenance.rare or ())),
    )


def _early_exits(clean: ScoreTable, detector: Detector) -> Rate | None:
    return rate(~detector.needs_views(clean.logits, clean.gates)) if detector.screen else None


def _attack(table: ScoreTable, name: str) -> m.AttackFacts:
    def median(norms: NDArray[Any]) -> float | None:
        norms = norms[rows & table.success & np.isfinite(norms)]
        return float(np.median(norms)) if len(norms) else None

    rows, provenance = table.attack == name, table.provenance
    success = rate(table.success[rows & ((table.label >= 0) | (name != OWN))])
    settings, rare = provenance.attacks.get(name), provenance.rare_attacks.get(name)
    return m.AttackFacts(
        settings, success, median(table.l2), median(table.linf), rare, name in provenance.fixed
    )


def _method(tried: ScoreTable, detector: Detector, attacks: list[str]) -> m.MethodMetrics:
    # A row that cannot be judged is flagged, as it is in `check`.
    gates = detector.gate_scores(tried.logits, tried.gates)
    every = np.nan_to_num(
        detector.combined(gates, tried.predicted), nan=detector.calibration[-1] + 1
    )
    test, scores = tried[tried.success], every[tried.success]
    (_, flagged), clean, attacked = detector.verdict(scores), test.is_clean, test.is_attacked
    rows, sides = {name: test.attack == name for name in attacks}, sides_of(test)
    strictly = flagged_at(detector, scores, 0.01)
    thresholds = np.quantile(scores[clean], 1 - _ROC_ALARMS) if clean.any() else np.zeros(0)
    predicted, edges = test.predicted, np.histogram_bin_edges(scores, 40)
    is_suspect = detector.verdict(every)[1] & tried.is_finite & (tried.label >= 0)
    is_recovered = detector.likeliest(tried.logits, tried.gates, is_suspect) == tried.label
    is_wrong = (predicted != test.label) & (test.label >= 0)
    # Where the model's own predictions stood in for labels, it makes no mistakes.
    can_err = clean & (test.label >= 0) & (clean & is_wrong).any()
    caught = partial(mean_over, test.source, sides.values())

    def by_attack(r: NDArray[np.bool_]) -> m.Caught:
        roc = (scores[r, None] > thresholds).mean(axis=0).round(4).tolist() if r.any() else []
        strict = None if strictly is None else caught(strictly, r)
        return m.Caught(caught(flagged, r), strict, auroc(scores[clean], scores[r]), roc)

    def by_side(side: NDArray[np.bool_]) -> m.Side:
        each = {name: caught(flagged, r & side) for name, r in rows.items()}
        mean = caught(flagged, *(r & side for r in rows.values()))
        return m.Side(mean, rate(flagged[clean & side]), each)

    def by_class(label: int) -> m.ClassRate:
        alarms = rate(flagged[clean & (predicted == label)])
        return m.ClassRate(**asdict(alarms), name=detector.provenance.class_name(label))

    return m.MethodMetrics(
        detection_rate=caught(flagged, *rows.values()),
        false_alarm_rate=rate(flagged[clean]),
        false_alarms_after={
            name.removeprefix(HARMLESS): rate(flagged[(test.attack == name) & ~is_wrong])
            for name in np.unique(test.attack[~clean & ~attacked]).tolist()
        },
        false_alarms_by_class=list(map(by_class, np.unique(predicted[clean]).tolist())),
        attacks={name: by_attack(r) for name, r in rows.items()},
        roc_false_alarms=_ROC_ALARMS.round(5).tolist(),
        threshold=detector.threshold,
        histogram=m.Histogram(
            edges.tolist(), *(np.histogram(scores[r], edges)[0].tolist() for r in (clean, attacked))
        ),
        by_strength=_by_strength(test.l2[attacked], flagged[attacked]),
        sides={name: by_side(side) for name, side in sides.items() if RARE in sides},
        attackers=by_attacker(tried, every, gates, is_recovered, detector),
        recovered_false_alarms=rate(
            is_recovered[tried.success][clean & flagged & (test.label >= 0)]
        ),
        mistaken_false_alarms=rate(is_wrong[can_err & flagged]),
        false_alarms_on_mistakes=rate(flagged[clean & is_wrong]),
    )


def _by_strength(l2: NDArray[Any], flagged: NDArray[np.bool_]) -> list[m.StrengthRate]:
    known = np.flatnonzero(l2 > 0)
    if len(known) < 2 * _STRENGTH_BINS:
        return []
    bins = np.array_split(known[np.argsort(l2[known])], _STRENGTH_BINS)
    return [m.StrengthRate(**asdict(rate(flagged[r])), l2=float(np.median(l2[r]))) for r in bins]
