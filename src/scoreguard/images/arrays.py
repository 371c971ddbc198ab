"""Images that are already in memory: arrays, tensors, PIL images, data sets and loaders."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scoreguard.errors import InputError
from scoreguard.images.decode import Picture, Pixels
from scoreguard.images.image_set import ImageSet, Label
from scoreguard.tensors import to_numpy

IMAGE_KEYS = ("image", "img", "images", "pixel_values")
LABEL_KEYS = ("label", "labels", "fine_label", "target")
RANGE_TOLERANCE = 1e-5


def from_array(images: Any, channels: int | None = None) -> ImageSet:
    """One image or a batch, channels first or last. `channels` is the model's, if known."""
    batch = _channels_first(to_numpy(images), channels)
    _check_range(batch)
    return ImageSet(len(batch), lambda row: (_unit_range(batch[row]), None))


def from_sequence(items: Any) -> ImageSet:
    """A list or map-style data set of pictures, (picture, label) pairs or dictionaries."""
    if isinstance(items, list | tuple):  # A stream can be read only once.
        items = [_content(item) if _is_stream(item) else item for item in items]

    def fetch(row: int) -> tuple[Picture, Label]:
        picture, label = _unpack(items[row])
        return _picture(picture), None if label is None else as_labels([label])[0]

    def name(row: int) -> str:
        is_path = isinstance(items, list | tuple) and isinstance(items[row], str | os.PathLike)
        return str(items[row] if is_path else row)

    classes = getattr(items, "classes", None)
    listed = items if isinstance(items, list | tuple) else ()
    files = [Path(item) for item in listed if isinstance(item, str | os.PathLike)]
    return ImageSet(
        len(items), fetch, name, tuple(map(str, classes)) if classes else None, files=files
    )


def from_iterable(items: Iterable[Any]) -> ImageSet:
    """A loader or generator. It runs once, into a temporary file, since it may shuffle."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the image set
    places: list[int | Path] = []
    labels: list[Label] = []
    for item in items:
        pictures, item_labels = _unpack(item)
        part = from_array(pictures) if hasattr(pictures, "shape") else from_sequence([pictures])
        for row in range(len(part)):
            picture = part.fetch(row)[0]
            places.append(picture if isinstance(picture, Path) else spool.tell())
            if not isinstance(picture, Path):
                pickle.dump(_whole(picture), spool)
        if item_labels is None:
            labels += [None] * len(part)
        else:
            labels += as_labels(item_labels, len(part))

    def fetch(row: int) -> tuple[Picture, Label]:
        if isinstance(place := places[row], Path):
            return place, labels[row]
        spool.seek(place)
        return pickle.load(spool), labels[row]

    return ImageSet(
        len(places), fetch, lambda row: str(row if isinstance(places[row], int) else places[row])
    )


def _whole(picture: Picture) -> Picture:
    """A PIL image as its file, where pickling would lose frames or fail on damage."""
    if isinstance(picture, Image.Image):
        is_unread = bool(getattr(picture, "tile", None))
        if is_unread or getattr(picture, "is_animated", False):
            if file := getattr(picture, "fp", None):
                return _content(file)
            if name := getattr(picture, "filename", None):
                return Path(name).read_bytes()
    return picture


def _is_stream(item: Any) -> bool:
    return hasattr(item, "read") and not (hasattr(item, "seekable") and item.seekable())


def _content(file: Any) -> bytes:
    """All of a file object, which is left where it stood."""
    if _is_stream(file):
        return bytes(file.read())
    position = file.tell()
    file.seek(0)
    content = bytes(file.read())
    file.seek(position)
    return content


def as_labels(labels: Any, count: int | None = None) -> list[Label]:
    """Class indices or names, from a flat, column or one-hot array."""
    values = np.atleast_1d(to_numpy(labels))
    if values.ndim == 2:
        values = values[:, 0] if values.shape[1] == 1 else values.argmax(axis=1)
    if values.ndim != 1 or (count is not None and len(values) != count):
        raise InputError(f"expected one label for each of {count} images, got shape {values.shape}")
    if values.dtype.kind in "USO":
        return list(values.astype(str).tolist())
    if not (values == np.round(values)).all():
        raise InputError("labels must be whole class indices or class names")
    # Hugging Face marks a withheld label as -1.
    return [None if label == -1 else label for label in values.astype(np.int64).tolist()]


def _unpack(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        picture = next((item[key] for key in IMAGE_KEYS if key in item), None)
        if picture is None:
            raise InputError(f"no image among the keys {list(item)}; expected one of {IMAGE_KEYS}")
        return picture, next((item[key] for key in LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list) and item and not isinstance(item[0], list | int | float):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _picture(item: Any) -> Picture:
    if isinstance(item, Image.Image | bytes):
        return item
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    if isinstance(item, str | os.PathLike):
        return Path(item)
    if hasattr(item, "read"):
        return _content(item)
    single = from_array(item)
    if len(single) != 1:
        raise InputError(f"expected one image in each item, got shape {tuple(np.shape(item))}")
    return single.fetch(0)[0]


def _channels_first(array: NDArray[Any], channels: int | None) -> NDArray[Any]:
    shape = array.shape
    if array.ndim not in (2, 3, 4) or array.dtype.kind not in "buif" or 0 in shape[-2:]:
        raise InputError(
            f"images must be numbers shaped (images, channels, height, width), "
            f"not {array.dtype} shaped {shape}"
        )
    if array.ndim == 2:
        return array[None, None]
    if array.ndim == 3:
        if shape[0] not in (1, 3) and shape[2] not in (1, 3, 4):
            return array[:, None]
        if channels == 1 and shape[0] == 3:
            raise InputError(
                f"shape {shape} could be three grey images or one colour image; "
                "add the missing axis"
            )
        array = array[None]
    first, last = array.shape[1], array.shape[3]
    is_last = last in (1, 3, 4) and first not in (1, 3, last)
    return array.transpose(0, 3, 1, 2) if is_last else array


def _check_range(batch: NDArray[Any]) -> None:
    if batch.size == 0 or batch.dtype in (np.uint8, np.bool_):
        return
    low, high = batch.min(), batch.max()
    if not np.isfinite([low, high]).all():
        finite = np.isfinite(batch)
        low, high = batch.min(where=finite, initial=1), batch.max(where=finite, initial=0)
    top = 1 if batch.dtype.kind == "f" else 255
    if low >= -RANGE_TOLERANCE and high <= top + RANGE_TOLERANCE:
        return
    if low >= 0 and 10 < high <= 255:
        fix = "divide them by 255 or convert them to uint8"
    else:
        fix = "pass them before normalisation, and give its values as mean and std (--mean, --std)"
    raise InputError(
        f"images must be floats in [0, 1] or uint8, but range from {low:.4g} to {high:.4g}; {fix}"
    )


def _unit_range(image: NDArray[Any]) -> Pixels:
    pixels = image.astype(np.float32)
    if image.dtype.kind in "ui":
        return pixels / np.float32(255)
    return np.clip(pixels, 0, 1, out=pixels, where=np.isfinite(pixels))
