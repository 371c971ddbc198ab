"""Images in the Hugging Face parquet layout, streamed a few rows at a time."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scoreguard.errors import InputError, UnreadableImageError, describe
from scoreguard.images.arrays import IMAGE_KEYS, LABEL_KEYS
from scoreguard.images.decode import Picture
from scoreguard.images.image_set import ImageSet, Label

_BLOCK_ROWS = 256


def from_parquet(paths: Sequence[Path], split: str | None) -> ImageSet:
    reader = _Reader(paths)
    return ImageSet(len(reader), reader.fetch, reader.name, reader.class_names, split, paths)


def has_labels(path: Path) -> bool:
    try:
        names = [key for key in LABEL_KEYS if key in pq.read_schema(path).names][:1]
        labels = pq.read_table(path, columns=names).columns
    except pa.ArrowException, OSError:
        return False
    return any(label not in (None, -1) for column in labels for label in column.to_pylist())


class _Reader:
    """Random access that holds one block of rows, and is quick when rows are asked for in order."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._groups: list[tuple[Path, int, int]] = []
        sizes = [0]
        for path in paths:
            try:
                metadata = pq.read_metadata(path)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{path} is not readable parquet ({describe(error)})") from error
            first = sum(sizes)
            for group in range(metadata.num_row_groups):
                self._groups.append((path, group, first))
                sizes.append(metadata.row_group(group).num_rows)
        self._starts = np.cumsum(sizes)
        schema = pq.read_schema(paths[0])
        self._image = _image_column(schema, paths[0])
        self._label = next((key for key in LABEL_KEYS if key in schema.names), None)
        self.class_names = _class_names(schema, self._label)
        self._group = -1
        self._blocks: Iterator[pa.RecordBatch] = iter(())
        self._block: Any = []
        self._block_start = 0

    def __len__(self) -> int:
        return int(self._starts[-1])

    def name(self, row: int) -> str:
        path, _, first = self._groups[self._group_of(row)]
        return f"{path}#{row - first}"

    def fetch(self, row: int) -> tuple[Picture, Label]:
        try:
            self._seek(row)
            offset = row - self._block_start
            cell = self._block[self._image][offset].as_py()
            label = self._block[self._label][offset].as_py() if self._label else None
        except (pa.ArrowException, OSError, KeyError, StopIteration) as error:
            raise UnreadableImageError(f"the row cannot be read ({describe(error)})") from error
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if content is None:
            raise UnreadableImageError("the row holds no image bytes")
        # Hugging Face marks a withheld label as -1.
        return content, None if label == -1 else label

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, side="right")) - 1

    def _seek(self, row: int) -> None:
        group = self._group_of(row)
        if group != self._group or row < self._block_start:
            path, number, _ = self._groups[group]
            columns = [self._image, self._label] if self._label else [self._image]
            file = pq.ParquetFile(path, buffer_size=1 << 20)
            self._blocks = file.iter_batches(_BLOCK_ROWS, [number], columns, use_threads=False)
            self._group, self._block, self._block_start = group, [], int(self._starts[group])
        while row >= self._block_start + len(self._block):
            # After a failure the blocks are used up, so the rest of the group fails at once.
            self._block_start, self._block = self._block_start + len(self._block), []
            self._block = next(self._blocks)


def _image_column(schema: pa.Schema, path: Path) -> str:
    columns = [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    columns = [name for name in columns if name in IMAGE_KEYS] or columns
    if len(columns) != 1:
        raise InputError(
            f"{path} needs one column of encoded images, named 'image' or 'img'; "
            f"it has {schema.names}"
        )
    return str(columns[0])


def _class_names(schema: pa.Schema, label: str | None) -> tuple[str, ...] | None:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(map(str, features[label]["names"]))
    except KeyError, TypeError, ValueError:
        return None
