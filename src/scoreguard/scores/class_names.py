"""Finding classes by name, however a name is spelled."""

import re
from collections.abc import Sequence


def spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def synonyms(name: str) -> set[str]:
    """ImageNet's names are lists: "tench, Tinca tinca"."""
    return set(map(spelling, (name, *name.split(","))))


def positions(names: Sequence[str]) -> dict[str, set[int]]:
    known: dict[str, set[int]] = {}
    for position, name in enumerate(names):
        for synonym in synonyms(name):
            known.setdefault(synonym, set()).add(position)
    return known
