"""What is kept of a picture to know it again after noise, shading, a shift, JPEG or a mirror.

A `key` finds candidates, and a `patch` confirms them. Both come from a grey miniature, and both are
part of the formats of the detector and the monitor.
"""

from functools import cache, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

SIDE, _FREQUENCIES, _PATCH_SIDE, _REACH = 32, 7, 12, 4
KEY_SIZE, PATCH_SIZE = _FREQUENCIES**2 - 1, _PATCH_SIDE**2
Codes = NDArray[np.int8]


def miniatures(images: Tensor) -> Tensor:
    """From (N, C, H, W) to grey (N, SIDE, SIDE)."""
    return _shrinking(images.shape[2]) @ images.mean(dim=1) @ _shrinking(images.shape[3]).T


def is_among(miniature: Tensor, others: list[Tensor]) -> bool:
    """Whether its outlines are all but those of one of the others, in the same place."""
    found = directions(patches(torch.stack([miniature, *others])))
    return bool((found[1:] @ found[0]).max() > 0.97)


def keys(miniatures: Tensor) -> Codes:
    """The strengths of the coarse waves without their phases, which is all that a shift changes."""
    window, steps = _window(), torch.arange(_FREQUENCIES)
    level = (miniatures * window).sum(dim=(1, 2), keepdim=True) / window.sum()
    power = torch.fft.rfft2((miniatures - level) * window)[:, :, :_FREQUENCIES].abs().square()
    # A mirror swaps the two diagonals. Finer waves are fainter in photographs, so they are lifted.
    power = (power[:, steps] + power[:, -steps]) * (steps[:, None] ** 2 + steps**2 + 1)
    return _coded(power.flatten(1)[:, 1:] ** 0.25)


def patches(miniatures: Tensor) -> Codes:
    """The middle of the picture, in the band between its noise and its shading."""
    middle = slice(_REACH, _REACH + 2 * _PATCH_SIDE, 2)
    return _coded(_band(miniatures)[:, middle, middle].flatten(1))


def directions(codes: Codes) -> Tensor:
    """Keys or patches at length one, so that their product is a correlation."""
    return F.normalize(torch.from_numpy(codes.astype(np.float32)), dim=-1)


def similarities(miniatures: Tensor, patches: Codes) -> Tensor:
    """Each picture's best correlation with each of its patches, over a mirror and shifts.

    `patches` is shaped (N, candidates, PATCH_SIZE), or (candidates, PATCH_SIZE) for all alike.
    """
    band, span, shifts = F.pad(_band(miniatures), [_REACH] * 4), 2 * _PATCH_SIDE - 1, 4 * _REACH + 1
    windows = band.unfold(1, span, 1).unfold(2, span, 1)[:, :shifts, :shifts, ::2, ::2]
    seen = windows.reshape(len(band), -1, PATCH_SIZE)
    seen -= seen.mean(dim=2, keepdim=True)
    lengths = torch.linalg.vector_norm(seen, dim=2, keepdim=True).clamp_min(1e-6)
    known = directions(patches)
    mirrored = known.unflatten(-1, (_PATCH_SIDE, -1)).flip(-1).flatten(-2)
    alike = (seen @ torch.cat([known, mirrored], dim=-2).mT).div_(lengths).amax(dim=1)
    return torch.maximum(*alike.chunk(2, dim=1))


def nearest_others(miniatures: Tensor, most: int = 400) -> NDArray[np.float32]:
    """For up to `most` of the pictures, the highest similarity to any of the others."""
    known, found = patches(miniatures), []
    for rows in torch.arange(min(len(known), most)).split(16):
        alike = similarities(miniatures[rows], known)
        found.append(alike.scatter(1, rows[:, None], -1).amax(dim=1))
    return torch.cat(found).numpy()


def _coded(values: Tensor) -> Codes:
    values = values - values.mean(dim=1, keepdim=True)
    scale = 127 / values.abs().amax(dim=1, keepdim=True).clamp_min(1e-3)
    return (values * scale).round_().to(torch.int8).numpy()


def _band(miniatures: Tensor) -> Tensor:
    fine, coarse = _blurring(1), _blurring(2)
    return fine @ miniatures @ fine.T - coarse @ miniatures @ coarse.T


@cache
def _blurring(deviation: int) -> Tensor:
    distances = torch.arange(SIDE)[:, None] - torch.arange(SIDE)
    # Cut off, since denormal weights make a product many times slower.
    weights = (-((distances / deviation) ** 2) / 2).exp() * (distances.abs() <= 4 * deviation)
    return weights / weights.sum(dim=1, keepdim=True)


@cache
def _window() -> Tensor:
    arch = (torch.pi * (torch.arange(SIDE) + 0.5) / SIDE).sin()
    return arch[:, None] * arch


@lru_cache(8)
def _shrinking(size: int) -> Tensor:
    return F.interpolate(
        torch.eye(size)[None, None], (SIDE, size), mode="bilinear", antialias=True
    )[0, 0]
