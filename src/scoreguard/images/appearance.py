"""What a viewer does to a file's stored pixels, and a plain decoder does not."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms

from scoreguard.errors import UnreadableImageError

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Appearance:
    """One frame of a picture, with its orientation, depth, colour profile and transparency."""

    def __init__(self, image: Image.Image) -> None:
        image.load()  # Some decoders apply the orientation themselves, and then drop the tag.
        self._turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        self._is_deep = image.mode[0] in "IF"
        self._mode = "L" if self._is_deep or image.mode in ("1", "L", "LA", "La") else "RGB"
        self._source_mode = "CMYK" if image.mode == "CMYK" else self._mode
        profile = image.info.get("icc_profile")
        self._to_srgb = _transform(profile, self._source_mode) if type(profile) is bytes else None
        self._is_transparent = False
        # Later frames of a grey GIF come without a palette, and `has_transparency_data` then fails.
        is_bare = image.mode == "P" and image.palette is None
        if not self._is_deep and (is_bare or image.has_transparency_data):
            image = image if image.mode == "RGBA" else image.convert("RGBA")
            self._is_transparent = image.getchannel("A").getextrema() != (255, 255)
        self._image = image

    @property
    def is_turned(self) -> bool:
        return self._turn is not None

    @property
    def is_recoloured(self) -> bool:
        return self._is_deep or self._is_transparent or self._to_srgb is not None

    def rendered(self, *, upright: bool = True, recoloured: bool = True) -> Image.Image:
        """Grey or RGB. A viewer's by default: upright, in sRGB and over white. With neither
        option it is what Pillow's `convert` gives."""
        image = self._image
        if upright and self._turn is not None:
            image = image.transpose(self._turn)
        if not (recoloured and self.is_recoloured):
            image = image.convert("I") if image.mode.startswith("I;") else image
            return image if image.mode == self._mode else image.convert(self._mode)
        clear = ImageChops.invert(image.getchannel("A")) if self._is_transparent else None
        if self._is_deep:
            image = _eight_bits_deep(image)
        elif image is self._image or image.mode != self._source_mode:
            image = image.convert(self._source_mode)
        # From here on the image is our own copy. It may be large, so it is changed in place.
        if self._to_srgb and image.mode == "RGB":
            ImageCms.applyTransform(image, self._to_srgb, inPlace=True)
        elif self._to_srgb:
            image = self._to_srgb.apply(image)
        if clear:
            image.paste("white", mask=clear)
        return image if image.mode == self._mode else image.convert(self._mode)


@lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> Any:
    """From a profile's colours to sRGB. None where that changes nothing or, as for a viewer,
    where the profile is unusable."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    colours = Image.frombytes(mode, (256, 256), np.random.default_rng(0).bytes(4 * 256 * 256))
    change = ImageChops.difference(transform.apply(colours), colours.convert("RGB"))
    return transform if np.asarray(change).max() > 1 else None


def _eight_bits_deep(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images at 255, which turns most of them white."""
    values = np.array(image, dtype=np.float32)
    if not (values.min() >= 0 and values.max() <= 65535):
        raise UnreadableImageError(
            f"pixel values from {values.min():g} to {values.max():g} have no agreed brightness"
        )
    if image.mode.startswith("I;16") or values.max() > 255:
        white = 65535
    else:
        white = 1 if image.mode == "F" and values.max() <= 1 else 255
    values *= np.float32(255 / white)
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))
