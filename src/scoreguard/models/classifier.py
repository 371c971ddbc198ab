"""The one wrapper around a user's model."""

import copy
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.export import ExportedProgram

from scoreguard.data.decode import Frame, Pixels
from scoreguard.data.image_set import ImageSet
from scoreguard.data.sources import open_images
from scoreguard.errors import InputError, ModelError
from scoreguard.files import PathLike
from scoreguard.models.adapter import adapt
from scoreguard.models.context import choose_device, neutral
from scoreguard.models.fast import private_copy
from scoreguard.models.fingerprint import probe_images
from scoreguard.models.loaded import Loaded
from scoreguard.models.loaders import load_model
from scoreguard.models.onnx_network import OnnxNetwork
from scoreguard.models.runner import Runner


class Classifier:
    """An image classifier, however it is stored. The user's own module is never changed.

    Args:
        model: A PyTorch module, an exported program, a function from images to scores, or a
            name: "file.py:function", "package.module:function", "timm:NAME", "hf:NAME", or the
            path of a .pt2, TorchScript or .onnx file.
        weights: A state_dict file to load into the architecture that `model` names.
        mean, std: The normalisation that the model wants, on the [0, 1] scale.
        size: The (height, width) that the model takes. By default its own, or else the data's.
        class_names: The model's classes in the order of its scores.
        device: By default CUDA, then MPS, then the CPU.
        fixed_batch: The only batch size that the model accepts, if it does not say so itself.
        channels_last: Whether the model takes (N, H, W, C). By default found by trial.
        fast: Whether to use the fast path where it agrees with the model.
    """

    @neutral()
    def __init__(
        self,
        model: Any,
        *,
        weights: PathLike | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        size: int | tuple[int, int] | None = None,
        class_names: Sequence[str] | None = None,
        device: str | torch.device | None = None,
        fixed_batch: int | None = None,
        channels_last: bool | None = None,
        fast: bool = True,
    ) -> None:
        choose_device(device)
        given: dict[str, Any] = {
            "mean": _statistics("mean", mean),
            "std": _statistics("std", std),
            "size": None if size is None else tuple(map(int, np.broadcast_to(size, 2))),
            "class_names": None if class_names is None else tuple(class_names),
            "fixed_batch": fixed_batch,
            "channels_last": channels_last,
        }
        if min(given["std"] or (1,)) <= 0 or min(given["size"] or (1,)) < 1:
            raise InputError("std and size must be positive")
        settings = {name: value for name, value in given.items() if value is not None}
        self.loaded: Loaded = replace(load_model(model, weights), **settings)
        self.name = str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        self._device, self._fast = device, fast
        self._precision = _precision(self.loaded.network)
        self._runners: dict[Frame, Runner] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runners": {}}

    @neutral()
    def __call__(self, images: Any) -> NDArray[np.float32]:
        """Logits shaped (images, classes); NaN for an image that could not be read."""
        source = open_images(images, channels=self.loaded.channels)
        runner = self.runner_for(source)
        parts = [
            runner.scores(torch.from_numpy(batch.pixels).to(runner.device)).cpu().numpy()
            for batch in source.batches(runner.frame, runner.batch_size)
        ]
        return np.concatenate(parts)

    def with_preprocessing(self, **saved: Any) -> "Classifier":
        """The same model, with a detector's saved settings wherever none were given."""
        missing = {
            name: value for name, value in saved.items() if getattr(self.loaded, name) is None
        }
        other = object.__new__(Classifier)
        vars(other).update(self.__getstate__(), loaded=replace(self.loaded, **missing))
        return other

    def runner_for(self, images: ImageSet) -> Runner:
        """Bind the model to its own input shape or, where it states none, to the data's."""
        if not len(images):
            raise InputError("there are no images")
        loaded = self.loaded
        channels, *size = images.usual_shape()
        height, width = loaded.size or size
        # Grey files may be meant for a colour model, and the other way round.
        options = [loaded.channels] if loaded.channels else [channels, 1 if channels == 3 else 3]
        failures = []
        for option in options:
            frame = Frame(
                option, height, width, loaded.crop, loaded.interpolation, loaded.floors_crop
            )
            if frame in self._runners:
                return self._runners[frame]
            try:
                spread = range(0, len(images), max(1, len(images) // 6))
                return self.runner(frame, images.read(spread, frame).pixels)
            except (ModelError, InputError) as error:
                failures.append(error)
        raise failures[0]

    @neutral()
    def runner(
        self, frame: Frame, samples: Pixels | None = None, output: str | None = None
    ) -> Runner:
        if frame not in self._runners:
            for values in (self.loaded.mean, self.loaded.std):
                if values and len(values) not in (1, frame.channels):
                    raise InputError(
                        f"mean and std need 1 or {frame.channels} values, not {values}"
                    )
            examples = probe_images(frame.shape)
            if samples is not None:
                examples = np.concatenate([examples, np.nan_to_num(samples, posinf=1, neginf=0)])
            tensor = torch.from_numpy(examples)
            device = choose_device(self._device)
            if isinstance(self.loaded.network, OnnxNetwork):
                device = torch.device("cpu")
            adapter = adapt(_prepared(self.loaded.network, device), self.loaded, device, tensor[:5])
            self._runners[frame] = Runner(
                adapter,
                frame,
                tensor,
                precision=self._precision,
                accelerate=self._fast,
                output=output,
            )
        return self._runners[frame]

    def class_names(self, classes: int) -> tuple[str, ...] | None:
        names = self.loaded.class_names
        return names if names and len(names) == classes else None

    def weights_digest(self) -> str:
        """A hash of the weights. A plain function shows none, and is known by its scores alone."""
        network = self.loaded.network
        digest = hashlib.sha256(network.graph if isinstance(network, OnnxNetwork) else b"")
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
