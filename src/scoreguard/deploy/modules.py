"""The whole check as PyTorch modules. These are also what gets exported."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scoreguard.data.arrays import RANGE_TOLERANCE
from scoreguard.detection.calibration import is_flagged, p_values
from scoreguard.detection.detector import LARGEST_LOGIT, Detector
from scoreguard.detection.scores import as_output, to_logits
from scoreguard.errors import InputError, ModelError
from scoreguard.pipeline.guard import Guard
from scoreguard.views import logits_under


class Decision(NamedTuple):
    score: Tensor
    p_value: Tensor
    flagged: Tensor


class Judgement(NamedTuple):
    logits: Tensor
    score: Tensor
    p_value: Tensor
    flagged: Tensor


class DetectorModule(nn.Module):
    """From the model's outputs, shaped (N, outputs) or (N, 1 + views, outputs), to a `Decision`.

    A row that is not finite is flagged, with NaN for its score and p-value.
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector
        # The SVM adds up large terms of both signs, so its arrays stay in float64.
        detector.converted(
            lambda array: self.register_buffer(f"array{len(self._buffers)}", torch.tensor(array))
        )

    def forward(self, outputs: Tensor) -> Decision:
        outputs = outputs[:, None] if outputs.ndim == 2 else outputs
        wanted = (self.detector.passes, self.detector.info["outputs"])
        if outputs.shape[1:] != wanted:
            raise InputError(
                f"(1 + views, outputs) must be {wanted}, not {tuple(outputs.shape[1:])}"
            )
        # Rebuilt on every call, so that the arrays follow the module to another device.
        arrays = iter(self._buffers.values())
        detector = self.detector.converted(lambda _: next(arrays))
        outputs = outputs.to(detector.calibration.device, torch.float32)
        logits = to_logits(outputs, detector.info["output"])
        usable = (logits.abs() < LARGEST_LOGIT).flatten(1).all(dim=1)
        features = detector.converted(Tensor.float).features  # onnxruntime lacks some in float64.
        score = detector.rule(features(logits).to(detector.calibration.dtype))
        usable = usable & (score.abs() < torch.inf)
        p_value = p_values(score, detector.calibration).where(usable, torch.nan)
        flagged = is_flagged(p_value, p_value.new_tensor(detector.fpr))
        return Decision(score.float().where(usable, torch.nan), p_value.float(), flagged)


class GuardModule(nn.Module):
    """From float32 images in [0, 1], shaped (N, C, H, W) as the model takes them, to a `Judgement`.

    An image with a value that is not finite, or outside [0, 1], is flagged.
    """

    def __init__(self, guard: Guard, classifier: nn.Module | None = None) -> None:
        """`classifier` takes the place of a copy of the guard's own, normalisation included."""
        super().__init__()
        classifier = copy.deepcopy(guard.runner.graph) if classifier is None else classifier
        if classifier is None:
            raise ModelError(
                "the model is not made of PyTorch operations; serve it with `scoreguard serve`, "
                "or export a detector without views (fit --views 0) on its own"
            )
        self.classifier = classifier
        self.decision = DetectorModule(guard.detector)
        if guard.runner.device.type != "mps":  # It has no float64.
            self.decision.to(guard.runner.device)
        self.views, self.shape, self.output = (
            guard.views,
            guard.runner.frame.shape,
            guard.runner.output,
        )
        self.train(False)

    def train(self, mode: bool = True) -> "GuardModule":
        """Does nothing: a parent's training mode must not reach the classifier's batch norm."""
        self.training = self.classifier.training = self.decision.training = False
        return self

    def forward(self, images: Tensor) -> Judgement:
        if images.shape[1:] != self.shape or not images.is_floating_point():
            raise InputError(
                f"images must be floats shaped (N, {str(self.shape)[1:]}, "
                f"not {images.dtype} shaped {tuple(images.shape)}"
            )
        in_range = (images >= -RANGE_TOLERANCE) & (images <= 1 + RANGE_TOLERANCE)
        usable = in_range.flatten(1).all(dim=1)
        with torch.autocast(images.device.type, enabled=False):
            outputs = logits_under(self.views, self.classifier, images.float().where(in_range, 0))
            outputs = outputs.where(usable[:, None, None], torch.nan)
            logits = as_output(to_logits(outputs[:, 0], self.output), outputs.shape[2])
            return Judgement(logits, *self.decision(outputs))
