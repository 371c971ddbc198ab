"""Which attacks a run uses: the presets, the text form of an attack, and tuning to the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

from scoreguard.attacks import (
    BIM,
    DDN,
    FGSM,
    PGD,
    Attack,
    Boundary,
    CarliniWagner,
    FixedBudgetAttack,
    HopSkipJump,
)
from scoreguard.attacks.driver import Sample
from scoreguard.attacks.tuning import Budgeted, epsilon_for, settings_for
from scoreguard.errors import InputError, ModelError

KINDS: dict[str, Any] = {
    kind.name: kind for kind in (FGSM, BIM, PGD, CarliniWagner, Boundary, DDN, HopSkipJump)
}
_ALIASES = {"carliniwagner": "cw", "hopskipjump": "hsj", "hsja": "hsj"}
_USUAL_SUCCESS = {"fgsm": 0.5, "bim": 0.95}
PRESETS = {
    "paper": "fgsm,bim,cw,boundary:steps=25000",
    "standard": "fgsm,fgsm:8/255,bim,pgd:2/255,pgd:8/255,cw,cw:confidence=5,boundary",
}
DEFAULT = "default"
_IMPERCEPTIBLE = 8
"""In levels of each pixel."""

Attacks = str | Attack | Sequence[str | Attack]


@dataclass(frozen=True)
class Recipe:
    name: str
    attack: Attack
    share: float = 1.0
    """The share of the images that it attacks."""
    success: float | None = None
    """The success rate to tune it to, if it is still to be tuned."""
    is_bounded: bool = False
    """Whether tuning stops at an imperceptible budget. It does unless a rate was asked for."""
    side: str | None = None
    """The side whose images it attacks, where some classes are rare."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "attack": self.attack.settings()}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Recipe":
        return Recipe(**{**stored, "attack": from_settings(stored["attack"])})


@dataclass(frozen=True)
class Wanted:
    """What a user asked for, before tuning."""

    recipes: Sequence[Recipe] = ()
    has_default: bool = False

    def to_json(self) -> list[Any]:
        return [self.has_default, *(recipe.to_json() for recipe in self.recipes)]


def from_settings(settings: dict[str, Any]) -> Attack:
    return KINDS[settings["attack"]](**{k: v for k, v in settings.items() if k != "attack"})


