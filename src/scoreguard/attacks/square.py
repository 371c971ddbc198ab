"""The Square attack in L-infinity."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from scoreguard.attacks.base import FixedBudgetAttack
from scoreguard.attacks.geometry import box, each, round_within_box, squares
from scoreguard.attacks.target import Search, Target, margin
from scoreguard.errors import InputError
from scoreguard.models.constants import constant

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The queries, of 10,000, after which the square's area is halved."""


@dataclass
class _State(Search):
    low: Tensor
    high: Tensor
    lead: Tensor


@dataclass(frozen=True, kw_only=True)
class Square(FixedBudgetAttack):
    """Repaint one random square at a time and keep what helps, from the scores alone.

    Andriushchenko, Croce, Flammarion and Hein, "Square Attack: A Query-Efficient Black-Box
    Adversarial Attack via Random Search", 2020. `steps` is the most queries for an image, and
    `area` the first square's share of it. An image stops as soon as it fools the model.

    >>> attacks.Square(epsilon=0.4)(model, images[:3]).success
    array([ True,  True,  True])
    """

    epsilon: float = 8 / 255
    steps: int = 5000
    area: float = 0.8

    name = "square"
    order = math.inf
    needs_gradients = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.area > 1:
            raise InputError(f"{self.name}: area is a share of the image, not {self.area:g}")

    def start(self, target: Target, search: Search) -> _State:
        low, high = box(search.originals, self.epsilon)
        if self.quantize:
            low, high = (round_within_box(x, search.originals, self.epsilon) for x in (low, high))
        lead = torch.full_like(search.labels, -torch.inf, dtype=torch.float32)
        state = _State(**vars(search), low=low, high=high, lead=lead)
        stripes = target.noise(state)[:, :, :1] > 0
        self._try(target, state, high.where(stripes, low))
        return state

    def step(self, target: Target, state: _State) -> None:
        channels, height, width = state.originals.shape[1:]
        progress = state.queries[:, None] * (10_000 / self.steps)
        area = self.area / 2 ** (progress > constant(progress, torch.tensor, _HALVINGS)).sum(dim=1)
        side = (area * height * width).sqrt().round().clamp(1, min(height, width))
        draws = target.draws(state, 2 + channels)
        inside, is_up = squares(draws[:, :2], side, height, width), draws[:, 2:, None, None] < 0.5
        trial = state.high.where(is_up, state.low).where(inside, state.best)
        # No query is spent on a square that has this colour already.
        is_up = is_up ^ each((trial == state.best).flatten(1).all(dim=1))
        self._try(target, state, state.high.where(is_up, state.low).where(inside, state.best))

    def _try(self, target: Target, state: _State, trial: Tensor) -> None:
        logits = target.runner.logits(trial)
        lead = margin(logits, state.goals)
        better, state.queries = lead > state.lead, state.queries + 1
        state.best, state.lead = (
            trial.where(each(better), state.best),
            lead.where(better, state.lead),
        )
        state.done = (better & target.misled(logits, state.goals)) | (state.queries >= self.steps)
