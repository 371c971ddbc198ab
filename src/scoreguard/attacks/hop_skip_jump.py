"""The HopSkipJump attack in L2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from scoreguard.attacks.base import MinimisingAttack
from scoreguard.attacks.decisions import bisect, find_start
from scoreguard.attacks.geometry import each, length, unit
from scoreguard.attacks.target import Search, Target

_PROBE = 0.1
"""The radius of the probes around a boundary point, as a share of its distance."""


@dataclass(frozen=True, kw_only=True)
class HopSkipJump(MinimisingAttack):
    """Estimate the boundary's normal from labels alone, step along it, and bisect back.

    Chen, Jordan and Wainwright, "HopSkipJumpAttack: A Query-Efficient Decision-Based Attack", 2020.

    >>> attacks.HopSkipJump(steps=3)(model, images[:3]).success
    array([ True,  True,  True])
    """

    steps: int = 40
    samples: int = 20
    """Queries for the first estimate of the normal. Step t spends sqrt(t) times as many."""

    name = "hsj"
    needs_gradients = False

    def start(self, target: Target, search: Search) -> Search:
        find_start(target, search)
        # Close enough to the boundary that the probes fall on both sides of it.
        depth = math.ceil(math.log2(math.sqrt(search.originals[0].numel()) / _PROBE))
        current = search.best = bisect(target, search, search.best, depth)
        for step in range(1, self.steps + 1):
            distance = length(current - search.originals)
            count = int(self.samples * math.sqrt(step))
            normal = self._normal(target, search, current, _PROBE * distance, count)
            beyond = self._jump(target, search, current, each(distance / math.sqrt(step)) * normal)
            current = bisect(target, search, beyond, depth)
            closer = length(current - search.originals) < length(search.best - search.originals)
            search.best = current.where(each(closer), search.best)
        return search.finished(search.best, 0)

    @staticmethod
    def _normal(
        target: Target, search: Search, images: Tensor, radius: Tensor, count: int
    ) -> Tensor:
        weighted, total = torch.zeros_like(images), torch.zeros_like(images)
        votes = torch.zeros_like(radius)
        scale = each(radius / math.sqrt(images[0].numel()))[:, None]
        at_once = max(1, target.runner.batch_size // len(images))
        for done in range(0, count, at_once):
            draws = min(at_once, count - done)
            noise = target.noise(search, draws).unflatten(0, (-1, draws))
            probes = noise.mul_(scale).add_(images[:, None]).clamp_(0, 1)
            goals = search.goals.repeat_interleave(draws)
            signs = 2.0 * target.is_adversarial(probes.flatten(0, 1), goals).view(-1, draws) - 1
            moves = probes.sub_(images[:, None])
            weighted += torch.einsum("nk,nkchw->nchw", signs, moves)
            total += moves.sum(dim=1)
            votes += signs.sum(dim=1)
        search.queries = search.queries + count
        # Subtracting the mean vote lowers the variance, unless the vote was unanimous.
        baseline = (votes / count).where(votes.abs() < count, 0)
        return unit(weighted - each(baseline) * total)

    @staticmethod
    def _jump(target: Target, search: Search, images: Tensor, move: Tensor) -> Tensor:
        """Halve each move until it lands on the adversarial side."""
        landed = images.clone()
        rows = torch.arange(len(images), device=images.device)
        for halvings in range(12):
            trial = (images[rows] + move[rows] / 2**halvings).clamp(0, 1)
            works = target.is_adversarial(trial, search.goals[rows])
            search.queries[rows] += 1
            landed[rows[works]] = trial[works]
            rows = rows[~works]
            if not len(rows):
                break
        return landed
