"""The common ways in which a service turns one file into pixels. An attacker needs only one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scoreguard.errors import UnreadableImageError
from scoreguard.images.appearance import Appearance
from scoreguard.images.decode import (
    MAX_PIXELS,
    Frame,
    Picture,
    Pixels,
    framed,
    in_channels,
    opened,
    within_limits,
)

MAX_FRAMES = 500
SIDEWAYS, RAW_COLOUR, ALIASED = "sideways", "raw-colour", "aliased"
FRAME, RESIZED = "frame", "resized"
_FRAMES_DIFFER_IN_SIZE = ("TIFF", "MPO", "HEIF", "DCX")
_STRIP_PIXELS = 2**20
_JITTER = 0.35
_FEW = 16
"""The most readings that one frame has."""


@dataclass(frozen=True)
class Reading:
    pixels: Pixels
    flaws: tuple[str, ...] = ()
    """What makes this reading look odd even when the file is honest."""
    is_later_frame: bool = False

    @property
    def word(self) -> str:
        """What tells it from the file's first reading."""
        return FRAME if self.is_later_frame else (*self.flaws, RESIZED)[0]


def readings(picture: Picture, frame: Frame) -> Iterator[Reading]:
    """Every distinct reading, one at a time. The first is that of `decode`."""
    if isinstance(picture, np.ndarray) and picture.shape == frame.shape:
        yield Reading(picture)
        return
    with opened(picture) as image:
        found = (
            replace(reading, is_later_frame=number > 0)
            for number, each in enumerate(_frames(image))
            for reading in _of_frame(each, frame)
        )
        first = next(found)
        yield first
        known: set[int] = set()
        for reading in found:
            known = known or {hash(first.pixels.tobytes())}
            key = hash(reading.pixels.tobytes())
            # One flat colour, as in a blank frame, holds no image that could have been perturbed.
            if key not in known and np.ptp(reading.pixels, axis=(1, 2)).any():
                known.add(key)
                yield reading


def few_readings(picture: Picture, frame: Frame) -> Iterator[Reading]:
    """`readings`, decoded at once unless they are too many to hold."""
    found = list(islice(readings(picture, frame), _FEW + 1))
    return iter(found) if len(found) <= _FEW else readings(picture, frame)


def has_several(picture: Picture, frame: Frame) -> bool:
    return len(list(islice(readings(picture, frame), 2))) == 2


def frame_areas(image: Image.Image) -> list[int]:
    """The pixels in each frame, from the headers alone. A file over the limits is refused."""
    areas = [image.width * image.height]
    # A Photoshop file's first picture is the whole, and its further ones are layers.
    if image.format != "PSD" and getattr(image, "is_animated", False):
        if image.format in _FRAMES_DIFFER_IN_SIZE:
            areas = _areas_by_seeking(image)
        else:
            areas *= min(getattr(image, "n_frames", 1), MAX_FRAMES + 1)
    if len(areas) > MAX_FRAMES:
        raise UnreadableImageError(f"it has more frames than the limit of {MAX_FRAMES}")
    if sum(areas) > MAX_PIXELS:
        raise UnreadableImageError(
            f"its {len(areas)} frames hold {sum(areas):,} pixels, over the limit of {MAX_PIXELS:,}"
        )
    return areas


def honest_flaws(readings: Iterator[Reading], rng: np.random.Generator) -> dict[str, Pixels]:
    """One reading of a clean picture with each flaw: its own where it has one, else a likeness."""
    first, *others = islice(readings, _FEW)
    height, width = first.pixels.shape[1:]
    quarters = rng.choice([1, 3, 1, 3, 2]) if height == width else 2
    sideways = np.rot90(first.pixels, quarters, axes=(1, 2))
    found = {SIDEWAYS: sideways, RAW_COLOUR: sideways, ALIASED: _jittered(first.pixels, rng)}
    for row in rng.permutation(len(others)):
        if len(others[row].flaws) == 1:
            found[others[row].flaws[0]] = others[row].pixels
    return found


def _areas_by_seeking(image: Image.Image) -> list[int]:
    start, areas = image.tell(), []
    for number in range(MAX_FRAMES + 1):
        try:
            image.seek(number)
        except EOFError:
            break
        areas.append(within_limits(image).width * image.height)
    image.seek(start)
    return areas


