"""Translating the data's labels into the model's class indices."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scoreguard.errors import InputError
from scoreguard.images.image_set import Label
from scoreguard.scores.class_names import positions, spelling, synonyms

ClassNames = Sequence[str] | None


def class_indices(
    labels: Sequence[Label],
    predicted: NDArray[np.int64],
    classes: int,
    data_names: ClassNames = None,
    model_names: ClassNames = None,
) -> NDArray[np.int64]:
    """One index per image. The model's prediction stands in where a label is missing.

    Names are matched to the model's own. Failing that, numbers count as indices, and other
    names are numbered in sorted order, as torchvision's ImageFolder does.
    """
    present = {label for label in labels if label is not None}
    names = {label: _name(label, data_names) for label in present}
    index = _by_model_names(names, model_names) or _by_position(names, data_names, classes)
    if outside := sorted(value for value in index.values() if not 0 <= value < classes):
        raise InputError(f"label {outside[-1]} is outside the model's classes 0 to {classes - 1}")
    return np.array(
        [
            guess if label is None else index[label]
            for label, guess in zip(labels, predicted, strict=True)
        ],
        dtype=np.int64,
    )


def matched_classes(wanted: Sequence[str], offered: Sequence[str]) -> list[int]:
    """For each wanted name, its position among the offered. Raises ValueError where it has none."""
    known, matches = positions(offered), []
    for place, name in enumerate(wanted):
        votes = Counter(p for synonym in synonyms(name) for p in known.get(synonym, ()))
        best = [p for p, count in votes.items() if count == max(votes.values())]
        # ImageNet has two classes named "crane", which only their places tell apart.
        if len(best) != 1 and place not in best:
            raise ValueError(f"it has {len(best) or 'no'} classes named {name!r}")
        matches.append(place if place in best else best[0])
    if len(set(matches)) < len(matches):
        twice = Counter(matches).most_common(1)[0][0]
        raise ValueError(f"its class {offered[twice]!r} stands for several")
    return matches


def _name(label: int | str, data_names: ClassNames) -> str | None:
    if isinstance(label, str):
        return label
    return data_names[label] if data_names and 0 <= label < len(data_names) else None


def _by_model_names(
    names: dict[int | str, str | None], model_names: ClassNames
) -> dict[int | str, int] | None:
    known = positions(model_names or ())
    matches = {label: known.get(spelling(name or ""), set()) for label, name in names.items()}
    if all(len(found) == 1 for found in matches.values()):
        return {label: found.pop() for label, found in matches.items()}
    return None


def _by_position(
    names: dict[int | str, str | None], data_names: ClassNames, classes: int
) -> dict[int | str, int]:
    words = sorted(label for label in names if isinstance(label, str))
    if all(word.isdecimal() and int(word) < classes for word in words):
        return {label: int(label) for label in names}
    order = list(data_names or words)
    if len(order) != classes:
        raise InputError(
            f"the data names {len(order)} classes ({', '.join(order[:3])}, ...) and the model has "
            f"{classes}, so they cannot be matched; give the model's class names (--class-names), "
            "name the folders by class index, or leave the labels out (--no-labels)"
        )
    return {label: order.index(label) if isinstance(label, str) else label for label in names}
