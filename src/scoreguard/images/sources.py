"""The door for images: whatever the user has becomes an `ImageSet`."""

import glob
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scoreguard.errors import InputError, UnreadableImageError, describe
from scoreguard.files import PathLike
from scoreguard.images import arrays, folders
from scoreguard.images.cifar10 import cifar10
from scoreguard.images.image_set import ImageSet

DATA_SUFFIXES = (".parquet", ".npz", ".npy")


def open_images(source: Any, labels: Any = None, *, channels: int | None = None) -> ImageSet:
    """Open a path, "cifar10", an array, a PIL image, a list, a data set or a loader.

    `labels` replace any that the source has. `channels` is the model's, where it is known.
    """
    images = _open(source, channels)
    if labels is None:
        return images
    given = arrays.as_labels(labels, len(images))
    return replace(images, fetch=lambda row: (images.fetch(row)[0], given[row]), class_names=None)


def training_split(source: Any) -> ImageSet | None:
    """That of "cifar10", or of a folder of parquet files or of class folders, if it has one."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    if str(path) == "cifar10" and not path.exists():
        return cifar10(train=True)
    files = folders.walk(path) if path.is_dir() else ()
    tables = [
        f for f in filter(_is_parquet, files) if folders.split_of(f.relative_to(path)) == "train"
    ]
    return open_images(tables or path / "train") if tables or (path / "train").is_dir() else None


def open_training_images(source: PathLike) -> ImageSet:
    if (images := training_split(source)) is None:
        raise InputError(f"{source} has no split named 'train' to train a network on")
    return images


def open_everything(
    paths: Iterable[Path], size: int, channels: int, passed_over: Callable[[Path], None]
) -> Iterator[ImageSet]:
    """All that is under `paths`, of every split: `size` pictures or one data file at a time.

    A data file that cannot be opened counts as one unreadable image.
    """

    def files() -> Iterator[Path]:
        for path in paths:
            is_folder = os.path.isdir(path)
            for file in folders.walk(path, everything=True) if is_folder else [path]:
                if not is_folder or _is_data(file) or folders.is_picture(file):
                    yield file
                else:
                    passed_over(file)

    for is_data, group in groupby(files(), _is_data):
        while chunk := list(islice(group, 1 if is_data else size)):
            yield _data_file(chunk[0], channels) if is_data else arrays.from_sequence(chunk)


def _is_data(path: Path) -> bool:
    """By its extension, unless it is a picture under a wrong one."""
    is_named_so = path.suffix.lower() in DATA_SUFFIXES and not path.name.startswith("._")
    return is_named_so and os.path.isfile(path) and not folders.is_picture(path)


def _data_file(path: Path, channels: int) -> ImageSet:
    try:
        return _open_path(path, channels)
    except (InputError, OSError) as error:
        reason = str(error)

    def fetch(_: int) -> NoReturn:
        raise UnreadableImageError(reason)

    return ImageSet(1, fetch, lambda _: str(path))


def _open(source: Any, channels: int | None) -> ImageSet:
    if isinstance(source, ImageSet):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), channels)
    if isinstance(source, Image.Image | bytes | bytearray | memoryview) or hasattr(source, "read"):
        return arrays.from_sequence([source])
    if hasattr(source, "__array__"):
        return arrays.from_array(source, channels)
    if isinstance(source, list | tuple) and source and all(map(_is_parquet, source)):
        return _open_parquet([Path(path) for path in source], None)
    is_stream = any(base.__name__ == "IterableDataset" for base in type(source).__mro__)
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not is_stream:
        return arrays.from_sequence(source)
    if isinstance(source, Iterable):
        return arrays.from_iterable(source)
    raise InputError(f"cannot read images from a {type(source).__name__}")


def _open_path(path: Path, channels: int | None) -> ImageSet:
    if path.is_dir():
        tables = list(filter(_is_parquet, folders.walk(path)))
        images = folders.from_folder(path)
        if tables and len(images) <= len(tables):  # A data set's card may bring a picture.
            return _open_parquet(tables, path)
        if not len(images):
            raise InputError(f"{path} holds no images and no parquet files")
        return images
    if not path.exists():
        if str(path) == "cifar10":
            return cifar10()
        if matches := sorted(glob.glob(str(path))):
            return _open(matches, channels)
        raise InputError(f"{path} does not exist")
    if path.suffix.lower() == ".parquet":
        return _open_parquet([path], None)
    if path.suffix.lower() in DATA_SUFFIXES:
        return _open_numpy(path, channels)
    return arrays.from_sequence([path])


def _is_parquet(path: Any) -> bool:
    is_path = isinstance(path, str | os.PathLike) and not Path(path).name.startswith(".")
    return is_path and Path(path).suffix.lower() == ".parquet"


def _open_parquet(paths: list[Path], folder: Path | None) -> ImageSet:
    """Files that the user named are all read; in a folder, only the held-out split is."""
    from scoreguard.images.parquet import from_parquet, has_labels

    splits = [folders.split_of(p.relative_to(folder or p.parent)) for p in paths]
    split = folders.preferred_split(filter(None, splits))
    if folder and split:
        # A competition's test split withholds its labels.
        labelled = {
            its
            for path, its in zip(paths, splits, strict=True)
            if its in folders.HELD_OUT and has_labels(path)
        }
        split = folders.preferred_split(filter(None, labelled)) or split
        paths = [path for path, its in zip(paths, splits, strict=True) if its == split]
    elif "train" in splits:
        split = "train"
    return from_parquet(paths, split)


def _open_numpy(path: Path, channels: int | None) -> ImageSet:
    labels = None
    try:
        if path.suffix.lower() == ".npy":
            pixels = np.load(path, mmap_mode="r")
        else:
            with np.load(path) as archive:
                if "images" not in archive:
                    raise KeyError(f"no array named 'images' among {archive.files}")
                labels = archive.get("labels")
                pixels = _mapped(archive.zip, "images.npy")
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as images ({describe(error)})") from error
    images = open_images(pixels, labels, channels=channels)
    return replace(images, name=lambda row: f"{path}#{row}", files=[path])


def _mapped(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    """Unpack one array to disk and map it, so that an archive need not fit in memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with archive.open(member) as packed, (Path(folder) / member).open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        mapped: NDArray[Any] = np.load(Path(folder) / member, mmap_mode="r")
        return mapped
