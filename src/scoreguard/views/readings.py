"""Checking a file under every common reading, at the cost of one pass for those that look alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import SCORES
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import UnreadableImageError
from scoreguard.images.decode import Frame, Picture, Pixels
from scoreguard.images.image_set import ImageSet, Indices
from scoreguard.images.readings import Reading, few_readings, honest_flaws, readings
from scoreguard.models.context import neutral
from scoreguard.models.runner import Runner
from scoreguard.views.observer import Observed, Observer, fill

Notes = Sequence[Callable[[Pixels], object]]
"""For each picture, a function that is shown its readings."""
_SAME_PICTURE = 0.04
"""Resizing another way moves a 4 x 4 thumbnail by less than this, and turning it by more."""
_SURER = 1.2


@dataclass(frozen=True)
class _Glance:
    """What one pass shows of a reading."""

    thumbnail: Pixels
    label: int
    lead: float

    @staticmethod
    def of(pixels: Pixels, logits: NDArray[np.float32]) -> _Glance:
        second, first = np.partition(logits, -2)[-2:]
        thumbnail = F.adaptive_avg_pool2d(torch.tensor(pixels), 4).numpy()
        return _Glance(thumbnail, int(logits.argmax()), float(first - second))

    def vouches_for(self, other: _Glance) -> bool:
        """An equal label alone is not enough. A harmless frame may be chosen for its label, and
        a reading that dilutes a perturbation may keep the wrong label and still pass."""
        return (
            other.label == self.label
            and other.lead <= _SURER * self.lead
            and float(np.square(other.thumbnail - self.thumbnail).mean()) < _SAME_PICTURE**2
        )


@dataclass(frozen=True, eq=False)
class Checker:
    """A detector with the model, the views and the networks whose scores it reads."""

    detector: Detector
    runner: Runner = field(repr=False)
    observer: Observer = field(repr=False)

    @property
    def has_gradients(self) -> bool:
        parts = self.runner, *self.observer.networks.values()
        return all(getattr(part, "has_gradients", True) for part in parts)

    @neutral()
    def files(self, images: ImageSet, rows: Indices, notes: Notes = ()) -> Verdicts:
        """Judge some pictures, each under all of its readings."""
        return _FileCheck(self).run(images, rows, notes)

    @neutral()
    def pixels(self, pixels: Pixels) -> Verdicts:
        """Judge a batch that is already decoded to the model's shape."""
        return self.detector.judge(*self.seen(pixels))

    def seen(self, pixels: Pixels) -> Observed:
        """What the verdicts depend on. A view that cannot change one repeats the first view."""
        if not self.detector.screen:
            return self.observer.pixels(self.runner, pixels)
        views = self.observer.views
        logits, gates = replace(self.observer, views=views[:1]).pixels(self.runner, pixels)
        rows = self.detector.needs_views(logits, gates)
        logits = logits[:, np.minimum(range(self.detector.passes), 1)]
        if rows.any():
            later = Observer(views[1:]).pixels(self.runner, pixels[rows], logits[rows, 0])
            logits[rows, 2:] = later.logits[:, 1:]
        return Observed(logits, gates)

    def pictured(self, picture: Picture, reason: str | None) -> list[tuple[Pixels, int]]:
        """A file's first reading and, if others are the `reason`, the most suspect of those. The
        second comes with the model's label."""
        found = readings(picture, self.runner.frame)
        first = next(found).pixels, -1
        others = () if reason in (*self.detector.gates, SCORES) else found
        judged = ((r.pixels, self.pixels(r.pixels[None])[0]) for r in others if r.word == reason)
        worst = max(judged, key=lambda pair: pair[1].score, default=None)
        return [first, (worst[0], worst[1].label)] if worst else [first]

    def observed(self, images: ImageSet, rows: Indices, *, in_full: bool) -> Observed:
        """Of each picture's first reading: under every view, or as `seen`."""
        look = partial(self.observer.pixels, self.runner) if in_full else self.seen
        found, start = self.observer.blank(len(rows), self.runner.classes), 0
        for batch in images.batches(self.runner.frame, self.runner.batch_size, rows):
            places = slice(start, start := start + len(batch.pixels))
            fill(found, places, look(batch.pixels))
        return found

    def knowing_flaws(self, images: ImageSet, rows: Indices) -> Self:
        """The same, knowing how these clean images score under each flaw of a reading."""
        scores: dict[str, list[float]] = defaultdict(list)
        flawed = _flawed(images, rows, self.runner.frame)
        while batch := list(islice(flawed, self.runner.batch_size)):
            # Flaws that one array stands in for are scored once.
            distinct = {id(pixels): pixels for each in batch for pixels in each.values()}
            found = dict(
                zip(distinct, self.pixels(np.stack(list(distinct.values()))).score, strict=True)
            )
            for flaw in batch[0]:
                scores[flaw] += [found[id(each[flaw])] for each in batch]
        known = {flaw: np.sort(values) for flaw, values in scores.items()}
        return replace(self, detector=replace(self.detector, flawed=known))