def _frames(image: Image.Image) -> Iterator[Image.Image]:
    frames, size = len(frame_areas(image)), image.size
    yield image
    if frames == 1:
        return
    start = image.tell()
    try:
        for number in range(frames):
            if number != start:
                image.seek(number)
                if image.format == "GIF" and image.size != size:
                    raise UnreadableImageError("a frame lies outside the size that it declares")
                yield image
    finally:
        image.seek(start)  # It may be the caller's own object.


def _of_frame(image: Image.Image, frame: Frame) -> Iterator[Reading]:
    appearance = Appearance(image)
    turns = [(), (SIDEWAYS,)] if appearance.is_turned else [()]
    colours = [(), (RAW_COLOUR,)] if appearance.is_recoloured else [()]
    for turn, colour in product(turns, colours):
        yield from _resizings(
            appearance.rendered(upright=not turn, recoloured=not colour), frame, turn + colour
        )


def _resizings(image: Image.Image, frame: Frame, flaws: tuple[str, ...]) -> Iterator[Reading]:
    yield Reading(framed(image, frame), flaws)
    if frame.resize:
        # A service may use an image of the model's size as it is, or still resize and crop it.
        if image.size == frame.size and not frame.always_resizes:
            yield Reading(frame.resize(image), flaws)
    elif frame.crop is None and (image.width > frame.width or image.height > frame.height):
        for pixels in _without_antialiasing(in_channels(image, frame.channels), frame):
            yield Reading(pixels, (*flaws, ALIASED))


def _without_antialiasing(image: Image.Image, frame: Frame) -> list[Pixels]:
    """Bilinear; nearest to each pixel's centre, as in Pillow; and nearest to its top left corner,
    as in PyTorch and OpenCV."""
    (rows, down), (columns, across) = (
        _taps(old, new) for old, new in ((image.height, frame.height), (image.width, frame.width))
    )
    grid = _gathered(image, rows.ravel(), columns.ravel())
    grid = grid.reshape(-1, len(rows), frame.height, len(columns), frame.width)

    def tap(row: int, column: int) -> Pixels:
        return grid[:, row, :, column].astype(np.float32) / np.float32(255)

    above, below = (tap(row, 0) + across * (tap(row, 1) - tap(row, 0)) for row in (0, 1))
    return [above + down[:, None] * (below - above), tap(2, 2), tap(3, 3)]


def _taps(old: int, new: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Where each new pixel reads: bilinear's two neighbours, and the two kinds of nearest. And
    how far it lies between those neighbours."""
    centres = (np.arange(new) + 0.5) * old / new
    between = np.maximum(centres - 0.5, 0)
    # Where a centre falls on an edge, rounding decides, so each library's own arithmetic is used.
    ruler = Image.fromarray(np.arange(old, dtype=np.int32)[None])
    nearest = np.asarray(ruler.resize((new, 1), Image.Resampling.NEAREST))[0]
    corners = np.arange(new, dtype=np.float32) * (np.float32(old) / np.float32(new))
    taps = np.stack([between, between + 1, nearest, corners]).astype(np.int64)
    return np.minimum(taps, old - 1), (between % 1).astype(np.float32)


def _gathered(
    image: Image.Image, rows: NDArray[np.int64], columns: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """The levels at these rows and columns, channels first, without a copy of the whole image."""
    grid = np.empty((len(rows), len(columns), len(image.mode)), dtype=np.uint8)
    step = max(1, _STRIP_PIXELS // image.width) if image.height < 4 * len(rows) else 1
    for top in (np.unique(rows // step) * step).tolist():
        wanted = (rows >= top) & (rows < top + step)
        strip = np.asarray(image.crop((0, top, image.width, min(top + step, image.height))))
        grid[wanted] = np.atleast_3d(strip)[rows[wanted] - top].take(columns, axis=1)
    return grid.transpose(2, 0, 1)


def _jittered(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Each pixel read a little off its place, which is noisy where aliasing is: on fine detail."""
    from scipy.ndimage import map_coordinates

    places = np.indices(pixels.shape[1:]) + rng.normal(0, _JITTER, (2, *pixels.shape[1:]))
    return np.stack([map_coordinates(band, places, order=1, mode="nearest") for band in pixels])
