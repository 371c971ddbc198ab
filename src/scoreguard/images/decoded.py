"""The pixels of images that a job reads many times."""

import numpy as np
from numpy.typing import NDArray

from scoreguard.images.decode import Frame, Pixels
from scoreguard.images.image_set import Batch, ImageSet

MOST_BYTES = 2**28
_WHITE = np.float32(255)


class Decoded:
    """Holds 8-bit images up to `MOST_BYTES`, and decodes any other again."""

    def __init__(self, images: ImageSet, frame: Frame) -> None:
        self._images, self._frame = images, frame
        self._levels: dict[int, NDArray[np.uint8]] = {}

    def keep(self, batch: Batch) -> None:
        if len(self._levels) * batch.pixels[0].size < MOST_BYTES:
            levels = batch.levels
            whole = (levels / _WHITE == batch.pixels).all(axis=(1, 2, 3))
            self._levels.update(zip(batch.indices[whole].tolist(), levels[whole], strict=True))

    def __getitem__(self, rows: NDArray[np.int64]) -> Pixels:
        pixels = np.empty((len(rows), *self._frame.shape), np.float32)
        is_held = np.array([row in self._levels for row in rows.tolist()], bool)
        for place in np.flatnonzero(is_held):
            np.divide(self._levels[rows[place]], _WHITE, out=pixels[place])
        pixels[~is_held] = self._images.read(rows[~is_held], self._frame).pixels
        return pixels