def parse_number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        numerator, slash, denominator = text.partition("/")
        return float(Fraction(float(numerator)) / Fraction(float(denominator) if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{text!r} is not a number, such as 0.03 or 8/255") from None


def wanted(attacks: Attacks | None, seed: int, *, has_own: bool) -> Wanted:
    if attacks is None:
        return Wanted(has_default=not has_own)
    items = _items(attacks)
    others = [item for item in items if item != DEFAULT]
    return Wanted(parse(others, seed), has_default=len(others) < len(items))


def _items(attacks: Attacks) -> list[str | Attack]:
    items: list[str | Attack] = []
    for item in [attacks] if isinstance(attacks, str | Attack) else attacks:
        words = [word.strip() for word in item.split(",")] if isinstance(item, str) else []
        items += [part for word in words for part in PRESETS.get(word, word).split(",")] or [item]
    return items


def parse(attacks: Attacks, seed: int) -> list[Recipe]:
    """Read `Attack` objects, presets, or text such as "fgsm,pgd:8/255:steps=10,cw:confidence=5"."""
    items = _items(attacks)
    recipes = [Recipe(i.name, i) if isinstance(i, Attack) else _from_text(i, seed) for i in items]
    return named_apart([replace(recipe, share=1 / len(items)) for recipe in recipes])


def named_apart(recipes: Sequence[Recipe]) -> list[Recipe]:
    named: dict[str, Recipe] = {}
    for recipe in recipes:
        name = recipe.name if recipe.name not in named else f"{recipe.name} #{len(named) + 1}"
        named[name] = replace(recipe, name=name)
    return list(named.values())


def _from_text(text: str, seed: int) -> Recipe:
    word, *options = text.strip().lower().split(":")
    word = word.replace("-", "").replace("_", "")
    kind = KINDS.get(_ALIASES.get(word, word))
    if kind is None:
        raise InputError(
            f"unknown attack {text!r}; choose from {', '.join([*KINDS, DEFAULT, *PRESETS])}"
        )
    settings: dict[str, Any] = {"seed": seed}
    for option in options:
        key, _, value = option.rpartition("=")
        number = value == "true" if value in ("true", "false") else parse_number(value)
        is_count = key in ("steps", "rounds", "samples", "seed") and float(number).is_integer()
        settings[key or "epsilon"] = int(number) if is_count else number
    allowed = set(vars(kind())) | ({"success"} if issubclass(kind, FixedBudgetAttack) else set())
    if unknown := sorted(set(settings) - allowed):
        raise InputError(
            f"{kind.name} has no setting {unknown[0]!r}; it has {', '.join(sorted(allowed))}"
        )
    is_bounded = "success" not in settings
    success = settings.pop(
        "success", None if "epsilon" in settings else _USUAL_SUCCESS.get(kind.name)
    )
    if kind is CarliniWagner and "steps" not in settings:
        success = 1.0
    return Recipe(text.strip(), kind(**settings), success=success, is_bounded=is_bounded)


def tuned(recipe: Recipe, sample: Sample, *, is_lopsided: bool = False) -> Recipe:
    """`is_lopsided` says that some classes are rare."""
    attack: Any = recipe.attack
    if attack.needs_gradients and not sample.runner.has_gradients:
        raise ModelError(
            f"{recipe.name} needs gradients, and the model gives none; use boundary or hsj"
        )
    if recipe.success is None:
        return recipe
    if isinstance(attack, FixedBudgetAttack):
        tune = partial(_bounded, is_lopsided=is_lopsided) if recipe.is_bounded else epsilon_for
        return replace(recipe, attack=tune(attack, sample, recipe.success), success=None)
    return replace(recipe, attack=settings_for(attack, sample), success=None)


def _bounded(attack: Budgeted, sample: Sample, success: float, *, is_lopsided: bool) -> Budgeted:
    """One step may never reach `success`, as into a rare class, and must not wreck the image in
    trying. So a budget exceeds the imperceptible only for a model that resists iteration too."""
    found = epsilon_for(attack, sample, success, _IMPERCEPTIBLE / 255 if is_lopsided else 1)
    size = 1 if attack.order == math.inf else math.sqrt(sample.images[0].numel())
    if is_lopsided or 255 * found.epsilon / size < _IMPERCEPTIBLE + 0.5:
        return found
    most = max(_IMPERCEPTIBLE / 255, 2 * epsilon_for(PGD(steps=8), sample, 0.5).epsilon)
    return replace(found, epsilon=min(found.epsilon, most * size))


def default_mixture(sample: Sample, seed: int, *, is_lopsided: bool = False) -> list[Recipe]:
    """Weak and strong, one-step and iterative, minimal and confident: each in its cheapest form.

    One-step attacks are the cheapest to make and the hardest to catch, so they get most images.
    """
    if not sample.runner.has_gradients:
        return [
            Recipe("hsj", HopSkipJump(steps=10, seed=seed), 0.2),
            Recipe("boundary", Boundary(steps=500, seed=seed), 0.2),
        ]
    weak = _bounded(FGSM(seed=seed), sample, 0.5, is_lopsided=is_lopsided)
    if is_lopsided:
        weak = replace(weak, epsilon=min(weak.epsilon, _IMPERCEPTIBLE / 2 / 255))
    level = round(weak.epsilon * 255)
    strong = min(max(_IMPERCEPTIBLE, 2 * level), 255)
    middle = round((level * strong) ** 0.5)
    bim = _bounded(
        BIM(steps=10, relative_step=0.3, seed=seed), sample, 0.95, is_lopsided=is_lopsided
    )
    top = sample.logits.topk(2).values
    confidence = float(f"{(top[:, 0] - top[:, 1]).median() / 2:.3g}")
    return [
        Recipe("fgsm-weak", weak, 0.8),
        Recipe("fgsm-middle", replace(weak, epsilon=middle / 255), 0.3),
        Recipe("fgsm-strong", replace(weak, epsilon=strong / 255), 0.9),
        Recipe("bim", bim, 0.12),
        Recipe("pgd-weak", PGD(epsilon=max(2, level) / 255, steps=8, seed=seed), 0.12),
        Recipe("pgd-strong", PGD(epsilon=strong / 255, steps=8, seed=seed), 0.12),
        Recipe("ddn", DDN(steps=12, seed=seed), 0.25),
        Recipe("ddn-confident", DDN(steps=12, confidence=confidence, seed=seed), 0.12),
    ]
