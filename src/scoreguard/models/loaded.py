"""What a loader hands over: something to call, and what is known about its input."""

import io
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.export import ExportedProgram

from scoreguard.models.preprocessing import Transform


@dataclass(frozen=True)
class Loaded:
    network: Callable[..., Any] | ExportedProgram
    channels: int | None = None
    size: tuple[int, int] | None = None
    crop: float | None = None
    interpolation: str = "bilinear"
    floors_crop: bool = False
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    class_names: tuple[str, ...] | None = None
    fixed_batch: int | None = None
    channels_last: bool | None = None
    order: tuple[int, ...] | None = None
    transform: Transform | None = None
    """Its library's own way to bring a picture to `size`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled programs do not pickle, so they travel to workers in their own formats."""
        rest = [getattr(self, field.name) for field in fields(self)[1:]]
        buffer = io.BytesIO()
        if isinstance(self.network, ExportedProgram):
            torch.export.save(self.network, buffer)
            return _restore, (True, buffer.getvalue(), rest)
        if isinstance(self.network, torch.jit.ScriptModule):
            torch.jit.save(self.network, buffer)
            return _restore, (False, buffer.getvalue(), rest)
        return Loaded, (self.network, *rest)


def _restore(is_exported: bool, content: bytes, rest: list[Any]) -> Loaded:
    load = torch.export.load if is_exported else torch.jit.load
    return Loaded(load(io.BytesIO(content)), *rest)


def from_input_shape(network: Any, shape: list[Any]) -> Loaded:
    """Read the layout off a graph's declared input. Sides that are not whole numbers are free."""
    sides = [side if isinstance(side, int) and side > 0 else None for side in shape]
    if len(sides) != 4:
        return Loaded(network, fixed_batch=sides[0] if sides else None)
    last = sides[3] in (1, 3) and sides[1] not in (1, 3)
    batch, channels, height, width = (sides[i] for i in ((0, 3, 1, 2) if last else range(4)))
    size = (height, width) if height and width else None
    return Loaded(network, channels, size, fixed_batch=batch, channels_last=last)
