"""The one decoder: any picture becomes the pixels that a viewer shows, in the model's shape."""

import io
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from scoreguard.errors import InputError, UnreadableImageError, describe

MAX_PIXELS = 120_000_000

Pixels = NDArray[np.float32]
"""Values in [0, 1], shaped (channels, height, width) or a batch of such."""
Picture = Path | bytes | Image.Image | Pixels

# Pillow hands EPS to Ghostscript, and only recognises the others without decoding them.
_NOT_PICTURES = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}


@dataclass(frozen=True)
class Frame:
    """The shape that a model takes, and how pictures of another size are brought to it.

    With `crop`, the picture is scaled until the frame covers that share of its short side, and
    the centre is cut out. Without, it is stretched. A picture that already has the frame's size
    is never resampled, since that would change the very perturbation under test.
    """

    channels: int
    height: int
    width: int
    crop: float | None = None
    interpolation: str = "bilinear"
    floors_crop: bool = False
    """Whether an odd margin is rounded down, as in transformers, or as in torchvision."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


@cache
def readable_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PICTURES)


def decode(picture: Picture, frame: Frame | None = None) -> Pixels:
    """Return (channels, height, width) pixels: in `frame`, or else in the picture's own shape."""
    if isinstance(picture, np.ndarray):
        if frame is None or picture.shape == frame.shape:
            return picture
        if len(picture) not in (1, 3, 4):
            raise InputError(f"the model takes images shaped {frame.shape}, not {picture.shape}")
        if not np.isfinite(picture).all():
            raise UnreadableImageError("the image holds NaN or infinity")
        picture = to_pillow(picture)
    try:
        image = _as_shown(picture)
    except UnreadableImageError:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(
            "empty, or not an image in a format that Pillow reads"
        ) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise UnreadableImageError(f"cannot be decoded ({describe(error)})") from error
    if frame is not None:
        image = _resized(image.convert("L" if frame.channels == 1 else "RGB"), frame)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) / np.float32(255)


def to_pillow(pixels: Pixels) -> Image.Image:
    levels = np.rint(pixels * 255).astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(levels[..., 0] if len(pixels) == 1 else levels)


def encode(pixels: Pixels, format: str = "PNG", **options: int) -> bytes:
    buffer = io.BytesIO()
    to_pillow(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def _as_shown(picture: Path | bytes | Image.Image) -> Image.Image:
    if isinstance(picture, Image.Image):
        return _flattened(picture)
    source = io.BytesIO(picture) if isinstance(picture, bytes) else picture
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(source, formats=readable_formats()) as image,
    ):
        return _flattened(image)


def _flattened(image: Image.Image) -> Image.Image:
    """Upright, 8 bits deep, grey or RGB, and over white where it is transparent."""
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImageError(
            f"{image.width} x {image.height} pixels is over the limit of {MAX_PIXELS:,}"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        image = _eight_bits_deep(image)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def _eight_bits_deep(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images at 255, which turns most of them white."""
    values = np.asarray(image, dtype=np.float32)
    if not (values.min() >= 0 and values.max() <= 65535):
        raise UnreadableImageError(
            f"pixel values from {values.min():g} to {values.max():g} have no agreed brightness"
        )
    if image.mode.startswith("I;16") or values.max() > 255:
        white = 65535
    else:
        white = 1 if image.mode == "F" and values.max() <= 1 else 255
    return to_pillow(values[None] / np.float32(white))


def _resized(image: Image.Image, frame: Frame) -> Image.Image:
    size = (frame.width, frame.height)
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
