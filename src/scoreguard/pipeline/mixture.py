"""Which attacks a run uses: the presets, the text form of an attack, and tuning to the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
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
from scoreguard.attacks.tuning import epsilon_for, settings_for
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

Attacks = str | Attack | Sequence[str | Attack]


@dataclass(frozen=True)
class Recipe:
    name: str
    attack: Attack
    share: float = 1.0
    """The share of the images that it attacks."""
    success: float | None = None
    """The success rate to tune it to, if it is still to be tuned."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "attack": self.attack.settings()}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Recipe":
        return Recipe(**{**stored, "attack": from_settings(stored["attack"])})


def from_settings(settings: dict[str, Any]) -> Attack:
    return KINDS[settings["attack"]](**{k: v for k, v in settings.items() if k != "attack"})


def parse_number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        numerator, slash, denominator = text.partition("/")
        return float(Fraction(float(numerator)) / Fraction(float(denominator) if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{text!r} is not a number, such as 0.03 or 8/255") from None


def wanted(attacks: Attacks | None, seed: int, *, has_own: bool) -> list[Recipe] | None:
    """The recipes that a user asked for; None stands for the default mixture."""
    if attacks is None:
        return [] if has_own else None
    return None if attacks == DEFAULT else parse(attacks, seed)


def parse(attacks: Attacks, seed: int) -> list[Recipe]:
    """Read `Attack` objects, presets, or text such as "fgsm,pgd:8/255:steps=10,cw:confidence=5"."""
    items: list[str | Attack] = []
    for item in [attacks] if isinstance(attacks, str | Attack) else attacks:
        words = item.split(",") if isinstance(item, str) else []
        items += [
            part for word in words for part in PRESETS.get(word.strip(), word).split(",")
        ] or [item]
    recipes: dict[str, Recipe] = {}
    for item in items:
        recipe = Recipe(item.name, item) if isinstance(item, Attack) else _from_text(item, seed)
        name = recipe.name if recipe.name not in recipes else f"{recipe.name} #{len(recipes) + 1}"
        recipes[name] = replace(recipe, name=name, share=1 / len(items))
    return list(recipes.values())


def _from_text(text: str, seed: int) -> Recipe:
    word, *options = text.strip().lower().split(":")
    word = word.replace("-", "").replace("_", "")
    kind = KINDS.get(_ALIASES.get(word, word))
    if kind is None:
        raise InputError(f"unknown attack {text!r}; choose from {', '.join([*KINDS, *PRESETS])}")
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
    success = settings.pop(
        "success", None if "epsilon" in settings else _USUAL_SUCCESS.get(kind.name)
    )
    if kind is CarliniWagner and "steps" not in settings:
        success = 1.0
    return Recipe(text.strip(), kind(**settings), success=success)


def tuned(recipe: Recipe, sample: Sample) -> Recipe:
    attack: Any = recipe.attack
    if attack.needs_gradients and not sample.runner.has_gradients:
        raise ModelError(
            f"{recipe.name} needs gradients, and the model gives none; use boundary or hsj"
        )
    if recipe.success is None:
        return recipe
    if isinstance(attack, FixedBudgetAttack):
        return replace(recipe, attack=epsilon_for(attack, sample, recipe.success), success=None)
    return replace(recipe, attack=settings_for(attack, sample), success=None)


def default_mixture(sample: Sample, seed: int) -> list[Recipe]:
    """Weak and strong, one-step and iterative, minimal and confident: each in its cheapest form.

    One-step attacks are the cheapest to make and the hardest to catch, so they get most images.
    """
    if not sample.runner.has_gradients:
        return [
            Recipe("hsj", HopSkipJump(steps=10, seed=seed), 0.2),
            Recipe("boundary", Boundary(steps=500, seed=seed), 0.2),
        ]
    weak = epsilon_for(FGSM(seed=seed), sample, 0.5)
    level = round(weak.epsilon * 255)
    strong = min(max(8, 2 * level), 255)
    middle = round((level * strong) ** 0.5)
    bim = epsilon_for(BIM(steps=10, relative_step=0.3, seed=seed), sample, 0.95)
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
