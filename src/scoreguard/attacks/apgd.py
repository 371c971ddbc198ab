"""Auto-PGD in L-infinity."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from scoreguard.attacks.base import FixedBudgetAttack
from scoreguard.attacks.geometry import box, each, round_within_box
from scoreguard.attacks.target import Search, Target, log_odds, margin
from scoreguard.errors import InputError

_PULL, _ENOUGH_RISES = 0.75, 0.75
"""The paper's alpha and rho."""


@dataclass
class _State(Search):
    rivals: Tensor
    """For each run in turn, the wrong class that the DLR loss aims at."""
    taken: Tensor
    found: Tensor
    current: Tensor
    previous: Tensor
    step_size: Tensor
    loss: Tensor
    rises: Tensor
    """How often the loss rose since the last checkpoint."""
    peak: Tensor
    peak_gradient: Tensor
    peak_loss: Tensor
    to_beat: Tensor
    """The peak at the last checkpoint, unless the step was halved there."""


@dataclass(frozen=True, kw_only=True)
class APGD(FixedBudgetAttack):
    """Signed steps with momentum. Where progress stalls, it halves them and returns to its peak.

    Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
    Parameter-free Attacks", 2020. `loss` is "ce", or "dlr" for the targeted difference of logits
    ratio, with one run for each of the `rivals` likeliest wrong classes. An image stops as soon as
    it fools the model. With `early_stop=False` it finishes that run, and so ends more confident.

    >>> attacks.APGD(epsilon=0.3, loss="dlr")(model, images[:3]).success
    array([ True,  True,  True])
    """

    epsilon: float = 8 / 255
    steps: int = 100
    loss: str = "ce"
    rivals: int = 9
    restarts: int = 1
    early_stop: bool = True

    name = "apgd"
    order = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in ("ce", "dlr"):
            raise InputError(f"{self.name}: loss is 'ce' or 'dlr', not {self.loss!r}")

    def start(self, target: Target, search: Search) -> _State:
        rivals = search.labels[:, None]
        if self.loss == "dlr" and not search.is_targeted:
            others = target.runner.logits(search.originals).scatter(1, rivals, -torch.inf)
            rivals = others.topk(min(self.rivals, others.shape[1] - 1)).indices
            search.queries = search.queries + 1
        images, zeros = self._random_start(target, search), torch.zeros_like(search.labels)
        return _State(
            **vars(search),
            rivals=rivals.repeat(1, self.restarts),
            taken=zeros,
            found=zeros.bool(),
            # The first step of each run sets all but `current`.
            **dict.fromkeys(("current", "previous", "peak", "peak_gradient"), images),
            **dict.fromkeys(("step_size", "loss", "rises", "peak_loss", "to_beat"), zeros.float()),
        )

    def step(self, target: Target, state: _State) -> None:
        length = self.steps + 1
        position, run = state.taken % length, state.taken // length
        rival = state.rivals.gather(1, run.clamp_max(state.rivals.shape[1] - 1)[:, None])
        logits, gradient = target.runner.gradient(
            state.current, lambda z: self._loss(z, state, rival), rough=True
        )
        state.taken, state.queries = state.taken + 1, state.queries + 1
        is_first, is_last = position == 0, position == self.steps
        loss = self._loss(logits, state, rival)
        is_peak = is_first | (loss > state.peak_loss)
        state.rises = (state.rises + (loss > state.loss)) * ~is_first
        state.loss, state.peak_loss = loss, loss.where(is_peak, state.peak_loss)
        state.to_beat = loss.where(is_first, state.to_beat)
        state.step_size = state.step_size.masked_fill(is_first, 2 * self.epsilon)
        state.peak = state.current.where(each(is_peak), state.peak)
        state.peak_gradient = gradient.where(each(is_peak), state.peak_gradient)
        self._keep(target, state, target.misled(logits, state.goals), is_peak)
        state.done = (state.found & (is_last | self.early_stop)) | (
            state.taken >= length * state.rivals.shape[1]
        )
        self._move(state, self._checkpoint(state, gradient, position), is_first)
        if self.restarts > 1 or self.loss == "dlr":
            state.current = self._random_start(target, state).where(each(is_last), state.current)

    def _loss(self, logits: Tensor, state: _State, rival: Tensor) -> Tensor:
        if self.loss == "ce":
            return log_odds(logits, state.goals)
        lead = (logits.gather(1, rival) - logits.gather(1, state.labels[:, None]))[:, 0]
        lead = lead.where(state.goals >= 0, margin(logits, state.goals))
        if logits.shape[1] < 4:  # The ratio needs four classes.
            return lead
        top = logits.topk(4).values
        return lead / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)

    def _keep(self, target: Target, state: _State, seems_wrong: Tensor, is_peak: Tensor) -> None:
        """`best` is the peak until an image fools the model as it will be handed back."""
        state.best = state.peak.where(each(~state.found), state.best)
        wanted = seems_wrong & (is_peak | ~state.found)
        # Asking a GPU which rows are wanted would stall it, so there all are tried.
        rows: Any = wanted.nonzero()[:, 0] if wanted.is_cpu else slice(None)
        images = state.current[rows]
        if self.quantize:
            images = round_within_box(images, state.originals[rows], self.epsilon)
        works = target.is_adversarial(images, state.goals[rows]) & wanted[rows]
        state.queries = state.queries + wanted
        state.best[rows] = images.where(each(works), state.best[rows])
        state.found[rows] |= works

    def _checkpoint(self, state: _State, gradient: Tensor, position: Tensor) -> Tensor:
        """Halve the steps that have stalled. Returns the gradient at the point to go on from."""
        window = _windows(self.steps, position.device)[position]
        is_stalled = (state.rises < _ENOUGH_RISES * window) | (state.peak_loss <= state.to_beat)
        halved = (window > 0) & is_stalled
        state.step_size = state.step_size / (1 + halved)
        state.to_beat = state.peak_loss.masked_fill(halved, -torch.inf).where(
            window > 0, state.to_beat
        )
        state.rises = state.rises * (window == 0)
        state.current = state.peak.where(each(halved), state.current)
        return state.peak_gradient.where(each(halved), gradient)

    def _move(self, state: _State, gradient: Tensor, is_first: Tensor) -> None:
        low, high = box(state.originals, self.epsilon)
        current, pull = state.current, each(torch.where(is_first, 1, _PULL))
        ahead = current.addcmul(each(state.step_size), gradient.sign()).clamp_(low, high)
        moved = (2 * current - state.previous).lerp_(ahead, pull).clamp_(low, high)
        state.previous, state.current = current, moved

    def _random_start(self, target: Target, search: Search) -> Tensor:
        return (search.originals + self.epsilon * (2 * target.uniform(search) - 1)).clamp_(0, 1)


@cache
def _windows(steps: int, device: torch.device) -> Tensor:
    """At each checkpoint, the steps since the one before; zero at every other step."""
    windows, last, percent, gap = [0] * (steps + 1), 0, 22, 22
    while percent <= 100:
        if (step := math.ceil(percent * steps / 100)) > last:
            windows[step], last = step - last, step
        gap = max(gap - 3, 6)
        percent += gap
    return torch.tensor(windows, device=device)
