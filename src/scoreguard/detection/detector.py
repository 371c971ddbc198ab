"""A fitted, calibrated detector that works on class scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection import storage
from scoreguard.detection.calibration import is_flagged, p_values, require_enough
from scoreguard.detection.features import FEATURES_OF, METHODS, Features, in_blocks
from scoreguard.detection.labelled import as_table, combine, in_class_order
from scoreguard.detection.margin import Stump
from scoreguard.detection.scores import (
    LOG_PROBABILITIES,
    LOGITS,
    LOOKS,
    PROBABILITIES,
    Array,
    as_output,
    looks_of,
    shares_of,
    to_logits,
)
from scoreguard.detection.search import in_parallel
from scoreguard.detection.sides import with_rare_classes
from scoreguard.detection.splits import CALIBRATION, FIT
from scoreguard.detection.svm import SVM
from scoreguard.detection.table import CLEAN, ScoreTable
from scoreguard.detection.training import train
from scoreguard.detection.user_scores import UserScores, open_scores
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import DetectorFileError, InputError, describe
from scoreguard.files import PathLike, refuse_existing
from scoreguard.terminal import notify

LARGEST_LOGIT = 1e15
"""Beyond this, squared distances lose every digit and could come out as anything."""
_ROWS_PER_THREAD = 8192
_FIRST_READING_WEIGHT = 4
"""A file's other readings together may add a quarter to its chance of a false alarm."""


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    method: str
    fpr: float
    classes: int
    passes: int
    """Rows of scores that it reads for each image: one, and one more for each view."""
    features: Features
    rule: SVM | Stump
    calibration: Array
    """The sorted scores of clean images that fitting never saw."""
    info: dict[str, Any] = field(default_factory=dict)
    """What the scores came from. docs/formats.md lists the keys."""
    flawed: dict[str, Any] = field(default_factory=dict)
    """As `calibration`, for the same images read with each flaw, such as sideways."""

    def __repr__(self) -> str:
        views = self.passes - 1
        return f"Detector({self.method!r}, fpr={self.fpr}, classes={self.classes}, {views=})"

    @staticmethod
    def fit(
        clean_scores: Any,
        adversarial_scores: Any,
        method: str = "views",
        fpr: float = 0.05,
        seed: int = 0,
        *,
        C: float | None = None,
        gamma: float | None = None,
    ) -> "Detector":
        """Fit on scores shaped (images, classes) or (images, 1 + views, classes), or their files.

        A quarter of the clean rows are held back for calibration. Adversarial rows are taken to
        follow the order of the clean ones, as docs/scores.md describes. `C` and `gamma` are
        searched for unless both are given.
        """
        if (C is None) != (gamma is None):
            raise InputError("give both C and gamma, or neither")
        given = combine(clean_scores, adversarial_scores)
        table = as_table(given, fpr, seed, test=False)
        return Detector.from_table(table, method, fpr, seed, C=C, gamma=gamma)

    @staticmethod
    def from_table(
        table: ScoreTable,
        method: str,
        fpr: float,
        seed: int,
        C: float | None = None,
        gamma: float | None = None,
    ) -> "Detector":
        """Fit on the table's fitting part, and calibrate on its calibration part."""
        require_method(method)
        table = with_rare_classes(table)
        if method != "views":
            table = replace(table.with_views([]), info={**table.info, "views": []})
        features, rule = train(table[table.part == FIT], method, seed, C=C, gamma=gamma)
        _, passes, classes = table.logits.shape
        info = {"output": "logits", "outputs": classes, **table.info}
        fitted = Detector(method, fpr, classes, passes, features, rule, np.zeros(0), info)
        return fitted.calibrated_on(table.logits[(table.part == CALIBRATION) & table.is_clean], fpr)

    def check(self, scores: Any, fpr: float | None = None) -> Verdicts:
        """Judge the model's scores, or a file of them. `fpr` overrides the detector's own."""
        logits, errors = self.logits_of(open_scores(scores, self._outputs))
        return self.judge(logits, fpr, errors)

    def calibrate(self, clean_scores: Any, fpr: float | None = None) -> "Detector":
        """The same detector, with its threshold set on fresh clean scores.

        Rows that a table marks as attacked are left out, as are those that cannot be judged.
        """
        given = open_scores(clean_scores, labelled=True)
        logits, _ = self.logits_of(given)
        unfit = {"cannot be judged": ~np.isfinite(logits).all(axis=(1, 2))}
        if given.attack is not None:
            unfit["are not marked as clean"] = given.attack != CLEAN
        if isinstance(given, ScoreTable):
            unfit["a detector was fitted on"] = given.part == FIT
        kept = np.ones(len(logits), dtype=bool)
        for why, rows in unfit.items():
            if count := int((kept & rows).sum()):
                notify(f"Left out {count} rows that {why}.")
            kept &= ~rows
        return self.calibrated_on(logits[kept], fpr)

    def calibrated_on(self, logits: NDArray[Any], fpr: float | None = None) -> "Detector":
        scores = self.scores(logits)
        scores = np.sort(scores[np.isfinite(scores)])
        fpr = self.fpr if fpr is None else fpr
        require_enough(len(scores), fpr)
        return replace(self, calibration=scores, fpr=fpr)

    def with_fpr(self, fpr: float | None) -> "Detector":
        if fpr is None:
            return self
        require_enough(len(self.calibration), fpr)
        return replace(self, fpr=fpr)

    @property
    def threshold(self) -> float:
        """The largest score that is not flagged."""
        passing = ~is_flagged(p_values(self.calibration, self.calibration), self.fpr)
        return float(self.calibration[passing][-1])

    def as_first_reading(self, score: float, flaws: Sequence[str], readings: int) -> float:
        """What `score` is worth when it comes from one of a file's `readings` other readings.

        It is ranked among honest readings with the same flaws, and each of those that reaches it
        counts once for every chance that the file had. A score that none reaches stays as it is.
        """
        if np.isnan(score):
            return score
        honest = [self.calibration, *(self.flawed[flaw] for flaw in flaws if flaw in self.flawed)]
        share = max(1 - np.searchsorted(scores, score) / len(scores) for scores in honest)
        if flaws and not self.flawed:  # Flaws make high scores about four times as common.
            share *= 4
        count = len(self.calibration)
        rank = min(round(_FIRST_READING_WEIGHT * readings * share * count), count)
        return float(self.calibration[count - rank]) if rank else score

    def decide(self, logits: Array) -> Array:
        """The suspicion score of logits shaped (N, passes, classes), in any array library."""
        return self.rule(self.features(logits))

    def converted(self, convert: Callable[[Any], Array]) -> "Detector":
        """The detector with each of its arrays passed through `convert`, as to make tensors."""

        def each(part: Any) -> Any:
            arrays = {
                k: convert(v) for k, v in vars(part).items() if hasattr(v, "shape") and v.shape
            }
            return replace(part, **arrays)

        return replace(each(self), features=each(self.features), rule=each(self.rule))

    def scores(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        """`decide` for any number of NumPy rows; NaN where a row is not finite."""

        def block(rows: NDArray[np.float64]) -> NDArray[np.float64]:
            with np.errstate(all="ignore"):
                usable = (np.abs(rows) < LARGEST_LOGIT).all(axis=(1, 2))
                return np.where(usable, self.decide(rows), np.nan)

        logits = logits[:, : self.passes]
        parts = [
            logits[i : i + _ROWS_PER_THREAD]
            for i in range(0, max(len(logits), 1), _ROWS_PER_THREAD)
        ]
        return np.concatenate(in_parallel(lambda part: in_blocks(block, part), parts))

    def judge(
        self,
        logits: NDArray[Any],
        fpr: float | None = None,
        errors: Mapping[int, str] | None = None,
        at_least: NDArray[np.float64] | float = -np.inf,
    ) -> Verdicts:
        """Verdicts on logits. `errors` holds the reasons for rows that are NaN, where known.
        `at_least` is the score that each row has earned by its file's other readings."""
        fpr = self.with_fpr(fpr).fpr
        scores = np.maximum(self.scores(logits), at_least)
        failed = ~np.isfinite(scores)
        p_value = np.where(failed, np.nan, p_values(scores, self.calibration))
        reasons = np.full(len(scores), None, dtype=object)
        for row in np.flatnonzero(failed).tolist():
            reasons[row] = (errors or {}).get(row, "the scores hold NaN, infinity or an empty cell")
        label = np.where(failed, -1, logits[:, 0].argmax(axis=1))
        own = as_output(logits[:, 0], self._outputs)
        return Verdicts(is_flagged(p_value, fpr), p_value, scores, label, reasons, own)

    def logits_of(self, given: UserScores | ScoreTable) -> tuple[NDArray[Any], dict[int, str]]:
        """Scores from a user as logits, and why each row that is of another kind became NaN."""
        if isinstance(given, ScoreTable):
            views, wanted = given.info.get("views", []), self.info.get("views", [])
            if views[: len(wanted)] != wanted:
                raise InputError(
                    f"the table holds the views {views}, and the detector needs {wanted}"
                )
            self._require_shape(given.logits, self.classes)
            return given.logits, {}
        self._require_shape(given.scores, self._outputs)
        scores = in_class_order(given, self.info.get("class_names")).scores
        errors = self._rows_of_another_kind(scores[:, 0])
        kind = self.info["output"]
        usable = np.isfinite(scores) | ((scores == -np.inf) & (kind == LOG_PROBABILITIES))
        usable = usable.all(axis=(1, 2), keepdims=True)
        usable[list(errors)] = False
        return to_logits(scores if usable.all() else np.where(usable, scores, np.nan), kind), errors

    def _rows_of_another_kind(self, rows: NDArray[Any]) -> dict[int, str]:
        """Scores of another kind can all pass as clean, so a table of them is refused."""
        expected, looks = self.info["output"], looks_of(rows)
        shares = shares_of(looks)
        known = {expected, *self.info.get("looks", ())}
        if self.method != "paper" and expected in (LOGITS, LOG_PROBABILITIES):
            known |= {LOGITS, LOG_PROBABILITIES}  # They differ by an offset, which only it sees.
        if self._outputs == 1 and expected == LOGITS:  # A few single logits may well lie in [0, 1].
            known = {LOGITS} if len(rows) >= 20 and shares[PROBABILITIES] > 0.9 else set(LOOKS)
        foreign = {name: share for name, share in shares.items() if name not in known}
        fitted = f"and the detector was fitted on {expected}"
        if sum(foreign.values()) > 0.5:
            raise InputError(
                f"these scores look like {max(foreign, key=lambda k: foreign[k])}, {fitted}"
            )
        is_foreign = np.isin(looks, [LOOKS.index(name) for name in foreign])
        if expected == LOGITS and self._outputs < 5 and sum(foreign.values()) < 0.02:
            is_foreign &= ~rows.any(axis=1)  # So few logits add up to one now and then.
        return {
            row: f"its scores look like {LOOKS[looks[row]]}, {fitted}"
            for row in np.flatnonzero(is_foreign).tolist()
        }

    @property
    def _outputs(self) -> int:
        return int(self.info["outputs"])

    def _require_shape(self, scores: NDArray[Any], classes: int) -> None:
        if scores.shape[2] != classes:
            raise InputError(
                f"the scores have {scores.shape[2]} classes, and the detector has {classes}"
            )
        if scores.shape[1] < self.passes:
            raise InputError(
                f"the detector needs each image's scores under {self.passes - 1} views, and these "
                f"have {scores.shape[1] - 1}; check the images with the model, "
                "or fit with --views 0"
            )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the detector atomically. A file is replaced only with `overwrite`."""
        refuse_existing(path, overwrite=overwrite)
        header = {name: vars(self)[name] for name in ("method", "fpr", "classes", "passes", "info")}
        arrays = {
            f"{part}.{k}": v
            for part in ("features", "rule")
            for k, v in vars(vars(self)[part]).items()
        }
        arrays |= {f"flawed.{flaw}": scores for flaw, scores in self.flawed.items()}
        storage.write(path, header, {**arrays, "calibration": self.calibration})

    @staticmethod
    def load(path: PathLike) -> "Detector":
        header, arrays = storage.read(path)

        def part(prefix: str) -> dict[str, Any]:
            named = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
            return {
                name: values if values.ndim else float(values) for name, values in named.items()
            }

        try:
            rule: Any = Stump if header["method"] == "margin" else SVM
            features = FEATURES_OF[header["method"]](**part("features."))
            detector = Detector(
                **header,
                features=features,
                rule=rule(**part("rule.")),
                calibration=arrays["calibration"],
                flawed=part("flawed."),
            )
            detector.judge(np.zeros((1, detector.passes, detector.classes)), detector.fpr)
        except (KeyError, TypeError, ValueError, IndexError, MemoryError) as error:
            raise DetectorFileError(
                f"{path} is not a usable detector ({describe(error)})"
            ) from error
        return detector


def require_method(method: str) -> None:
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
