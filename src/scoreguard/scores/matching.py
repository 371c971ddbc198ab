"""A user's scores as the logits that a detector reads, if they are of the kind that it knows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.errors import InputError
from scoreguard.scores import kinds
from scoreguard.scores.kinds import LOG_PROBABILITIES, LOGITS, LOOKS, PROBABILITIES
from scoreguard.scores.pairing import in_class_order
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.table import CLEAN, FIT, ScoreTable
from scoreguard.scores.user_tables import UserTable
from scoreguard.terminal import notify


@dataclass(frozen=True)
class Expectation:
    provenance: Provenance
    passes: int
    classes: int
    sees_offset: bool

    def logits(self, given: UserTable | ScoreTable) -> tuple[NDArray[Any], dict[int, str]]:
        """The logits, and why each row that is of another kind became NaN."""
        if isinstance(given, ScoreTable):
            views, wanted = given.provenance.views, self.provenance.views
            if views[: len(wanted)] != wanted:
                raise InputError(
                    f"the table holds the views {views}, and the detector needs {wanted}"
                )
            self._require_shape(given.logits, self.classes)
            return given.logits, {}
        self._require_shape(given.outputs, self.provenance.outputs or self.classes)
        outputs, kind = (
            in_class_order(given, self.provenance.class_names).outputs,
            self.provenance.output,
        )
        errors = self._rows_of_another_kind(outputs[:, 0])
        usable = np.isfinite(outputs) | ((outputs == -np.inf) & (kind == LOG_PROBABILITIES))
        usable = usable.all(axis=(1, 2), keepdims=True)
        usable[list(errors)] = False
        outputs = outputs if usable.all() else np.where(usable, outputs, np.nan)
        return kinds.to_logits(outputs, kind), errors

    def calibrating(self, given: UserTable | ScoreTable, logits: NDArray[Any]) -> NDArray[np.bool_]:
        """The rows that may calibrate a detector. The others are counted aloud."""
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
        return kept

    def _rows_of_another_kind(self, rows: NDArray[Any]) -> dict[int, str]:
        """Scores of another kind can all pass as clean, so a table of them is refused."""
        expected, looks = self.provenance.output, kinds.looks_of(rows)
        shares, known = kinds.shares_of(looks), {expected, *self.provenance.looks}
        if not self.sees_offset and expected in (LOGITS, LOG_PROBABILITIES):
            known |= {LOGITS, LOG_PROBABILITIES}
        if rows.shape[1] == 1 and expected == LOGITS:  # A few single logits may well lie in [0, 1].
            known = {LOGITS} if len(rows) >= 20 and shares[PROBABILITIES] > 0.9 else set(LOOKS)
        foreign = {name: share for name, share in shares.items() if name not in known}
        fitted = f"and the detector was fitted on {expected}"
        if sum(foreign.values()) > 0.5:
            raise InputError(
                f"these scores look like {max(foreign, key=foreign.__getitem__)}, {fitted}"
            )
        is_foreign = np.isin(looks, [LOOKS.index(name) for name in foreign])
        if expected == LOGITS and rows.shape[1] < 5 and sum(foreign.values()) < 0.02:
            is_foreign &= ~rows.any(axis=1)  # So few logits add up to one now and then.
        odd = np.flatnonzero(is_foreign).tolist()
        return {row: f"its scores look like {LOOKS[looks[row]]}, {fitted}" for row in odd}

    def _require_shape(self, values: NDArray[Any], classes: int) -> None:
        _, passes, found = values.shape
        if found != classes:
            raise InputError(f"the scores have {found} classes, and the detector has {classes}")
        if passes < self.passes:
            raise InputError(
                f"the detector needs each image's scores under {self.passes - 1} views, and these "
                f"have {passes - 1}; check the images with the model, or fit with --views 0"
            )
