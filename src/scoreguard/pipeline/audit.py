"""The audit: what gets past a detector when the attacker knows about it."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from scoreguard.attacks import FGSM
from scoreguard.attacks.mixture import wanted_attacks
from scoreguard.attacks.opponent import Opponent
from scoreguard.detection.detector import Detector
from scoreguard.detection.methods import method_for
from scoreguard.detection.splits import assign_parts, fewest_images
from scoreguard.detection.svm import Tuning
from scoreguard.errors import InputError, ModelError
from scoreguard.evaluation.campaign import FULL, OWN_DETECTOR, Campaign
from scoreguard.generation.run_folder import AUDIT_OUTPUTS, open_run
from scoreguard.generation.scoring import Plan, generate
from scoreguard.generation.settings import AuditOptions, Settings
from scoreguard.generation.survey import Survey
from scoreguard.guard import Guard
from scoreguard.models.context import neutral
from scoreguard.records import Json, to_json
from scoreguard.report.publishing import publish_audit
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
    **options: Unpack[AuditOptions],
) -> Json:
    """The share of correctly classified images that end up misclassified and unflagged.

    Args:
        epsilons: The attacker's L-infinity budgets.
        limit: How many images to attack.
        steps: Gradient steps for each attack at each budget.
        attacker_guard: The detector of the attacker who fits their own. By default one is fitted
            on up to 500 of `images`, with the same views.

    >>> result = scoreguard.audit(guard, images[200:210], epsilons=[0.4], limit=5)
    >>> result["budgets"][0]["attackers"]["undefended"]["rate"]
    1.0
    """
    budgets = sorted({FGSM(epsilon=float(epsilon)).epsilon for epsilon in epsilons})
    if not budgets or min(limit, steps) < 1:
        raise InputError("an audit needs at least one epsilon, one image and one step")
    if not guard.runner.has_gradients:
        raise ModelError(
            "an audit needs the model's gradients; without them it would understate the risk"
        )
    rare = guard.detector.provenance.rare  # It takes many images to find enough of those.
    settings = Settings(seed, (25 if rare else 2) * limit + _ATTACKER_IMAGES, **options)
    with open_run(settings.out, AUDIT_OUTPUTS, overwrite=settings.overwrite) as folder:
        survey = guard.survey(images, labels, settings)
        rare = rare or rare_classes(survey.labels)
        victims = np.sort(survey.balanced(survey.correct, rare, seed)[:limit])
        survey.sample(victims[:1])  # Refuses to go on without any.
        # The attacker has images of their own, and may as well add the victims' originals.
        theirs = np.sort(np.random.default_rng(seed).permutation(len(survey))[-_ATTACKER_IMAGES:])
        held = {
            OWN_DETECTOR: attacker_guard or _fit_copy(guard, survey, theirs, settings),
            FULL: guard,
        }
        opponents = {
            name: Opponent.of(
                each, each.observed(survey.images, survey.rows[theirs]), is_copy=name != FULL
            )
            for name, each in held.items()
            if each
        }
        campaign = Campaign(guard, opponents, budgets, steps, thorough=True, seed=seed)
        result = campaign.run(survey, victims, rare, settings.progress)
        publish_audit(folder, result)
    return to_json(result)


def _fit_copy(
    guard: Guard, survey: Survey, chosen: NDArray[np.int64], settings: Settings
) -> Guard | None:
    if len(chosen) < (needed := fewest_images(_FPR)):
        notify(f"The attacker who fits a detector needs {needed} images, and is left out.")
        return None
    settings = Settings(settings.seed + 1, progress=settings.progress)
    own = guard.survey(
        survey.images.subset(survey.rows[chosen]), survey.labels[chosen], settings, ()
    )
    # The views are no secret: there are few, and reports name them.
    views, method = guard.observer.views, method_for(guard.detector.method)
    attacks = wanted_attacks(None, None, None, settings.seed)
    plan = Plan(attacks, method, views, trains_texture=bool(guard.detector.gates))
    with open_run(None, (), overwrite=False) as folder:
        scored = generate(own, assign_parts(len(own), _FPR, settings.seed), plan, folder, settings)
    # An attacker who knows of a gate hides from it, however little it adds to their own detector.
    tuning = Tuning(settings.seed, keeps_gates=True)
    detector = Detector.from_table(scored.table, method, _FPR, tuning, scored.networks)
    return Guard.of(detector, guard.classifier, guard.runner, scored.views)
