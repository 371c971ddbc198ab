"""Image files on disk: finding them, and reading splits and classes off the folder names."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from scoreguard.data.decode import readable_formats
from scoreguard.data.image_set import ImageSet

_SPLITS = ("test", "validation", "valid", "val", "dev", "train", "training")
# Pillow needs a plug-in for these. They get an error verdict instead of passing unseen.
_OTHER_PICTURES = {".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".nef", ".arw", ".dcm"}
_COMMON_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file below `folder` in name order, through links, less hidden and system entries."""
    if folder.resolve() in above:
        return
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
            continue
        path = folder / name
        if path.is_dir():
            yield from walk(path, above | {folder.resolve()})
        elif path.is_file() or not path.exists():  # A broken link is reported; a pipe would hang.
            yield path


def is_picture(path: Path) -> bool:
    """By its extension or, for uploads stored under any name, by its first bytes."""
    if path.suffix.lower() in _picture_extensions():
        return True
    try:
        with Image.open(path, formats=_COMMON_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def picture_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Each named file, and the pictures below each named folder."""
    for path in paths:
        yield from filter(is_picture, walk(path)) if path.is_dir() else [path]


def from_folder(folder: Path) -> ImageSet:
    """Pictures in one flat folder, or in one folder per class, perhaps under a split's folder."""
    splits = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    split = preferred_split(splits)
    root = splits[split] if split else folder
    names = [str(path.relative_to(root)) for path in picture_files([root])]
    classes = [name.split(os.sep)[0] if os.sep in name else None for name in names]
    labelled = None not in classes and len(set(classes)) > 1
    return ImageSet(
        len(names),
        lambda row: (root / names[row], classes[row] if labelled else None),
        lambda row: str(root / names[row]),
        tuple(sorted(set(map(str, classes)))) if labelled else None,
        split or preferred_split([folder.name.lower()]),
    )


def preferred_split(names: Iterable[str]) -> str | None:
    """The split that the classifier is least likely to have been trained on."""
    present = set(names)
    if not present & set(_SPLITS[:-2]) and len(present) > 1:
        return None  # "train" among other folders is a class: the vehicle.
    return next((split for split in _SPLITS if split in present), None)


def split_of(path: Path) -> str | None:
    """The split that a data file's relative path names, as in data/test-00000-of-00001.parquet."""
    words = re.split(r"[^a-z]+", str(path).lower())
    return next((word for word in reversed(words) if word in _SPLITS), None)


@cache
def _picture_extensions() -> frozenset[str]:
    known = Image.registered_extensions()
    return frozenset({e for e in known if known[e] in readable_formats()} | _OTHER_PICTURES)
