"""Split-conformal p-values: how unusual a score is among clean images that fitting never saw."""

import math

import numpy as np
from array_api_compat import array_namespace, device

from scoreguard.errors import InputError
from scoreguard.scores.kinds import Array

HARMLESS_ALLOWANCE = 1.4


def p_values(scores: Array, calibration: Array) -> Array:
    """(1 + calibration scores at least as large) / (1 + their number); `calibration` is sorted.

    For a clean image from the same source, P(p <= fpr) <= fpr. Ties count against flagging.
    """
    xp = array_namespace(scores, calibration)
    count = calibration.shape[0]
    if xp.__name__.endswith("numpy"):
        at_least = count - xp.searchsorted(calibration, scores)
    else:  # ONNX has no sorted search.
        at_least = xp.sum(xp.astype(calibration[None, :] >= scores[:, None], scores.dtype), axis=1)
    return xp.where(xp.isnan(scores), scores, (1 + xp.astype(at_least, scores.dtype)) / (1 + count))


def is_flagged(p_value: Array, fpr: float) -> Array:
    """The one verdict rule. An image that could not be judged has NaN, and is flagged too."""
    # As an array, since an exported graph would round a bare number to float32.
    limit = array_namespace(p_value).asarray(fpr, dtype=p_value.dtype, device=device(p_value))
    return ~(p_value > limit)


def raised_for(harmless: Array, calibration: Array) -> Array:
    """Both are sorted. At every rate, the result also holds the false alarms on `harmless` to
    `HARMLESS_ALLOWANCE` times that rate or, where they are too few to tell, flags none of them."""
    shares = np.arange(len(calibration), 0, -1) / (len(calibration) + 1)
    ranks = np.maximum(HARMLESS_ALLOWANCE * shares * (len(harmless) + 1), 1).astype(np.int64)
    descending = np.r_[harmless[::-1], -np.inf]
    return np.maximum(calibration, descending[np.minimum(ranks - 1, len(harmless))])


def clean_images_needed(fpr: float) -> int:
    """The fewest calibration images with which a p-value can be as small as `fpr`."""
    if not 0 < fpr < 1:
        raise InputError(f"fpr is a share between 0 and 1, such as 0.05, not {fpr}")
    count = math.floor(1 / fpr)
    return count - 1 if is_flagged(np.array(1 / count), fpr) else count


def require_enough(calibration_images: int, fpr: float) -> None:
    if calibration_images < (needed := clean_images_needed(fpr)):
        raise InputError(
            f"a false-alarm rate of {fpr:g} needs at least {needed} clean calibration images, "
            f"and there are {calibration_images}"
        )
