"""Dividing source images into the parts that fit, calibrate and test a detector."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.calibration import clean_images_needed
from scoreguard.errors import InputError
from scoreguard.scores.pairing import as_table
from scoreguard.scores.table import CALIBRATION, FIT, TEST, ScoreTable
from scoreguard.scores.user_tables import UserTable

_CALIBRATION_SHARE = 0.25
_TEST_SHARE = 0.2
_FEWEST_OTHERS = 20


def fewest_images(fpr: float) -> int:
    needed = clean_images_needed(fpr)
    return needed + max(needed, _FEWEST_OTHERS)


def assign_parts(count: int, fpr: float, seed: int, *, test: bool = True) -> NDArray[np.str_]:
    """A part for each of `count` images. Calibration grows to half of them if `fpr` needs it."""
    needed = clean_images_needed(fpr)
    if count < (fewest := fewest_images(fpr)):
        raise InputError(
            f"a false-alarm rate of {fpr:g} needs at least {fewest} distinct clean images "
            f"({needed} of them for calibration), and there are {count}"
        )
    calibrating = max(needed, math.ceil(count * _CALIBRATION_SHARE))
    # A size just under a multiple of 1 / fpr makes the expected false-alarm rate exactly fpr.
    calibrating = max(needed, math.ceil(math.floor((calibrating + 1) * fpr + 0.5) / fpr - 1e-9) - 1)
    calibrating = min(calibrating, count // 2)
    testing = round(count * _TEST_SHARE) if test else 0
    parts = np.repeat(
        [CALIBRATION, TEST, FIT], [calibrating, testing, count - calibrating - testing]
    )
    return np.random.default_rng(seed).permutation(parts)


def split_table(given: UserTable | ScoreTable, fpr: float, seed: int, *, test: bool) -> ScoreTable:
    """A user's table, split by source image. A run's own table keeps its split."""
    if isinstance(given, ScoreTable):
        return given
    table = as_table(given)
    with_clean = np.unique(table.source[table.is_clean])
    parts = assign_parts(len(with_clean), fpr, seed, test=test)
    # An attacked row with no clean twin may go anywhere but calibration, which ignores it.
    part_of = np.random.default_rng(seed).choice(
        parts[parts != CALIBRATION], table.source.max() + 1
    )
    part_of[with_clean] = parts
    return replace(table, part=part_of[table.source])
