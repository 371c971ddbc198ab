"""Image files on disk: finding them, and reading splits and classes off the folder names."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from scoreguard.errors import UnreadableImageError
from scoreguard.images.decode import opened, readable_formats
from scoreguard.images.image_set import ImageSet

HELD_OUT = ("test", "validation", "valid", "val", "dev")
_SPLITS = (*HELD_OUT, "train", "training")
# Pillow needs a plug-in for these. They get an error verdict instead of passing unseen.
_OTHER_PICTURES = {".jxl", ".svg", ".dng", ".cr2", ".nef", ".arw", ".dcm"}
# Files that begin like these are pictures, however damaged the rest is.
_SIGNATURES = (
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"GIF8",
    b"II*\0",
    b"MM\0*",
    b"\xff\x0a",
    b"\0\0\0\x0cJXL",
)


def walk(
    folder: Path, *, everything: bool = False, above: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Every file below `folder` in name order, through links.

    With `everything`, hidden and system folders are entered too, and a folder that cannot be
    listed is yielded itself, for the caller to report.
    """
    if (real := folder.resolve()) in above:
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        if not everything:
            raise
        yield folder
        return
    for name in names:
        if not os.path.isdir(path := folder / name):
            yield path
        elif everything or not (name.startswith(".") or name in ("__MACOSX", "@eaDir")):
            yield from walk(path, everything=everything, above=above | {real})


def is_picture(path: Path) -> bool:
    """By its extension or, for uploads stored under any name, by its content.

    What cannot be opened might be one. A pipe or device is none, since reading it would hang.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        return os.path.isdir(path)
    # macOS keeps a file's attributes beside it, under its name with this prefix.
    if path.suffix.lower() in _picture_extensions() and not path.name.startswith("._"):
        return True
    try:
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(_SIGNATURES) or start[8:12] in (b"WEBP", b"avif", b"heic"):
            return True
        with opened(path):
            return True
    except OSError:
        return True
    except UnreadableImageError as error:
        return error.__cause__ is None or isinstance(error.__cause__, Image.DecompressionBombError)


def from_folder(folder: Path) -> ImageSet:
    """Pictures in one flat folder, or in one folder per class, perhaps under a split's folder."""
    splits = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    split = preferred_split(splits)
    root = splits[split] if split else folder
    names = [str(path.relative_to(root)) for path in filter(is_picture, walk(root))]
    classes = [name.split(os.sep)[0] if os.sep in name else None for name in names]
    labelled = None not in classes and len(set(classes)) > 1
    return ImageSet(
        len(names),
        lambda row: (root / names[row], classes[row] if labelled else None),
        lambda row: str(root / names[row]),
        tuple(sorted(set(map(str, classes)))) if labelled else None,
        split or preferred_split([folder.name.lower()]),
        [root / name for name in names],
    )


def preferred_split(names: Iterable[str]) -> str | None:
    """The split that the classifier is least likely to have been trained on."""
    present = set(names)
    if not present & set(HELD_OUT) and len(present) > 1:
        return None  # "train" among other folders is a class: the vehicle.
    return next((split for split in _SPLITS if split in present), None)


def split_of(path: Path) -> str | None:
    """The split that a data file's relative path names, as in data/test-00000-of-00001.parquet."""
    words = re.split(r"[^a-z]+", str(path).lower())
    return next((word for word in reversed(words) if word in _SPLITS), None)


@cache
def _picture_extensions() -> frozenset[str]:
    formats, known = readable_formats(), Image.registered_extensions()
    return frozenset({e for e in known if known[e] in formats} | _OTHER_PICTURES)
