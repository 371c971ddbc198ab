"""Protected classes: those that an attacker wants to get out of."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from scoreguard.errors import InputError
from scoreguard.scores.class_names import positions, spelling
from scoreguard.scores.sides import source_classes
from scoreguard.scores.table import ScoreTable
from scoreguard.terminal import notify

Protect = int | str | Iterable[int | str] | None
FEWEST_TARGETS, _NAMES_SHOWN = 20, 12


def protected_classes(
    protect: Protect, names: Sequence[str] | None, classes: int, correct: NDArray[np.int64]
) -> list[int]:
    """Their indices. `correct` holds the class of each image that the model gets right."""
    wanted = (
        [] if protect is None else [protect] if isinstance(protect, str | Integral) else protect
    )
    found = sorted({_index(each, names, classes) for each in wanted})  # type: ignore[union-attr]
    if len(found) == classes:
        raise InputError(
            "every class is protected, which is what a fit does without --protect; "
            "name only those that an attacker wants to get out of"
        )
    for index in found:
        count, fewest = int((correct == index).sum()), -(-FEWEST_TARGETS // len(found))
        if count < fewest:
            raise InputError(
                f"too few images of the protected class {names[index] if names else index}: the "
                f"model gets {count} right, and at least {fewest} are needed to attack"
            )
    return found


def _index(wanted: object, names: Sequence[str] | None, classes: int) -> int:
    """A name comes before a number in the form of text."""
    text = spelling(str(wanted)) if isinstance(wanted, str) else None
    matches = positions(names or ()).get(text or "", set())
    if len(matches) > 1:
        raise InputError(f"the classes {sorted(matches)} are all named {wanted!r}; give an index")
    if matches:
        return matches.pop()
    is_number = isinstance(wanted, str | Integral) and str(wanted).strip().isdecimal()
    if is_number and int(str(wanted)) < classes:
        return int(str(wanted))
    known = "they have no names (--class-names gives them some)"
    if names:
        known = "they are " + ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (classes > _NAMES_SHOWN)
    raise InputError(
        f"there is no class {wanted!r} to protect; "
        f"the classes go from 0 to {classes - 1}, and {known}"
    )


def protecting(table: ScoreTable, protect: Protect) -> ScoreTable:
    """A given table, with only the attacks out of these classes."""
    labels, provenance = source_classes(table), table.provenance
    correct = labels[table.is_clean & (labels == table.predicted)]
    found = protected_classes(protect, provenance.class_names, table.logits.shape[2], correct)
    if not found:
        return table
    provenance = structs.replace(provenance, protected=found, rare=[], rare_attacks={})
    return outward(replace(table, provenance=provenance))


def outward(table: ScoreTable) -> ScoreTable:
    """Without the attacks that are known not to start from a protected class."""
    if not (protected := table.provenance.protected):
        return table
    labels = source_classes(table)
    is_inward = table.success & (table.predicted == table.provenance.exempt)
    is_other = table.is_attacked & (((labels >= 0) & ~np.isin(labels, protected)) | is_inward)
    if is_other.any():
        notify(f"Left out {is_other.sum()} attacked images that leave no protected class.")
    return table[~is_other]


def contested(table: ScoreTable) -> ScoreTable:
    """The rows that could raise an alarm."""
    exempt = table.provenance.exempt
    return table if exempt is None else table[table.predicted != exempt]
