"""The main job: from a classifier and images to a calibrated detector."""

from dataclasses import replace
from typing import Any, Unpack

from msgspec import structs

from scoreguard.attacks.mixture import wanted_attacks
from scoreguard.attacks.registry import Attacks
from scoreguard.detection.methods import Method, method_for
from scoreguard.detection.splits import assign_parts
from scoreguard.detection.svm import Tuning
from scoreguard.errors import InputError
from scoreguard.evaluation.assessment import completed, gallery
from scoreguard.evaluation.campaign import short_audit
from scoreguard.evaluation.cost import require_cost, within_cost
from scoreguard.evaluation.measuring import fit_beside_baselines, without_harmless
from scoreguard.generation.copies import wanted_copy
from scoreguard.generation.run_folder import FIT_OUTPUTS, open_run
from scoreguard.generation.scoring import Plan, generate
from scoreguard.generation.settings import RunOptions, Settings
from scoreguard.generation.survey import open_clean, survey_clean
from scoreguard.guard import Guard
from scoreguard.hardening.recipe import EPSILON
from scoreguard.models.classifier import as_classifier
from scoreguard.models.context import neutral
from scoreguard.records import to_json
from scoreguard.report.publishing import publish
from scoreguard.scores.protection import Protect
from scoreguard.scores.table import CALIBRATION
from scoreguard.views.naming import Views, count_or_views


@neutral()
def fit(
    model: Any,
    images: Any,
    labels: Any = None,
    method: str | Method = "views",
    fpr: float = 0.05,
    seed: int = 0,
    *,
    views: int | Views = 4,
    max_cost: float | None = None,
    attacks: Attacks | None = None,
    adversarial: Any = None,
    surrogates: Any = None,
    protect: Protect = None,
    harmless: Any = None,
    texture: bool = True,
    harden: Any = None,
    harden_steps: int | None = None,
    harden_epsilon: float = EPSILON,
    hardened_model: Any = None,
    audit: bool = True,
    **options: Unpack[RunOptions],
) -> Guard:
    """Attack clean images, fit a detector on the scores, calibrate it and measure it.

    Args:
        model: Anything that `Classifier` takes, or a `Classifier`.
        images: Clean images that the model was not trained on: a path, an array or tensor in
            [0, 1] or uint8, PIL images, a data set or a loader.
        labels: By default the data's own, or else the model's predictions.
        method: "views", "paper", "margin", "feature-squeezing", or a `Method` of your own.
        fpr: The share of clean images that may be flagged.
        views: The most views to choose, or the views to use, as names or functions.
        max_cost: Keep the best detector whose check of clean images, in batches and on this
            machine, takes at most this many times as long as the model alone.
        attacks: Ours, their text form, Foolbox's, ART's or functions. By default a tuned mixture.
        adversarial: Your own attacked images. No attack runs unless `attacks` is given too.
        surrogates: Similar models, from which transferred attacks are measured.
        protect: The classes that an attacker wants to get out of, by name or index. Only attacks
            out of them are then made, fitted and measured.
        harmless: Your odd but honest images. They are fitted as clean, and measured apart.
        texture: Whether the method "views" also learns the texture of perturbations from the
            pixels. Without it, most transferred attacks are missed.
        harden: Images on which to train a hardened copy of the model, such as its training images.
            They need no labels. The copy makes an attacker who knows the detector pay.
        harden_steps: Training steps. By default ten passes over the images, and at most 8,000.
        harden_epsilon: The L-infinity budget that the copy is trained against.
        hardened_model: A robust model of your own, in place of training a copy.
        audit: Whether to measure what an attacker with the detector file gets through.
        limit: Use a random sample of this many images.
        use_labels: Whether to read the data's labels.
        out: A folder for the detector, score table, metrics and report. It makes a run resumable.
        overwrite: Whether to replace earlier results in `out`.
        ray: "local", or a Ray cluster's address.
        progress: Whether to show progress on stderr.

    >>> guard = scoreguard.fit(model, images[:100], views=["median"], attacks="ddn:steps=8")
    >>> guard.metrics["images"]
    {'fit': 61, 'calibration': 19, 'test': 20}
    """
    settings, method = Settings(seed, **options), method_for(method)
    wanted, views = wanted_attacks(attacks, adversarial, surrogates, seed), count_or_views(views)
    require_cost(max_cost)
    if harmless is not None and not method.learns_harmless:
        raise InputError(f"the method {method.name} takes no harmless images; use the method views")
    with open_run(settings.out, FIT_OUTPUTS, overwrite=settings.overwrite) as folder:
        classifier = as_classifier(model)
        copy = wanted_copy(method, classifier, harden, harden_steps, harden_epsilon, hardened_model)
        plan = Plan(
            wanted,
            method,
            views,
            adversarial,
            trains_texture=texture and method.takes_gates,
            copy=copy,
            harmless=harmless,
            fpr=fpr,
        )
        clean = open_clean(images, labels, classifier.inputs.channels, settings)
        assign_parts(len(clean), fpr, seed)  # Refuses too few images before the model runs.
        survey = survey_clean(clean, classifier, classifier.runner_for(clean), settings)
        survey = survey.protecting(protect)
        scored = generate(survey, assign_parts(len(survey), fpr, seed), plan, folder, settings)
        tuning = Tuning(seed)
        if max_cost is not None:
            scored, share = within_cost(max_cost, scored, method, fpr, seed)
            tuning = Tuning(seed, passes_on=share)
        detector, metrics = fit_beside_baselines(
            scored.table, method, fpr, tuning, scored.networks.weights
        )
        detector, robust = (
            replace(detector, likeness=survey.likeness()),
            scored.networks.hardened_model,
        )
        guard = Guard.of(detector, classifier, survey.runner, scored.views, robust)
        guard = guard.knowing_flaws(clean, survey.rows[scored.parts == CALIBRATION])
        metrics = completed(metrics, guard, scored)
        if harmless is not None:
            plain = without_harmless(*scored.plain, detector, tuning)
            metrics = structs.replace(metrics, without_harmless=plain)
        if audit:
            metrics = structs.replace(metrics, audit=short_audit(guard, scored, settings.progress))
        publish(folder, scored.table, metrics, lambda: gallery(guard, scored), guard.detector)
    return replace(guard, metrics=to_json(metrics))
