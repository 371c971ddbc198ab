"""The page of flagged images, for the person who must review them."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from scoreguard.detection.detector import Detector
from scoreguard.detection.verdicts import Verdict, Verdicts
from scoreguard.errors import UnreadableImageError
from scoreguard.files import PathLike, refuse_existing, refuse_inputs, require_writable
from scoreguard.images.decode import Picture, Pixels
from scoreguard.images.image_set import ImageSet
from scoreguard.report.gallery import thumbnail
from scoreguard.report.publishing import write_page

MOST_SHOWN = 1000
"""Of flagged images, and as many again of those that could not be judged."""
Stream = Iterator[tuple[list[str], Verdicts]]
Pictured = Callable[[Picture, str | None], list[tuple[Pixels, int]]]


@dataclass(frozen=True)
class Card:
    name: str
    verdict: Verdict
    pictures: list[tuple[str, int]]


class Review:
    """Keeps the most suspicious images that pass by, and writes the page if all went well.

    Without a `path` it does nothing.
    """

    def __init__(
        self, path: PathLike | None, detector: Detector, inputs: Iterable[Any], *, overwrite: bool
    ) -> None:
        self._path, self._detector, self._counts = path, detector, Counter[str]()
        self._flagged: list[tuple[float, int, Card]] = []
        self._failed: list[Card] = []
        if path is not None:
            refuse_inputs([path], inputs)
            refuse_existing(path, overwrite=overwrite)
            require_writable(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._path is not None and error is None:
            flagged = [card for *_, card in sorted(self._flagged, reverse=True)]
            values = {"flagged": flagged, "failed": self._failed, "counts": self._counts}
            write_page("review.html", self._path, detector=self._detector, **values)

    def of_scores(self, stream: Stream) -> Stream:
        for names, verdicts in stream:
            self._add(names, verdicts, None)
            yield names, verdicts

    def of_images(
        self, parts: Iterable[ImageSet], judging: Callable[[Any], Stream], pictured: Pictured
    ) -> Stream:
        for part in parts:
            if self._path is not None:
                refuse_inputs([self._path], [*part.files, *part.names()])
            for names, verdicts in judging([part]):
                self._add(
                    names, verdicts, lambda i, why, part=part: pictured(part.fetch(i)[0], why)
                )
                yield names, verdicts

    def _add(self, names: list[str], verdicts: Verdicts, pictured: Any) -> None:
        self._counts["checked"] += len(verdicts)
        for row in np.flatnonzero(verdicts.flagged).tolist() if self._path is not None else ():
            verdict = verdicts[row]
            self._counts["failed" if verdict.error else "flagged"] += 1
            rank = verdict.score, -self._counts["flagged"]
            if verdict.error:
                if len(self._failed) < MOST_SHOWN:
                    self._failed.append(Card(names[row], verdict, []))
            elif len(self._flagged) < MOST_SHOWN or rank > self._flagged[0][:2]:
                card = Card(names[row], verdict, _pictures(pictured, row, verdict.reason))
                is_full = len(self._flagged) == MOST_SHOWN
                (heapq.heapreplace if is_full else heapq.heappush)(self._flagged, (*rank, card))


def _pictures(pictured: Any, row: int, reason: str | None) -> list[tuple[str, int]]:
    try:
        found = pictured(row, reason) if pictured else ()
    except UnreadableImageError:  # The file has changed since it was judged.
        return []
    return [(thumbnail(pixels), label) for pixels, label in found]
