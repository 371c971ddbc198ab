"""Calling a network the way it wants to be called: layout, type, normalisation, batch size."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from scoreguard.errors import ModelError, describe
from scoreguard.models.context import is_out_of_memory
from scoreguard.models.inputs import Inputs
from scoreguard.models.outputs import unwrap
from scoreguard.plugins import signature_of
from scoreguard.scores.provenance import Normalisation

_USUAL_SIDES = (224, 32, 28, 299)


@dataclass(frozen=True)
class Convention:
    channels_last: bool
    as_numpy: bool
    fixed_batch: int | None
    device: torch.device
    dtype: torch.dtype
    keyword: str | None = None


class Adapter(nn.Module):
    """Maps float32 images in [0, 1], shaped (N, C, H, W), to raw scores shaped (N, outputs)."""

    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self, network: Callable[..., Any], normalisation: Normalisation, convention: Convention
    ) -> None:
        super().__init__()
        self.network = network
        self.normalisation, self.convention = normalisation, convention
        for name, values in (("mean", normalisation.mean), ("std", normalisation.std)):
            tensor = None if values is None else torch.tensor(values).view(1, -1, 1, 1)
            self.register_buffer(name, tensor)
        self.to(convention.device)

    def around(self, network: nn.Module) -> Adapter:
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
        if order := self.normalisation.order:
            images = torch.stack([images[:, channel] for channel in order], dim=1)
        # Always a new tensor, since a network may write into its input.
        inputs = images.clone() if self.mean is None else images - self.mean
        inputs = inputs if self.std is None else inputs / self.std
        inputs = (
            inputs.permute(0, 2, 3, 1).contiguous() if self.convention.channels_last else inputs
        )
        return inputs.to(self.convention.dtype)

    def _call(self, images: Tensor) -> Tensor:
        inputs = self.inputs(images)
        given = inputs.detach().numpy() if self.convention.as_numpy else inputs
        keyword = self.convention.keyword
        output = self.network(**{keyword: given}) if keyword else self.network(given)
        return unwrap(output, images.shape[0]).to(images.device)


def adapt(
    network: Any,
    known: Inputs,
    normalisation: Normalisation,
    device: torch.device,
    example: Tensor,
) -> Adapter:
    """Find by trial how `network` takes `example`. The first failure is the one reported."""
    failures: list[tuple[Adapter, Exception]] = []
    for convention in _conventions(network, known, device):
        adapter = Adapter(network, normalisation, convention)
        if (error := _failure(adapter, example)) is None:
            return adapter
        failures.append((adapter, error))
    if ours := next((error for _, error in failures if isinstance(error, ModelError)), None):
        raise ours
    adapter, error = failures[0]
    advice = (
        "; it takes another size, so give that with --size"
        if _minds_size(adapter, example, error)
        else ""
    )
    raise ModelError(
        f"the model fails on images shaped {tuple(example.shape)} ({describe(error)}){advice}"
    ) from error


def _failure(adapter: Adapter, example: Tensor) -> Exception | None:
    try:
        adapter(example.to(adapter.convention.device))
    except Exception as error:  # The user's code may raise anything.
        return error
    return None


def _minds_size(adapter: Adapter, example: Tensor, error: Exception) -> bool:
    """Whether the model works at another size, or has a complaint about shapes that follows it."""
    if "channels" in str(error) or is_out_of_memory(error):
        return False
    others = (example.new_zeros(*example.shape[:2], side, side) for side in _USUAL_SIDES)
    is_about_shapes = bool(re.search("shape|size|dimension|height|width", str(error), re.I))
    return any(
        found is None or (is_about_shapes and str(found) != str(error))
        for found in (_failure(adapter, other) for other in others)
    )


def _keyword(network: Any) -> str | None:
    """The name under which a network takes images, where it does not take them first."""
    call = network.forward if isinstance(network, nn.Module) else network
    try:
        parameters = list(signature_of(call).parameters.values())
    except TypeError, ValueError:
        return None
    if not parameters or parameters[0].kind not in (
        parameters[0].KEYWORD_ONLY,
        parameters[0].VAR_KEYWORD,
    ):
        return "pixel_values" if any(p.name == "pixel_values" for p in parameters[1:]) else None
    named = [p for p in parameters if p.kind == p.KEYWORD_ONLY]
    needed = [p for p in named if p.default is p.empty] or named
    return needed[0].name if needed else "pixel_values"


def _conventions(network: Any, known: Inputs, device: torch.device) -> Iterator[Convention]:
    is_module = isinstance(network, nn.Module)
    is_double = is_module and any(p.dtype == torch.float64 for p in network.parameters())
    cpu = torch.device("cpu")
    # A function keeps its weights where it likes, and may not be PyTorch at all.
    inputs = [(device, False)] if is_module else [(device, False), (cpu, False), (cpu, True)]
    layouts = (False, True) if known.channels_last is None else (known.channels_last,)
    batches = (known.fixed_batch,) if known.fixed_batch else (None, 1)
    for batch, last, (place, as_numpy) in product(batches, layouts, dict.fromkeys(inputs)):
        dtype = torch.float64 if is_double else torch.float32
        yield Convention(last, as_numpy, batch, place, dtype, _keyword(network))
