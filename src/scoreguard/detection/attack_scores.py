"""The scores of attacks that fitting never saw, which show what any threshold would catch."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.gates import SCORES
from scoreguard.detection.scorer import Scorer
from scoreguard.scores.sides import COMMON, sides_of
from scoreguard.scores.table import FIT, ScoreTable

_MOST_PER_ATTACK = 2000


@dataclass(frozen=True)
class AttackScores:
    names: list[str] = field(default_factory=list)
    rows: NDArray[np.floating] = field(default_factory=lambda: np.zeros((0, 5)))
    """The attack's position, the source image, whether that is of a rare class, the score, and the
    score from class scores alone."""

    @staticmethod
    def of(table: ScoreTable, scorer: Scorer, most: int = _MOST_PER_ATTACK) -> AttackScores:
        usable = table.is_attacked & table.success & (table.part != FIT)
        names, rng = table[usable].attacks(), np.random.default_rng(0)
        if not names:
            return AttackScores()
        each = [rng.permutation(np.flatnonzero(usable & (table.attack == name))) for name in names]
        each = [rows[:most] for rows in each]
        is_rare, table = ~sides_of(table)[COMMON][rows := np.concatenate(each)], table[rows]
        scores = scorer.gate_scores(table.logits, table.gates)
        columns = [np.repeat(range(len(names)), list(map(len, each))), table.source, is_rare]
        columns += [scorer.combined(scores, table.predicted), scores[SCORES]]
        return AttackScores(names, np.stack(columns, axis=1))

    def on_scores_alone(self) -> AttackScores:
        return AttackScores(self.names, self.rows[:, [0, 1, 2, 4, 4]])
