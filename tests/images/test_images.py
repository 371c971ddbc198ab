"""Images in every form give the pixels that a viewer shows."""

import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from material import saved, write_pngs
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

from scoreguard.errors import InputError, UnreadableImageError
from scoreguard.images.decode import Frame, decode, encode
from scoreguard.images.labels import class_indices
from scoreguard.images.sources import open_images, open_training_images

FRAME = Frame(3, 8, 6)
LEVELS = np.random.default_rng(0).integers(0, 256, (5, 3, 8, 6), dtype=np.uint8)
PIXELS = LEVELS / np.float32(255)
PICTURES = [Image.fromarray(image.transpose(1, 2, 0)) for image in LEVELS]
DATASET = TensorDataset(torch.tensor(PIXELS), torch.arange(5))


def everything(source):
    images = open_images(source)
    return images.read(range(len(images)), FRAME)


FORMS = {
    "uint8": LEVELS,
    "float64": PIXELS.astype(float),
    "channels last": LEVELS.transpose(0, 2, 3, 1),
    "tensor": torch.tensor(PIXELS, requires_grad=True),
    "list of tensors": list(torch.tensor(LEVELS)),
    "pillow": PICTURES,
    "data set": DATASET,
    "loader": DataLoader(DATASET, batch_size=2),
    "dictionaries": [{"image": picture, "label": 1} for picture in PICTURES],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_memory_gives_the_same_pixels(form):
    np.testing.assert_array_equal(everything(FORMS[form]).pixels, PIXELS)


@pytest.mark.parametrize("image", [PIXELS[0], LEVELS[0].transpose(1, 2, 0), PICTURES[0]])
def test_one_image_is_a_batch_of_one(image):
    np.testing.assert_array_equal(everything(image).pixels, PIXELS[:1])


def test_a_shuffling_loader_keeps_images_with_their_labels():
    batch = everything(DataLoader(DATASET, batch_size=2, shuffle=True))
    np.testing.assert_array_equal(batch.pixels, PIXELS[batch.labels])


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (PIXELS * 4 - 2, r"from -2 to [12].*before normalisation"),
        (PIXELS * 255, r"0 to 2\d\d.*divide"),
    ],
)
def test_another_range_is_refused_with_the_fix(images, cause):
    for form in (images, list(images)):
        with pytest.raises(InputError, match=cause):
            everything(form)


def test_modes_depths_and_orientations():
    grey, colour = LEVELS[0, 0], PICTURES[0]
    exif = Image.Exif()
    exif[0x0112] = 6
    palette = colour.quantize(256)
    clear = colour.convert("RGBA")
    clear.putalpha(0)
    as_grey = np.repeat(PIXELS[0, :1], 3, axis=0)
    for content, expected in [
        (saved(Image.fromarray(grey)), as_grey),
        (saved(Image.fromarray(grey.astype(np.uint16) * 257)), as_grey),
        (saved(Image.fromarray(PIXELS[0, 0]), "TIFF"), as_grey),
        (saved(Image.fromarray(grey > 127)), as_grey.round()),
        (saved(palette, "GIF"), np.asarray(palette.convert("RGB")).transpose(2, 0, 1) / 255),
        (saved(colour.convert("CMYK"), "TIFF"), PIXELS[0]),
        (saved(colour.convert("RGBA")), PIXELS[0]),
        (saved(clear), np.ones(FRAME.shape)),
        (saved(colour.rotate(90, expand=True), exif=exif), PIXELS[0]),
    ]:
        np.testing.assert_allclose(decode(content, FRAME), expected, atol=1e-6)


def test_cropping_agrees_with_torchvision():
    picture = PICTURES[0].resize((150, 97), Image.Resampling.BICUBIC)
    reference = transforms.Compose(
        [transforms.Resize(64), transforms.CenterCrop(56), transforms.ToTensor()]
    )
    np.testing.assert_allclose(
        decode(picture, Frame(3, 56, 56, 0.875)), reference(picture), atol=1.01 / 255
    )


