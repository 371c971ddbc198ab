"""What a check returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import NDArray

from scoreguard.records import Scalars

ERROR = "error"
_UNKNOWN = dict.fromkeys(("label", "score", "p_value", "recovered_label"))


@dataclass(frozen=True)
class Verdict:
    """One entry of `Verdicts`, in plain Python values."""

    flagged: bool
    p_value: float
    score: float
    label: int
    error: str | None
    logits: NDArray[np.floating[Any]]
    recovered_label: int
    reason: str | None


@dataclass(frozen=True)
class Verdicts:
    """One entry per image. One that could not be judged is flagged, and has an `error`.

    >>> verdicts = guard.check([images[0], b"no image"])
    >>> verdicts[0].error, verdicts[1].flagged, verdicts[1].error
    (None, True, 'empty, or not an image in a format that Pillow reads')
    """

    flagged: NDArray[np.bool_]
    p_value: NDArray[np.float64]
    """The share of clean images that look at least as suspicious; NaN after an error."""
    score: NDArray[np.float64]
    """Larger is more suspicious; NaN after an error."""
    label: NDArray[np.int64]
    """The classifier's prediction; -1 after an error."""
    error: NDArray[np.object_]
    """None, or why the image could not be judged."""
    logits: NDArray[np.floating[Any]]
    """The classifier's scores for the image itself, so that it need not run a second time."""
    recovered_label: NDArray[np.int64]
    """The best guess at the true class. It is `label` unless the image is flagged."""
    reason: NDArray[np.object_]
    """None unless it is flagged. Then a word for the gate or the reading that flagged it."""

    fields: ClassVar[tuple[str, ...]] = (
        "label",
        "score",
        "p_value",
        "flagged",
        "error",
        "recovered_label",
        "reason",
    )
    """Those of `records`."""
    single: ClassVar[type[Verdict]] = Verdict

    def __len__(self) -> int:
        return len(self.flagged)

    def __iter__(self) -> Iterator[Verdict]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int) -> Verdict: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> Self: ...
    def __getitem__(self, rows: Any) -> Verdict | Self:
        if isinstance(rows, int | np.integer):
            plain = {k: v.item(int(rows)) for k, v in vars(self).items() if v.ndim == 1}
            return self.single(**plain, logits=self.logits[rows])
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    @staticmethod
    def join[Kind: Verdicts](parts: Sequence[Kind]) -> Kind:
        return type(parts[0])(
            *map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True))
        )

    def records(self) -> list[Scalars]:
        """Plain values for JSON or CSV, with None for what an error left unknown.

        >>> list(guard.check(images[:1]).records()[0])
        ['label', 'score', 'p_value', 'flagged', 'error', 'recovered_label', 'reason']
        """
        columns = (vars(self)[name].tolist() for name in self.fields)
        records = [dict(zip(self.fields, row, strict=True)) for row in zip(*columns, strict=True)]
        return [record | _UNKNOWN if record["error"] else record for record in records]
