"""Gates: several tests of one image, joined into one score that is calibrated as a whole.

Each gate turns its score into evidence, which is never negative, and the evidence is added up. So
a gate that finds an image very clean cannot talk another round.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from array_api_compat import array_namespace, device
from numpy.typing import NDArray

from scoreguard.scores.kinds import Array

SCORES, TEXTURE, COPY = "scores", "texture", "copy"
Columns = Mapping[str, Array]
"""For each gate, one row for each image."""


@dataclass(frozen=True)
class Gate:
    centre: float
    scale: float
    calibration: Array = field(default_factory=lambda: np.zeros(0))
    """Its own sorted scores of the calibration images, by which it can judge alone."""
    network: Mapping[str, Array] = field(default_factory=dict)
    """The weights that give its score from the pixels. The gate of the class scores has none."""
    veto: float = 0.0
    """Beside it, the other gates count for at least this much, however quiet they are."""

    def evidence(self, score: Array) -> Array:
        """Minus the logarithm of a logistic tail: near zero below `centre`, and then linear."""
        return _softplus((score - self.centre) / self.scale)


def _softplus(values: Array) -> Array:
    xp = array_namespace(values)
    return (values + xp.abs(values)) / 2 + xp.log1p(xp.exp(-xp.abs(values)))


def doubt(copy: Array, labels: Array) -> Array:
    """How far the hardened copy's best other class leads each label."""
    xp = array_namespace(copy)
    is_label = xp.arange(copy.shape[1], device=device(copy)) == labels[:, None]
    rival, own = (
        xp.max(xp.where(hidden, xp.full_like(copy, -xp.inf), copy), axis=1)
        for hidden in (is_label, ~is_label)
    )
    # A maximum may pass over NaN, and a sum does not.
    return rival - own + 0 * xp.sum(copy, axis=1)


def scores_of(columns: Columns, logits: Array, labels: Array = None) -> Columns:
    """One score from each network. That of the copy is its doubt of the model's label."""
    if COPY not in columns:
        return columns
    labels = array_namespace(logits).argmax(logits[:, 0], axis=1) if labels is None else labels
    return {**columns, COPY: doubt(columns[COPY], labels)}


def joined(gates: Mapping[str, Gate], scores: Columns) -> Array:
    """With no gates, there is only the rule's own score."""
    if not gates:
        return scores[SCORES]
    first = scores[next(iter(gates))]
    xp, dtype = array_namespace(first), first.dtype
    evidence = {name: gate.evidence(xp.astype(scores[name], dtype)) for name, gate in gates.items()}
    total = sum(evidence.values())
    for name, gate in gates.items():
        if gate.veto:  # A soft maximum, which keeps the others' gradients.
            total = total + _softplus(gate.veto - (total - evidence[name]))
    return total


def validates(sources: NDArray[np.int64]) -> NDArray[np.bool_]:
    """An even quarter of the fitting images, which no gate's network may be trained on."""
    return sources * 0.6180339887 % 1 < 0.25
