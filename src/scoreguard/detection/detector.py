"""A fitted, calibrated detector that works on class scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from scoreguard.detection import layout, storage
from scoreguard.detection.attack_scores import AttackScores
from scoreguard.detection.calibration import raised_for, require_enough
from scoreguard.detection.evening import class_shifts
from scoreguard.detection.gates import COPY, SCORES, TEXTURE, Columns, joined
from scoreguard.detection.likeness import Likeness
from scoreguard.detection.methods import METHODS, Method, method_for
from scoreguard.detection.recovery import Recovery, fit_recovery
from scoreguard.detection.scorer import Scorer
from scoreguard.detection.screening import PASSES, fit_screen
from scoreguard.detection.splits import split_table
from scoreguard.detection.svm import SVM, Tuning
from scoreguard.detection.validation import validated_gates
from scoreguard.detection.verdicts import ERROR, Verdicts
from scoreguard.errors import DetectorFileError, describe
from scoreguard.files import PathLike, refuse_existing
from scoreguard.scores.kinds import Array, as_output
from scoreguard.scores.matching import Expectation
from scoreguard.scores.pairing import combine
from scoreguard.scores.protection import Protect, contested, protecting
from scoreguard.scores.sides import with_rare_classes
from scoreguard.scores.table import CALIBRATION, FIT, OWN_HARMLESS, ScoreTable
from scoreguard.scores.user_tables import UserTable, open_scores
from scoreguard.terminal import notify

_MOST_ROWS = 20_000
_FIRST_READING_WEIGHT = 4
"""A file's other readings together may add a quarter to its chance of a false alarm."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Detector(Scorer):
    """Judges a classifier's scores, with no model and no torch. `fit` and `load` make one.

    >>> detector = scoreguard.Detector.fit(clean_scores, attacked_scores)
    >>> detector
    Detector('views', fpr=0.05, classes=10, views=0)
    """

    method: str
    flawed: Mapping[str, Array] = field(default_factory=dict)
    """As `calibration`, for the same images read with each flaw, such as sideways."""
    harmless: Array = field(default_factory=lambda: np.zeros(0))
    """The same for the user's odd but honest images, for which `calibration` is raised."""
    attacked: AttackScores = field(default_factory=AttackScores)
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
        protect: Protect = None,
    ) -> Detector:
        """Fit on scores shaped (images, classes) or (images, 1 + views, classes), or their files.

        A quarter of the clean rows are held back for calibration. Adversarial rows are taken to
        follow the order of the clean ones. `C` and `gamma` are searched for unless both are given.

        >>> scoreguard.Detector.fit(clean_scores, attacked_scores, "paper", fpr=0.1).fpr
        0.1
        """
        tuning = Tuning(seed, C, gamma)
        table = split_table(combine(clean_scores, adversarial_scores), fpr, seed, test=False)
        table = protecting(table, protect)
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
        fitting, tuning = contested(table[table.part == FIT]), replace(tuning, fpr=fpr)
        features, rule = method.train(fitting, tuning)
        gates = {}
        if networks and method.takes_gates:
            found = replace(tuning, C=getattr(rule, "C", None), gamma=getattr(rule, "gamma", None))
            gates = validated_gates(fitting, method, found, networks)
        _, passes, classes = table.logits.shape
        # An attack that is made to survive the first view is left to the texture gate.
        share, screen = tuning.passes_on or (0 if TEXTURE in gates else 1), None
        if share < 1 and passes > PASSES and isinstance(rule, SVM):
            screen = fit_screen(fitting, method, rule, gates, tuning)
        detector = Detector(
            method=method.name,
            fpr=fpr,
            classes=classes,
            passes=passes,
            features=features,
            rule=rule,
            shifts=np.zeros(classes),
            calibration=np.full(1, -np.inf),
            provenance=structs.replace(
                table.provenance,
                outputs=table.provenance.outputs or classes,
                gates={k: v for k, v in table.provenance.gates.items() if k in gates},
            ),
            recovery=Recovery.plain(passes),
            gates=gates,
            screen=screen,
        )
        # Beside a copy, an attacker who knows the detector would aim at the most lenient class.
        if method.takes_gates and COPY not in gates and not tuning.for_accuracy:
            detector = detector._evened(fitting[fitting.is_clean])
        held = table[table.part == CALIBRATION]
        clean, odd = held[held.is_clean], held[held.attack == OWN_HARMLESS]
        harmless = np.sort(detector.suspicion(odd.logits, odd.gates))
        detector = replace(detector, harmless=harmless[~np.isnan(harmless)])
        detector = detector.calibrated_on(clean.logits, clean.gates, fpr)
        detector = replace(detector, attacked=AttackScores.of(table, detector))
        return detector._recovering(fitting, tuning.seed)

    def _evened(self, clean: ScoreTable) -> Detector:
        clean = clean[:: len(clean) // _MOST_ROWS + 1]
        judged = np.isfinite(scores := self.suspicion(clean.logits, clean.gates))
        shifts = class_shifts(scores[judged], clean.predicted[judged], self.classes)
        return replace(self, shifts=shifts)

    def _recovering(self, table: ScoreTable, seed: int) -> Detector:
        """The same, having learned the true classes of the labelled rows that it flags."""
        if self.passes == 1 and COPY not in self.gates:
            return self
        table = table[table.success & table.is_finite & (table.label >= 0)]
        table = table[:: len(table) // _MOST_ROWS + 1]
        scores = self.suspicion(table.logits, table.gates)
        is_judged = np.isfinite(scores)
        flagged, right = (
            table[rows & is_judged]
            for rows in (self.verdict(scores)[1], table.is_clean & (table.predicted == table.label))
        )
        voters, clean = (self._voters(each.logits, each.gates) for each in (flagged, right))
        return replace(self, recovery=fit_recovery(voters, flagged.label, clean, self.passes, seed))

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
        alone = replace(
            self,
            shifts=0 * self.shifts,
            calibration=self.gates[SCORES].calibration,
            provenance=provenance,
            gates={},
            flawed={},
            harmless=self.harmless[:0],
            attacked=self.attacked.on_scores_alone(),
        )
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
        storage.write(path, *layout.laid_out(vars(self)), private=COPY in self.gates)

    @staticmethod
    def load(path: PathLike) -> Detector:
        header, arrays = storage.read(path)
        if header.method not in METHODS:
            raise DetectorFileError(
                f"{path} uses the method {header.method!r}; import its class, or upgrade scoreguard"
            )
        try:
            detector = Detector(**layout.gathered(header, arrays))
            logits = np.zeros((1, header.passes, header.classes))
            columns = dict.fromkeys(detector.gates, np.zeros(1)) | {COPY: logits[:, 0]}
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

    def judge(
        self,
        logits: NDArray[Any],
        columns: Columns,
        errors: Mapping[int, str] | None = None,
        earned: Mapping[int, tuple[float, str]] | None = None,
    ) -> Verdicts:
        """Verdicts on logits. `errors` holds the causes for rows that are NaN, where known.
        `earned` holds the suspicion that rows have from another reading, and its word."""
        scores, label = self.gate_scores(logits, columns), logits[:, 0].argmax(axis=1)
        score = self.combined(scores, label)
        is_suspect = self.verdict(score)[1]
        reason = np.array(list(self.gates) or [SCORES], object)[self.loudest(scores)]
        for row, (other, word) in (earned or {}).items():
            score[row] = np.maximum(score[row], other)
            reason[row] = reason[row] if is_suspect[row] else word
        (p_value, flagged), failed = self.verdict(score), np.isnan(score)
        error = np.full(len(score), None, dtype=object)
        for row in np.flatnonzero(failed).tolist():
            error[row] = (errors or {}).get(row, "the scores hold NaN, infinity or an empty cell")
        # Where only another reading is suspect, this one's label is the best guess.
        recovered = self.likeliest(logits, columns, is_suspect & ~failed)
        label[failed], recovered[failed], reason[failed], reason[~flagged] = -1, -1, ERROR, None
        outputs = as_output(logits[:, 0], self.outputs)
        return Verdicts(flagged, p_value, score, label, error, outputs, recovered, reason)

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
        scores, labels = self.gate_scores(logits, columns), logits[:, 0].argmax(axis=1)
        judged = np.isfinite(joint := joined(self.gates, scores) - self.shifts[labels])
        is_exempt = labels[judged] == self.provenance.exempt

        def ranked(values: NDArray[Any]) -> NDArray[np.float64]:
            values = values[judged]
            return np.sort(np.where(is_exempt, values.min(initial=np.inf), values))

        gates = {k: replace(v, calibration=ranked(scores[k])) for k, v in self.gates.items()}
        renewed = replace(self, calibration=raised_for(self.harmless, ranked(joint)), gates=gates)
        return renewed.with_fpr(self.fpr if fpr is None else fpr)

    def with_fpr(self, fpr: float | None) -> Detector:
        if fpr is None:
            return self
        require_enough(len(self.calibration), fpr)
        return replace(self, fpr=fpr)