class _FileCheck:
    """The verdicts on some rows of an image set. It holds one batch of readings at a time."""

    def __init__(self, checker: Checker) -> None:
        self._checker, self._detector, self._runner = checker, checker.detector, checker.runner
        self._errors: dict[int, str] = {}
        self._checked: dict[int, list[_Glance]] = {}
        self._others: dict[int, list[tuple[float, tuple[str, ...], str]]] = defaultdict(list)

    def run(self, images: ImageSet, rows: Indices, notes: Notes) -> Verdicts:
        runner = self._runner
        logits, gates = observed = self._checker.observer.blank(len(rows), runner.classes)
        found, firsts = self._read(images, rows), dict[int, Pixels]()
        while batch := list(islice(found, runner.batch_size)):
            for place, _, reading in batch if notes else ():
                notes[place](reading.pixels)
            new = {place: reading.pixels for place, number, reading in batch if number == 0}
            if new:
                pixels = np.stack(list(new.values()))
                fill(observed, list(new), self._checker.seen(pixels))
            # One file's readings may run on into the next batch.
            firsts = dict(list(firsts.items())[-1:]) | new
            others = [(place, reading) for place, number, reading in batch if number]
            for place in {place for place, _ in others} - self._checked.keys():
                self._checked[place] = [_Glance.of(firsts[place], logits[place, 0])]
            if others:
                self._check_others(others)
        logits[list(self._errors)] = np.nan
        return self._detector.judge(logits, gates, self._errors, self._earned())

    def _read(self, images: ImageSet, rows: Indices) -> Iterator[tuple[int, int, Reading]]:
        decode = partial(few_readings, frame=self._runner.frame)
        for place, (found, _) in enumerate(images.each(decode, rows, self._runner.batch_size)):
            try:
                if isinstance(found, UnreadableImageError):
                    raise found
                for number, reading in enumerate(found):
                    if not np.isfinite(reading.pixels).all():
                        raise UnreadableImageError("the image holds NaN or infinity")
                    yield place, number, reading
            except UnreadableImageError as error:
                self._errors[place] = str(error)

    def _check_others(self, others: list[tuple[int, Reading]]) -> None:
        pixels = np.stack([reading.pixels for _, reading in others])
        unlike = []
        for row, logits in enumerate(Observer().pixels(self._runner, pixels).logits[:, 0]):
            glance, checked = _Glance.of(pixels[row], logits), self._checked[others[row][0]]
            if not any(earlier.vouches_for(glance) for earlier in checked):
                checked.append(glance)
                unlike.append(row)
        scores = self._detector.suspicion(*self._checker.seen(pixels[unlike]))
        for row, score in zip(unlike, scores.tolist(), strict=True):
            place, reading = others[row]
            self._others[place].append((score, reading.flaws, reading.word))

    def _earned(self) -> dict[int, tuple[float, str]]:
        earned = {}
        for place, others in self._others.items():
            worth = [self._detector.as_first_reading(*each[:2], len(others)) for each in others]
            earned[place] = worth[worst := int(np.argmax(worth))], others[worst][2]
        return earned


def _flawed(images: ImageSet, rows: Indices, frame: Frame) -> Iterator[dict[str, Pixels]]:
    rng = np.random.default_rng(0)
    for found, _ in images.each(partial(few_readings, frame=frame), rows):
        # Of a damaged file, only the first reading may have been decoded before.
        if not isinstance(found, UnreadableImageError):
            yield honest_flaws(found, rng)
