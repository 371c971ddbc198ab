"""What a check returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from scoreguard.records import Scalars


@dataclass(frozen=True)
class Verdict:
    """One entry of `Verdicts`, in plain Python values."""

    flagged: bool
    p_value: float
    score: float
    label: int
    error: str | None
    logits: NDArray[np.floating[Any]]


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

    def __len__(self) -> int:
        return len(self.flagged)

    def __iter__(self) -> Iterator[Verdict]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int) -> Verdict: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> Verdicts: ...
    def __getitem__(self, rows: Any) -> Verdict | Verdicts:
        if isinstance(rows, int | np.integer):
            *plain, logits = vars(self).values()
            return Verdict(*(values.item(int(rows)) for values in plain), logits[rows])  # type: ignore[call-arg]
        return Verdicts(**{name: values[rows] for name, values in vars(self).items()})

    @staticmethod
    def join(parts: Sequence[Verdicts]) -> Verdicts:
        return Verdicts(
            *map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True))
        )

    def records(self) -> list[Scalars]:
        """Plain values for JSON or CSV, with None for what an error left unknown.

        >>> list(guard.check(images[:1]).records()[0])
        ['label', 'score', 'p_value', 'flagged', 'error']
        """
        columns = self.label, self.score, self.p_value, self.flagged, self.error
        return [
            {
                "label": None if error else label,
                "score": None if error else score,
                "p_value": None if error else p_value,
                "flagged": flagged,
                "error": error,
            }
            for label, score, p_value, flagged, error in zip(
                *(c.tolist() for c in columns), strict=True
            )
        ]
