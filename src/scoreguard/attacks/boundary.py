"""The Boundary attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scoreguard.attacks.base import MinimisingAttack
from scoreguard.attacks.decisions import bisect, find_start
from scoreguard.attacks.geometry import each, length
from scoreguard.attacks.target import Search, Target

_ACCEPTANCE = 0.27
"""The share of accepted proposals at which a walk on a flat boundary is quickest."""
_CONVERGED = 1e-7


@dataclass
class _State(Search):
    spherical_step: Tensor
    taken: Tensor


@dataclass(frozen=True, kw_only=True)
class Boundary(MinimisingAttack):
    """A random walk along the decision boundary towards the original, from labels alone.

    Brendel, Rauber and Bethge, "Decision-Based Adversarial Attacks", 2018. Each proposal is a
    Gaussian step on the sphere around the original, then a step towards it. Both sizes adapt
    after every proposal. The second is tied to the square of the first, which is the best ratio
    on a locally flat boundary, so no query is spent on testing the spherical step alone.

    >>> attacks.Boundary(steps=100)(model, images[:3]).success
    array([ True,  True,  True])
    """

    steps: int = 5000

    name = "boundary"
    needs_gradients = False

    def start(self, target: Target, search: Search) -> _State:
        find_start(target, search)
        search.best = bisect(target, search, search.best, 8)
        step = torch.full_like(length(search.best), 0.1)
        return _State(**vars(search), spherical_step=step, taken=torch.zeros_like(search.queries))

    def step(self, target: Target, state: _State) -> None:
        change = state.best - state.originals
        distance = length(change).clamp_min(1e-12)
        noise = target.noise(state)
        noise -= change * each((noise * change).flatten(1).sum(dim=1) / distance**2)
        noise *= each(state.spherical_step * distance / length(noise).clamp_min(1e-12))
        source_step = state.spherical_step**2 / 2
        shrink = (1 - source_step) / (1 + state.spherical_step**2).sqrt()
        proposal = noise.add_(change).mul_(each(shrink)).add_(state.originals).clamp_(0, 1)

        accepted = target.is_adversarial(proposal, state.goals)
        state.best = proposal.where(each(accepted), state.best)
        adaptation = torch.exp(0.1 * (accepted.float() - _ACCEPTANCE))
        state.spherical_step = (state.spherical_step * adaptation).clamp_max(0.3)
        state.taken, state.queries = state.taken + 1, state.queries + 1
        state.done = (state.taken >= self.steps) | (source_step < _CONVERGED)
