"""A collection of pictures that is read a few at a time."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scoreguard.errors import InputError, UnreadableImageError
from scoreguard.images.ahead import THREADS, ahead
from scoreguard.images.decode import Frame, Picture, Pixels, decode, shape_of

Label = int | str | None
"""A class index, a class name, or nothing."""
Indices = Sequence[int] | NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """Decoded images. One that could not be read is all NaN, and has its reason in `errors`."""

    indices: NDArray[np.int64]
    pixels: Pixels
    labels: list[Label]
    errors: list[str | None]

    @cached_property
    def levels(self) -> NDArray[np.uint8]:
        return np.rint(np.nan_to_num(self.pixels, posinf=0, neginf=0) * 255).astype(np.uint8)

    def digests(self) -> NDArray[np.uint64]:
        """Equal for images with equal 8-bit pixels, however they were stored."""
        hashes = (hashlib.blake2b(each.tobytes(), digest_size=8).digest() for each in self.levels)
        return np.frombuffer(b"".join(hashes), "<u8")


@dataclass(frozen=True)
class ImageSet:
    count: int
    fetch: Callable[[int], tuple[Picture, Label]]
    name: Callable[[int], str] = str
    class_names: tuple[str, ...] | None = None
    """The data's own names, in the data's own order."""
    split: str | None = None
    """The split that was picked, such as "test", where the data has any."""
    files: Sequence[Path] = ()
    """What the images are read from, which no output may replace."""

    @staticmethod
    def join(parts: Sequence[ImageSet]) -> ImageSet:
        places = [(part, row) for part in parts for row in range(len(part))]
        return ImageSet(len(places), lambda row: places[row][0].fetch(places[row][1]))

    def __len__(self) -> int:
        return self.count

    def names(self) -> list[str]:
        return list(map(self.name, range(self.count)))

    def parts(self, size: int) -> Iterator[ImageSet]:
        return (self.subset(range(self.count)[i : i + size]) for i in range(0, self.count, size))

    def each[Result](
        self, work: Callable[[Picture], Result], indices: Indices, most: int = 2 * THREADS
    ) -> Iterator[tuple[Result | UnreadableImageError, Label]]:
        """`work` on these pictures, in order and on several cores, up to `most` ahead."""
        labels: deque[Label] = deque()

        def fetched(index: int) -> Picture | UnreadableImageError:
            try:
                picture, label = self.fetch(int(index))
            except UnreadableImageError as error:
                labels.append(None)
                return error
            labels.append(label)
            return picture

        results = ahead(work, map(fetched, indices), max(most, THREADS) * (len(indices) > 1))
        return ((result, labels.popleft()) for result in results)

    def read(self, indices: Indices, frame: Frame) -> Batch:
        return _batch(indices, frame, self.each(partial(decode, frame=frame), indices))

    def batches(self, frame: Frame, size: int, indices: Indices | None = None) -> Iterator[Batch]:
        """The next batch is decoded while one is in use."""
        chosen = range(self.count) if indices is None else indices
        decoded = self.each(partial(decode, frame=frame), chosen, size)
        for start in range(0, len(chosen), size):
            yield _batch(chosen[start : start + size], frame, decoded)

    def sample(self, limit: int | None, seed: int) -> ImageSet:
        """A random `limit` images in their stored order, since data is often sorted by class."""
        if limit is not None and limit < 1:
            raise InputError(f"limit must be at least 1, not {limit}")
        if limit is None or limit >= self.count:
            return self
        return self.subset(np.sort(np.random.default_rng(seed).choice(self.count, limit, False)))

    def subset(self, indices: Indices) -> ImageSet:
        return replace(
            self,
            count=len(indices),
            fetch=lambda row: self.fetch(int(indices[row])),
            name=lambda row: self.name(int(indices[row])),
        )

    def usual_shape(self) -> tuple[int, int, int]:
        """The most channels and the commonest size among a spread of the images."""
        shapes = list(islice(self._shapes(), 32))
        if not shapes:
            raise InputError(f"none of the images could be read, starting with {self.name(0)}")
        (height, width), _ = Counter(shape[1:] for shape in shapes).most_common(1)[0]
        return max(shape[0] for shape in shapes), height, width

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        spread = range(0, self.count, max(1, self.count // 32))
        for shape, _ in self.each(shape_of, spread):
            if not isinstance(shape, UnreadableImageError):
                yield shape


def _batch(
    indices: Indices, frame: Frame, decoded: Iterator[tuple[Pixels | UnreadableImageError, Label]]
) -> Batch:
    pixels = np.empty((len(indices), *frame.shape), dtype=np.float32)
    labels: list[Label] = [None] * len(indices)
    errors: list[str | None] = [None] * len(indices)
    for row, (found, labels[row]) in enumerate(islice(decoded, len(indices))):
        if isinstance(found, UnreadableImageError):
            pixels[row], errors[row] = np.nan, str(found)
        else:
            pixels[row] = found
    for row in np.flatnonzero(~np.isfinite(pixels).all(axis=(1, 2, 3))).tolist():
        errors[row] = errors[row] or "the image holds NaN or infinity"
    return Batch(np.asarray(indices, dtype=np.int64), pixels, labels, errors)
