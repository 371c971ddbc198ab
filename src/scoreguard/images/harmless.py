"""Changes that images meet in honest use, and that a detector should let through."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from scoreguard.images.decode import Frame, Pixels, decode, encode, to_pillow
from scoreguard.images.off_topic import off_topic

OFF_TOPIC = "off-topic"
KINDS = ("noise", "strong-noise", "jpeg", "resize", "blur", "brightness", OFF_TOPIC)
DESCRIPTIONS = {
    "noise": "Gaussian noise with a standard deviation of 4/255",
    "strong-noise": "The same at 8/255",
    "jpeg": "JPEG at quality 75",
    "resize": "Shrunk to 75% and enlarged again",
    "blur": "A Gaussian blur with a standard deviation of 0.6 pixels",
    "brightness": "A fifth brighter or darker",
    OFF_TOPIC: "Off-topic pictures: scenery, printed pages and drawings",
    "own": "Your harmless images",
    "readings": "Files that services read in several ways, under all of them",
}
_NOISES = {"noise": (2, 4, 5.5), "strong-noise": (5.5, 8, 16)}


def change(kind: str, image: Pixels, rng: np.random.Generator, *, varied: bool = False) -> Pixels:
    """Apply one of `KINDS` as `DESCRIPTIONS` states it or, if `varied`, at a random strength."""
    if kind in _NOISES:
        low, usual, high = _NOISES[kind]
        deviation = rng.uniform(low, high) if varied else usual
        return _rounded(image * 255 + rng.normal(0, deviation, image.shape))
    if kind == "brightness":
        return _rounded(image * (255 * rng.choice([0.8, 1.2])))
    if kind == OFF_TOPIC:
        return off_topic(image.shape, rng)
    if kind == "jpeg":
        return compressed(image, int(rng.integers(60, 96)) if varied else 75)
    channels, height, width = image.shape
    if channels not in (1, 3):
        return np.concatenate([change(kind, band[None], rng, varied=varied) for band in image])
    if kind == "blur":
        return decode(to_pillow(image).filter(ImageFilter.GaussianBlur(0.6)), Frame(*image.shape))
    scale = rng.uniform(0.65, 0.95) if varied else 0.75
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return decode(
        to_pillow(image).resize(size, Image.Resampling.BILINEAR), Frame(channels, height, width)
    )


def compressed(image: Pixels, quality: int) -> Pixels:
    channels, height, width = image.shape
    if channels not in (1, 3):
        return np.concatenate([compressed(band[None], quality) for band in image])
    return decode(encode(image, "JPEG", quality=quality), Frame(channels, height, width))


def shifted(image: Pixels, rng: np.random.Generator) -> Pixels:
    """By up to a sixteenth of each side."""
    reach = [max(1, side // 16) for side in image.shape[1:]]
    top, left = (rng.integers(2 * most + 1) for most in reach)
    padded = np.pad(image, [(0, 0), *((most, most) for most in reach)], mode="edge")
    return padded[:, top : top + image.shape[1], left : left + image.shape[2]]


def another_shot(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Shifted, and a little brighter or darker. No model should mind that."""
    return _rounded(shifted(image, rng) * (255 * rng.uniform(0.85, 1.1)))


def _rounded(levels: NDArray[np.floating]) -> Pixels:
    return np.rint(levels).clip(0, 255).astype(np.float32) / np.float32(255)
