"""The main job: from a classifier and images to a calibrated detector."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from scoreguard.data.sources import open_images
from scoreguard.detection.detector import require_method
from scoreguard.detection.scores import usual_looks
from scoreguard.detection.sides import rare_classes
from scoreguard.detection.splits import CALIBRATION, FIT, TEST, assign_parts
from scoreguard.errors import InputError
from scoreguard.files import PathLike
from scoreguard.models.classifier import as_classifier
from scoreguard.models.context import neutral
from scoreguard.pipeline import mixture
from scoreguard.pipeline.attachment import describe_model
from scoreguard.pipeline.evasion.campaign import short_audit
from scoreguard.pipeline.examples import add_readings, gallery, model_facts
from scoreguard.pipeline.generation import Generation, open_workers
from scoreguard.pipeline.guard import Guard
from scoreguard.pipeline.mixture import Attacks
from scoreguard.pipeline.own_attacks import read_own_attacks
from scoreguard.pipeline.results import FIT_OUTPUTS, fit_methods, publish
from scoreguard.pipeline.run_folder import open_run
from scoreguard.pipeline.survey import survey_clean
from scoreguard.terminal import notify
from scoreguard.views import LIBRARY


@neutral()
def fit(
    model: Any,
    images: Any,
    labels: Any = None,
    method: str = "views",
    fpr: float = 0.05,
    seed: int = 0,
    *,
    views: int | str | Sequence[str] = 4,
    attacks: Attacks | None = None,
    adversarial: Any = None,
    limit: int | None = None,
    use_labels: bool = True,
    audit: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
    ray: str | None = None,
    progress: bool = True,
) -> Guard:
    """Attack clean images, fit a detector on the scores, calibrate it and measure it.

    Args:
        model: Anything that `Classifier` takes, or a `Classifier`.
        images: Clean images that the model was not trained on: a path, an array or tensor in
            [0, 1] or uint8, PIL images, a data set or a loader.
        labels: By default the data's own, or else the model's predictions.
        method: "views", "paper" or "margin".
        fpr: The share of clean images that may be flagged.
        views: The most views to choose, or the names of the views to use.
        attacks: `Attack` objects or their text form. By default a mixture tuned to the model.
        adversarial: Your own attacked images. No attack runs unless `attacks` is given too.
        limit: Use a random sample of this many images.
        use_labels: Whether to read the data's labels.
        audit: Whether to measure what an attacker with the detector file gets through.
        out: A folder for the detector, score table, metrics and report. It makes a run resumable.
        ray: "local", or a Ray cluster's address.
    """
    require_method(method)
    views = _read_views(views)
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}")
    wanted = mixture.wanted(attacks, seed, has_own=adversarial is not None)
    with open_run(out, FIT_OUTPUTS, overwrite=overwrite) as folder:
        classifier = as_classifier(model)
        source = open_images(images, labels, channels=classifier.loaded.channels).sample(
            limit, seed
        )
        folder.spare([*classifier.files, *source.files, adversarial])
        assign_parts(len(source), fpr, seed)  # Refuses too few images before the model runs.
        runner = classifier.runner_for(source)
        names = classifier.class_names(runner.classes)
        seen = survey_clean(source, runner, names, use_labels=use_labels, show=progress)
        parts = assign_parts(len(seen), fpr, seed)
        own = (
            None
            if adversarial is None
            else read_own_attacks(adversarial, seen, parts, runner, names, seed, progress)
        )
        notices = [*seen.notices, *(own.notices if own else ())]
        for notice in notices:
            notify(notice)
        with open_workers(classifier, runner, ray) as workers:
            rare = rare_classes(seen.labels)
            generation = Generation(
                runner, seen, parts, own, folder, workers, seed, progress, rare=rare
            )
            generation.claim(classifier, wanted, method=method, fpr=fpr, views=views)
            recipes = generation.recipes(wanted, FIT)
            if method == "views":
                table = generation.table_with_views(recipes, views)
            else:
                table = generation.table("Attacking", recipes, [], fit_harmless=False)
        info = {**describe_model(classifier, runner, seen, parts), **table.info}
        if runner.output == "logits":
            info["looks"] = usual_looks(table.logits[:, 0])
        table = replace(table, info=info)
        detector, metrics = fit_methods(table, method, fpr, seed)
        guard = Guard(detector, classifier, runner, metrics)
        guard = guard.with_flaws_of(source, seen.rows[parts == CALIBRATION])
        add_readings(metrics, guard, seen, parts == TEST)
        metrics.update(model=model_facts(guard, seen), notices=notices)
        if audit and runner.has_gradients and (seen.correct & (parts == TEST)).any():
            metrics["audit"] = short_audit(guard, seen, parts == TEST, table, progress)
        publish(
            folder,
            table,
            metrics,
            gallery(guard, seen, table, recipes) if out else [],
            guard.detector,
        )
    return guard


def _read_views(views: int | str | Sequence[str]) -> int | list[str]:
    if isinstance(views, str):
        views = int(views) if views.removeprefix("-").isdecimal() else views.split(",")
    if not isinstance(views, Iterable):
        if views not in range(len(LIBRARY) + 1):
            raise InputError(f"views must be from 0 to {len(LIBRARY)}, not {views}")
        return int(views)
    names = list(dict.fromkeys(str(name).strip() for name in views))
    if unknown := [name for name in names if name not in LIBRARY]:
        raise InputError(f"unknown view {unknown[0]!r}; choose from {', '.join(LIBRARY)}")
    return names
