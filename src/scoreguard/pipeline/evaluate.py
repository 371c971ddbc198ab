"""Measuring a saved detector on new images, other attacks or the user's own attacked images."""

from typing import Any, Unpack

import numpy as np
from msgspec import structs

from scoreguard.attacks.mixture import wanted_attacks
from scoreguard.attacks.registry import Attacks
from scoreguard.detection.methods import METHODS
from scoreguard.evaluation.assessment import completed, gallery
from scoreguard.evaluation.floors import Floors
from scoreguard.evaluation.measuring import measure
from scoreguard.generation.networks import Networks
from scoreguard.generation.run_folder import METRICS, REPORT, SCORES, open_run
from scoreguard.generation.scoring import Plan, generate
from scoreguard.generation.settings import RunOptions, Settings
from scoreguard.guard import Guard
from scoreguard.models.context import neutral
from scoreguard.records import Json, to_json
from scoreguard.report.publishing import publish
from scoreguard.scores.table import TEST


@neutral()
def evaluate(
    guard: Guard,
    images: Any,
    labels: Any = None,
    *,
    attacks: Attacks | None = None,
    adversarial: Any = None,
    surrogates: Any = None,
    harmless: Any = None,
    min_detection: float | None = None,
    max_false_alarms: float | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Json:
    """The metrics of `guard` on clean `images` and their attacked copies. Arguments as in `fit`.

    Images that the detector was fitted or calibrated on are left out. `min_detection` is a floor
    for the attacker who is caught least often, and `max_false_alarms` one for the clean images.
    The metrics' `floors` say whether each `is_met`.

    >>> metrics = scoreguard.evaluate(guard, images[200:240], attacks="cw")
    >>> metrics["methods"]["views"]["attacks"]["cw"]["detection_rate"]["count"]
    40
    """
    settings, detector = Settings(seed, **options), guard.detector
    floors = Floors(min_detection, max_false_alarms)
    wanted = wanted_attacks(attacks, adversarial, surrogates, seed)
    rare = detector.provenance.rare or None
    plan = Plan(
        wanted,
        METHODS[detector.method],
        guard.observer.views,
        adversarial,
        rare,
        networks=Networks(detector.networks, guard.hardened_model),
        harmless=harmless,
    )
    with open_run(settings.out, (SCORES, METRICS, REPORT), overwrite=settings.overwrite) as folder:
        survey = guard.survey(images, labels, settings)
        scored = generate(survey, np.full(len(survey), TEST), plan, folder, settings)
        metrics = completed(measure(scored.table, detector), guard, scored)
        metrics = structs.replace(metrics, floors=floors.judged(metrics.own))
        publish(folder, scored.table, metrics, lambda: gallery(guard, scored))
    return to_json(metrics)
