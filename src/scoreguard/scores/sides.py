"""Classes of very unequal size. Attacks out of the rare ones count as much as all the others."""

from dataclasses import replace

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from scoreguard.scores.table import ScoreTable

COMMON, RARE = "common", "rare"


def rare_classes(labels: NDArray[np.int64]) -> list[int]:
    """Those with under half an even share (a quarter, among more than two), beyond chance."""
    present, counts = np.unique(labels, return_counts=True)
    even = counts.mean() if len(counts) else 0
    fewest = min(even / (2 if len(present) == 2 else 4), even - 4.5 * even**0.5)
    return list(present[counts < fewest].tolist())


def with_rare_classes(table: ScoreTable) -> ScoreTable:
    """A table that does not say which classes are rare gets them from its clean rows."""
    if table.provenance.rare is not None:
        return table
    rare = rare_classes(source_classes(table)[table.is_clean])
    return replace(table, provenance=structs.replace(table.provenance, rare=rare))


def sides_of(table: ScoreTable) -> dict[str, NDArray[np.bool_]]:
    """The rows that come from each side. Where no class is rare, all are on one."""
    if not table.provenance.rare:
        return {COMMON: np.ones(len(table), dtype=bool)}
    is_rare = np.isin(source_classes(table), table.provenance.rare)
    return {COMMON: ~is_rare, RARE: is_rare}


def source_classes(table: ScoreTable) -> NDArray[np.int64]:
    """The class of each row's original: its label, or else what the scores suggest."""
    own, clean = table.logits[:, 0], table.is_clean
    predicted = own.argmax(axis=1)
    if own.shape[1] == 2:  # A successful attack came from the other class.
        guess = np.where(table.is_attacked & table.success, 1 - predicted, predicted)
    else:
        sources, rows = np.unique(table.source, return_inverse=True)
        of_source = np.full(len(sources), -1)
        of_source[rows[clean]] = predicted[clean]
        guess = of_source[rows]
    return np.where(table.label >= 0, table.label, guess)
