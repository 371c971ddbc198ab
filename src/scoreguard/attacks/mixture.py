"""Tuning attacks to a model, and the mixture that a fit uses by default."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from scoreguard.attacks.base import FixedBudgetAttack
from scoreguard.attacks.boundary import Boundary
from scoreguard.attacks.ddn import DDN
from scoreguard.attacks.fgsm import FGSM
from scoreguard.attacks.hop_skip_jump import HopSkipJump
from scoreguard.attacks.momentum import Momentum
from scoreguard.attacks.patch import Patch
from scoreguard.attacks.projected import BIM, PGD
from scoreguard.attacks.registry import Attacks, Recipe, Wanted, named_apart, read_attacks
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.square import Square
from scoreguard.attacks.transfer import Transfer, surrogates_of
from scoreguard.attacks.tuning import epsilon_for, settings_for
from scoreguard.errors import ModelError
from scoreguard.models.surrogate import as_classifiers

_IMPERCEPTIBLE = 8
"""In levels of each pixel."""
_QUERIES = 60


def wanted_attacks(attacks: Attacks | None, adversarial: Any, surrogates: Any, seed: int) -> Wanted:
    """A user's own attacked images take the place of the default mixture.

    Surrogates that no named attack uses each get transfer attacks of their own. Those are only
    measured, since a detector that was fitted on a surrogate would flatter itself on it.
    """
    models = as_classifiers(surrogates)
    wanted = Wanted(has_default=adversarial is None)
    if attacks is not None:
        wanted = read_attacks(attacks, seed, models)
    used = surrogates_of(recipe.attack for recipe in wanted.recipes)
    measured = [
        Recipe(
            f"transfer:{level}/255" + (f" from {Path(model.name).name}" if len(models) > 1 else ""),
            Transfer(model, epsilon=level / 255, seed=seed),
            is_fitted=False,
        )
        for model in models
        if model not in used
        for level in (_IMPERCEPTIBLE // 2, _IMPERCEPTIBLE)
    ]
    return replace(wanted, recipes=named_apart([*wanted.recipes, *measured]))


def tuned_settings(recipe: Recipe, sample: Sample, is_lopsided: bool) -> Any:
    """The settings that tuning gives new values. `is_lopsided` says that some classes are rare."""
    attack: Any = recipe.attack
    if attack.needs_gradients and not sample.runner.has_gradients:
        raise ModelError(
            f"{recipe.name} needs gradients, and the model gives none; "
            "use square, boundary, hsj or transfer"
        )
    attack.require(sample)
    if recipe.success is None:
        return {}
    if not isinstance(attack, FixedBudgetAttack):
        tuned = settings_for(attack, sample)
        return {"steps": tuned.steps, "step_size": tuned.step_size}
    if recipe.is_bounded:
        return {"epsilon": _bounded(attack, sample, recipe.success, is_lopsided).epsilon}
    return {"epsilon": epsilon_for(attack, sample, recipe.success).epsilon}


def _bounded[Budgeted: FixedBudgetAttack](
    attack: Budgeted, sample: Sample, success: float, is_lopsided: bool
) -> Budgeted:
    """One step may never reach `success`, as into a rare class, and must not wreck the image in
    trying. So a budget exceeds the imperceptible only for a model that resists iteration too."""
    found = epsilon_for(attack, sample, success, _IMPERCEPTIBLE / 255 if is_lopsided else 1)
    size = 1 if attack.order == math.inf else math.sqrt(sample.images[0].numel())
    if is_lopsided or 255 * found.epsilon / size < _IMPERCEPTIBLE + 0.5:
        return found
    most = max(_IMPERCEPTIBLE / 255, 2 * epsilon_for(PGD(steps=8), sample, 0.5).epsilon)
    return replace(found, epsilon=min(found.epsilon, most * size))


def default_mixture(sample: Sample, seed: int, is_lopsided: bool) -> list[Recipe]:
    """Weak and strong, one-step and iterative, minimal and confident: each in its cheapest form.

    One-step attacks are the cheapest to make and the hardest to catch, so they get most images.
    """
    if not sample.runner.has_gradients:
        return [
            Recipe("hsj", HopSkipJump(steps=10, seed=seed), 0.2),
            Recipe("boundary", Boundary(steps=500, seed=seed), 0.2),
            Recipe("square", Square(steps=_QUERIES, seed=seed), 0.2),
        ]
    weak = _bounded(FGSM(seed=seed), sample, 0.5, is_lopsided)
    if is_lopsided:
        weak = replace(weak, epsilon=min(weak.epsilon, _IMPERCEPTIBLE / 2 / 255))
    level = round(weak.epsilon * 255)
    strong = min(max(_IMPERCEPTIBLE, 2 * level), 255)
    middle = round((level * strong) ** 0.5)
    bim = _bounded(BIM(steps=10, relative_step=0.3, seed=seed), sample, 0.95, is_lopsided)
    top = sample.logits.topk(2).values
    confidence = float(f"{(top[:, 0] - top[:, 1]).median() / 2:.3g}")
    short, long = sorted(sample.images.shape[2:])
    return [
        Recipe("fgsm-weak", weak, 0.8),
        Recipe("fgsm-middle", replace(weak, epsilon=middle / 255), 0.3),
        Recipe("fgsm-strong", replace(weak, epsilon=strong / 255), 0.9),
        Recipe("bim", bim, 0.12),
        Recipe("pgd-weak", PGD(epsilon=max(2, level) / 255, steps=8, seed=seed), 0.12),
        Recipe("pgd-strong", PGD(epsilon=strong / 255, steps=8, seed=seed), 0.12),
        Recipe("ddn", DDN(steps=12, seed=seed), 0.25),
        Recipe("ddn-confident", DDN(steps=12, confidence=confidence, seed=seed), 0.12),
        Recipe("momentum", Momentum(epsilon=strong / 255, steps=6, mirror=True, seed=seed), 0.12),
        Recipe("square", Square(epsilon=strong / 255, steps=_QUERIES, seed=seed), 0.06),
        Recipe("patch", Patch(area=min(Patch.area, short / long), steps=10, seed=seed), 0.04),
    ]
