"""What an attacker who holds a detector can compute: its score, with gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scoreguard.attacks.target import Target, log_odds, margin
from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import COPY, TEXTURE, doubt, joined
from scoreguard.views import Observed, Observer
from scoreguard.views.readings import Checker

_MOST_DECOY_VALUES = 2_000_000


@dataclass(frozen=True)
class Opponent:
    target: Target
    observer: Observer
    detector: Detector
    """With tensors in place of its arrays."""
    goal: float
    """The score to get under."""
    score_scale: float
    decoys: Tensor
    """The logits of clean images that pass with room to spare, shaped (N, passes, classes)."""

    @staticmethod
    def of(checker: Checker, clean: Observed, *, is_own: bool = False) -> Opponent:
        """If it `is_own`, the real detector will differ, so aim well inside the clean scores."""
        detector, device = checker.detector, checker.runner.device
        usual, threshold = detector.calibration, detector.threshold
        scores, exempt = detector.suspicion(*clean), detector.provenance.exempt
        is_wanted = clean.logits[:, 0].argmax(axis=1) != exempt
        if exempt is not None and is_wanted.any() and usual[-1] > usual[0]:
            usual, scores = usual[usual > usual[0]], np.where(is_wanted, scores, np.nan)
        scale = float(usual.std()) or 1.0
        goal = min(float(np.median(usual)), threshold) if is_own else threshold - 1e-3 * scale
        decoys = clean.logits[scores <= np.nanquantile(scores, 0.5 if is_own else 0.85)]
        decoys = decoys[: max(2, _MOST_DECOY_VALUES // decoys[0].size)]

        def tensor(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        held = Target(checker.runner), checker.observer, detector.converted(tensor)
        return Opponent(*held, goal, scale, tensor(decoys))

    def observe(self, images: Tensor) -> Observed:
        runner = self.target.runner
        return self.observer(runner.forward if images.requires_grad else runner.logits, images)

    def score(self, seen: Observed) -> Tensor:
        return self.detector.score(*seen)

    def descent(self, images: Tensor, *losses: Callable[[Observed], Tensor]) -> tuple[Any, ...]:
        """What the detector reads of the images, and the direction in which each loss falls."""
        with torch.enable_grad():
            logits, gates = seen = self.observe(images := images.detach().requires_grad_())
            gradients = [
                torch.autograd.grad(loss(seen).sum(), images, retain_graph=True)[0]
                for loss in losses
            ]
        seen = Observed(logits.detach(), {name: each.detach() for name, each in gates.items()})
        return seen, *(-gradient.nan_to_num_(0, 0, 0) for gradient in gradients)

    def rivals(self, images: Tensor, labels: Tensor, count: int) -> Tensor:
        """The wrong classes that the copy, or else the model, likes best, shaped (count, N)."""
        logits = self.observer.networks.get(COPY, self.target.runner.logits)(images)
        others = logits.scatter(1, labels[:, None], -torch.inf)
        return others.topk(min(count, logits.shape[1] - 1)).indices.T

    def floor(self, copy: Tensor, labels: Tensor) -> Tensor:
        """The score that the copy's logits alone give an image with these labels."""
        return joined({COPY: self.detector.gates[COPY]}, {COPY: doubt(copy, labels)})

    def evidence(self, seen: Observed) -> Tensor:
        """The score without the copy."""
        gates = {name: gate for name, gate in self.detector.gates.items() if name != COPY}
        return replace(self.detector, gates=gates).score(*seen)

    def unmet(self, seen: Observed, labels: Tensor) -> Tensor:
        """The detector's score where the label is wrong already, and else the true label's lead."""
        own = seen.logits[:, 0]
        return self.score(seen).where(self.target.misled(own, labels), -log_odds(own, labels))

    def shortfall(self, seen: Observed, labels: Tensor) -> Tensor:
        """Zero where the image is misclassified and passes; otherwise how far it is from that."""
        own = seen.logits[:, 0]
        missing = (1e-3 - margin(own, labels) / own.std(dim=1)).clamp_min(1e-3)
        missing = missing * ~self.target.misled(own, labels)
        excess = (self.score(seen) - self.goal).clamp_min(0) / self.score_scale
        return (5 * missing + excess).nan_to_num(torch.inf)

    def decoy_distance(self, seen: Observed, goals: Tensor) -> Tensor:
        """The logarithm of the distance, over all views, to the nearest decoy that meets the goal,
        and with it the evidence of the texture."""
        ours, theirs = (self._comparable(z) for z in (seen.logits, self.decoys))
        classes, wanted = self.decoys[:, 0].argmax(dim=1), goals[:, None]
        unfit = (classes == wanted).where(wanted >= 0, classes != ~wanted)
        nearest = torch.cdist(ours.detach(), theirs).masked_fill(unfit, torch.inf).argmin(dim=1)
        distance = (ours - theirs[nearest]).square().sum(dim=1).add(1e-12).log()
        # Of many classes, the target may have no decoy.
        distance = distance.where(~unfit.all(dim=1), -log_odds(seen.logits[:, 0], goals))
        if TEXTURE not in seen.gates:
            return distance
        return distance + 0.2 * self.detector.gates[TEXTURE].evidence(seen.gates[TEXTURE])

    def _comparable(self, logits: Tensor) -> Tensor:
        sees_offset = self.detector.expectation.sees_offset
        return (logits if sees_offset else logits - logits.mean(dim=2, keepdim=True)).flatten(1)
