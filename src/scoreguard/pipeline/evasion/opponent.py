"""What an attacker who holds a detector can compute: its score, with gradients."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.attacks.target import Target, margin
from scoreguard.detection.detector import Detector
from scoreguard.pipeline.guard import Guard
from scoreguard.views import logits_under

_MOST_DECOY_VALUES = 2_000_000


@dataclass(frozen=True)
class Opponent:
    target: Target
    views: list[str]
    detector: Detector
    """With tensors in place of its arrays."""
    goal: float
    """The score to get under."""
    score_scale: float
    decoys: Tensor
    """The logits of clean images that pass with room to spare, shaped (N, passes, classes)."""

    @staticmethod
    def of(guard: Guard, clean_logits: NDArray[Any], *, is_copy: bool = False) -> "Opponent":
        """With `is_copy`, the real detector will differ, so aim well inside the clean scores."""
        detector, device = guard.detector, guard.runner.device
        scale = float(detector.calibration.std()) or 1.0
        goal = (
            float(np.median(detector.calibration)) if is_copy else detector.threshold - 1e-3 * scale
        )
        scores = detector.scores(clean_logits)
        decoys = clean_logits[scores <= np.nanquantile(scores, 0.5 if is_copy else 0.85)]
        decoys = decoys[: max(2, _MOST_DECOY_VALUES // decoys[0].size)]

        def tensor(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        return Opponent(
            Target(guard.runner),
            guard.views,
            detector.converted(tensor),
            goal,
            scale,
            tensor(decoys),
        )

    def logits(self, images: Tensor) -> Tensor:
        runner = self.target.runner
        return logits_under(
            self.views, runner.forward if images.requires_grad else runner.scores, images
        )

    def shortfall(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Zero where the image is misclassified and passes; otherwise how far it is from that."""
        own = logits[:, 0]
        missing = (1e-3 - margin(own, labels) / own.std(dim=1)).clamp_min(1e-3)
        missing = missing * ~self.target.misled(own, labels)
        excess = (self.detector.decide(logits) - self.goal).clamp_min(0) / self.score_scale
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
        sees_offset = self.detector.method == "paper"
        return (logits if sees_offset else logits - logits.mean(dim=2, keepdim=True)).flatten(1)
