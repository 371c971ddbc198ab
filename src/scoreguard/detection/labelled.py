"""Clean and attacked scores from a user, arranged as a score table."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.scores import kind_of, to_logits
from scoreguard.detection.splits import assign_parts
from scoreguard.detection.table import CLEAN, ScoreTable
from scoreguard.detection.user_scores import UserScores
from scoreguard.errors import InputError


def combine(clean: UserScores | ScoreTable, attacked: UserScores | ScoreTable) -> UserScores:
    if isinstance(clean, ScoreTable) or isinstance(attacked, ScoreTable):
        raise InputError("a run's score table already holds clean and attacked rows; give it alone")
    if clean.scores.shape[1:] != attacked.scores.shape[1:]:
        raise InputError(
            f"the clean scores have (1 + views, classes) = {clean.scores.shape[1:]}, "
            f"and the adversarial scores {attacked.scores.shape[1:]}"
        )
    kinds = kind_of(clean.scores), kind_of(attacked.scores)
    if kinds[0] != kinds[1]:
        raise InputError(f"the clean scores are {kinds[0]}, and the adversarial scores {kinds[1]}")
    attacked = in_class_order(attacked, clean.class_names)
    counts = len(clean.scores), len(attacked.scores)
    attack = np.repeat([CLEAN, "adversarial"], counts)
    return UserScores(
        np.concatenate([clean.scores, attacked.scores]), clean.class_names, None, attack
    )


def in_class_order(given: UserScores, names: Any) -> UserScores:
    """Columns that are named after the classes are matched by name, not by position."""
    if not names or not given.class_names:
        return given
    wanted, present = (
        [name.strip().casefold() for name in each] for each in (names, given.class_names)
    )
    if sorted(wanted) != sorted(present):
        odd = sorted(set(wanted) ^ set(present))[:4]
        raise InputError(
            f"the score columns are not named after the detector's classes (see {odd}); "
            "use those names, or score_0, score_1 and so on"
        )
    position = {name: column for column, name in enumerate(present)}
    return replace(
        given,
        scores=given.scores[..., [position[name] for name in wanted]],
        class_names=tuple(names),
    )


def as_table(given: UserScores, fpr: float, seed: int, *, test: bool) -> ScoreTable:
    """Split by source image. Rows with equal scores are one image, and are kept once."""
    if given.attack is None:
        raise InputError(
            "the table does not say which rows are attacked; add an 'adversarial' column of 0 and "
            "1, or give the attacked rows as a second table with --adversarial"
        )
    scores, clean = given.scores, given.attack == CLEAN
    if not (finite := np.isfinite(scores).all(axis=(1, 2))).all():
        raise InputError(
            f"{int((~finite).sum())} rows of scores hold NaN, infinity or an empty cell, starting "
            f"with row {int(finite.argmin()) + 1}; remove them before fitting"
        )
    source = _paired(clean) if given.source is None else given.source
    kept, source = _merge_duplicates(scores, clean, source)
    with_clean = np.unique(source[kept & clean])
    parts = assign_parts(len(with_clean), fpr, seed, test=test)
    # An attacked row with no clean twin may go anywhere but calibration, which ignores it.
    part_of = np.random.default_rng(seed).choice(parts[parts != "calibration"], source.max() + 1)
    part_of[with_clean] = parts
    output = kind_of(scores)
    table = ScoreTable.of(to_logits(scores, output), source, part_of[source], given.attack)
    info = {"output": output, "outputs": scores.shape[2], "class_names": given.class_names}
    return replace(table if kept.all() else table[kept], info=info)


def _paired(clean: NDArray[np.bool_]) -> NDArray[np.int64]:
    """With k attacked rows for each clean one, take them as k runs over the same images."""
    count, attacked = int(clean.sum()), int((~clean).sum())
    source = np.empty(len(clean), dtype=np.int64)
    source[clean] = np.arange(count)
    is_paired = count and attacked % count == 0
    source[~clean] = np.arange(attacked) % count if is_paired else count + np.arange(attacked)
    return source


def _merge_duplicates(
    scores: NDArray[Any], clean: NDArray[np.bool_], source: NDArray[np.int64]
) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    rows = np.flatnonzero(clean)
    flat = np.ascontiguousarray(scores[rows].reshape(len(rows), scores[0].size))
    _, firsts, groups = np.unique(flat.view(f"V{flat.shape[1] * flat.itemsize}")[:, 0], True, True)
    kept = np.ones(len(clean), dtype=bool)
    # Rounded or saturated scores repeat without being the same image, and must keep their weight.
    if flat.shape[1] < 4 or np.bincount(groups, minlength=1).max() > max(10, len(rows) // 100):
        return kept, source
    kept[rows] = np.arange(len(rows)) == firsts[groups]
    merged = np.arange(source.max() + 1)
    merged[source[rows]] = source[rows[firsts[groups]]]
    return kept, merged[source]
