"""The decoupled direction and norm attack."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from scoreguard.attacks.approach import approach
from scoreguard.attacks.base import MinimisingAttack
from scoreguard.attacks.geometry import LEVELS, each, length, round_within_ball, unit
from scoreguard.attacks.target import Search, Target, margin


@dataclass(frozen=True, kw_only=True)
class DDN(MinimisingAttack):
    """Gradient steps on a sphere that shrinks while the image is adversarial and grows if not.

    Rony et al., "Decoupling Direction and Norm for Efficient Gradient-Based L2 Adversarial
    Attacks and Defenses", 2019. The first radius is an estimate for each image, and the
    radius changes quickly at first, so that few steps suffice on any size of image.

    >>> attacks.DDN(steps=12)(model, images[:3]).success
    array([ True,  True,  True])
    """

    steps: int = 100
    confidence: float = 0.0
    """How far the wrong class must lead, in logits."""

    name = "ddn"

    def start(self, target: Target, search: Search) -> Search:
        originals, goals = search.originals, search.goals
        logits, gradient = target.ascent(originals, goals)
        gap = self.confidence - margin(logits, goals)
        near, radius = approach(target, search, self.confidence, gap, gradient)
        smallest = 1.01 / LEVELS if self.quantize else 1e-5
        radius = radius.clamp(smallest, 0.25 * math.sqrt(originals[0].numel()))
        change = best_change = near - originals
        best_distance = torch.full_like(radius, torch.inf)
        for step in range(self.steps):
            annealing = (1 + math.cos(math.pi * step / self.steps)) / 2
            change = unit(change + each(radius) * (0.02 + 0.6 * annealing) * unit(gradient))
            images = (originals + each(radius) * change).clamp(0, 1)
            change = images - originals
            if self.quantize:
                images = round_within_ball(images, originals, radius)
            logits, gradient = target.ascent(images, goals)
            adversarial = target.misled(logits, goals, self.confidence)
            distance = length(images - originals)
            closer = adversarial & (distance < best_distance)
            search.best = images.where(each(closer), search.best)
            best_change = change.where(each(closer), best_change)
            best_distance = distance.where(closer, best_distance)
            gamma = 0.005 + min(0.3, 3 / self.steps) * annealing
            growth = torch.where(best_distance.isinf(), 1.3, 1 + gamma)
            radius = (radius * torch.where(adversarial, 1 - gamma, growth)).clamp_min(smallest)
        self._pull_back(target, search, best_change)
        return search.finished(search.best, self.steps + 1)

    def _pull_back(self, target: Target, search: Search, change: Tensor) -> None:
        """Few steps may leave an image well past the boundary, so bisect towards its original."""
        high = length(search.best - search.originals)
        low, radius, rows = torch.zeros_like(high), 0.93 * high, high.nonzero()[:, 0]
        for _ in range(7):
            if not len(rows):
                break
            originals = search.originals[rows]
            trial = (originals + each(radius[rows]) * unit(change[rows])).clamp(0, 1)
            trial = round_within_ball(trial, originals, radius[rows]) if self.quantize else trial
            works = target.is_adversarial(trial, search.goals[rows], self.confidence)
            search.queries[rows] += 1
            search.best[rows[works]] = trial[works]
            high[rows[works]], low[rows[~works]] = radius[rows[works]], radius[rows[~works]]
            radius, rows = (low + high) / 2, rows[low[rows] < 0.92 * high[rows]]

    def finish(self, target: Target, search: Search) -> Tensor:
        return search.best  # Rounded at every step.
