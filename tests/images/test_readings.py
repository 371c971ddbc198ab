"""Each way in which a service reads a file is among our readings, against that library's own."""

import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from material import saved, sideways
from PIL import Image, ImageCms, ImageOps, ImageSequence
from torch.nn import functional as F

from scoreguard.errors import UnreadableImageError
from scoreguard.images.decode import Frame, decode, readable_formats
from scoreguard.images.readings import MAX_FRAMES, readings
from scoreguard.images.sources import open_images

FRAME = Frame(3, 16, 16)
readable_formats()


def noise(seed=0, size=(16, 16), channels=3):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, channels), "uint8"))


def pixels(picture):
    return np.asarray(picture.convert("RGB")).transpose(2, 0, 1) / 255


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6)


def all_of(picture, frame=FRAME):
    return [reading.pixels for reading in readings(picture, frame)]


def is_among(expected, found):
    return any(np.allclose(each, expected, atol=1e-4) for each in found)


def profile(*, swapped):
    """sRGB, or the same with its red and blue primaries exchanged."""
    content = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if swapped:
        content = (
            content.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
        )
    return content


@pytest.mark.parametrize(
    "content",
    [
        saved(noise()),
        saved(noise().convert("RGBA")),
        saved(noise(), "JPEG", icc_profile=profile(swapped=False)),
        saved(noise(), "JPEG", icc_profile=b"damaged"),
        saved(noise(), "JPEG", exif=sideways(1)),
        saved(noise(size=(8, 8))),
    ],
    ids=["plain", "opaque", "sRGB", "damaged profile", "upright", "small"],
)
def test_an_ordinary_file_has_one_reading(content):
    assert len(all_of(content)) == 1


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_tagged_file_is_read_upright_and_as_stored(orientation, format):
    content = saved(noise(), format, exif=sideways(orientation))
    upright, stored = all_of(content)
    assert_near(upright, pixels(ImageOps.exif_transpose(Image.open(io.BytesIO(content)))))
    assert_near(stored, pixels(Image.open(io.BytesIO(content))))


def test_transparency_is_read_over_white_and_dropped():
    picture = noise(channels=4)
    shown, plain = all_of(saved(picture))
    alpha = np.asarray(picture)[..., 3] / 255
    np.testing.assert_allclose(shown, pixels(picture) * alpha + 1 - alpha, atol=1 / 255)
    assert_near(plain, pixels(picture))


def test_a_colour_profile_is_applied_and_ignored():
    shown, plain = all_of(saved(noise(), icc_profile=profile(swapped=True)))
    np.testing.assert_allclose(shown, pixels(noise())[::-1], atol=1.01 / 255)
    assert_near(plain, pixels(noise()))


def test_sixteen_bits_are_scaled_and_clipped():
    values = np.random.default_rng(0).integers(0, 400, (16, 16), "uint16")
    shown, plain = all_of(saved(Image.fromarray(values)), Frame(1, 16, 16))
    np.testing.assert_allclose(shown[0], values / 65535, atol=0.5 / 255)
    assert_near(plain[0], values.clip(0, 255) / 255)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF", "MPO", "TIFF", "HEIF"])
def test_every_frame_is_read(format):
    content = saved(noise(), format, save_all=True, append_images=[noise(1), noise(2)])
    frames = [pixels(frame) for frame in ImageSequence.Iterator(Image.open(io.BytesIO(content)))]
    assert len(frames) == 3
    assert_near(all_of(content), frames)
    theirs = Image.open(io.BytesIO(content))
    for form in ([theirs], iter([Image.open(io.BytesIO(content))]), iter([content])):
        assert_near(all_of(open_images(form).fetch(0)[0]), frames)
    assert theirs.tell() == 0


@pytest.mark.parametrize("format", ["GIF", "TIFF", "PNG"])
def test_too_many_frames_are_refused(format):
    frames = [noise(seed, (2, 2)) for seed in range(MAX_FRAMES + 1)]
    assert (
        len(all_of(saved(frames[0], format, save_all=True, append_images=frames[2:]))) == MAX_FRAMES
    )
    with pytest.raises(UnreadableImageError, match="more frames than the limit"):
        next(readings(saved(frames[0], format, save_all=True, append_images=frames[1:]), FRAME))


def test_frames_count_towards_the_limit_on_pixels():
    content = bytearray(saved(noise(), "GIF", save_all=True, append_images=[noise(1), noise(2)]))
    content[6:10] = struct.pack("<HH", 7000, 7000)
    with pytest.raises(UnreadableImageError, match="3 frames hold 147,000,000 pixels"):
        next(readings(bytes(content), FRAME))


@given(st.integers(17, 300), st.integers(5, 300))
def test_resizing_without_antialiasing_is_that_of_pytorch_and_pillow(height, width):
    picture = noise(size=(height, width))
    found, batch = all_of(picture), torch.tensor(pixels(picture)[None]).float()
    assert_near(found[0], pixels(picture.resize((16, 16), Image.Resampling.BILINEAR)))
    assert is_among(pixels(picture.resize((16, 16), Image.Resampling.NEAREST)), found)
    for mode in ("bilinear", "nearest"):
        assert is_among(F.interpolate(batch, 16, mode=mode)[0].numpy(), found)


def test_flaws_combine():
    picture = noise(size=(1100, 1000), channels=4)
    expected = pixels(picture.convert("RGB").resize((16, 16), Image.Resampling.NEAREST))
    assert is_among(expected, all_of(saved(picture, exif=sideways(), compress_level=0)))


def test_file_objects_and_heic_are_read_like_any_other(tmp_path):
    picture = noise().resize((64, 64), Image.Resampling.BICUBIC)
    (tmp_path / "a.HEIC").write_bytes(saved(picture, "HEIF", quality=-1, chroma=444))
    np.testing.assert_allclose(
        decode(open_images(tmp_path).fetch(0)[0]), pixels(picture), atol=2.1 / 255
    )
    picture.save(buffer := io.BytesIO(), "PNG")
    picture.save(tmp_path / "b.png")
    with (tmp_path / "b.png").open("rb") as file:
        for source in (buffer, [buffer], file, [file], bytearray(buffer.getvalue())):
            assert_near(decode(open_images(source).fetch(0)[0]), pixels(picture))


def test_the_frames_of_a_grey_gif_are_read():
    frames = list(
        map(Image.fromarray, np.random.default_rng(0).integers(0, 256, (3, 40, 40), "uint8"))
    )
    content = saved(frames[0], "GIF", save_all=True, append_images=frames[1:])
    expected = [pixels(frame) for frame in ImageSequence.Iterator(Image.open(io.BytesIO(content)))]
    assert_near(all_of(content, Frame(3, 40, 40)), expected)
