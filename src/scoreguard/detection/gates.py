"""Gates: several tests of one image, joined into one score that is calibrated as a whole.

Each gate turns its score into evidence, which is never negative, and the evidence is added up. So
a gate that finds an image very clean cannot talk another round.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from scoreguard.detection.methods import Method
from scoreguard.detection.search import low_alarm_recall
from scoreguard.detection.svm import Tuning
from scoreguard.detection.training import FEWEST_ROWS, in_blocks, weighted_rows
from scoreguard.scores.kinds import Array
from scoreguard.scores.table import ScoreTable

SCORES, TEXTURE = "scores", "texture"
Columns = Mapping[str, Array]
"""For each gate, one score for each image."""
_TRANSFER_WEIGHT = 1 / 3
_LOG_ODDS_CENTRE = -2.0
"""A network's own log-odds are taken at their word. Ranked among clean images instead, a shift from
very clean to fairly clean, as by another camera, would count as much as an attack."""


@dataclass(frozen=True)
class Gate:
    centre: float
    scale: float
    calibration: Array = field(default_factory=lambda: np.zeros(0))
    """Its own sorted scores of the calibration images, by which it can judge alone."""
    network: Mapping[str, Array] = field(default_factory=dict)
    """The weights that give its score from the pixels. The gate of the class scores has none."""

    def evidence(self, score: Array) -> Array:
        """Minus the logarithm of a logistic tail: near zero below `centre`, and then linear."""
        xp, standard = array_namespace(score), (score - self.centre) / self.scale
        return (standard + xp.abs(standard)) / 2 + xp.log1p(xp.exp(-xp.abs(standard)))


def joined(gates: Mapping[str, Gate], scores: Columns) -> Array:
    """With no gates, there is only the rule's own score."""
    if not gates:
        return scores[SCORES]
    xp, dtype = array_namespace(scores[SCORES]), scores[SCORES].dtype
    return sum(gate.evidence(xp.astype(scores[name], dtype)) for name, gate in gates.items())


def validates(sources: NDArray[np.int64]) -> NDArray[np.bool_]:
    """An even quarter of the fitting images, which no gate's network may be trained on."""
    return sources * 0.6180339887 % 1 < 0.25


def validated_gates(
    table: ScoreTable, method: Method, tuning: Tuning, networks: Mapping[str, Mapping[str, Array]]
) -> dict[str, Gate]:
    """Gates for the fitting rows in `table`, or none if the scores alone do as well."""
    table = table[table.success & table.is_finite]
    held, rest = (table[validates(table.source) == side] for side in (True, False))
    counts = [rows.sum() for part in (held, rest) for rows in (part.is_clean, part.is_attacked)]
    if min(counts) < FEWEST_ROWS:
        return {}
    features, rule = method.train(rest, tuning)
    own = in_blocks(lambda logits: rule(features(logits)), held.logits)
    # A logistic distribution has its ninth decile ln(9) scales above its median.
    median, high = np.quantile(own[held.is_clean], [0.5, 0.9]).tolist()
    gates = {SCORES: Gate(median, max(high - median, 0.1) / np.log(9).item())}
    gates |= {name: Gate(_LOG_ODDS_CENTRE, 1.0, network=each) for name, each in networks.items()}
    # A transferred attack leaves the scores as an honest image's, and few fitting attacks do.
    unmoved = np.where(held.is_attacked, np.resize(own[held.is_clean], len(own)), own)
    rows = weighted_rows(held, own[:, None])

    def quality(gates: Mapping[str, Gate]) -> float:
        real, transferred = (
            low_alarm_recall(rows, joined(gates, {**held.gates, SCORES: scores}))
            for scores in (own, unmoved)
        )
        return real + _TRANSFER_WEIGHT * transferred

    return gates if tuning.keeps_gates or quality(gates) > quality({}) else {}
