"""Recognising a model by its scores on fixed synthetic images, whatever its format or device."""

import numpy as np
from numpy.typing import NDArray

from scoreguard.images.decode import Pixels

PROBES = 6
# Half precision moves scores by about 0.1% of their spread; fine-tuning by far more than this.
SAME_MODEL = 0.01


def probe_images(shape: tuple[int, int, int]) -> Pixels:
    """Interfering waves from coarse to fine. Part of the detector format: never change them."""
    channels, height, width = shape
    n, c, y, x = np.ogrid[1 : PROBES + 1, :channels, :height, :width]
    y, x = (y + 0.5) / height, (x + 0.5) / width
    waves = np.sin(3 * n * x + 2 * c + n) * np.cos(2 * n * y + c * n) + np.sin(
        n * n * (x * y + x) + c
    )
    return (np.rint(127.5 + 60 * waves) / 255).astype(np.float32)


def difference(expected: NDArray[np.float32], found: NDArray[np.float32]) -> float:
    """How far two fingerprints differ, as a share of the first one's spread over classes."""
    if expected.shape != found.shape or (np.isfinite(expected) != np.isfinite(found)).any():
        return np.inf
    expected, found = np.nan_to_num(expected), np.nan_to_num(found)
    spread = np.linalg.norm(expected - expected.mean(axis=1, keepdims=True))
    return float(np.linalg.norm(found - expected) / max(float(spread), 1e-30))
