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
from scoreguard.detection.gates import COPY, SCORES, Columns, Gate, joined, scores_of
from scoreguard.detection.likeness import Likeness
from scoreguard.detection.methods import METHODS, Method, method_for
from scoreguard.detection.methods.base import Fitted
from scoreguard.detection.recovery import Recovery, fit_recovery
from scoreguard.detection.search import in_parallel
from scoreguard.detection.splits import split_table
from scoreguard.detection.svm import Tuning
from scoreguard.detection.training import in_blocks
from scoreguard.detection.validation import validated_gates
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import DetectorFileError, describe
from scoreguard.files import PathLike, refuse_existing
from scoreguard.scores.kinds import Array, as_output
from scoreguard.scores.matching import Expectation
from scoreguard.scores.pairing import combine
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.sides import with_rare_classes
from scoreguard.scores.table import CALIBRATION, FIT, ScoreTable
from scoreguard.scores.user_tables import UserTable, open_scores
from scoreguard.terminal import notify

_LARGEST_LOGIT = 1e15
"""Beyond this, squared distances lose every digit and could come out as anything."""
_ROWS_PER_THREAD, _MOST_RECOVERY_ROWS, _BLOCK_VALUES = 8192, 20_000, 2**18
_FITTED = ("features", "rule", "recovery")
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
    recovery: Recovery
    flawed: Mapping[str, Array] = field(default_factory=dict)
    """As `calibration`, for the same images read with each flaw, such as sideways."""
    gates: Mapping[str, Gate] = field(default_factory=dict)
    """The tests that its score joins. Empty where the class scores are the only one."""
    likeness: Likeness | None = None
    """Of the clean images, for a monitor. Unknown where there were only scores."""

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
    ) -> Detector:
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
        table: ScoreTable,
        method: str | Method,
        fpr: float,
        tuning: Tuning,
        networks: Mapping[str, Mapping[str, Array]] | None = None,
    ) -> Detector:
        """Fit on the table's fitting part, and calibrate on its calibration part.

        `networks` holds the weights behind the table's gate columns, which are otherwise unused.
        """
        method, table = method_for(method), with_rare_classes(table)
        table = table if method.views else table.with_views([])
        features, rule = method.train(fitting := table[table.part == FIT], tuning)
        gates = {}
        if networks and method.takes_gates:
            found = replace(tuning, C=getattr(rule, "C", None), gamma=getattr(rule, "gamma", None))
            gates = validated_gates(fitting, method, found, networks)
        _, passes, classes = table.logits.shape
        provenance = structs.replace(
            table.provenance,
            outputs=table.provenance.outputs or classes,
            gates={k: v for k, v in table.provenance.gates.items() if k in gates},
        )
        facts, recovery = (method.name, fpr, classes, passes), Recovery.plain(passes)
        fitted = Detector(*facts, features, rule, np.zeros(0), provenance, recovery, gates=gates)
        clean = table[(table.part == CALIBRATION) & table.is_clean]
        return fitted.calibrated_on(clean.logits, clean.gates, fpr)._recovering(
            fitting, tuning.seed
        )

    def _recovering(self, table: ScoreTable, seed: int) -> Detector:
        """The same, having learned the true classes of the labelled rows that it flags."""
        if self.passes == 1 and COPY not in self.gates:
            return self
        table = table[table.success & table.is_finite & (table.label >= 0)]
        table = table[:: len(table) // _MOST_RECOVERY_ROWS + 1]
        scores = self.suspicion(table.logits, table.gates)
        table = table[self.verdict(scores)[1] & np.isfinite(scores)]
        voters = self._voters(table.logits, table.gates)
        return replace(self, recovery=fit_recovery(voters, table.label, self.passes, seed))

    def check(self, scores: Any, fpr: float | None = None) -> Verdicts:
        """Judge the model's scores, or a file of them. `fpr` overrides the detector's own.

        >>> bool(detector.check(attacked_scores).flagged.mean() > 0.9)
        True
        """
        return self.with_fpr(fpr).check_table(open_scores(scores, self.outputs))

    def check_table(self, given: UserTable | ScoreTable) -> Verdicts:
        logits, errors = self.expectation.logits(given)
        detector, columns = self._for(given)
        return detector.judge(logits, columns, errors)

    def calibrate(self, clean_scores: Any, fpr: float | None = None) -> Detector:
        """The same detector, with its threshold set on fresh scores. Only clean rows are used.

        >>> detector.calibrate(clean_scores, fpr=0.01).fpr
        0.01
        """
        given = open_scores(clean_scores, labelled=True)
        logits, (detector, columns) = self.expectation.logits(given)[0], self._for(given)
        rows = self.expectation.calibrating(given, logits)
        return detector.calibrated_on(logits[rows], {k: v[rows] for k, v in columns.items()}, fpr)

    def on_scores_alone(self) -> Detector:
        """The detector less the gates that read pixels, with the same false-alarm rate."""
        if not self.gates:
            return self
        notify(
            "".join(
                f"The {name} gate needs the images, and is left out. " for name in self.networks
            )
            + "Class scores alone miss most attacks that are transferred from a similar model."
        )
        provenance = structs.replace(self.provenance, gates={})
        calibration = self.gates[SCORES].calibration
        alone = replace(self, calibration=calibration, provenance=provenance, flawed={}, gates={})
        return replace(alone, recovery=Recovery.plain(self.passes)) if COPY in self.gates else alone

    def _for(self, given: UserTable | ScoreTable) -> tuple[Detector, Columns]:
        """A table serves all gates only if the detector's own networks made its columns."""
        ours = self.provenance.gates.items()
        if isinstance(given, ScoreTable) and ours <= given.provenance.gates.items():
            return self, given.gates
        return self.on_scores_alone(), {}

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the detector atomically. A file is replaced only with `overwrite`.

        With a hardened copy, only its owner may read it.

        >>> detector.save("scores.safetensors")
        """
        refuse_existing(path, overwrite=overwrite)
        header = storage.Header(self.method, self.fpr, self.classes, self.passes, self.provenance)
        parts = {name: vars(vars(self)[name]) for name in _FITTED} | {"flawed": self.flawed}
        parts["likeness"] = vars(self.likeness) if self.likeness else {}
        for name, gate in self.gates.items():
            parts[f"gates.{name}"] = {k: v for k, v in vars(gate).items() if k != "network"}
            parts[storage.NETWORKS + name] = gate.network
        arrays = {f"{name}.{k}": v for name, part in parts.items() for k, v in part.items()}
        arrays["calibration"] = self.calibration
        storage.write(path, header, arrays, private=COPY in self.gates)

    @staticmethod
    def load(path: PathLike) -> Detector:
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
            features, rule = method.features(**part("features.")), method.rule(**part("rule."))
            facts = header.method, header.fpr, header.classes, header.passes
            gates = {
                name: Gate(**part(f"gates.{name}."), network=part(f"{storage.NETWORKS}{name}."))
                for name in ((SCORES, *header.info.gates) if header.info.gates else ())
            }
            stored = part("recovery.")
            recovery = Recovery(**stored) if stored else Recovery.plain(header.passes)
            detector = Detector(
                *facts, features, rule, arrays["calibration"], header.info, recovery
            )
            likeness = Likeness(**stored) if (stored := part("likeness.")) else None
            detector = replace(detector, flawed=part("flawed."), gates=gates, likeness=likeness)
            logits = np.zeros((1, header.passes, header.classes))
            columns = dict.fromkeys(gates, np.zeros(1)) | {COPY: logits[:, 0]}
            detector.with_fpr(header.fpr).judge(logits, columns)
            detector.recovered(logits, columns)
        except (KeyError, TypeError, ValueError, IndexError, MemoryError) as error:
            raise DetectorFileError(
                f"{path} is not a usable detector ({describe(error)})"
            ) from error
        return detector

    @property
    def outputs(self) -> int:
        return self.provenance.outputs or self.classes

    @property
    def networks(self) -> dict[str, Mapping[str, Array]]:
        return {name: self.gates[name].network for name in self.provenance.gates}

    @property
    def expectation(self) -> Expectation:
        return Expectation(self.provenance, self.passes, self.classes, METHODS[self.method].is_raw)

    @property
    def threshold(self) -> float:
        """The largest suspicion that is not flagged."""
        return float(self.calibration[~self.verdict(self.calibration)[1]][-1])

    def score(self, logits: Array, columns: Columns, labels: Array = None) -> Array:
        """The suspicion of logits shaped (N, passes, classes), and of what the gates that read
        pixels gave; NaN where it cannot be judged.

        This, `verdict` and `recovered` are the one rule for NumPy, PyTorch and ONNX. `labels`
        stand in for the model's own before the hardened copy.
        """
        scores = scores_of(columns, logits, labels)
        return joined(self.gates, {**scores, SCORES: self._own_score(logits)})

    def recovered(self, logits: Array, columns: Columns) -> Array:
        """The likeliest true class, given that the image is flagged."""
        return self.recovery(self._voters(logits, columns))

    def _voters(self, logits: Array, columns: Columns) -> Array:
        xp, logits = array_namespace(logits), logits[:, : self.passes]
        if COPY not in self.gates:
            return logits
        return xp.concat([logits, xp.astype(columns[COPY][:, None], logits.dtype)], axis=1)

    def _own_score(self, logits: Array) -> Array:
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

    def suspicion(self, logits: NDArray[Any], columns: Columns) -> NDArray[np.float64]:
        """`score` for any number of NumPy rows."""
        return joined(self.gates, self.gate_scores(logits, columns))

    def gate_scores(self, logits: NDArray[Any], columns: Columns) -> Columns:
        """One score of each row from each gate."""

        def thread(start: int) -> NDArray[np.float64]:
            with np.errstate(all="ignore"):
                return in_blocks(
                    self._own_score, logits[start : start + _ROWS_PER_THREAD, : self.passes]
                )

        starts = range(0, max(len(logits), 1), _ROWS_PER_THREAD)
        return {**scores_of(columns, logits), SCORES: np.concatenate(in_parallel(thread, starts))}

    def judge(
        self,
        logits: NDArray[Any],
        columns: Columns,
        errors: Mapping[int, str] | None = None,
        at_least: NDArray[np.float64] | float = -np.inf,
    ) -> Verdicts:
        """Verdicts on logits. `errors` holds the reasons for rows that are NaN, where known.
        `at_least` is the suspicion that each row has earned by its file's other readings."""
        score = np.maximum(own := self.suspicion(logits, columns), at_least)
        (p_value, flagged), failed = self.verdict(score), np.isnan(score)
        reasons = np.full(len(score), None, dtype=object)
        for row in np.flatnonzero(failed).tolist():
            reasons[row] = (errors or {}).get(row, "the scores hold NaN, infinity or an empty cell")
        label = np.where(failed, -1, logits[:, 0].argmax(axis=1))
        # Where only another reading is suspect, this one's label is the best guess.
        is_suspect = flagged & ~failed
        is_suspect[is_suspect] = self.verdict(own[is_suspect])[1]
        recovered = np.where(failed, -1, self.likeliest(logits, columns, is_suspect))
        outputs = as_output(logits[:, 0], self.outputs)
        return Verdicts(flagged, p_value, score, label, reasons, outputs, recovered)

    def likeliest(
        self, logits: NDArray[Any], columns: Columns, is_suspect: NDArray[np.bool_]
    ) -> NDArray[np.int64]:
        """`recovered` for the suspect NumPy rows, and the model's own label for the others."""
        labels, suspect = logits[:, 0].argmax(axis=1), np.flatnonzero(is_suspect)
        size = max(1, _BLOCK_VALUES // (self.passes * self.classes))
        for rows in (suspect[start : start + size] for start in range(0, len(suspect), size)):
            labels[rows] = self.recovered(logits[rows], {k: v[rows] for k, v in columns.items()})
        return labels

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

    def calibrated_on(
        self, logits: NDArray[Any], columns: Columns, fpr: float | None = None
    ) -> Detector:
        scores = self.gate_scores(logits, columns)
        judged = np.isfinite(joint := joined(self.gates, scores))
        gates = {
            name: replace(gate, calibration=np.sort(scores[name][judged]))
            for name, gate in self.gates.items()
        }
        renewed = replace(self, calibration=np.sort(joint[judged]), gates=gates)
        return renewed.with_fpr(self.fpr if fpr is None else fpr)

    def with_fpr(self, fpr: float | None) -> Detector:
        if fpr is None:
            return self
        require_enough(len(self.calibration), fpr)
        return replace(self, fpr=fpr)

    def converted(self, convert: Callable[[Any], Array]) -> Detector:
        """The detector with each of its arrays passed through `convert`, as to make tensors."""

        def each(part: Any) -> Any:
            arrays = {k: convert(v) for k, v in vars(part).items() if getattr(v, "shape", ())}
            return replace(part, **arrays)

        return replace(each(self), **{name: each(vars(self)[name]) for name in _FITTED})
