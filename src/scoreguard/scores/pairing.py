"""Clean and attacked scores from a user, arranged as a score table."""

from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.errors import InputError
from scoreguard.scores.kinds import kind_of, to_logits, usual_looks
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.table import CLEAN, FIT, ScoreTable
from scoreguard.scores.user_tables import UserTable, open_scores


def combine(clean_scores: Any, adversarial_scores: Any) -> UserTable:
    """Two arrays or files as one. A table's own marks outrank the place where it was given."""
    clean, attacked = (
        open_scores(each, labelled=True) for each in (clean_scores, adversarial_scores)
    )
    if isinstance(clean, ScoreTable) or isinstance(attacked, ScoreTable):
        raise InputError("a run's score table already holds clean and attacked rows; give it alone")
    if clean.outputs.shape[1:] != attacked.outputs.shape[1:]:
        raise InputError(
            f"the clean scores have (1 + views, classes) = {clean.outputs.shape[1:]}, "
            f"and the adversarial scores {attacked.outputs.shape[1:]}"
        )
    kinds = kind_of(clean.outputs), kind_of(attacked.outputs)
    if kinds[0] != kinds[1]:
        raise InputError(f"the clean scores are {kinds[0]}, and the adversarial scores {kinds[1]}")
    both = clean, in_class_order(attacked, clean.class_names)

    def column(name: str, *defaults: Any) -> Any:
        pairs = zip(both, defaults, strict=True)
        return np.concatenate(
            [
                np.full(len(p.outputs), d) if vars(p)[name] is None else vars(p)[name]
                for p, d in pairs
            ]
        )

    source = None
    if attacked.source is not None:
        source = column("source", "", "")
        if clean.source is None:  # Then the clean rows go by name or number.
            is_named = clean.names and set(clean.names) & set(attacked.source.tolist())
            own = clean.names if is_named else np.arange(len(clean.outputs)).astype(str)
            source = np.concatenate([np.array(own), attacked.source])
    return UserTable(
        column("outputs", None, None),
        clean.class_names,
        clean.names and attacked.names and clean.names + attacked.names,
        column("attack", CLEAN, "adversarial"),
        source,
        column("success", True, True),
    )


def in_class_order(given: UserTable, names: Any) -> UserTable:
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
        outputs=given.outputs[..., [position[name] for name in wanted]],
        class_names=tuple(names),
    )


def as_table(given: UserTable) -> ScoreTable:
    """Not yet split. Rows with equal scores are one image, and are kept once."""
    if given.attack is None:
        raise InputError(
            "the table does not say which rows are attacked; add an 'adversarial' column of 0 and "
            "1, or give the attacked rows as a second table with --adversarial"
        )
    scores, clean = given.outputs, given.attack == CLEAN
    if not clean.any():
        marks = ", ".join(map(repr, np.unique(given.attack)[:8].tolist()))
        raise InputError(f"no row is marked as clean, only as {marks}; mark the clean ones 'clean'")
    output = kind_of(scores)
    logits = to_logits(scores, output)
    if not (finite := np.isfinite(logits).all(axis=(1, 2))).all():
        raise InputError(
            f"{int((~finite).sum())} rows of scores hold NaN, infinity or an empty cell, starting "
            f"with row {int(finite.argmin()) + 1}; remove them before fitting"
        )
    source = _sources(given, clean, logits)
    kept, source = _merge_duplicates(scores, clean, source)
    success = True if given.success is None else given.success
    table = ScoreTable.of(logits, source, FIT, given.attack, success=success)
    names = list(given.class_names) if given.class_names else None
    provenance = Provenance(output, scores.shape[2], names, usual_looks(scores[:, 0]))
    return replace(table if kept.all() else table[kept], provenance=provenance)


def _sources(given: UserTable, clean: NDArray[np.bool_], logits: NDArray[Any]) -> NDArray[np.int64]:
    """A number for each row's image: by its source, a shared file name, or the rows' order."""
    if given.source is not None:
        return np.unique(given.source, return_inverse=True)[1]
    if given.names:
        for names in (given.names, (PurePath(name).stem for name in given.names)):
            known: dict[str, int] = {}
            source = np.array([known.setdefault(name, len(known)) for name in names])
            is_unique = len(np.unique(source[clean])) == clean.sum()
            if is_unique and 2 * np.isin(source[~clean], source[clean]).sum() > (~clean).sum():
                return source
    source = np.cumsum(clean) - 1
    count, attacked = int(clean.sum()), np.flatnonzero(~clean)
    turn = np.arange(len(attacked))
    # Runs over the same images, each image's attacks together, or each beside its clean row.
    orders = [turn % count, turn * count // max(len(turn), 1)]
    if np.count_nonzero(np.diff(clean)) > count / 5:
        orders.insert(0, (source[attacked] + (not clean[0])).clip(0, count - 1))
    # An attack leaves most scores near its original's, so the true order has the smallest gaps.
    some = turn[:: max(1, len(turn) * logits[0].size // 2**21)]
    rows = np.flatnonzero(clean)
    gaps = (
        [
            np.median(np.abs(logits[attacked[some]] - logits[rows[order[some]]]).sum(axis=(1, 2)))
            for order in orders
        ]
        if len(turn)
        else [0]
    )
    best = int(np.argmin(gaps))
    source[attacked] = orders[best if gaps[best] < 0.9 * gaps[0] else 0]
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
