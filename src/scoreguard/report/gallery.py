"""Embedded pictures: sample attacks, and flagged images."""

import base64

import numpy as np

from scoreguard.evaluation.metrics import Example
from scoreguard.images.decode import Pixels, encode, to_pillow, to_pixels

_LONGEST_SIDE = 256


def pictures(example: Example) -> list[str]:
    """The original, the perturbation at full contrast around grey, and the attacked image."""
    change = example.attacked - example.original
    contrast = (0.5 + change / (2 * max(float(np.abs(change).max()), 1e-9))).astype(np.float32)
    shown = map(_visible, (example.original, contrast, example.attacked))
    return [data_uri(encode(pixels), "image/png") for pixels in shown]


def thumbnail(pixels: Pixels) -> str:
    image = to_pillow(_visible(pixels).clip(0, 1))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    kind = "png" if max(image.size) <= 64 else "jpeg"
    return data_uri(encode(to_pixels(image), kind, quality=85), f"image/{kind}")


def _visible(pixels: Pixels) -> Pixels:
    return pixels[: 3 if len(pixels) >= 3 else 1]


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
