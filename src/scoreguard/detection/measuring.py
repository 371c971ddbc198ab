"""Measuring detectors on the test part of a score table. The result is metrics.json."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.calibration import clean_images_needed, is_flagged, p_values
from scoreguard.detection.detector import Detector
from scoreguard.detection.metrics import auroc, mean_rate, rate
from scoreguard.detection.sides import RARE, sides_of, with_rare_classes
from scoreguard.detection.splits import CALIBRATION, FIT, TEST
from scoreguard.detection.table import HARMLESS, OWN, ScoreTable

FORMAT_VERSION = 1
_ROC_ALARMS = np.geomspace(0.002, 1, 40)
_STRENGTH_BINS = 8


def measure(table: ScoreTable, detectors: Mapping[str, Detector], method: str) -> dict[str, Any]:
    """`method` names the detector that the user keeps; the others stand beside it."""
    table = with_rare_classes(table)
    # A rare class has few images, so those that calibrate are attacked too.
    test = table[(table.part == TEST) | ((table.part == CALIBRATION) & table.is_attacked)]
    chosen = detectors[method]
    return {
        "format_version": FORMAT_VERSION,
        "method": method,
        "fpr": chosen.fpr,
        "views": chosen.info.get("views", []),
        "passes_per_image": chosen.passes,
        "images": {
            FIT: int((table.is_clean & (table.part == FIT)).sum()),
            CALIBRATION: len(chosen.calibration),
            TEST: int(test.is_clean.sum()),
        },
        "rare_classes": [_class_name(label, chosen) for label in table.info["rare"]],
        "attacks": {name: _attack(table, name) for name in table.attacks()},
        "methods": {
            name: _method(test, detector, table.attacks()) for name, detector in detectors.items()
        },
        "notices": [],
    }


def _attack(table: ScoreTable, name: str) -> dict[str, Any]:
    rows = table.attack == name
    succeeded = rows & table.success
    return {
        "settings": table.info.get("attacks", {}).get(name),
        "rare_settings": table.info.get("rare_attacks", {}).get(name),
        "yield": rate(table.success[rows & ((table.label >= 0) | (name != OWN))]),
        "median_l2": _median(table.l2[succeeded]),
        "median_linf": _median(table.linf[succeeded]),
    }


def _median(values: NDArray[Any]) -> float | None:
    values = values[np.isfinite(values)]
    return float(np.median(values)) if len(values) else None


def _method(test: ScoreTable, detector: Detector, attacks: list[str]) -> dict[str, Any]:
    test = test[test.success]
    # A row that cannot be judged is flagged, as it is in `check`.
    scores = np.nan_to_num(detector.scores(test.logits), nan=detector.calibration[-1] + 1)
    p_value = p_values(scores, detector.calibration)
    flagged, clean, attacked = is_flagged(p_value, detector.fpr), test.is_clean, test.is_attacked
    rows = {name: test.attack == name for name in attacks}
    can_reach_one_percent = len(detector.calibration) >= clean_images_needed(0.01)
    thresholds = np.quantile(scores[clean], 1 - _ROC_ALARMS) if clean.any() else np.zeros(0)
    harmless = sorted(set(test.attack[~clean & ~attacked].tolist()))
    sides = sides_of(test)

    def caught(hits: NDArray[np.bool_], *chosen: NDArray[np.bool_]) -> dict[str, Any]:
        """The mean over the sides, of each side's mean over the attacks."""
        cells = [[cell for r in chosen if (cell := r & side).any()] for side in sides.values()]
        return mean_rate(
            [hits[cell] for side in cells for cell in side],
            [test.source[cell] for side in cells for cell in side],
            [1 / len(side) for side in cells for _ in side],
        )

    return {
        "detection_rate": caught(flagged, *rows.values()),
        "sides": {
            name: {
                "detection_rate": caught(flagged, *(r & side for r in rows.values())),
                "false_alarm_rate": rate(flagged[clean & side]),
                "attacks": {attack: caught(flagged, r & side) for attack, r in rows.items()},
            }
            for name, side in sides.items()
            if RARE in sides
        },
        "false_alarm_rate": rate(flagged[clean]),
        "false_alarms_after": {
            name.removeprefix(HARMLESS): rate(flagged[test.attack == name]) for name in harmless
        },
        "false_alarms_by_class": _by_class(
            test.logits[clean, 0].argmax(axis=1), flagged[clean], detector
        ),
        "attacks": {
            name: {
                "detection_rate": caught(flagged, r),
                "at_1_percent": caught(is_flagged(p_value, 0.01), r)
                if can_reach_one_percent
                else None,
                "auroc": auroc(scores[clean], scores[r]),
                "roc": (scores[r, None] > thresholds).mean(axis=0).round(4).tolist()
                if r.any()
                else [],
            }
            for name, r in rows.items()
        },
        "roc_false_alarms": _ROC_ALARMS.round(5).tolist(),
        "threshold": detector.threshold,
        "histogram": _histogram(scores, clean, attacked),
        "by_strength": _by_strength(test.l2[attacked], flagged[attacked]),
    }


def _class_name(label: int, detector: Detector) -> str:
    names = detector.info.get("class_names")
    return str(names[label] if names else label)


def _by_class(
    predicted: NDArray[Any], flagged: NDArray[np.bool_], detector: Detector
) -> list[dict[str, Any]]:
    return [
        {"class": _class_name(label, detector), **rate(flagged[predicted == label])}
        for label in np.unique(predicted).tolist()
    ]


def _histogram(
    scores: NDArray[Any], clean: NDArray[np.bool_], attacked: NDArray[np.bool_]
) -> dict[str, Any]:
    edges = np.histogram_bin_edges(scores, 40)
    counts = {"clean": clean, "attacked": attacked}
    return {"edges": edges.tolist()} | {
        k: np.histogram(scores[r], edges)[0].tolist() for k, r in counts.items()
    }


def _by_strength(l2: NDArray[Any], flagged: NDArray[np.bool_]) -> list[dict[str, Any]]:
    known = np.flatnonzero(l2 > 0)
    if len(known) < 2 * _STRENGTH_BINS:
        return []
    bins = np.array_split(known[np.argsort(l2[known])], _STRENGTH_BINS)
    return [{"l2": float(np.median(l2[rows])), **rate(flagged[rows])} for rows in bins]
