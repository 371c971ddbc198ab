"""What each method reads off the logits, which are shaped (N, 1 + views, classes).

Written against the Array API, so that the same code checks in NumPy, gives gradients to the audit
and is exported to ONNX. The features are part of the detector format.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device
from numpy.typing import NDArray

from scoreguard.detection.scores import Array

METHODS = ("margin", "paper", "views")
_AXES = 8
_SAMPLE_VALUES = 4_000_000


@dataclass(frozen=True)
class Margin:
    """The top score minus the second."""

    def __call__(self, logits: Array) -> Array:
        xp = array_namespace(logits)
        own = logits[:, :1]
        first, second, _ = _top_three(own)
        return xp.sum(own * first, axis=2) - xp.sum(own * second, axis=2)


@dataclass(frozen=True)
class RawLogits:
    """The paper's features. An RBF kernel ignores the shift, which only spares float32."""

    mean: Array

    def __call__(self, logits: Array) -> Array:
        return logits[:, 0] - self.mean


@dataclass(frozen=True)
class RankedViews:
    """The scores in rank order and how each view moves them, standardised.

    Their number depends on the views alone. Each row is centred and then divided by `spread`,
    the clean logits' usual deviation, so that the model's offset and scale do not matter.
    """

    spread: float
    axes: Array
    """The logits' first principal axes, which say roughly what class an image is in."""
    mean: Array
    deviation: Array

    def __call__(self, logits: Array) -> Array:
        xp = array_namespace(logits)
        centred = (logits - xp.mean(logits, axis=2, keepdims=True)) / self.spread
        own = centred[:, :1]
        ranks = _top_three(own)
        # Under every view, the scores of the classes that lead in the image itself.
        first, second, third = (xp.sum(centred * rank, axis=2) for rank in ranks)
        lead = first - xp.max(centred - 1e6 * ranks[0], axis=2)
        size = _root_mean_square(centred)
        columns = [first[:, :1], second[:, :1], third[:, :1], size[:, :1]]
        columns += [xp.log(xp.abs(lead[:, :1]) + 0.005), own[:, 0] @ self.axes]
        if logits.shape[1] > 1:
            columns += [
                _squash(3 * (value[:, 1:] - value[:, :1])) for value in (first, second, lead)
            ]
            columns += [_squash(2 * lead[:, 1:]), size[:, 1:] - size[:, :1]]
            for a, b in combinations(range(logits.shape[1]), 2):
                gap = _root_mean_square(centred[:, a : a + 1] - centred[:, b : b + 1])
                columns.append(xp.log(gap + 0.01))
        return (xp.concat(columns, axis=1) - self.mean) / self.deviation


Features = Margin | RawLogits | RankedViews
FEATURES_OF: dict[str, Any] = {"margin": Margin, "paper": RawLogits, "views": RankedViews}


def fit_features(method: str, logits: NDArray[Any], clean: NDArray[np.bool_]) -> Features:
    if method == "margin":
        return Margin()
    step = max(1, logits.size // _SAMPLE_VALUES)
    sample = logits[::step].astype(np.float64)
    if method == "paper":
        return RawLogits(sample[:, 0].mean(axis=0))
    own = logits[clean, 0]
    own = own[:: max(1, own.size // _SAMPLE_VALUES)].astype(np.float64)
    own -= own.mean(axis=1, keepdims=True)
    spread = float(own.std()) or 1.0
    axes = _principal_axes(own / spread)
    raw = RankedViews(spread, axes, 0.0, 1.0)(sample)
    return RankedViews(spread, axes, raw.mean(axis=0), np.maximum(raw.std(axis=0), 1e-3))


def in_blocks(function: Any, logits: NDArray[Any]) -> NDArray[np.float64]:
    """Apply `function` in float64 to as many rows at a time as fit in the processor's cache."""
    size = max(1, min(256, 2**18 // (logits.shape[1] * logits.shape[2])))
    starts = range(0, max(len(logits), 1), size)
    return np.concatenate([function(logits[i : i + size].astype(np.float64)) for i in starts])


def _principal_axes(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    from sklearn.utils.extmath import randomized_svd

    count = min(_AXES, rows.shape[1] - 1, len(rows))
    _, _, axes = randomized_svd(rows - rows.mean(axis=0), count, random_state=0)
    return np.pad(axes.T, ((0, 0), (0, _AXES - count)))


def _top_three(own: Array) -> list[Array]:
    """One-hot masks of the three largest scores. With two classes the third is all zero."""
    xp = array_namespace(own)
    classes = xp.arange(own.shape[2], device=device(own))
    masks = []
    for _ in range(min(3, own.shape[2])):
        chosen = classes == xp.argmax(own, axis=2, keepdims=True)
        masks.append(xp.astype(chosen, own.dtype))
        own = xp.where(chosen, xp.full_like(own, -xp.inf), own)
    return [*masks, 0 * masks[0]][:3]


def _root_mean_square(values: Array) -> Array:
    xp = array_namespace(values)
    # sqrt(mean + 1e-8), scaled since the ONNX optimiser drops a term that small as a zero.
    return xp.sqrt(1e4 * xp.mean(values * values, axis=2) + 1e-4) / 100


def _squash(values: Array) -> Array:
    return array_namespace(values).asinh(values)
