"""What the monitor keeps of a query. docs/monitor.md describes it."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scoreguard.images import signatures
from scoreguard.images.decode import Pixels

FORMAT_VERSION = 1
ENTRY = np.dtype(
    [
        ("time", "<f8"),
        ("caller", "<u8"),
        ("digest", "<u8"),
        ("is_suspicious", "?"),
        ("key", "i1", signatures.KEY_SIZE),
        ("patch", "i1", signatures.PATCH_SIZE),
    ]
)
Entries = NDArray[Any]


class Noted(NamedTuple):
    """One row for each picture. A file has several if its readings show different ones."""

    entries: Entries
    miniatures: Pixels
    siblings: NDArray[np.int64]
    """How many of the rows before it are from the same file."""


class Glimpse:
    """Takes note of one file's readings while the guard decodes them."""

    def __init__(self) -> None:
        self.miniatures, self.hash = list[Pixels](), hashlib.sha256()

    def add(self, pixels: Pixels) -> Self:
        # Of the exact values, since a probe may differ from the last by less than a level.
        self.hash.update(np.ascontiguousarray(pixels).data)
        miniature = signatures.miniatures(pixels[None])[0]
        if not (self.miniatures and signatures.is_among(miniature, self.miniatures)):
            self.miniatures.append(miniature)
        return self


def noted(
    glimpses: Sequence[Glimpse], callers: Sequence[str], is_suspicious: Any, now: float
) -> Noted:
    files, counts = np.zeros(len(glimpses), ENTRY), [len(each.miniatures) for each in glimpses]
    numbers = {name: _number(hashlib.sha256(name.encode())) for name in set(callers)}
    files["time"], files["is_suspicious"] = now, is_suspicious
    files["caller"] = [numbers[name] for name in callers]
    files["digest"] = [_number(each.hash) for each in glimpses]
    entries = files.repeat(counts)
    miniatures = np.stack([miniature for each in glimpses for miniature in each.miniatures])
    entries["key"], entries["patch"] = signatures.keys(miniatures), signatures.patches(miniatures)
    return Noted(entries, miniatures, np.array([n for count in counts for n in range(count)]))


def _number(digest: Any) -> int:
    return int.from_bytes(digest.digest()[:8], "little")
