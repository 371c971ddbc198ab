"""The one wrapper around a user's model."""

import copy
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.export import ExportedProgram

from scoreguard.errors import InputError, ModelError, describe
from scoreguard.files import PathLike
from scoreguard.images.decode import Frame, Pixels
from scoreguard.images.image_set import ImageSet
from scoreguard.images.sources import open_images
from scoreguard.models.adapter import adapt
from scoreguard.models.context import choose_device, neutral
from scoreguard.models.fast import portable, private_copy
from scoreguard.models.fingerprint import probe_images
from scoreguard.models.inputs import Inputs
from scoreguard.models.loaders import load_model
from scoreguard.models.onnx_network import OnnxNetwork
from scoreguard.models.preprocessing import Shape, Transform, followed_by, study, texture
from scoreguard.models.runner import Runner
from scoreguard.plugins import load_function
from scoreguard.scores.provenance import Normalisation
from scoreguard.terminal import notify

_CPU = torch.device("cpu")


class Classifier:
    """An image classifier, however it is stored. The user's own module is never changed.

    Args:
        model: A PyTorch module, an exported program, a function from images to scores, or a
            name: "file.py:function", "package.module:function", "timm:NAME", "hf:NAME", or the
            path of a .pt2, TorchScript or .onnx file.
        weights: A state_dict file to load into the architecture that `model` names.
        mean, std: The normalisation that the model wants, on the [0, 1] scale.
        preprocess: Your service's function from a PIL image to the model's input, or its name as
            "file.py:function". It may resize, crop, scale, normalise and reorder the channels.
        size: The (height, width) that the model takes. By default its own, or else the data's.
        class_names: The model's classes in the order of its scores.
        device: By default CUDA or MPS if the model runs there, and else the CPU.
        fixed_batch: The only batch size that the model accepts, if it does not say so itself.
        channels_last: Whether the model takes (N, H, W, C). By default found by trial.
        fast: Whether to use the fast path where it agrees with the model.

    >>> scoreguard.Classifier(model, size=16)(images[:3]).shape
    (3, 10)
    """

    @neutral()
    def __init__(
        self,
        model: Any,
        *,
        weights: PathLike | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        preprocess: Callable[[Any], Any] | str | None = None,
        size: int | tuple[int, int] | None = None,
        class_names: Sequence[str] | None = None,
        device: str | torch.device | None = None,
        fixed_batch: int | None = None,
        channels_last: bool | None = None,
        fast: bool = True,
    ) -> None:
        given: Any = {
            "mean": _statistics("mean", mean),
            "std": _statistics("std", std),
            "size": None if size is None else tuple(map(int, np.broadcast_to(size, 2))),
            "class_names": None if class_names is None else tuple(map(str, class_names)),
            "fixed_batch": fixed_batch,
            "channels_last": channels_last,
        }
        if min(given["std"] or (1,)) <= 0 or min(given["size"] or (1,)) < 1:
            raise InputError("std and size must be positive")
        settings = {name: value for name, value in given.items() if value is not None}
        self.network, inputs = load_model(model, weights)
        if isinstance(inner := self.network, Classifier):  # A model file may describe its model so.
            self.network, inputs = (
                inner.network,
                replace(inner.inputs, class_names=inner.inputs.class_names or inputs.class_names),
            )
            preprocess, settings = preprocess or inner.preprocess, inner._given | settings
        if given["size"] and given["size"] != inputs.size:
            inputs = replace(inputs, transform=None)  # The library's makes only its own size.
        self.inputs: Inputs = replace(inputs, **settings)
        self.preprocess: Callable[..., Any] | None = (
            None if preprocess is None else load_function(preprocess, "preprocessing")
        )
        self.files = [
            Path(part)
            for name in (model, weights, preprocess)
            if isinstance(name, str | os.PathLike)
            for part in (name, str(name).rpartition(":")[0])
            if os.path.isfile(part)
        ]
        """What the model was loaded from, which no output may replace."""
        self._given: Any = settings
        self._transforms: dict[Shape, Transform] = {}
        self._normalisation: Normalisation | None = None
        self.name = str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        self.device = None if device in (None, "auto") else choose_device(device)
        self._fast = fast
        self._precision = _precision(self.network)
        self._runners: dict[Frame, Runner] = {}

    def __getstate__(self) -> object:
        return {**vars(self), "_runners": {}, "network": portable(self.network)}

    @neutral()
    def __call__(self, images: Any) -> NDArray[np.float32]:
        """Logits shaped (images, classes); NaN for an image that could not be read."""
        opened = open_images(images, channels=self.inputs.channels)
        runner = self.runner_for(opened)
        parts = [
            runner.logits(torch.from_numpy(batch.pixels).to(runner.device)).cpu().numpy()
            for batch in opened.batches(runner.frame, runner.batch_size)
        ]
        return np.concatenate(parts)

    def bound(self, frame: Frame, normalisation: Normalisation | None) -> Classifier:
        """The same model for images in `frame`, with `normalisation` in place of its own."""
        transform = self.inputs.transform
        is_same_size = self.inputs.size in (None, frame.shape[1:])
        inputs = replace(
            self.inputs,
            channels=frame.channels,
            size=frame.shape[1:],
            crop=frame.crop,
            interpolation=frame.interpolation,
            floors_crop=frame.floors_crop,
            transform=transform if is_same_size else None,
        )
        other = object.__new__(Classifier)
        vars(other).update(vars(self), _runners={}, inputs=inputs, _normalisation=normalisation)
        return other

    def runner_for(self, images: ImageSet) -> Runner:
        """Bind the model to its own input shape or, where it states none, to the data's."""
        if not len(images):
            raise InputError("there are no images")
        channels, height, width = images.usual_shape()
        # Grey files may be meant for a colour model, and the other way round.
        options = [channels, 1 if channels == 3 else 3]
        if self.inputs.channels and not self.preprocess:
            options = [self.inputs.channels]
        failures = []
        for option in options:
            try:
                frame = self.frame_for((option, height, width))
                if frame in self._runners:
                    return self._runners[frame]
                spread = range(0, len(images), max(1, len(images) // 6))
                return self.runner(frame, images.read(spread, frame).pixels)
            except (ModelError, InputError) as error:
                failures.append(error)
        raise failures[0]

    @neutral()
    def frame_for(self, source: Shape) -> Frame:
        """How pictures like those shaped `source` are brought to the model."""
        inputs, own = self.inputs, None
        if self.preprocess:
            if source not in self._transforms:
                self._transforms[source] = study(self.preprocess, source)
            own = self._transforms[source]
        if own and own.resizes:
            if inputs.size and "size" in self._given and inputs.size != own.shape[1:]:
                raise InputError(
                    f"the preprocessing gives the size {own.shape[1:]}, not {inputs.size}"
                )
            return Frame(*own.shape, resize=own, always_resizes=True, source=source)
        size = inputs.size or (
            inputs.transform(texture(source)).shape[1:] if inputs.transform else source[1:]
        )
        rule = inputs.crop, inputs.interpolation, inputs.floors_crop
        return Frame(source[0], size[0], size[1], *rule, inputs.transform, source=source)

    def own_normalisation(self, frame: Frame) -> Normalisation:
        """What the user's preprocessing does to colours, if they gave one."""
        return self._transforms[frame.source].normalisation if self.preprocess else Normalisation()

    @neutral()
    def runner(
        self, frame: Frame, samples: Pixels | None = None, output: str | None = None
    ) -> Runner:
        if frame not in self._runners:
            examples = probe_images(frame.shape)
            if samples is not None:
                examples = np.concatenate([examples, np.nan_to_num(samples, posinf=1, neginf=0)])
            build = partial(self._build, frame, torch.from_numpy(examples), output)
            device = self.device or choose_device(None)
            if isinstance(self.network, OnnxNetwork):
                device = _CPU
            try:
                self._runners[frame] = build(device)
            except Exception as error:  # Moving and running the user's model may raise anything.
                if self.device or device == _CPU:
                    raise
                self._runners[frame] = build(_CPU)
                notify(f"The model fails on {device} ({describe(error)}), so it runs on the CPU.")
        return self._runners[frame]

    def _build(
        self, frame: Frame, examples: torch.Tensor, output: str | None, device: torch.device
    ) -> Runner:
        inputs, own = self.inputs, self.own_normalisation(frame)
        for values in (inputs.mean, inputs.std):
            if values and len(values) not in (1, frame.channels):
                raise InputError(f"mean and std need 1 or {frame.channels} values, not {values}")
        if own == Normalisation():
            normalisation = Normalisation(inputs.mean, inputs.std, inputs.order)
        else:
            normalisation = followed_by(own, self._given.get("mean"), self._given.get("std"))
        network = _prepared(self.network, device)
        adapter = adapt(network, inputs, self._normalisation or normalisation, device, examples[:5])
        runner = Runner(
            adapter,
            frame,
            examples,
            precision=self._precision,
            accelerate=self._fast,
            output=output,
        )
        if len(inputs.class_names or ()) == runner.classes:
            runner.class_names = inputs.class_names
        return runner

    def weights_digest(self) -> str:
        """A hash of the weights. A plain function shows none, and is known by its scores alone."""
        network = self.network
        digest = hashlib.sha256()
        for name in network.files() if isinstance(network, OnnxNetwork) else ():
            with (network.path.parent / name).open("rb") as file:  # type: ignore[union-attr]
                digest.update(hashlib.file_digest(file, "sha256").digest())
        for tensor in _state(network):
            digest.update(tensor.detach().cpu().double().contiguous().numpy().data)
        return digest.hexdigest()


def as_classifier(model: Any) -> Classifier:
    return model if isinstance(model, Classifier) else Classifier(model)


def _statistics(name: str, values: float | Sequence[float] | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = np.ravel(np.asarray(values, dtype=float))
    if not (np.abs(numbers) <= 10).all():
        raise InputError(f"{name} is on the [0, 1] scale, so divide {numbers.tolist()} by 255")
    return tuple(numbers.tolist())


def _state(network: Any) -> list[torch.Tensor]:
    if isinstance(network, ExportedProgram):
        return list(network.state_dict.values())
    state = network.state_dict().values() if isinstance(network, nn.Module) else ()
    return [value for value in state if isinstance(value, torch.Tensor) and not value.is_quantized]


def _precision(network: Any) -> float:
    if isinstance(network, OnnxNetwork) and network.dtype == np.float16:
        return torch.finfo(torch.float16).eps
    types = {tensor.dtype for tensor in _state(network) if tensor.is_floating_point()}
    return max(torch.finfo(dtype).eps for dtype in {torch.float32, *types})


def _prepared(network: Any, device: torch.device) -> Any:
    """Our private copy in eval mode, frozen, on the device, and no coarser than float32."""
    if isinstance(network, ExportedProgram):
        from torch.export.passes import move_to_device_pass

        network = private_copy(
            network.module()
            if device.type == "cpu"
            else move_to_device_pass(copy.deepcopy(network), device).module()
        )
    if isinstance(network, nn.Module):
        with suppress(NotImplementedError):  # An exported program's mode is fixed.
            network.eval()
        for parameter in network.parameters():
            parameter.requires_grad_(False)
            parameter.grad = None
        if _precision(network) > torch.finfo(torch.float32).eps or device.type == "mps":
            network.float()
        network.to(device)
    return network
