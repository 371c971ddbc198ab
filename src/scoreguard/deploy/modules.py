"""The whole check as PyTorch modules. These are also what gets exported."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import COPY, SCORES, TEXTURE, Columns
from scoreguard.detection.verdicts import ERROR
from scoreguard.errors import InputError, ModelError
from scoreguard.guard import Guard
from scoreguard.hardening.copy import Copy
from scoreguard.images.arrays import RANGE_TOLERANCE
from scoreguard.models.runner import Runner
from scoreguard.models.surrogate import Surrogate, framed
from scoreguard.scores.kinds import as_output, to_logits
from scoreguard.views import Observer

REASONS = (None, ERROR, SCORES, TEXTURE, COPY)
"""Tensors hold no words, so a reason is its place here."""


class DetectorOutputs(NamedTuple):
    score: Tensor
    p_value: Tensor
    flagged: Tensor


class GuardOutputs(NamedTuple):
    logits: Tensor
    score: Tensor
    p_value: Tensor
    flagged: Tensor


class _Decision(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector
        # The SVM adds up large terms of both signs, so its arrays stay in float64.
        detector.converted(
            lambda array: self.register_buffer(f"array{len(self._buffers)}", torch.tensor(array))
        )

    def decide(self, outputs: Tensor, gates: Columns) -> tuple[DetectorOutputs, Tensor, Tensor]:
        """The verdicts, the recovered labels, and each reason's place in `REASONS`."""
        outputs = outputs[:, None] if outputs.ndim == 2 else outputs
        wanted = (self.detector.passes, self.detector.outputs)
        if outputs.shape[1:] != wanted:
            raise InputError(
                f"(1 + views, outputs) must be {wanted}, not {tuple(outputs.shape[1:])}"
            )
        # Rebuilt on every call, so that the arrays follow the module to another device.
        arrays = iter(self._buffers.values())
        detector = self.detector.converted(lambda _: next(arrays))
        outputs = outputs.to(detector.calibration.device, torch.float32)
        # The features run in float32, since onnxruntime lacks some of them in float64.
        single = detector.converted(Tensor.float)
        screen = (
            detector.screen
            and single.screen
            and replace(detector.screen, features=single.screen.features)
        )
        detector = replace(
            detector, features=single.features, recovery=single.recovery, screen=screen
        )
        gates = {name: scores.to(outputs.device) for name, scores in gates.items()}
        logits = to_logits(outputs, detector.provenance.output)
        scores = detector.by_gate(logits, gates, labels := logits[:, 0].argmax(dim=1))
        p_value, flagged = detector.verdict(score := detector.combined(scores, labels))
        labels = detector.recovered(logits, gates).where(flagged, labels)
        codes = labels.new_tensor([REASONS.index(name) for name in detector.gates or [SCORES]])
        reasons = codes[detector.loudest(scores)].masked_fill(score.isnan(), REASONS.index(ERROR))
        verdicts = DetectorOutputs(score.float(), p_value.float(), flagged)
        return verdicts, labels.masked_fill(score.isnan(), -1), reasons * flagged


class DetectorModule(_Decision):
    """From the model's outputs, shaped (N, outputs) or (N, 1 + views, outputs), to verdicts.

    A row that is not finite is flagged, with NaN for its score and p-value. Gates that read the
    pixels are left out.

    >>> score, p_value, flagged = deploy.DetectorModule(detector)(torch.tensor(attacked_scores))
    >>> flagged.shape
    torch.Size([400])
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__(detector.on_scores_alone())

    def forward(self, outputs: Tensor) -> DetectorOutputs:
        return DetectorOutputs(*(each.to(outputs.device) for each in self.decide(outputs, {})[0]))


def _graph(runner: Runner, name: str) -> nn.Module:
    if runner.graph is None:
        raise ModelError(
            f"{name} is not made of PyTorch operations; serve it with `scoreguard serve`, "
            "or export a detector without views (fit --views 0) on its own"
        )
    return copy.deepcopy(runner.graph)


class _CopyModule(nn.Module):
    def __init__(self, model: Surrogate, graph: nn.Module | None) -> None:
        super().__init__()
        self.graph = _graph(model.runner, model.name) if graph is None else graph
        self.frame, self.output, self.columns = (
            model.runner.frame,
            model.runner.output,
            model.columns,
        )

    def forward(self, images: Tensor) -> Tensor:
        return to_logits(self.graph(framed(images, self.frame)), self.output)[:, self.columns]


class GuardModule(nn.Module):
    """From float32 images in [0, 1], shaped (N, C, H, W) as the model takes them, to verdicts.

    An image with a value that is not finite, or outside [0, 1], is flagged.

    >>> logits, score, p_value, flagged = deploy.GuardModule(guard)(torch.tensor(images[:3]))
    >>> logits.shape, flagged.dtype
    (torch.Size([3, 10]), torch.bool)
    """

    def __init__(
        self, guard: Guard, classifier: nn.Module | None = None, hardened: nn.Module | None = None
    ) -> None:
        """`classifier` takes the place of a copy of the guard's own, normalisation included, and
        `hardened` that of its hardened model."""
        super().__init__()
        self.classifier = _graph(guard.runner, "the model") if classifier is None else classifier
        self.decision = _Decision(guard.detector)
        if guard.runner.device.type != "mps":  # It has no float64.
            self.decision.to(guard.runner.device)
        self.networks = nn.ModuleDict()
        for name, each in guard.observer.networks.items():
            own: Any = (
                _CopyModule(each.model, hardened) if isinstance(each, Copy) else copy.deepcopy(each)
            )
            self.networks[name] = own.to(guard.runner.device)
        self.views, self.shape = guard.observer.views, guard.runner.frame.shape
        self.output = guard.runner.output
        self.register_buffer("place", torch.zeros(0, device=guard.runner.device), persistent=False)
        self.train(False)

    def train(self, mode: bool = True) -> GuardModule:
        """Does nothing: a parent's training mode must not reach the classifier's batch norm."""
        self.training = self.classifier.training = self.decision.training = False
        return self

    def forward(self, images: Tensor) -> GuardOutputs:
        return self.explained(images)[0]

    def explained(self, images: Tensor) -> tuple[GuardOutputs, Tensor, Tensor]:
        """What a call gives, each image's `recovered_label`, and its `reason` as a number.

        >>> module = deploy.GuardModule(guard)
        >>> outputs, recovered, reason = module.explained(torch.tensor(images[:3]))
        >>> (reason > 0).equal(outputs.flagged)
        True
        """
        if images.shape[1:] != self.shape or not images.is_floating_point():
            raise InputError(
                f"images must be floats shaped (N, {str(self.shape)[1:]}, "
                f"not {images.dtype} shaped {tuple(images.shape)}"
            )
        origin, images = images.device, images.to(self.get_buffer("place").device)
        in_range = (images >= -RANGE_TOLERANCE) & (images <= 1 + RANGE_TOLERANCE)
        usable = in_range.flatten(1).all(dim=1)
        with torch.autocast(images.device.type, enabled=False):
            observer = Observer(self.views, dict(self.networks.items()))
            outputs, gates = observer(self.classifier, images.float().where(in_range, 0))
            outputs = outputs.where(usable[:, None, None], torch.nan)
            logits = as_output(to_logits(outputs[:, 0], self.output), outputs.shape[2])
            verdicts, recovered, reasons = self.decision.decide(outputs, gates)
        usual = GuardOutputs(*(each.to(origin) for each in (logits, *verdicts)))
        return usual, recovered.to(origin), reasons.to(origin)
