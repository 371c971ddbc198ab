"""Honest pictures of nothing that a classifier knows: scenery, printed pages and drawings."""

import string
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from scoreguard.images.decode import Frame, Pixels, decode

_SIDE = 384


def off_topic(shape: tuple[int, ...], rng: np.random.Generator) -> Pixels:
    picture = (_scenery, _scenery, _page, _drawing)[rng.integers(4)](rng)
    pixels = decode(picture, Frame(1 if shape[0] == 1 else 3, shape[1], shape[2]))
    return pixels[np.arange(shape[0]) % len(pixels)]


@cache
def _photographs() -> list[Image.Image]:
    """The two that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    return list(map(Image.fromarray, load_sample_images().images))


def _scenery(rng: np.random.Generator) -> Image.Image:
    photograph = _photographs()[rng.integers(2)]
    side = int(min(photograph.size) * rng.uniform(0.5, 1))
    left, top = (int(rng.integers(size - side + 1)) for size in photograph.size)
    return photograph.crop((left, top, left + side, top + side))


def _page(rng: np.random.Generator) -> Image.Image:
    page, size = Image.new("RGB", (_SIDE, _SIDE), _colour(rng, 200, 256)), int(rng.integers(12, 48))
    lines = rng.choice(list(string.ascii_letters + " " * 10), (_SIDE // size, 2 * _SIDE // size))
    text, font = "\n".join(map("".join, lines)), ImageFont.load_default(size)
    ImageDraw.Draw(page).text((size, size), text, _colour(rng, 0, 90), font)
    return page


def _drawing(rng: np.random.Generator) -> Image.Image:
    drawing = Image.new("RGB", (_SIDE, _SIDE), _colour(rng, 0, 256))
    pen = ImageDraw.Draw(drawing)
    for _ in range(rng.integers(2, 20)):
        corners = np.sort(rng.integers(_SIDE, size=(2, 2)), axis=0).ravel().tolist()
        (pen.rectangle, pen.ellipse)[rng.integers(2)](corners, _colour(rng, 0, 256))
    return drawing


def _colour(rng: np.random.Generator, low: int, high: int) -> tuple[int, ...]:
    return tuple(rng.integers(low, high, 3).tolist())
