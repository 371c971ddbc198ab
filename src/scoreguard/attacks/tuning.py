"""The paper's tuning: the epsilon for a wanted success rate, and Carlini-Wagner's settings."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from scoreguard.attacks.base import FixedBudgetAttack
from scoreguard.attacks.carlini_wagner import CarliniWagner
from scoreguard.attacks.driver import run
from scoreguard.attacks.fgsm import FGSM
from scoreguard.attacks.geometry import LEVELS
from scoreguard.attacks.projected import BIM, PGD
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import linear_distance, margin
from scoreguard.errors import InputError
from scoreguard.models.context import neutral

Fools = Callable[[FixedBudgetAttack, Tensor], Tensor]
_OPENING_STEPS = 10


@neutral()
def tune_epsilon[Budgeted: FixedBudgetAttack](
    attack: Budgeted, model: Any, images: Any, labels: Any = None, *, success: float
) -> Budgeted:
    """`attack` with the epsilon at which it fools about `success` of the correct images.

    An 8-bit L-infinity attack moves in whole levels, and gets the level that comes closest.

    >>> attack = attacks.tune_epsilon(attacks.FGSM(), model, images[:100], success=0.5)
    >>> round(float(attack(model, images[:100]).success.mean()), 1)
    0.5
    """
    sample = Sample.read(model, images, labels)
    attack.require(sample)
    return epsilon_for(attack, sample, success)


@neutral()
def tune_carlini_wagner(
    attack: CarliniWagner, model: Any, images: Any, labels: Any = None
) -> CarliniWagner:
    """`attack` with its steps and step size raised, where needed, until no image resists.

    >>> attacks.tune_carlini_wagner(attacks.CarliniWagner(), model, images[:8]).steps
    12
    """
    return settings_for(attack, Sample.read(model, images, labels))


def epsilon_for[Budgeted: FixedBudgetAttack](
    attack: Budgeted, sample: Sample, success: float, most: float = 1
) -> Budgeted:
    """`most` bounds the budget, as a change of every pixel."""
    if not 0 < success <= 1:
        raise InputError(f"success must be a share in (0, 1], not {success}")
    sample = _correct(sample)
    guesses, fools = _trial(attack, sample)
    guess = float(guesses.quantile(success))
    epsilon = _bisected(attack, sample, fools, success, guess, most)
    if isinstance(attack, FGSM) and guess > 4 * epsilon:
        # So long a step overshoots, and spares images that a shorter one would fool.
        epsilon = _bisected(attack, sample, fools, success, epsilon, most)
    return replace(attack, epsilon=epsilon)


def _bisected(
    attack: FixedBudgetAttack,
    sample: Sample,
    fools: Fools,
    success: float,
    epsilon: float,
    most: float,
) -> float:
    """Bisection from `epsilon`, in which an image is tried again only while its outcome is open.

    What falls to one epsilon is taken to fall to a larger one, so the search costs about three
    runs of the attack, however finely it ends.
    """
    count = len(sample.images)
    in_levels = attack.quantize and attack.order == math.inf
    smallest = 1 / LEVELS if attack.quantize else 1e-6
    largest = most if attack.order == math.inf else most * math.sqrt(sample.images[0].numel())
    low, high = 0.0, math.inf
    rates: dict[float, float] = {}
    open_rows, fallen = torch.arange(count), 0
    while len(rates) < 24:
        epsilon = min(max(epsilon, smallest), largest)
        epsilon = round(epsilon * LEVELS) / LEVELS if in_levels else float(f"{epsilon:.3g}")
        if epsilon in rates or not len(open_rows):
            break
        fell = fools(replace(attack, epsilon=epsilon), open_rows)
        rate = rates[epsilon] = (fallen + int(fell.sum())) / count
        if abs(rate - success) <= max(0.004, 0.5 / count):
            break
        if rate < success:
            low, fallen, open_rows = epsilon, fallen + int(fell.sum()), open_rows[~fell]
        else:
            high, open_rows = epsilon, open_rows[fell]
        epsilon = 2 * low if high == math.inf else (low + high) / 2
    return min(rates, key=lambda tried: (abs(rates[tried] - success), tried))


def settings_for(attack: CarliniWagner, sample: Sample) -> CarliniWagner:
    resisting = _correct(sample)
    chosen = attack
    for attempt in range(4):
        fell = run(attack, resisting).success
        chosen = attack if fell.any() else chosen
        resisting = resisting.select(~fell)
        if fell.all():
            break
        attack = replace(
            attack, steps=2 * attack.steps, step_size=attack.step_size * (1 + attempt % 2)
        )
    return chosen


def _correct(sample: Sample) -> Sample:
    if not sample.correct.any():
        raise InputError(
            "the model classifies none of these images correctly, so none can be attacked"
        )
    return sample.select(sample.correct)


def _falls(attack: FixedBudgetAttack, sample: Sample) -> Tensor:
    """Which images fall. Further ascent keeps a fallen image fallen, so a long attack with a set
    step is run to its end only on the images that outlast its opening."""
    if not (
        isinstance(attack, BIM | PGD) and attack.relative_step and attack.steps > 2 * _OPENING_STEPS
    ):
        return run(attack, sample).success
    fell: Tensor = run(replace(attack, steps=_OPENING_STEPS), sample).success
    if not fell.all():
        fell[~fell] = run(attack, sample.select(~fell)).success
    return fell


def _trial(attack: FixedBudgetAttack, sample: Sample) -> tuple[Tensor, Fools]:
    """A linear guess at each image's epsilon, and a function that tries one on some rows."""
    target, runner, device = sample.target(), sample.runner, sample.runner.device

    def ascent(rows: slice) -> Tensor:
        return target.ascent(sample.images[rows].to(device), sample.labels[rows].to(device))[
            1
        ].cpu()

    if not runner.has_gradients and not attack.needs_gradients:
        usual = torch.full((len(sample.images),), 8 / LEVELS)
        return usual, lambda candidate, rows: _falls(candidate, sample.select(rows))
    gradient = torch.cat(runner.in_batches(ascent, len(sample.images)))
    dual_order = 1 if attack.order == math.inf else 2

    def fools(candidate: FixedBudgetAttack, rows: Tensor) -> Tensor:
        if type(candidate) is not FGSM:
            return _falls(candidate, sample.select(rows))

        def step(batch: slice) -> Tensor:  # FGSM's gradient is the same for every epsilon.
            part = rows[batch]
            search = sample.search(part, 0)
            search.best = candidate.stepped(search.originals, gradient[part].to(device))
            images = candidate.finish(target, search)
            return target.is_adversarial(images, search.labels).cpu()

        return torch.cat(runner.in_batches(step, len(rows)))

    return linear_distance(margin(sample.logits, sample.labels), gradient, dual_order), fools
