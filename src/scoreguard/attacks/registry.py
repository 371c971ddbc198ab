"""Every form that an attack can be given in, and the text form of ours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from scoreguard.attacks.apgd import APGD
from scoreguard.attacks.base import WHOLE, Attack, FixedBudgetAttack
from scoreguard.attacks.boundary import Boundary
from scoreguard.attacks.carlini_wagner import CarliniWagner
from scoreguard.attacks.ddn import DDN
from scoreguard.attacks.fgsm import FGSM
from scoreguard.attacks.foreign import Foreign
from scoreguard.attacks.hop_skip_jump import HopSkipJump
from scoreguard.attacks.momentum import Momentum
from scoreguard.attacks.patch import Patch
from scoreguard.attacks.projected import BIM, PGD
from scoreguard.attacks.square import Square
from scoreguard.attacks.transfer import Transfer
from scoreguard.errors import InputError
from scoreguard.models.classifier import Classifier
from scoreguard.plugins import built, load_named
from scoreguard.records import Scalars

_WHITE_BOX = (FGSM, BIM, PGD, APGD, Momentum, CarliniWagner, DDN)
KINDS: dict[str, type[Attack]] = {
    kind.name: kind for kind in (*_WHITE_BOX, Transfer, Square, Boundary, HopSkipJump, Patch)
}
DEFAULT = "default"
PRESETS = {
    "paper": "fgsm,bim,cw,boundary:steps=25000",
    "standard": "fgsm,fgsm:8/255,bim,pgd:2/255,pgd:8/255,cw,cw:confidence=5,boundary",
}
_ALIASES = {"carliniwagner": "cw", "hopskipjump": "hsj", "hsja": "hsj"}
_USUAL_SUCCESS: dict[type, float] = {FGSM: 0.5, BIM: 0.95}

Attacks = str | Callable[..., Any] | Sequence[Any] | Any
"""Ours, their text form, a subclass, a Foolbox or ART attack, a function, or a list of these."""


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
    is_fitted: bool = True
    """Otherwise it attacks no fitting image, and is only measured."""


@dataclass(frozen=True)
class Wanted:
    """What a user asked for, before tuning."""

    recipes: Sequence[Recipe] = ()
    has_default: bool = False


def read_attacks(attacks: Attacks, seed: int, surrogates: Sequence[Classifier] = ()) -> Wanted:
    items: list[Any] = []
    for item in attacks if isinstance(attacks, list | tuple) else [attacks]:
        words = [word.strip() for word in item.split(",")] if isinstance(item, str) else []
        items += [part for word in words for part in PRESETS.get(word, word).split(",")] or [item]
    others = [item for item in items if not (isinstance(item, str) and item == DEFAULT)]
    recipes = [replace(_recipe(item, seed, surrogates), share=1 / len(others)) for item in others]
    return Wanted(named_apart(recipes), has_default=len(others) < len(items))


def named_apart(recipes: Sequence[Recipe]) -> list[Recipe]:
    named: dict[str, Recipe] = {}
    for recipe in recipes:
        name = recipe.name if recipe.name not in named else f"{recipe.name} #{len(named) + 1}"
        named[name] = replace(recipe, name=name)
    return list(named.values())


def from_settings(settings: Scalars) -> Attack:
    """One of ours, from its `settings()`."""
    kind: Any = KINDS[str(settings["attack"])]
    return kind(**{k: v for k, v in settings.items() if k != "attack"})


def parse_number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    numerator, slash, denominator = text.partition("/")
    try:
        if math.isfinite(number := float(numerator) / (float(denominator) if slash else 1)):
            return number
    except ValueError, ZeroDivisionError:
        pass
    raise InputError(f"{text!r} is not a number, such as 0.03 or 8/255")


def _recipe(item: Any, seed: int, surrogates: Sequence[Classifier]) -> Recipe:
    if not isinstance(item, str):
        attack = _as_attack(item, seed, {})
        return Recipe(attack.name, attack)
    word, *options = item.split(":")
    key = word.lower().replace("-", "").replace("_", "")
    thing: Any = KINDS.get(_ALIASES.get(key, key))
    if thing is None:
        if not options or not options[0].isidentifier():
            known = ", ".join([*KINDS, DEFAULT, *PRESETS])
            raise InputError(
                f"unknown attack {item!r}; choose from {known}, or name file.py:attack"
            )
        thing = load_named(f"{word}:{options[0]}", "attack")[1]
        item, options = ":".join(options), options[1:]
    settings = dict(map(_setting, options))
    asked = settings.pop("success", None)
    if isinstance(thing, type) and issubclass(thing, Transfer):
        settings["surrogate"] = surrogates
    attack = _as_attack(thing, seed, settings)
    if asked is not None and not isinstance(attack, FixedBudgetAttack):
        raise InputError(f"{attack.name} has no setting 'success', since it has no budget to tune")
    usual = None if "epsilon" in settings else _USUAL_SUCCESS.get(type(attack))
    usual = 1.0 if thing is CarliniWagner and "steps" not in settings else usual
    success = (usual if thing is type(attack) else None) if asked is None else asked
    return Recipe(item, attack, success=success, is_bounded=asked is None)


def _setting(option: str) -> tuple[str, Any]:
    key, _, value = option.lower().rpartition("=")
    if key == "loss":
        return key, value
    number = value == "true" if value in ("true", "false") else parse_number(value)
    is_count = key in (*WHOLE, "seed") and float(number).is_integer()
    return key or "epsilon", int(number) if is_count else number


def _as_attack(thing: Any, seed: int, settings: Scalars) -> Attack:
    is_ours = isinstance(thing, type) and issubclass(thing, Attack)
    thing = thing if is_ours else built(thing)
    kind: Any = thing if is_ours or isinstance(thing, Attack) else Foreign
    allowed = sorted(field.name for field in fields(kind) if field.name != "attack")
    if unknown := sorted(set(settings) - set(allowed)):
        raise InputError(f"this attack has no setting {unknown[0]!r}; it has {', '.join(allowed)}")
    if isinstance(thing, Attack):
        return replace(kind, **settings)
    return kind(*([] if is_ours else [thing]), **{"seed": seed, **settings})
