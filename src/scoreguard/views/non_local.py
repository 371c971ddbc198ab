"""Non-local means (Buades, Coll and Morel, 2005), as Feature Squeezing has it from OpenCV."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scoreguard.models.constants import constant

_WINDOW, _KNEE = 13, 6 / 29
_XYZ = np.array([[0.4339, 0.3762, 0.1899], [0.2127, 0.7152, 0.0721], [0.0178, 0.1095, 0.8727]])
"""From linear RGB, with white at one."""
_LAB = np.array([[0, 1.16 * 255, 0], [500, -500, 0], [0, 200, -200]]) / 255


def non_local_means(images: Tensor, levels: float) -> Tensor:
    """Each pixel as the mean of those in a 13x13 window whose 3x3 patches are within about
    `levels` / 255 of its own. Lightness and colour are smoothed apart, in CIELAB."""
    if images.shape[1] != 3:
        return _smoothed(images, levels)
    xyz = _mixed(images, _XYZ)
    roots = xyz.clamp_min(_KNEE**3) ** (1 / 3) + (xyz - _KNEE**3).clamp_max(0) / (3 * _KNEE**2)
    lab = _mixed(roots, _LAB)
    lab = torch.cat([_smoothed(lab[:, :1], levels), _smoothed(lab[:, 1:], levels)], dim=1)
    roots = _mixed(lab, np.linalg.inv(_LAB))
    xyz = roots.clamp_min(_KNEE) ** 3 + (roots - _KNEE).clamp_max(0) * (3 * _KNEE**2)
    return _mixed(xyz, np.linalg.inv(_XYZ))


def _mixed(images: Tensor, matrix: np.ndarray) -> Tensor:
    return F.conv2d(
        images, constant(images, torch.tensor, tuple(matrix.ravel().tolist())).view(3, 3, 1, 1)
    )


def _smoothed(bands: Tensor, levels: float) -> Tensor:
    (height, width), padded = bands.shape[2:], F.pad(bands, (7,) * 4, mode="replicate")
    centre, total, weight = padded[:, None, :, 6:-6, 6:-6], 0 * bands, 0 * bands[:, :1]
    shifted = torch.stack([padded[..., left : left + width + 2] for left in range(_WINDOW)], dim=1)
    for top in range(_WINDOW):
        others = shifted[..., top : top + height + 2, :]
        gaps = F.avg_pool2d((others - centre).square().mean(dim=2), 3, stride=1)
        # Clamped, since numbers too small for float32 are very slow.
        likeness = (-(gaps * (255 / levels) ** 2).clamp_max(30)).exp()[:, :, None]
        total = total + (likeness * others[..., 1:-1, 1:-1]).sum(dim=1)
        weight = weight + likeness.sum(dim=1)
    return total / weight
