"""The Carlini-Wagner L2 attack."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from scoreguard.attacks.approach import approach
from scoreguard.attacks.base import MinimisingAttack, stretched
from scoreguard.attacks.geometry import each, length
from scoreguard.attacks.target import Search, Target, margin

_INSIDE = 0.999
# Adam's memory is short, because a round is.
_BETA1, _BETA2 = 0.7, 0.95
_WORTHWHILE = 0.04
"""The least share of its distance that a round must save for an image to go on."""


@dataclass
class _State(Search):
    unbounded: Tensor
    """The paper's w, with the image as (tanh(w) + 1) / 2."""
    momentum: Tensor
    variance: Tensor
    rate: Tensor
    constant: Tensor
    too_low: Tensor
    high_enough: Tensor
    best_distance: Tensor
    earlier_distance: Tensor
    """The best distance when this round began."""
    found: Tensor
    """Whether this round has reached an adversarial image in its second half."""
    taken: Tensor


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(MinimisingAttack):
    """Adam on |change|^2 + c * max(confidence - margin, 0) in tanh space, with a search on c.

    Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks", 2017. Three things
    save model calls: c and the step size start from an estimate of each image's distance, each
    round continues from the last, and an image stops when a round no longer brings it closer.

    >>> attacks.CarliniWagner(confidence=2)(model, images[:3]).success
    array([ True,  True,  True])
    """

    confidence: float = 0.0
    """How far the wrong class must lead, in logits."""
    steps: int = 12
    """Adam steps in each round."""
    rounds: int = 12
    """The most values of c to try."""
    step_size: float = 1.0
    """A multiple of the step size that suits the image's estimated distance."""

    name = "cw"

    def start(self, target: Target, search: Search) -> _State:
        logits, gradient = target.runner.gradient(
            search.originals, lambda z: margin(z, search.goals), rough=True
        )
        gap = self.confidence - margin(logits, search.goals)
        # A floor, for images that already touch the boundary.
        gap = gap.maximum(1e-3 * logits.std(dim=1))
        size = math.sqrt(search.originals[0].numel())
        images, distance = approach(target, search, self.confidence, gap, gradient)
        distance = distance.clamp(1e-4, 0.25 * size)
        search.queries, search.done = search.queries + 1, length(gradient) == 0
        infinity = torch.full_like(gap, torch.inf)
        return _State(
            **vars(search),
            unbounded=torch.atanh((2 * images - 1) * _INSIDE),
            momentum=torch.zeros_like(gradient),
            variance=torch.zeros_like(gradient),
            rate=self.step_size * 1.3 * distance / size,
            # At the optimum of a linear model, 2 |change| = c |gradient|. Start half above it.
            constant=3 * distance**2 / gap,
            too_low=torch.zeros_like(gap),
            high_enough=infinity,
            best_distance=infinity,
            earlier_distance=infinity,
            found=torch.zeros_like(search.done),
            taken=torch.zeros_like(search.queries),
        )

    def step(self, target: Target, state: _State) -> None:
        squashed = state.unbounded.tanh()
        images = ((squashed / _INSIDE + 1) / 2).clamp(0, 1)
        change = images - state.originals
        logits, gradient = target.runner.gradient(
            images, lambda z: margin(z, state.goals), rough=True
        )
        adversarial = target.misled(logits, state.goals, self.confidence)
        distance = length(change)
        closer = adversarial & (distance < state.best_distance)
        state.best = images.where(each(closer), state.best)
        state.best_distance = distance.where(closer, state.best_distance)
        position = state.taken % self.steps
        state.found = state.found | (adversarial & (position >= self.steps // 2))

        pull = 2 * change - each(state.constant * ~adversarial) * gradient
        state.taken, state.queries = state.taken + 1, state.queries + 1
        annealing = 0.55 + 0.45 * torch.cos(math.pi * position / self.steps)
        self._adam(state, pull * (1 - squashed**2) / 2, state.rate * annealing)
        self._end_round(state, position == self.steps - 1)

    def finish(self, target: Target, search: Search) -> Tensor:
        # The search may have run in reduced precision, which misplaces the boundary a little.
        return stretched(target, search, self.confidence, self.quantize)

    @staticmethod
    def _adam(state: _State, gradient: Tensor, rate: Tensor) -> None:
        state.momentum = state.momentum.lerp(gradient, 1 - _BETA1)
        state.variance = state.variance.lerp(gradient**2, 1 - _BETA2)
        deviation = (state.variance / each(1 - _BETA2**state.taken)).sqrt()
        # Relative, since the gradient's size depends on the image and the model.
        epsilon = 0.3 * length(deviation) / math.sqrt(gradient[0].numel()) + 1e-30
        rate = rate / (1 - _BETA1**state.taken)
        state.unbounded = state.unbounded - each(rate) * state.momentum / (
            deviation + each(epsilon)
        )

    def _end_round(self, state: _State, ending: Tensor) -> None:
        """Raise c until it succeeds, then bisect."""
        succeeded, failed = ending & state.found, ending & ~state.found
        state.high_enough = state.constant.where(succeeded, state.high_enough)
        state.too_low = state.constant.where(failed, state.too_low)
        unbracketed = state.high_enough.isinf()
        halfway = (state.too_low.maximum(state.high_enough * 0.75) + state.high_enough) / 2
        following = torch.where(unbracketed, 2 * state.constant, halfway)
        state.constant = following.where(ending, state.constant)
        state.rate = state.rate * torch.where(
            succeeded, 0.7, torch.where(failed & unbracketed, 1.5, 1)
        )
        stalled = succeeded & (state.best_distance > (1 - _WORTHWHILE) * state.earlier_distance)
        state.done = state.done | stalled | (state.taken >= self.steps * self.rounds)
        state.earlier_distance = state.best_distance.where(ending, state.earlier_distance)
        state.found = state.found & ~ending
