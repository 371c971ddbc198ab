"""What is known about a network's input before it has run."""

from dataclasses import dataclass
from typing import Any

from scoreguard.models.preprocessing import Transform


@dataclass(frozen=True)
class Inputs:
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


Loaded = tuple[Any, Inputs]
"""What a loader hands over: something to call, and what is known about its input."""


def from_input_shape(shape: list[Any]) -> Inputs:
    """Read the layout off a graph's declared input. Sides that are not whole numbers are free."""
    sides = [side if isinstance(side, int) and side > 0 else None for side in shape]
    if len(sides) != 4:
        return Inputs(fixed_batch=sides[0] if sides else None)
    last = sides[3] in (1, 3) and sides[1] not in (1, 3)
    batch, channels, height, width = (sides[i] for i in ((0, 3, 1, 2) if last else range(4)))
    size = (height, width) if height and width else None
    return Inputs(channels, size, fixed_batch=batch, channels_last=last)
