"""The training images, decoded once into a temporary file with the model's opinion of each."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scoreguard.images.image_set import ImageSet
from scoreguard.models.opinions import opinions
from scoreguard.models.runner import Runner

MOST_BYTES = 2**35


@dataclass(frozen=True)
class Pool:
    """One row for each distinct, readable image. Only `read` touches the pixels."""

    file: IO[bytes]
    record: np.dtype[Any]
    digests: NDArray[np.uint64]
    predicted: NDArray[np.int64]
    leads: NDArray[np.float32]
    """How far the model's first class leads its second."""
    mirrors: NDArray[np.bool_]
    """Whether the model gives the mirror image the same label."""
    notices: list[str]

    def __len__(self) -> int:
        return len(self.digests)

    def read(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.float32], Tensor]:
        """The pixels, and the model's logits."""
        records = np.empty(len(rows), self.record)
        for place, row in enumerate(rows.tolist()):
            self.file.seek(row * self.record.itemsize)
            records[place] = np.frombuffer(self.file.read(self.record.itemsize), self.record)[0]
        return records["levels"] / np.float32(255), torch.tensor(records["logits"].copy())


def record_of(runner: Runner) -> np.dtype[Any]:
    return np.dtype([("logits", "f4", runner.classes), ("levels", "u1", runner.frame.shape)])


def leads(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(dim=1)
    return first - second


@contextmanager
def pooled(
    images: ImageSet, runner: Runner, taken: NDArray[np.uint64], folder: Path | None, show: bool
) -> Iterator[Pool]:
    """The images, less those whose digests are `taken`. The file lies in `folder`, nameless."""
    record, others, seen = record_of(runner), set(taken.tolist()), set[int]()
    parts, failures, shared = [], list[str](), 0
    with tempfile.TemporaryFile(dir=folder) as file:
        for batch, pixels, logits, failed in opinions(
            images, runner, "Reading training images", show
        ):
            digests, rows = batch.digests(), []
            failures += failed.values()
            for row, digest in enumerate(digests.tolist()):
                if batch.indices[row] in failed:
                    continue
                if digest in others:
                    shared += 1
                elif digest not in seen:
                    seen.add(digest)
                    rows.append(row)
            records, labels = np.empty(len(pixels), record), logits.argmax(dim=1)
            records["logits"], records["levels"] = logits.numpy(), batch.levels
            file.write(records[rows].tobytes())
            mirrored = runner.logits(pixels.flip(3).to(runner.device)).argmax(dim=1).cpu()
            facts = digests, labels, leads(logits), mirrored == labels
            parts.append([np.asarray(column)[rows] for column in facts])
        notices = [
            f"Left out {len(failures)} unusable training images, such as {first}."
            for first in failures[:1]
        ]
        if shared:
            notices.append(
                f"Left out {shared} training images that are among the clean images too."
            )
        columns: Any = map(np.concatenate, zip(*parts, strict=True))
        yield Pool(file, record, *columns, notices)  # type: ignore[call-arg]
