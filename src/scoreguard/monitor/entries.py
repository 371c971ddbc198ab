"""What the monitor keeps of a query. docs/monitor.md describes it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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


class Glimpses:
    """Takes note of a batch of files while the guard decodes them."""

    def __init__(self, count: int) -> None:
        self.miniatures = torch.zeros(count, signatures.SIDE, signatures.SIDE)
        self.hashes = [hashlib.sha256() for _ in range(count)]

    def __call__(self, place: int, number: int, pixels: Pixels) -> None:
        # Of the exact values, since a probe may differ from the last by less than a level.
        self.hashes[place].update(np.ascontiguousarray(pixels).data)
        if number == 0:
            self.miniatures[place] = signatures.miniatures(torch.tensor(pixels[None]))[0]

    def entries(
        self, rows: NDArray[np.int64], callers: Sequence[str], is_suspicious: Any, now: float
    ) -> tuple[Entries, Tensor]:
        """Those of some of the files, and their miniatures. The other arguments go by `rows`."""
        entries, miniatures = np.zeros(len(rows), ENTRY), self.miniatures[rows]
        numbers = {name: _number(hashlib.sha256(name.encode())) for name in set(callers)}
        entries["time"], entries["is_suspicious"] = now, is_suspicious
        entries["caller"] = [numbers[name] for name in callers]
        entries["digest"] = [_number(self.hashes[row]) for row in rows]
        entries["key"], entries["patch"] = (
            signatures.keys(miniatures),
            signatures.patches(miniatures),
        )
        return entries, miniatures


def _number(digest: Any) -> int:
    return int.from_bytes(digest.digest()[:8], "little")
