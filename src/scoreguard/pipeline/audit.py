"""The audit: what gets past a detector when the attacker knows about it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from scoreguard.attacks import FGSM, Transfer
from scoreguard.attacks.mixture import wanted_attacks
from scoreguard.attacks.opponent import Opponent
from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import COPY, TEXTURE
from scoreguard.detection.methods import method_for
from scoreguard.detection.splits import assign_parts, fewest_images
from scoreguard.detection.svm import Tuning
from scoreguard.errors import InputError, ModelError
from scoreguard.evaluation.campaign import Campaign
from scoreguard.evaluation.ledger import FULL, OWN_DETECTOR
from scoreguard.generation.run_folder import AUDIT_OUTPUTS, RunFolder, open_run
from scoreguard.generation.scoring import Plan, generate
from scoreguard.generation.settings import AuditOptions, Settings
from scoreguard.generation.survey import Survey
from scoreguard.guard import Guard
from scoreguard.hardening.copy import is_trainable
from scoreguard.hardening.recipe import Hardening
from scoreguard.models.context import neutral
from scoreguard.models.surrogate import as_classifiers
from scoreguard.records import Json, to_json
from scoreguard.report.publishing import publish_audit
from scoreguard.scores.protection import FEWEST_TARGETS
from scoreguard.scores.sides import rare_classes
from scoreguard.terminal import notify

EPSILONS = tuple(level / 255 for level in (1, 2, 4, 8, 16))
_ATTACKER_IMAGES, _FPR = 500, 0.05


@neutral()
def audit(
    guard: Guard,
    images: Any,
    labels: Any = None,
    *,
    epsilons: Sequence[float] = EPSILONS,
    limit: int = 100,
    steps: int = 40,
    seed: int = 0,
    attacker_guard: Guard | None = None,
    surrogates: Any = None,
    harden: Any = None,
    harden_steps: int | None = None,
    **options: Unpack[AuditOptions],
) -> Json:
    """The share of correctly classified images that end up misclassified and unflagged.

    Args:
        epsilons: The attacker's L-infinity budgets.
        limit: How many images to attack.
        steps: Gradient steps for each attack at each budget.
        attacker_guard: The detector of the attacker who fits their own. By default one is fitted
            on up to 500 of `images`, with the same views and gates.
        surrogates: Similar models, for an attacker who does not have yours.
        harden: The images on which that first attacker trains a hardened copy, where the guard has
            one. By default those that the audit reads of `images`.
        harden_steps: As in `fit`, for that copy.

    >>> result = scoreguard.audit(guard, images[200:210], epsilons=[0.4], limit=5)
    >>> result["budgets"][0]["attackers"]["undefended"]["rate"]
    1.0
    """
    budgets = sorted({FGSM(epsilon=float(epsilon)).epsilon for epsilon in epsilons})
    if not budgets or min(limit, steps) < 1:
        raise InputError("an audit needs at least one epsilon, one image and one step")
    if not guard.has_gradients:
        raise ModelError(
            "an audit needs the gradients of the model, and of any hardened model; "
            "without them it would understate the risk"
        )
    provenance = guard.detector.provenance
    is_scarce = provenance.rare or provenance.protected  # It takes many images to find enough.
    settings = Settings(seed, (25 if is_scarce else 2) * limit + _ATTACKER_IMAGES, **options)
    with open_run(settings.out, AUDIT_OUTPUTS, overwrite=settings.overwrite) as folder:
        hardening = None if harden is None else _own_hardening(guard, harden, harden_steps)
        survey = guard.survey(images, labels, settings)
        survey.require_targets()
        rare = provenance.rare or ([] if survey.protected else rare_classes(survey.labels))
        victims = np.sort(survey.balanced(survey.correct & survey.is_target, rare, seed)[:limit])
        some, similar = survey.sample(victims[:64]), as_classifiers(surrogates)
        if similar:
            Transfer(similar).require(some)
        # The attacker has images of their own, and may as well add the victims' originals.
        theirs = np.sort(np.random.default_rng(seed).permutation(len(survey))[-_ATTACKER_IMAGES:])
        if attacker_guard is None:
            if harden is None:
                hardening = _own_hardening(guard, survey.images, harden_steps)
            attacker_guard = _own_guard(guard, survey.select(theirs), hardening, settings)
        held = {OWN_DETECTOR: attacker_guard, FULL: guard}
        opponents = {
            name: Opponent.of(
                each,
                each.observed(survey.images, survey.rows[theirs], in_full=True),
                is_own=name != FULL,
            )
            for name, each in held.items()
            if each
        }
        campaign = Campaign(
            guard, opponents, budgets, steps, thorough=True, seed=seed, surrogates=similar
        )
        result = campaign.run(survey, victims, rare, settings.progress)
        publish_audit(folder, result)
    return to_json(result)


def _own_guard(
    guard: Guard, survey: Survey, hardening: Hardening | None, settings: Settings
) -> Guard | None:
    """The detector that an attacker would fit. The views are no secret: reports name them."""
    if len(survey) < (needed := fewest_images(_FPR)):
        notify(f"The attacker who fits a detector needs {needed} images, and is left out.")
        return None
    settings = Settings(settings.seed + 1, progress=settings.progress)
    seed, method = settings.seed, method_for(guard.detector.method)
    attacks, has_texture = wanted_attacks(None, None, None, seed), TEXTURE in guard.detector.gates
    plan = Plan(attacks, method, guard.observer.views, trains_texture=has_texture, copy=hardening)
    if (survey.is_target & survey.correct).sum() < FEWEST_TARGETS:
        survey = replace(survey, protected=())
    parts = assign_parts(len(survey), _FPR, seed)
    scored = generate(survey, parts, plan, RunFolder(None), settings)
    # An attacker who knows of a gate hides from it, however little it adds to their own detector.
    tuning = Tuning(seed, keeps_gates=True)
    detector = Detector.from_table(scored.table, method, _FPR, tuning, scored.networks.weights)
    return Guard.of(detector, guard.classifier, guard.runner, scored.views)


def _own_hardening(guard: Guard, images: Any, steps: int | None) -> Hardening | None:
    if COPY not in guard.detector.gates:
        return None
    if not is_trainable(guard.runner):
        notify("The model cannot be trained, so the attacker's own detector has no hardened copy.")
        return None
    return replace(Hardening.on(images, guard.runner.frame.channels, steps), is_watched=False)
