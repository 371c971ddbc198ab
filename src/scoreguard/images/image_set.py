"""A collection of pictures that is read a few at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scoreguard.errors import InputError, UnreadableImageError
from scoreguard.images.decode import Frame, Picture, Pixels, decode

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

    def digests(self) -> NDArray[np.uint64]:
        """Equal for images with equal 8-bit pixels, however they were stored."""
        levels = np.rint(np.nan_to_num(self.pixels, posinf=0, neginf=0) * 255).astype(np.uint8)
        hashes = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in levels)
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

    def read(self, indices: Indices, frame: Frame) -> Batch:
        pixels = np.full((len(indices), *frame.shape), np.nan, dtype=np.float32)
        labels: list[Label] = [None] * len(indices)
        errors: list[str | None] = [None] * len(indices)
        for row, index in enumerate(indices):
            try:
                picture, labels[row] = self.fetch(int(index))
                pixels[row] = decode(picture, frame)
            except UnreadableImageError as error:
                errors[row] = str(error)
        for row in np.flatnonzero(~np.isfinite(pixels).all(axis=(1, 2, 3))).tolist():
            errors[row] = errors[row] or "the image holds NaN or infinity"
        return Batch(np.asarray(indices, dtype=np.int64), pixels, labels, errors)

    def batches(self, frame: Frame, size: int, indices: Indices | None = None) -> Iterator[Batch]:
        chosen = range(self.count) if indices is None else indices
        for start in range(0, len(chosen), size):
            yield self.read(chosen[start : start + size], frame)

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
        for index in range(0, self.count, max(1, self.count // 32)):
            try:
                yield decode(self.fetch(index)[0]).shape
            except UnreadableImageError:
                continue
