"""The door for images: whatever the user has becomes an `ImageSet`."""

import glob
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scoreguard.data import arrays, folders
from scoreguard.data.cifar10 import cifar10
from scoreguard.data.image_set import ImageSet
from scoreguard.errors import InputError, describe
from scoreguard.files import PathLike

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


def open_training_images(source: PathLike) -> ImageSet:
    """The training split of "cifar10", or of a folder of parquet files or of class folders."""
    path = Path(source)
    if str(path) == "cifar10" and not path.exists():
        return cifar10(train=True)
    files = folders.walk(path) if path.is_dir() else ()
    tables = [
        f for f in filter(_is_parquet, files) if folders.split_of(f.relative_to(path)) == "train"
    ]
    if not tables and not (path / "train").is_dir():
        raise InputError(f"{path} has no split named 'train' to train a network on")
    return open_images(tables or path / "train")


def open_lazily(paths: Iterable[Path], size: int, channels: int) -> Iterator[ImageSet]:
    """All that is under `paths`, of every split: `size` pictures or one data file at a time."""

    def files() -> Iterator[Path]:
        for path in paths:
            found = folders.picture_files([path])
            is_empty = True
            for file in found:
                is_empty = False
                yield file
            if is_empty:
                yield from filter(_is_parquet, folders.walk(path))

    for is_data, group in groupby(files(), lambda path: path.suffix.lower() in DATA_SUFFIXES):
        while chunk := list(islice(group, 1 if is_data else size)):
            yield _open_path(chunk[0], channels) if is_data else arrays.from_sequence(chunk)


def _open(source: Any, channels: int | None) -> ImageSet:
    if isinstance(source, ImageSet):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), channels)
    if isinstance(source, Image.Image | bytes):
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
    if _is_parquet(path):
        return _open_parquet([path], None)
    if path.suffix.lower() in DATA_SUFFIXES:
        return _open_numpy(path, channels)
    return arrays.from_sequence([path])


def _is_parquet(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() == ".parquet"


def _open_parquet(paths: list[Path], folder: Path | None) -> ImageSet:
    """Files that the user named are all read; in a folder, only the held-out split is."""
    from scoreguard.data.parquet import from_parquet

    splits = [folders.split_of(p.relative_to(folder or p.parent)) for p in paths]
    split = folders.preferred_split(filter(None, splits))
    if folder and split:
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
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as images ({describe(error)})") from error
    images = open_images(pixels, labels, channels=channels)
    return replace(images, name=lambda row: f"{path}#{row}")


def _mapped(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    """Unpack one array to disk and map it, so that an archive need not fit in memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with archive.open(member) as packed, (Path(folder) / member).open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        mapped: NDArray[Any] = np.load(Path(folder) / member, mmap_mode="r")
        return mapped
