"""Someone else's preprocessing, taken apart by watching what it does to flat colours.

Attacks, views and exports work on RGB pixels in [0, 1]. So the function does the resizing, and its
scale and channel order are undone on the way in and put back in front of the network.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from scoreguard.errors import ModelError, UnreadableImageError, describe
from scoreguard.images.decode import Pixels, in_channels, to_pixels
from scoreguard.scores.provenance import Normalisation
from scoreguard.tensors import to_numpy

Shape = tuple[int, int, int]
_MOST_SCALED_PIXELS = 25_000_000
_ONE_AT_A_TIME = threading.RLock()


def followed_by(first: Normalisation, mean: Any, std: Any) -> Normalisation:
    scale = np.array(first.std or [1.0])
    shift = np.add(first.mean or [0.0], scale * np.array(mean or [0.0]))
    return _simplest(shift, scale * np.array(std or [1.0]), first.order)


def is_close(one: Normalisation, other: Normalisation) -> bool:
    pairs = (one.mean or 0, other.mean or 0), (one.std or 1, other.std or 1)
    return one.order == other.order and all(np.allclose(a, b, 1e-3, 1e-5) for a, b in pairs)


@dataclass(frozen=True)
class Transform:
    """`function` from a PIL image to pixels in [0, 1]."""

    function: Callable[[Any], Any]
    source: Shape
    """The shape of the pictures that it was watched on."""
    takes_tensor: bool = False
    normalisation: Normalisation = Normalisation()
    shape: Shape = (1, 1, 1)
    """What it makes of those pictures."""
    resizes: bool = True
    is_pure: bool = False
    """Whether it changes nothing, so that threads may call it at once. A user's function may."""

    def __call__(self, image: Image.Image) -> Pixels:
        # Scaling the short side of a sliver makes the long side enormous.
        if self.shape[1] * self.shape[2] * max(image.size) / min(image.size) > _MOST_SCALED_PIXELS:
            raise UnreadableImageError(
                f"{image.width} x {image.height} pixels is too thin to scale"
            )
        try:
            with nullcontext() if self.is_pure else _ONE_AT_A_TIME:
                values = self.output(image)
        except Exception as error:  # The user's code may raise anything.
            raise UnreadableImageError(f"the preprocessing failed ({describe(error)})") from error
        undo = self.normalisation
        scale, shift = (
            np.array(v, np.float32).reshape(-1, 1, 1) for v in (undo.std or 1, undo.mean or 0)
        )
        levels = (values * (255 * scale) + 255 * shift).clip(0, 255)
        levels = levels[np.argsort(undo.order)] if undo.order else levels
        whole = np.rint(levels)
        is_whole = np.abs(levels - whole).max() < 0.02
        return np.divide(whole if is_whole else levels, 255, dtype=np.float32)

    def output(self, image: Image.Image) -> Pixels:
        """What the function returns, as one array with its channels first."""
        given: Any = in_channels(image, self.source[0])
        if self.takes_tensor:
            given = torch.from_numpy(to_pixels(given))[None]
        elif not self.is_pure:  # `thumbnail` and the like work in place.
            given = given.copy()
        result = self.function(given)
        if isinstance(result, Image.Image):
            return to_pixels(result)
        values = to_numpy(result["pixel_values"] if isinstance(result, Mapping) else result)
        values = values[0] if values.ndim == 4 and len(values) == 1 else values
        if values.ndim == 2 or (values.ndim == 3 and len(values) not in (1, 3)):
            values = np.atleast_3d(values).transpose(2, 0, 1)
        if values.ndim != 3 or len(values) not in (1, 3):
            raise ValueError(f"it returned the shape {values.shape}, not one grey or colour image")
        return values.astype(np.float32)


def study(function: Callable[[Any], Any], source: Shape) -> Transform:
    """`function` takes a PIL image or, failing that, a batch of one as a tensor in [0, 1]."""
    failures = []
    for takes_tensor in (False, True):
        transform = Transform(function, source, takes_tensor)
        try:
            shape = transform.output(texture(source)).shape
            break
        except Exception as error:  # The user's code may raise anything.
            failures.append(describe(error))
    else:
        raise ModelError(
            f"the preprocessing fails on a PIL image ({failures[0]}), and on a tensor shaped "
            f"{(1, *source)} ({failures[1]})"
        )
    transform = replace(
        transform, shape=(shape[0], shape[1], shape[2]), normalisation=_normalisation(transform)
    )
    if not np.array_equal(transform(texture(source)), transform(texture(source))):
        raise ModelError("the preprocessing is random; give the one that is used for inference")
    return replace(transform, resizes=not _keeps_pixels(transform))


def texture(shape: Shape) -> Image.Image:
    """A picture on which every way to resize gives other pixels. Part of the detector format."""
    channels, height, width = shape
    y, x, c = np.ogrid[:height, :width, :channels]
    waves = np.sin(23 * (x / width) ** 2 + c) * np.cos(17 * y / height) + np.sin(0.9 * x + 1.3 * y)
    levels = np.rint(127.5 + 60 * waves).astype(np.uint8)
    return Image.fromarray(levels[..., 0] if channels == 1 else levels)


def _normalisation(transform: Transform) -> Normalisation:
    def flat(*colour: int) -> Pixels:
        return transform.output(Image.new("RGB", transform.source[:0:-1], colour))

    with np.errstate(all="ignore"):
        black, white = flat(0, 0, 0), flat(255, 255, 255)
        # Any border that the function adds stays the same, so look where the most changes.
        row, column = np.unravel_index(np.abs(white - black).sum(axis=0).argmax(), black.shape[1:])
        low, high = (image[:, row, column].astype(float) for image in (black, white))

        def shares(*colour: int) -> Any:
            return (flat(*colour)[:, row, column] - low) / (high - low)

        if not np.allclose([shares(51, 51, 51), shares(153, 153, 153)], [[0.2], [0.6]], atol=0.005):
            raise ModelError(
                "the preprocessing does more to brightness than one fixed scale and shift for each "
                "channel; move that step into the model, and leave the resizing here"
            )
        order = tuple(np.argsort(np.argsort(shares(51, 102, 204), kind="stable")).tolist())
    return _simplest(-low / (high - low), 1 / (high - low), order)


def _simplest(mean: Any, std: Any, order: tuple[int, ...] | None) -> Normalisation:
    return Normalisation(
        None if np.allclose(mean, 0, atol=1e-6) else tuple(mean.tolist()),
        None if np.allclose(std, 1, atol=1e-6) else tuple(std.tolist()),
        None if order is None or order == tuple(sorted(order)) else order,
    )


def _keeps_pixels(transform: Transform) -> bool:
    channels, height, width = transform.source
    pictures = texture(transform.source), texture((channels, 2 * height + 3, 3 * width))
    try:
        return all(np.array_equal(transform(each), to_pixels(each)) for each in pictures)
    except UnreadableImageError:
        return False
