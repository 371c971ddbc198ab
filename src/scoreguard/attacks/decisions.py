"""What the attacks that see only the predicted label share: a start, and a bisection."""

import torch
from torch import Tensor

from scoreguard.attacks.geometry import each
from scoreguard.attacks.target import Search, Target

_NOISE_DRAWS = 10


def find_start(target: Target, search: Search) -> None:
    """Set `best` to any misclassified image: noise, else a flat image, else one of another class.

    Images with no start are `done`, and keep their original.
    """
    best = search.originals.clone()
    missing = torch.ones_like(search.done)
    flat = torch.zeros_like(best[:1])
    for fallback in (*[None] * _NOISE_DRAWS, flat, flat + 1, *target.donors):
        rows = missing.nonzero()[:, 0]
        if not len(rows):
            break
        lacking = search.select(rows)
        trial = target.uniform(lacking) if fallback is None else fallback.expand_as(lacking.best)
        works = target.is_adversarial(trial, lacking.goals)
        search.stream[rows] = lacking.stream
        search.queries[rows] += 1
        best[rows[works]], missing[rows[works]] = trial[works], False
    search.best, search.done = best, missing


def bisect(target: Target, search: Search, adversarial: Tensor, steps: int) -> Tensor:
    """The point nearest the original, on the line to `adversarial`, that is still adversarial."""
    low = torch.zeros(len(adversarial), device=adversarial.device)
    high = torch.ones_like(low)
    for _ in range(steps):
        middle = (low + high) / 2
        works = target.is_adversarial(
            search.originals.lerp(adversarial, each(middle)), search.goals
        )
        low, high = low.where(works, middle), middle.where(works, high)
    search.queries = search.queries + steps
    return search.originals.lerp(adversarial, each(high))
