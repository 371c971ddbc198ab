"""What an attacker who holds a detector can compute: its score, with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.attacks.target import Target, log_odds, margin
from scoreguard.detection.detector import Detector
from scoreguard.models.runner import Forward, gradient_of
from scoreguard.views import View, logits_under
from scoreguard.views.readings import Checker

_MOST_DECOY_VALUES = 2_000_000


@dataclass(frozen=True)
class Opponent:
    target: Target
    views: Sequence[View]
    detector: Detector
    """With tensors in place of its arrays."""
    goal: float
    """The score to get under."""
    score_scale: float
    decoys: Tensor
    """The logits of clean images that pass with room to spare, shaped (N, passes, classes)."""

    @staticmethod
    def of(checker: Checker, clean_logits: NDArray[Any], *, is_copy: bool = False) -> "Opponent":
        """With `is_copy`, the real detector will differ, so aim well inside the clean scores."""
        detector, device = checker.detector, checker.runner.device
        scale = float(detector.calibration.std()) or 1.0
        goal = (
            float(np.median(detector.calibration)) if is_copy else detector.threshold - 1e-3 * scale
        )
        scores = detector.suspicion(clean_logits)
        decoys = clean_logits[scores <= np.nanquantile(scores, 0.5 if is_copy else 0.85)]
        decoys = decoys[: max(2, _MOST_DECOY_VALUES // decoys[0].size)]

        def tensor(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        held = Target(checker.runner), checker.transforms, detector.converted(tensor)
        return Opponent(*held, goal, scale, tensor(decoys))

    def logits(self, images: Tensor) -> Tensor:
        runner = self.target.runner
        return logits_under(
            self.views, runner.forward if images.requires_grad else runner.logits, images
        )

    def descent(self, images: Tensor, loss: Forward) -> tuple[Tensor, Tensor]:
        """The logits under the views, and the direction in which their `loss` falls."""
        logits, gradient = gradient_of(self.logits, images, loss)
        return logits, -gradient

    def unmet(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The detector's score where the label is wrong already, and else the true label's lead."""
        misled = self.target.misled(logits[:, 0], labels)
        return self.detector.score(logits).where(misled, -log_odds(logits[:, 0], labels))

    def shortfall(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Zero where the image is misclassified and passes; otherwise how far it is from that."""
        own = logits[:, 0]
        missing = (1e-3 - margin(own, labels) / own.std(dim=1)).clamp_min(1e-3)
        missing = missing * ~self.target.misled(own, labels)
        excess = (self.detector.score(logits) - self.goal).clamp_min(0) / self.score_scale
        return (5 * missing + excess).nan_to_num(torch.inf)

    def decoy_distance(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The squared distance, over all views, to the nearest decoy of a wrong class."""
        ours, theirs = (self._comparable(z) for z in (logits, self.decoys))
        same_class = self.decoys[:, 0].argmax(dim=1) == labels[:, None]
        nearest = (
            torch.cdist(ours.detach(), theirs).masked_fill(same_class, torch.inf).argmin(dim=1)
        )
        return (ours - theirs[nearest]).square().sum(dim=1)

    def _comparable(self, logits: Tensor) -> Tensor:
        sees_offset = self.detector.expectation.sees_offset
        return (logits if sees_offset else logits - logits.mean(dim=2, keepdim=True)).flatten(1)
