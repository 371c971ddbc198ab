"""Views: transforms that should not change an image's label.

An adversarial perturbation is fitted to exact pixels, so its scores move far more under a view
than a clean image's do. Each view maps (N, C, H, W) in [0, 1] to the same, in plain tensor
operations, so that it can be differentiated and exported. A detector file stores views by name:
give a changed view a new name.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from scoreguard.models.constants import constant
from scoreguard.views.non_local import non_local_means

_BINOMIAL = {3: (1, 2, 1), 5: (1, 4, 6, 4, 1)}


def shift(images: Tensor) -> Tensor:
    """One pixel down and to the right."""
    return F.pad(images, (1, 0, 1, 0), mode="replicate")[..., :-1, :-1]


def zoom(images: Tensor) -> Tensor:
    """The central seven eighths, enlarged."""
    height, width = images.shape[2:]
    top, left = (min(max(1, side // 16), (side - 1) // 2) for side in (height, width))
    centre = images[..., top : height - top, left : width - left]
    return F.interpolate(centre, size=(height, width), mode="bilinear")


def blur(images: Tensor, size: int = 3) -> Tensor:
    kernel = constant(images, _binomial, size, images.shape[1])
    padded = F.pad(images, (size // 2,) * 4, mode="replicate")
    return F.conv2d(padded, kernel, groups=images.shape[1])


def median(images: Tensor) -> Tensor:
    """The mean of the middle two values in each 2x2 block."""
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    a, b, c, d = (
        padded[..., 1:, 1:],
        padded[..., 1:, :-1],
        padded[..., :-1, 1:],
        padded[..., :-1, :-1],
    )
    return (a.maximum(b).minimum(c.maximum(d)) + a.minimum(b).maximum(c.minimum(d))) / 2


def fewer_bits(images: Tensor, bits: int) -> Tensor:
    """Rounding has no useful gradient, so the backward pass bypasses it."""
    coarse = (images * (2**bits - 1)).round() / (2**bits - 1)
    return coarse.detach() + (images - images.detach()) if images.requires_grad else coarse


def reverse_detail(images: Tensor, levels: float, gain: float) -> Tensor:
    """Subtract `gain` times the detail that is fainter than about `levels` / 255.

    A gain of one would denoise. A larger gain turns a faint perturbation around, so that it
    pushes the scores back towards the true class, while edges and strong texture stay. Detail is
    measured in the cosine transform of sliding 4x4 blocks.
    """
    channels, height, width = images.shape[1:]
    basis = constant(images, _waves, channels)
    stride = 1 if height * width <= 64 * 64 else 2
    padded = F.pad(images, (3,) * 4, mode="replicate").contiguous(memory_format=torch.channels_last)
    scaled = F.conv2d(padded, basis * (255 / levels), stride=stride)
    faint = scaled.square().add_(1).pow_(-2).mul_(scaled)  # In place, since these are large.
    detail = F.conv_transpose2d(
        faint, basis * (gain * levels / 255 * stride**2 / 16), stride=stride
    )
    return images - detail[..., 3 : 3 + height, 3 : 3 + width]


def reverse_colour(images: Tensor) -> Tensor:
    """Turn around the colour detail that brightness does not explain.

    In photographs, colour edges follow brightness edges; in perturbations they do not. What
    brightness explains is a guided filter's output (He, Sun and Tang, 2010).
    """
    brightness = images.mean(dim=1, keepdim=True)
    colour = images - brightness
    mean_brightness, mean_colour = blur(brightness, 5), blur(colour, 5)
    covariance = blur(brightness * colour, 5) - mean_brightness * mean_colour
    slope = covariance / (blur(brightness * brightness, 5) - mean_brightness**2 + 1e-3)
    explained = blur(slope, 5) * brightness + blur(mean_colour - slope * mean_brightness, 5)
    return images - 4 * (colour - explained)


def _binomial(size: int, channels: int) -> Tensor:
    taps = torch.tensor(_BINOMIAL[size]) / 2 ** (size - 1)
    return (taps[:, None] * taps).repeat(channels, 1, 1, 1)


def _waves(channels: int) -> Tensor:
    """Those of a 4x4 block over space and colour, less the flat one."""
    space, colour = _cosines(4), _cosines(channels)
    return torch.kron(torch.kron(colour, space), space)[1:].view(-1, channels, 4, 4)


def _cosines(size: int) -> Tensor:
    """The orthonormal DCT-II matrix."""
    return torch.tensor(
        [
            [
                math.cos(math.pi * (i + 0.5) * k / size) * math.sqrt((2 if k else 1) / size)
                for i in range(size)
            ]
            for k in range(size)
        ]
    )


LIBRARY: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda images: shift(images).flip(3),
    "mirror-reverse": lambda images: reverse_detail(images, 10, 2).flip(3),
    "reverse-faint": lambda images: reverse_detail(images, 5, 4),
    "reverse-strong": lambda images: reverse_detail(images, 25, 2),
    "reverse-colour": reverse_colour,
    "five-bits": partial(fewer_bits, bits=5),
    "median": median,
    "zoom": zoom,
    "blur": blur,
    "reverse-coarse": lambda images: reverse_detail(images, 38, 2.3),
    "four-bits": partial(fewer_bits, bits=4),
    "non-local-means-2": partial(non_local_means, levels=2),
    "non-local-means-4": partial(non_local_means, levels=4),
}
