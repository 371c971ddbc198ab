"""What is kept of a picture to know it again after noise, shading, a shift, JPEG or a mirror.

A `key` finds candidates, and a `patch` confirms them. Both come from a grey miniature, and both are
part of the formats of the detector and the monitor.
"""

from functools import cache, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

SIDE, _FREQUENCIES, _PATCH_SIDE, _REACH = 32, 7, 12, 8
KEY_SIZE, PATCH_SIZE = _FREQUENCIES**2 - 1, _PATCH_SIDE**2
Codes = NDArray[np.int8]
Floats = NDArray[np.float32]
_MARGIN = (SIDE - 2 * _PATCH_SIDE) // 2


def product(left: Floats, right: Floats) -> Floats:
    """For large matrices, since NumPy's own threads would fight with those of the model."""
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


def miniatures(images: Floats) -> Floats:
    """From (N, C, H, W) to grey (N, SIDE, SIDE)."""
    down, across = map(_shrinking, images.shape[2:])
    return product(product(down, images.mean(axis=1, dtype=np.float32)), across.T)


def is_among(miniature: Floats, others: list[Floats]) -> bool:
    """Whether its outlines are all but those of one of the others, in the same place."""
    found = directions(patches(np.stack([miniature, *others])))
    return bool((found[1:] * found[0]).sum(axis=1).max() > 0.97)


def keys(miniatures: Floats) -> Codes:
    """The strengths of the coarse waves without their phases, which is all that a shift changes."""
    window, waves, lift = _spectrum()
    level = (miniatures * window).sum(axis=(1, 2), keepdims=True) / window.sum()
    across = ((miniatures - level) * window) @ waves.T
    # A mirror swaps the two diagonals.
    power = np.abs(waves @ across) ** 2 + np.abs(waves.conj() @ across) ** 2
    return _coded((power * lift).reshape(len(power), -1)[:, 1:] ** 0.25)


def patches(miniatures: Floats) -> Codes:
    """The middle of the picture, in the band between its noise and its shading."""
    middle = slice(_MARGIN, SIDE - _MARGIN, 2)
    return _coded(_band(miniatures)[:, middle, middle].reshape(-1, PATCH_SIZE))


def directions(codes: Codes) -> Floats:
    """Keys or patches at length one, so that their product is a correlation."""
    values = codes.astype(np.float32)
    return values / np.maximum(np.sqrt(np.vecdot(values, values)), 1)[..., None]


def similarities(miniatures: Floats, patches: Codes) -> Floats:
    """Each picture's best correlation with each of its patches, over a mirror and shifts.

    `patches` is shaped (N, candidates, PATCH_SIZE), or (candidates, PATCH_SIZE) for all alike.
    """
    edge, span, shifts = _REACH - _MARGIN, 2 * _PATCH_SIDE - 1, 2 * _REACH + 1
    band = F.pad(torch.from_numpy(_band(miniatures)), [edge] * 4)
    windows = band.unfold(1, span, 1).unfold(2, span, 1)[:, :shifts, :shifts, ::2, ::2]
    seen = windows.reshape(len(band), -1, PATCH_SIZE).numpy()
    spreads = np.vecdot(seen, seen) - np.einsum("...i->...", seen) ** 2 / PATCH_SIZE
    known = directions(patches)
    known -= known.mean(axis=-1, keepdims=True)
    mirrored = known.reshape(-1, _PATCH_SIDE)[:, ::-1].reshape(known.shape)
    alike = product(np.concatenate([known, mirrored], axis=-2), seen.mT)
    alike /= np.sqrt(np.maximum(spreads, 1e-10))[:, None]
    return _peaks(alike.reshape(-1, shifts**2), shifts).reshape(len(band), 2, -1).max(axis=1)


def _peaks(maps: Floats, side: int) -> Floats:
    """The top of each square map, by a parabola along each axis. A large picture's shift is
    seldom a whole pixel of its miniature."""
    rows, best = np.arange(len(maps))[:, None], maps.argmax(axis=1)[:, None]
    steps = np.array([1, side])
    places = best // steps % side
    steps = steps * ((places > 0) & (places < side - 1))
    top, before, after = (maps[rows, best + each] for each in (0, -steps, steps))
    gains = (before - after) ** 2 / (8 * np.maximum(2 * top - before - after, 1e-6))
    return np.minimum(top[:, 0] + gains.sum(axis=1), 1)


def nearest_others(miniatures: Floats, most: int = 400) -> Floats:
    """For up to `most` of the pictures, the highest similarity to any of the others."""
    known, count = patches(miniatures), min(len(miniatures), most)
    parts = np.split(miniatures[:count], range(8, count, 8))
    alike = np.concatenate([similarities(part, known) for part in parts])
    np.fill_diagonal(alike, -1)
    return alike.max(axis=1)


def _coded(values: Floats) -> Codes:
    values = values - values.mean(axis=1, keepdims=True)
    scale = 127 / np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-3)
    return np.rint(values * scale).astype(np.int8)


def _band(miniatures: Floats) -> Floats:
    fine, coarse = _blurring(1), _blurring(2)
    return fine @ miniatures @ fine.T - coarse @ miniatures @ coarse.T


@cache
def _blurring(deviation: int) -> Floats:
    distances = np.arange(SIDE)[:, None] - np.arange(SIDE)
    # Cut off, since denormal weights make a product many times slower.
    weights = np.exp(-((distances / deviation) ** 2) / 2) * (np.abs(distances) <= 4 * deviation)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@cache
def _spectrum() -> tuple[Floats, NDArray[np.complex64], Floats]:
    """A window, the coarse waves, and a lift for the finer ones, which photographs have less of."""
    places, steps = np.arange(SIDE, dtype=np.float32), np.arange(_FREQUENCIES, dtype=np.float32)
    arch = np.sin(np.pi * (places + 0.5) / SIDE)
    waves = np.exp(-2j * np.pi * np.outer(steps, places) / SIDE)
    return np.outer(arch, arch), waves, steps[:, None] ** 2 + steps**2 + 1


@lru_cache(8)
def _shrinking(size: int) -> Floats:
    eye = torch.eye(size)[None, None]
    return F.interpolate(eye, (SIDE, size), mode="bilinear", antialias=True)[0, 0].numpy()