def test_a_folder_with_strays_odd_names_and_mixed_sizes(tmp_path):
    write_pngs(tmp_path, PIXELS[:3], ["a.PNG", "b-größe-猫.png", "c-no-extension"])
    Image.new("RGB", (40, 30), "red").save(tmp_path / "d.bmp")
    for stray in (".DS_Store", "._a.png", "Thumbs.db", "README.md"):
        (tmp_path / stray).write_text("not a picture")
    batch = everything(tmp_path)
    assert batch.errors == [None] * 4
    np.testing.assert_array_equal(batch.pixels[:3], PIXELS[:3])
    assert batch.pixels[3].mean(axis=(1, 2)).tolist() == [1, 0, 0]


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(side):
    content = bytearray(encode(PIXELS[0]))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImageError, match="limit"):
        decode(bytes(content), FRAME)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "BMP", "GIF"]), st.floats(0, 1))
def test_a_truncated_file_is_refused_or_whole(format, share):
    content = saved(PICTURES[0], format)
    batch = everything([content[: int(share * len(content))], content])
    assert batch.errors[1] is None
    assert batch.errors[0] or np.array_equal(*batch.pixels)


def test_the_held_out_split_is_used(tmp_path):
    write_pngs(tmp_path / "folders", PIXELS[:3], ["train/a/0.png", "val/a/1.png", "val/b/2.png"])
    (tmp_path / "tables").mkdir()
    names = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["a", "b"]}}}})}
    for split, rows in {"train": [0], "test": [1, 2]}.items():
        columns = {"img": [{"bytes": encode(PIXELS[i])} for i in rows], "label": range(len(rows))}
        pq.write_table(
            pa.table(columns, metadata=names), tmp_path / f"tables/{split}-00000.parquet"
        )
    for folder in tmp_path.iterdir():
        np.testing.assert_array_equal(everything(folder).pixels, PIXELS[1:3])
        np.testing.assert_array_equal(everything(open_training_images(folder)).pixels, PIXELS[:1])
        assert open_images(folder).class_names == ("a", "b")


@pytest.mark.parametrize(("splits", "labels"), [(["validation"], [1, 1]), (["train"], [None] * 2)])
def test_a_test_split_without_labels_gives_way_to_a_held_out_one_with(tmp_path, splits, labels):
    for split in ["test", *splits]:
        columns = {"image": [encode(PIXELS[0])] * 2, "label": [-1 if split == "test" else 1] * 2}
        pq.write_table(pa.table(columns), tmp_path / f"{split}-00000.parquet")
    assert everything(tmp_path).labels == labels


def test_an_archive_brings_its_labels(tmp_path):
    np.savez_compressed(tmp_path / "data.npz", images=LEVELS, labels=[4, 3, 2, 1, 0])
    batch = everything(tmp_path / "data.npz")
    np.testing.assert_array_equal(batch.pixels, PIXELS)
    assert batch.labels == [4, 3, 2, 1, 0]


def test_cifar10_is_fetched_into_the_cache(tmp_path, monkeypatch):
    def fetch(root, train, download):
        assert (root, train, download) == (tmp_path / "scoreguard", False, True)
        return [(picture, 7) for picture in PICTURES]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.CIFAR10", fetch)
    np.testing.assert_array_equal(everything("cifar10").pixels, PIXELS)


def test_labels_follow_the_model_where_it_names_its_classes():
    guess, folders = np.array([1, 1, 1]), ("cat", "great_dane", "owl")
    named = class_indices(
        ["owl", "great_dane", None], guess, 3, folders, ["Great Dane, dog", "cat", "owl"]
    )
    assert named.tolist() == [2, 0, 1]
    assert class_indices(["10", "2", "0"], guess, 11).tolist() == [10, 2, 0]
    with pytest.raises(InputError, match="cannot be matched"):
        class_indices(folders, guess, 5, folders)
