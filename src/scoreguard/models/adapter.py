"""Calling a network the way it wants to be called: layout, type, normalisation, batch size."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from scoreguard.errors import ModelError, describe
from scoreguard.models.loaded import Loaded
from scoreguard.models.outputs import unwrap


@dataclass(frozen=True)
class Convention:
    channels_last: bool
    as_numpy: bool
    fixed_batch: int | None
    device: torch.device
    dtype: torch.dtype


class Adapter(nn.Module):
    """Maps float32 images in [0, 1], shaped (N, C, H, W), to raw scores shaped (N, outputs)."""

    mean: Tensor | None
    std: Tensor | None

    def __init__(self, network: Callable[..., Any], loaded: Loaded, convention: Convention) -> None:
        super().__init__()
        self.network = network
        self.convention = convention
        for name, values in (("mean", loaded.mean), ("std", loaded.std)):
            tensor = None if values is None else torch.tensor(values).view(1, -1, 1, 1)
            self.register_buffer(name, tensor)
        self.to(convention.device)

    def around(self, network: nn.Module) -> "Adapter":
        """The same adapter around another network."""
        other = copy.copy(self)
        other._modules = {}
        other.network = network
        return other

    def forward(self, images: Tensor) -> Tensor:
        size = self.convention.fixed_batch
        if size is None:
            return self._call(images)
        padding = images[:1].expand(-len(images) % size, -1, -1, -1)
        chunks = torch.cat([images, padding]).split(size)
        return torch.cat([self._call(chunk) for chunk in chunks])[: len(images)]

    def inputs(self, images: Tensor) -> Tensor:
        # Always a new tensor, since a network may write into its input.
        inputs = images.clone() if self.mean is None else images - self.mean
        inputs = inputs if self.std is None else inputs / self.std
        inputs = (
            inputs.permute(0, 2, 3, 1).contiguous() if self.convention.channels_last else inputs
        )
        return inputs.to(self.convention.dtype)

    def _call(self, images: Tensor) -> Tensor:
        inputs = self.inputs(images)
        output = self.network(inputs.detach().numpy() if self.convention.as_numpy else inputs)
        return unwrap(output, images.shape[0]).to(images.device)


def adapt(network: Any, loaded: Loaded, device: torch.device, example: Tensor) -> Adapter:
    """Find by trial how `network` takes `example`. The first failure is the one reported."""
    failures: list[Exception] = []
    for convention in _conventions(network, loaded, device):
        adapter = Adapter(network, loaded, convention)
        try:
            adapter(example.to(convention.device))
        except Exception as error:  # The user's code may raise anything.
            failures.append(error)
        else:
            return adapter
    if ours := next((error for error in failures if isinstance(error, ModelError)), None):
        raise ours
    raise ModelError(
        f"the model fails on images shaped {tuple(example.shape)} ({describe(failures[0])}); "
        "if it takes another size, give it with --size"
    ) from failures[0]


def _conventions(network: Any, loaded: Loaded, device: torch.device) -> Iterator[Convention]:
    is_module = isinstance(network, nn.Module)
    is_double = is_module and any(p.dtype == torch.float64 for p in network.parameters())
    cpu = torch.device("cpu")
    # A function keeps its weights where it likes, and may not be PyTorch at all.
    inputs = [(device, False)] if is_module else [(device, False), (cpu, False), (cpu, True)]
    layouts = (False, True) if loaded.channels_last is None else (loaded.channels_last,)
    batches = (loaded.fixed_batch,) if loaded.fixed_batch else (None, 1)
    for batch, last, (place, as_numpy) in product(batches, layouts, dict.fromkeys(inputs)):
        yield Convention(
            last, as_numpy, batch, place, torch.float64 if is_double else torch.float32
        )
