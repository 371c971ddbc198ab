"""The arithmetic of a fitted detector, once for NumPy, PyTorch and ONNX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from scoreguard.detection.calibration import is_flagged, p_values
from scoreguard.detection.gates import COPY, SCORES, Columns, Gate, joined, scores_of
from scoreguard.detection.methods.base import Fitted
from scoreguard.detection.recovery import Recovery
from scoreguard.detection.screening import PASSES, Screen
from scoreguard.detection.search import in_parallel
from scoreguard.detection.training import in_blocks
from scoreguard.scores.kinds import Array
from scoreguard.scores.provenance import Provenance

FITTED = ("features", "rule", "recovery")
_LARGEST_LOGIT = 1e15
"""Beyond this, squared distances lose every digit and could come out as anything."""
_ROWS_PER_THREAD, _BLOCK_VALUES = 8192, 2**18


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scorer:
    fpr: float
    classes: int
    passes: int
    """Rows of scores that it reads for each image: one, and one more for each view."""
    features: Fitted
    rule: Fitted
    shifts: Array
    """What is taken off the score for each predicted class, to even out their false alarms."""
    calibration: Array
    """The sorted suspicion of clean images that fitting never saw."""
    provenance: Provenance
    recovery: Recovery
    gates: Mapping[str, Gate] = field(default_factory=dict)
    """The tests that its score joins. Empty where the class scores are the only one."""
    screen: Screen | None = None

    @property
    def threshold(self) -> float:
        """The largest suspicion that is not flagged."""
        return float(self.calibration[~self.verdict(self.calibration)[1]][-1])

    def score(self, logits: Array, columns: Columns, labels: Array = None) -> Array:
        """The suspicion of logits shaped (N, passes, classes), and of what the gates that read
        pixels gave; NaN where it cannot be judged. `labels` stand in for the model's own."""
        labels = array_namespace(logits).argmax(logits[:, 0], axis=1) if labels is None else labels
        return self.combined(self.by_gate(logits, columns, labels), labels)

    def by_gate(self, logits: Array, columns: Columns, labels: Array) -> Columns:
        return {**scores_of(columns, logits, labels), SCORES: self._own_score(logits)}

    def combined(self, scores: Columns, labels: Array) -> Array:
        """One score from those of the gates. An image that needs no alarm gets the lowest."""
        xp = array_namespace(labels)
        score = joined(self.gates, scores) - xp.take(self.shifts, labels)
        if (exempt := self.provenance.exempt) is None:
            return score
        return xp.where((labels == exempt) & ~xp.isnan(score), self.calibration[:1], score)

    def loudest(self, scores: Columns) -> Array:
        """The position of the gate that gives the most evidence."""
        xp, dtype = array_namespace(scores[SCORES]), scores[SCORES].dtype
        each = [gate.evidence(xp.astype(scores[name], dtype)) for name, gate in self.gates.items()]
        return xp.argmax(xp.stack(each or [scores[SCORES]], axis=1), axis=1)

    def verdict(self, score: Array) -> tuple[Array, Array]:
        """Each score's p-value, and whether it is flagged."""
        p_value = p_values(score, self.calibration)
        return p_value, is_flagged(p_value, self.fpr)

    def recovered(self, logits: Array, columns: Columns) -> Array:
        """The likeliest true class, given that the image is flagged."""
        return self.recovery(self._voters(logits, columns))

    def suspicion(self, logits: NDArray[Any], columns: Columns) -> NDArray[np.float64]:
        """`score` for any number of NumPy rows."""
        return self.combined(self.gate_scores(logits, columns), logits[:, 0].argmax(axis=1))

    def gate_scores(self, logits: NDArray[Any], columns: Columns) -> Columns:
        """`by_gate` for any number of NumPy rows."""
        own = _of_many(self._own_score, logits[:, : self.passes])
        return {**scores_of(columns, logits), SCORES: own}

    def needs_views(self, logits: NDArray[Any], columns: Columns) -> NDArray[np.bool_]:
        """From the first view: whether the others count for a NumPy row's score or its label."""
        assert self.screen is not None
        early = _of_many(self._early_score, logits)
        scores = {**scores_of(columns, logits), SCORES: early}
        with np.errstate(all="ignore"):
            is_flagged = self.verdict(self.combined(scores, logits[:, 0].argmax(axis=1)))[1]
        return is_flagged | (early > self.screen.limit)

    def likeliest(
        self, logits: NDArray[Any], columns: Columns, is_suspect: NDArray[np.bool_]
    ) -> NDArray[np.int64]:
        """`recovered` for the suspect NumPy rows, and the model's own label for the others."""
        labels, suspect = logits[:, 0].argmax(axis=1), np.flatnonzero(is_suspect)
        size = max(1, _BLOCK_VALUES // (self.passes * self.classes))
        for rows in (suspect[start : start + size] for start in range(0, len(suspect), size)):
            labels[rows] = self.recovered(logits[rows], {k: v[rows] for k, v in columns.items()})
        return labels

    def converted(self, convert: Callable[[Any], Array]) -> Self:
        """The same with each of its arrays passed through `convert`, as to make tensors."""

        def each(part: Any) -> Any:
            arrays = {k: convert(v) for k, v in vars(part).items() if getattr(v, "shape", ())}
            return replace(part, **arrays)

        def whole(owner: Any) -> Any:
            return replace(
                each(owner), **{k: each(v) for k, v in vars(owner).items() if k in FITTED}
            )

        return replace(whole(self), screen=self.screen and whole(self.screen))

    def _voters(self, logits: Array, columns: Columns) -> Array:
        xp, logits = array_namespace(logits), logits[:, : self.passes]
        if COPY not in self.gates:
            return logits
        return xp.concat([logits, xp.astype(columns[COPY][:, None], logits.dtype)], axis=1)

    def _applied(self, fitted: Any, logits: Array) -> Array:
        xp = array_namespace(logits)
        return fitted.rule(xp.astype(fitted.features(logits), self.calibration.dtype))

    def _early_score(self, logits: Array) -> Array:
        return self._applied(self.screen, logits[:, :PASSES])

    def _own_score(self, logits: Array) -> Array:
        xp = array_namespace(logits)
        if screen := self.screen:
            score = self._early_score(logits)
            if not (isinstance(score, np.ndarray) and (score <= screen.limit).all()):
                score = screen.blend(score, self._applied(self, logits))
        else:
            score = self._applied(self, logits)
        is_sane = xp.all(
            xp.reshape(xp.abs(logits) < _LARGEST_LOGIT, (-1, self.passes * self.classes)), axis=1
        )
        return xp.where(is_sane & (xp.abs(score) < xp.inf), score, xp.full_like(score, xp.nan))


def _of_many(score: Callable[[Array], Array], logits: NDArray[Any]) -> NDArray[np.float64]:
    def thread(start: int) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            return in_blocks(score, logits[start : start + _ROWS_PER_THREAD])

    return np.concatenate(in_parallel(thread, range(0, max(len(logits), 1), _ROWS_PER_THREAD)))
