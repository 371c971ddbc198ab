"""The one decoder: any picture becomes the pixels that a viewer shows, in the model's shape."""

import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scoreguard.errors import InputError, ScoreguardError, UnreadableImageError, describe
from scoreguard.images.appearance import Appearance

MAX_PIXELS = 120_000_000
"""In one file, over all of its frames."""
MAX_SIDE = 65_535

Pixels = NDArray[np.float32]
"""Values in [0, 1], shaped (channels, height, width) or a batch of such."""
Picture = Path | bytes | Image.Image | Pixels

# Pillow hands EPS to Ghostscript, and only recognises the others without decoding them.
_NOT_PICTURES = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_WARNING_FILTERS = threading.Lock()
"""They belong to the process, so two threads must not swap them at once."""


@dataclass(frozen=True)
class Frame:
    """The shape that a model takes, and how pictures of another size are brought to it.

    `resize` is the model's own way, where it has one. Otherwise, with `crop`, the picture is
    scaled until the frame covers that share of its short side, and the centre is cut out.
    Without, it is stretched.
    """

    channels: int
    height: int
    width: int
    crop: float | None = None
    interpolation: str = "bilinear"
    floors_crop: bool = False
    """Whether an odd margin is rounded down, as in transformers, or as in torchvision."""
    resize: Callable[[Image.Image], Pixels] | None = field(default=None, compare=False)
    always_resizes: bool = False
    """Whether a picture that already has the frame's size goes through `resize` too."""
    source: tuple[int, int, int] = field(default=(3, 360, 480), compare=False)
    """The usual shape of the pictures that this frame was chosen for."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def is_small(self) -> bool:
        """Whether images are cheap enough for a job to take many."""
        return self.height * self.width <= 96 * 96

    @property
    def size(self) -> tuple[int, int]:
        """Width first, as Pillow has it."""
        return self.width, self.height


@cache
def readable_formats() -> tuple[str, ...]:
    from pillow_heif import register_heif_opener

    Image.init()
    register_heif_opener()
    commonest_first = dict.fromkeys(("JPEG", "PNG", *Image.ID))
    return tuple(name for name in commonest_first if name not in _NOT_PICTURES)


def decode(picture: Picture, frame: Frame | None = None) -> Pixels:
    """Return (channels, height, width) pixels: in `frame`, or else in the picture's own shape."""
    if isinstance(picture, np.ndarray) and (frame is None or picture.shape == frame.shape):
        return picture
    with opened(picture) as image:
        shown = Appearance(image).rendered()
        return to_pixels(shown) if frame is None else framed(shown, frame)


def shape_of(picture: Picture) -> tuple[int, ...]:
    """That of `decode` without a frame."""
    if isinstance(picture, np.ndarray):
        return picture.shape
    with opened(picture) as image:
        shown = Appearance(image).rendered()
        return len(shown.mode), shown.height, shown.width


@contextmanager
def opened(picture: Picture, formats: tuple[str, ...] | None = None) -> Iterator[Image.Image]:
    """The picture, undecoded and within the limits. Any failure to decode it names the cause."""
    try:
        if isinstance(picture, np.ndarray):
            yield _from_array(picture)
        elif isinstance(picture, Image.Image):
            yield within_limits(picture)
        else:
            source = io.BytesIO(picture) if isinstance(picture, bytes) else picture
            quiet = warnings.catch_warnings(
                action="ignore", category=Image.DecompressionBombWarning
            )
            with _WARNING_FILTERS, quiet:
                image = Image.open(source, formats=formats or readable_formats())
            with image:
                yield within_limits(image)
    except ScoreguardError:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(
            "empty, or not an image in a format that Pillow reads"
        ) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise UnreadableImageError(f"cannot be decoded ({describe(error)})") from error


def within_limits(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise UnreadableImageError(
            f"{image.width} x {image.height} pixels is over the limit of {MAX_PIXELS:,} in all "
            f"and {MAX_SIDE:,} a side"
        )
    return image


def framed(image: Image.Image, frame: Frame) -> Pixels:
    """A grey or RGB image in `frame`. One of that size is not resampled unless the service does
    so, since that would change the very perturbation under test."""
    if frame.resize and (frame.always_resizes or image.size != frame.size):
        pixels = frame.resize(image)
        if pixels.shape != frame.shape:
            raise UnreadableImageError(
                f"the model's preprocessing turns {image.width} x {image.height} pixels into the "
                f"shape {pixels.shape}, and the detector is for {frame.shape}"
            )
        return pixels
    return to_pixels(_resized(in_channels(image, frame.channels), frame))


def in_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def to_pixels(image: Image.Image) -> Pixels:
    return np.divide(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), 255, dtype=np.float32)


def to_pillow(pixels: Pixels) -> Image.Image:
    levels = np.rint(pixels * 255).astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(levels[..., 0] if len(pixels) == 1 else levels)


def encode(pixels: Pixels, format: str = "PNG", **options: int) -> bytes:
    buffer = io.BytesIO()
    to_pillow(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def _from_array(pixels: Pixels) -> Image.Image:
    if len(pixels) not in (1, 3, 4):
        raise InputError(f"an image shaped {pixels.shape} cannot be brought to the model's shape")
    if not np.isfinite(pixels).all():
        raise UnreadableImageError("the image holds NaN or infinity")
    return to_pillow(pixels)


def _resized(image: Image.Image, frame: Frame) -> Image.Image:
    size = frame.size
    if image.size == size:
        return image
    resample = Image.Resampling[frame.interpolation.upper()]
    if frame.crop is None:
        return image.resize(size, resample)
    # torchvision's Resize and CenterCrop, without scaling the part that is cut away.
    scale = max(int(new / frame.crop) / old for new, old in zip(size, image.size, strict=True))
    width, height = (int(side * scale + 1e-6) for side in image.size)
    whole = int if frame.floors_crop else round
    left, top = whole((width - frame.width) / 2), whole((height - frame.height) / 2)
    x, y = image.width / width, image.height / height
    right, bottom = min((left + size[0]) * x, image.width), min((top + size[1]) * y, image.height)
    return image.resize(size, resample, box=(left * x, top * y, right, bottom))
