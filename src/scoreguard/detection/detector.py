"""A fitted, calibrated detector that works on class scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from msgspec import structs
from numpy.typing import NDArray

from scoreguard.detection import storage
from scoreguard.detection.calibration import is_flagged, p_values, require_enough
from scoreguard.detection.methods import METHODS, Method, method_for
from scoreguard.detection.methods.base import Fitted
from scoreguard.detection.search import in_parallel
from scoreguard.detection.splits import split_table
from scoreguard.detection.svm import Tuning
from scoreguard.detection.training import in_blocks
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import DetectorFileError, describe
from scoreguard.files import PathLike, refuse_existing
from scoreguard.scores.kinds import Array, as_output
from scoreguard.scores.matching import Expectation
from scoreguard.scores.pairing import combine
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.sides import with_rare_classes
from scoreguard.scores.table import CALIBRATION, FIT, ScoreTable
from scoreguard.scores.user_tables import open_scores

_LARGEST_LOGIT = 1e15
"""Beyond this, squared distances lose every digit and could come out as anything."""
_ROWS_PER_THREAD = 8192
_FIRST_READING_WEIGHT = 4
"""A file's other readings together may add a quarter to its chance of a false alarm."""


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """Judges a classifier's scores, with no model and no torch. `fit` and `load` make one.

    >>> detector = scoreguard.Detector.fit(clean_scores, attacked_scores)
    >>> detector
    Detector('views', fpr=0.05, classes=10, views=0)
    """

    method: str
    fpr: float
    classes: int
    passes: int
    """Rows of scores that it reads for each image: one, and one more for each view."""
    features: Fitted
    rule: Fitted
    calibration: Array
    """The sorted suspicion of clean images that fitting never saw."""
    provenance: Provenance
    flawed: Mapping[str, Array] = field(default_factory=dict)
    """As `calibration`, for the same images read with each flaw, such as sideways."""

    def __repr__(self) -> str:
        views = self.passes - 1
        return f"Detector({self.method!r}, fpr={self.fpr}, classes={self.classes}, {views=})"

    @staticmethod
    def fit(
        clean_scores: Any,
        adversarial_scores: Any,
        method: str | Method = "views",
        fpr: float = 0.05,
        seed: int = 0,
        *,
        C: float | None = None,
        gamma: float | None = None,
    ) -> "Detector":
        """Fit on scores shaped (images, classes) or (images, 1 + views, classes), or their files.

        A quarter of the clean rows are held back for calibration. Adversarial rows are taken to
        follow the order of the clean ones. `C` and `gamma` are searched for unless both are given.

        >>> scoreguard.Detector.fit(clean_scores, attacked_scores, "paper", fpr=0.1).fpr
        0.1
        """
        tuning = Tuning(seed, C, gamma)
        table = split_table(combine(clean_scores, adversarial_scores), fpr, seed, test=False)
        return Detector.from_table(table, method, fpr, tuning)

    @staticmethod
    def from_table(
        table: ScoreTable, method: str | Method, fpr: float, tuning: Tuning
    ) -> "Detector":
        """Fit on the table's fitting part, and calibrate on its calibration part."""
        method, table = method_for(method), with_rare_classes(table)
        table = table if method.views else table.with_views([])
        features, rule = method.train(table[table.part == FIT], tuning)
        _, passes, classes = table.logits.shape
        provenance = structs.replace(table.provenance, outputs=table.provenance.outputs or classes)
        fitted = Detector(
            method.name, fpr, classes, passes, features, rule, np.zeros(0), provenance
        )
        return fitted.calibrated_on(table.logits[(table.part == CALIBRATION) & table.is_clean], fpr)

    def check(self, scores: Any, fpr: float | None = None) -> Verdicts:
        """Judge the model's scores, or a file of them. `fpr` overrides the detector's own.

        >>> bool(detector.check(attacked_scores).flagged.mean() > 0.9)
        True
        """
        logits, errors = self.expectation.logits(open_scores(scores, self.outputs))
        return self.with_fpr(fpr).judge(logits, errors)

    def calibrate(self, clean_scores: Any, fpr: float | None = None) -> "Detector":
        """The same detector, with its threshold set on fresh scores. Only clean rows are used.

        >>> detector.calibrate(clean_scores, fpr=0.01).fpr
        0.01
        """
        given = open_scores(clean_scores, labelled=True)
        return self.calibrated_on(self.expectation.clean_logits(given), fpr)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the detector atomically. A file is replaced only with `overwrite`.

        >>> detector.save("scores.safetensors")
        """
        refuse_existing(path, overwrite=overwrite)
        header = storage.Header(self.method, self.fpr, self.classes, self.passes, self.provenance)
        parts = {"features": vars(self.features), "rule": vars(self.rule), "flawed": self.flawed}
        arrays = {f"{name}.{k}": v for name, part in parts.items() for k, v in part.items()}
        storage.write(path, header, {**arrays, "calibration": self.calibration})

    @staticmethod
    def load(path: PathLike) -> "Detector":
        header, arrays = storage.read(path)
        if header.method not in METHODS:
            raise DetectorFileError(
                f"{path} uses the method {header.method!r}; import its class, or upgrade scoreguard"
            )

        def part(prefix: str) -> Mapping[str, Array]:
            named = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
            return {
                name: values if values.ndim else float(values) for name, values in named.items()
            }

        try:
            method = METHODS[header.method]
            fitted = method.features(**part("features.")), method.rule(**part("rule."))
            facts = header.method, header.fpr, header.classes, header.passes
            detector = Detector(
                *facts, *fitted, arrays["calibration"], header.info, part("flawed.")
            )
            detector.with_fpr(header.fpr).judge(np.zeros((1, header.passes, header.classes)))
        except (KeyError, TypeError, ValueError, IndexError, MemoryError) as error:
            raise DetectorFileError(
                f"{path} is not a usable detector ({describe(error)})"
            ) from error
        return detector

    @property
    def outputs(self) -> int:
        return self.provenance.outputs or self.classes

    @property
    def expectation(self) -> Expectation:
        return Expectation(self.provenance, self.passes, self.classes, METHODS[self.method].is_raw)

    @property
    def threshold(self) -> float:
        """The largest suspicion that is not flagged."""
        return float(self.calibration[~self.verdict(self.calibration)[1]][-1])

    def score(self, logits: Array) -> Array:
        """The suspicion of logits shaped (N, passes, classes); NaN where they cannot be judged.

        This and `verdict` are the one rule for NumPy, PyTorch and ONNX.
        """
        xp = array_namespace(logits)
        score = self.rule(xp.astype(self.features(logits), self.calibration.dtype))
        is_sane = xp.all(
            xp.reshape(xp.abs(logits) < _LARGEST_LOGIT, (-1, self.passes * self.classes)), axis=1
        )
        return xp.where(is_sane & (xp.abs(score) < xp.inf), score, xp.full_like(score, xp.nan))

    def verdict(self, score: Array) -> tuple[Array, Array]:
        """Each score's p-value, and whether it is flagged."""
        p_value = p_values(score, self.calibration)
        return p_value, is_flagged(p_value, self.fpr)

    def suspicion(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        """`score` for any number of NumPy rows."""

        def thread(start: int) -> NDArray[np.float64]:
            with np.errstate(all="ignore"):
                return in_blocks(
                    self.score, logits[start : start + _ROWS_PER_THREAD, : self.passes]
                )

        return np.concatenate(in_parallel(thread, range(0, max(len(logits), 1), _ROWS_PER_THREAD)))

    def judge(
        self,
        logits: NDArray[Any],
        errors: Mapping[int, str] | None = None,
        at_least: NDArray[np.float64] | float = -np.inf,
    ) -> Verdicts:
        """Verdicts on logits. `errors` holds the reasons for rows that are NaN, where known.
        `at_least` is the suspicion that each row has earned by its file's other readings."""
        score = np.maximum(self.suspicion(logits), at_least)
        (p_value, flagged), failed = self.verdict(score), np.isnan(score)
        reasons = np.full(len(score), None, dtype=object)
        for row in np.flatnonzero(failed).tolist():
            reasons[row] = (errors or {}).get(row, "the scores hold NaN, infinity or an empty cell")
        label = np.where(failed, -1, logits[:, 0].argmax(axis=1))
        return Verdicts(
            flagged, p_value, score, label, reasons, as_output(logits[:, 0], self.outputs)
        )

    def as_first_reading(self, score: float, flaws: Sequence[str], readings: int) -> float:
        """What `score` is worth when it comes from one of a file's `readings` other readings.

        It is ranked among honest readings with the same flaws, and each of those that reaches it
        counts once for every chance that the file had. A score that none reaches stays as it is.
        """
        honest = [self.calibration, *(self.flawed[flaw] for flaw in flaws if flaw in self.flawed)]
        share = max(1 - np.searchsorted(scores, score) / len(scores) for scores in honest)
        if flaws and not self.flawed:  # Flaws make high scores about four times as common.
            share *= 4
        count = len(self.calibration)
        rank = min(round(_FIRST_READING_WEIGHT * readings * share * count), count)
        return float(self.calibration[count - rank]) if rank else score  # NaN sorts last.

    def calibrated_on(self, logits: NDArray[Any], fpr: float | None = None) -> "Detector":
        scores = self.suspicion(logits)
        renewed = replace(self, calibration=np.sort(scores[np.isfinite(scores)]))
        return renewed.with_fpr(self.fpr if fpr is None else fpr)

    def with_fpr(self, fpr: float | None) -> "Detector":
        if fpr is None:
            return self
        require_enough(len(self.calibration), fpr)
        return replace(self, fpr=fpr)

    def converted(self, convert: Callable[[Any], Array]) -> "Detector":
        """The detector with each of its arrays passed through `convert`, as to make tensors."""

        def each(part: Any) -> Any:
            arrays = {k: convert(v) for k, v in vars(part).items() if getattr(v, "shape", ())}
            return replace(part, **arrays)

        return replace(each(self), features=each(self.features), rule=each(self.rule))
