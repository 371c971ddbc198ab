"""Measuring a saved detector on new images, other attacks or the user's own attacked images."""

from dataclasses import replace
from typing import Any

import numpy as np

from scoreguard.detection.measuring import measure
from scoreguard.detection.sides import rare_classes
from scoreguard.detection.splits import TEST
from scoreguard.files import PathLike
from scoreguard.models.context import neutral
from scoreguard.pipeline import mixture
from scoreguard.pipeline.examples import add_readings, gallery, model_facts
from scoreguard.pipeline.generation import Generation, open_workers
from scoreguard.pipeline.guard import Guard
from scoreguard.pipeline.mixture import Attacks
from scoreguard.pipeline.own_attacks import read_own_attacks
from scoreguard.pipeline.results import publish
from scoreguard.pipeline.run_folder import METRICS, REPORT, SCORES, open_run


@neutral()
def evaluate(
    guard: Guard,
    images: Any,
    labels: Any = None,
    *,
    attacks: Attacks | None = None,
    adversarial: Any = None,
    limit: int | None = None,
    seed: int = 0,
    use_labels: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
    ray: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """The metrics of `guard` on clean `images` and their attacked copies. Arguments as in `fit`.

    Images that the detector was fitted or calibrated on are left out.
    """
    wanted = mixture.wanted(attacks, seed, has_own=adversarial is not None)
    detector, runner = guard.detector, guard.runner
    with open_run(out, (SCORES, METRICS, REPORT), overwrite=overwrite) as folder:
        source = guard.open(images, labels).sample(limit, seed)
        folder.spare([*guard.classifier.files, *source.files, adversarial])
        seen = guard.survey(source, use_labels=use_labels, show=progress)
        rare = detector.info.get("rare") or rare_classes(seen.labels)
        parts = np.full(len(seen), TEST)
        names = detector.info["class_names"]
        own = (
            None
            if adversarial is None
            else read_own_attacks(adversarial, seen, parts, runner, names, seed, progress)
        )
        with open_workers(guard.classifier, runner, ray) as workers:
            generation = Generation(
                runner, seen, parts, own, folder, workers, seed, progress, rare=rare
            )
            generation.claim(guard.classifier, wanted, method="evaluate", views=guard.views)
            recipes = generation.recipes(wanted, TEST)
            table = generation.table("Attacking", recipes, guard.views)
        table = replace(table, info={**detector.info, "rare_attacks": {}, **table.info})
        metrics = measure(table, {detector.method: detector}, detector.method)
        add_readings(metrics, guard, seen, parts == TEST)
        metrics.update(
            model=model_facts(guard, seen),
            notices=[*seen.notices, *(own.notices if own else ())],
        )
        publish(folder, table, metrics, gallery(guard, seen, table, recipes) if out else [])
    return metrics
