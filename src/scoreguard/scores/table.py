"""The score table: the only link between the classifier and the detector."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import structs
from numpy.typing import NDArray

from scoreguard.errors import InputError, describe
from scoreguard.files import PathLike, atomic
from scoreguard.records import from_json, to_text
from scoreguard.scores.provenance import Provenance

FORMAT_VERSION = 2
MAX_SCORES = 500_000_000
FIT, CALIBRATION, TEST = "fit", "calibration", "test"
CLEAN = "clean"
HARMLESS = "harmless:"
"""The prefix of `attack` in rows that are changed but honest, such as "harmless:jpeg"."""
OWN = "own"
"""The `attack` of the images that a user attacked with another tool."""
OWN_HARMLESS = HARMLESS + OWN
"""That of the user's odd but honest images."""
_KEY = b"scoreguard"
_GATE = "gate:"
_COLUMNS = ("source", "part", "attack", "success", "label", "l2", "linf")


@dataclass(frozen=True)
class ScoreTable:
    """One row per image. docs/formats.md describes the columns."""

    source: NDArray[np.int64]
    part: NDArray[np.str_]
    attack: NDArray[np.str_]
    success: NDArray[np.bool_]
    label: NDArray[np.int64]
    l2: NDArray[np.float32]
    linf: NDArray[np.float32]
    logits: NDArray[np.floating[Any]]
    """Shaped (rows, 1 + views, classes), the image itself first."""
    provenance: Provenance = Provenance()
    gates: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    """What each gate that reads the pixels makes of the image: a score, or a row of logits."""

    @staticmethod
    def of(logits: NDArray[Any], source: Any, part: Any, attack: Any, **others: Any) -> ScoreTable:
        """Build a table from columns or from single values that stand for a whole column."""
        given = {"success": True, "label": -1, "l2": np.nan, "linf": np.nan, **others}
        given |= {"source": source, "part": part, "attack": attack}
        types = (np.int64, np.str_, np.str_, np.bool_, np.int64, np.float32, np.float32)
        columns: list[Any] = [
            np.broadcast_to(np.asarray(given[name], dtype), len(logits))
            for name, dtype in zip(_COLUMNS, types, strict=True)
        ]
        return ScoreTable(**dict(zip(_COLUMNS, columns, strict=True)), logits=logits)

    @staticmethod
    def join(tables: Sequence[ScoreTable]) -> ScoreTable:
        names = (*_COLUMNS, "logits")
        columns = {name: np.concatenate([vars(table)[name] for table in tables]) for name in names}
        gates = {name: np.concatenate([t.gates[name] for t in tables]) for name in tables[0].gates}
        return ScoreTable(**columns, provenance=tables[0].provenance, gates=gates)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: Any) -> ScoreTable:
        columns = {name: vars(self)[name][rows] for name in (*_COLUMNS, "logits")}
        return replace(self, **columns, gates={k: v[rows] for k, v in self.gates.items()})

    @property
    def is_clean(self) -> NDArray[np.bool_]:
        return self.attack == CLEAN

    @property
    def is_attacked(self) -> NDArray[np.bool_]:
        return ~self.is_clean & ~np.strings.startswith(self.attack, HARMLESS)

    @property
    def predicted(self) -> NDArray[np.int64]:
        return self.logits[:, 0].argmax(axis=1)

    @property
    def is_finite(self) -> NDArray[np.bool_]:
        return np.isfinite(self.logits).all(axis=(1, 2))

    def attacks(self) -> list[str]:
        """The attacks' names, in the order of their settings and then of their rows."""
        present = dict.fromkeys(self.attack[self.is_attacked].tolist())
        return list({name: None for name in self.provenance.attacks if name in present} | present)

    def with_views(self, positions: Sequence[int]) -> ScoreTable:
        """Keep the image itself and the views at these positions, counted from 0."""
        logits, old = (
            self.logits[:, [0, *(position + 1 for position in positions)]],
            self.provenance,
        )
        names = [old.views[position] for position in positions if old.views]
        own = {name: old.own_views[name] for name in names if name in old.own_views}
        return replace(
            self, logits=logits, provenance=structs.replace(old, views=names, own_views=own)
        )

    def write(self, path: PathLike) -> None:
        classes = self.logits.shape[2]
        columns = {name: np.ascontiguousarray(vars(self)[name]) for name in _COLUMNS}
        columns |= {_GATE + name: _cells(scores) for name, scores in self.gates.items()}
        table = pa.table({**columns, "logits": _cells(self.logits)})
        header = to_text({"version": FORMAT_VERSION, "classes": classes, "info": self.provenance})
        metadata = {_KEY: header, _KEY + b".crc32": str(zlib.crc32(header.encode()))}
        with atomic(path) as partial:
            pq.write_table(
                table.replace_schema_metadata(metadata),
                partial,
                compression="zstd",
                use_dictionary=["part", "attack"],
                write_page_checksum=True,
            )

    @staticmethod
    def read(path: PathLike) -> ScoreTable:
        table = read_parquet(Path(path))
        if not is_ours(table):
            raise InputError(f"{path} is not a score table that scoreguard wrote")
        return from_arrow(table, Path(path))


def _cells(values: NDArray[Any]) -> pa.Array:
    flat = pa.array(values.astype(np.float32, copy=False).reshape(-1))
    width = math.prod(values.shape[1:])
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, width)


def _values(column: pa.ChunkedArray) -> NDArray[np.float32]:
    if not pa.types.is_fixed_size_list(column.type):
        return column.to_numpy()
    return column.combine_chunks().flatten().to_numpy().reshape(-1, column.type.list_size)


def read_parquet(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            metadata = file.metadata
            # The footer has exact counts, but asking a damaged one for them aborts the process.
            for row in islice(file.iter_batches(1), 1):
                width = sum(len(_leaves(column)) for column in row.columns)
                require_within_limit(metadata.num_rows * width, path)
            table = file.read()
        table.validate(full=True)
        if len(table) != metadata.num_rows or len(set(table.column_names)) != table.num_columns:
            raise ValueError("its rows or columns do not add up")
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is not readable parquet ({describe(error)})") from error
    return table


def _leaves(column: pa.Array) -> pa.Array:
    is_list = pa.types.is_nested(column.type) and hasattr(column, "value_lengths")
    return _leaves(column.flatten()) if is_list and not pa.types.is_map(column.type) else column


def require_within_limit(values: int, path: Path) -> None:
    if values > MAX_SCORES:
        raise InputError(
            f"{path} holds {values:,} values, over the limit of {MAX_SCORES:,}; split it"
        )


def is_ours(table: pa.Table) -> bool:
    keys = table.schema.metadata or {}
    return any(key.startswith(_KEY) for key in keys) or {*_COLUMNS, "logits"} <= set(
        table.column_names
    )


def from_arrow(table: pa.Table, path: Path) -> ScoreTable:
    try:
        metadata = table.schema.metadata
        if int(metadata[_KEY + b".crc32"]) != zlib.crc32(metadata[_KEY]):
            raise ValueError("its header fails its checksum")
        header = json.loads(metadata[_KEY])
        if header["version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer scoreguard; upgrade to read it")
        if any(column.null_count for column in table.columns):
            raise ValueError("it has empty cells")
        passes = table["logits"].type.list_size // header["classes"]
        logits = _values(table["logits"]).reshape(len(table), passes, header["classes"])
        read = ScoreTable.of(logits, **{name: table[name].to_numpy() for name in _COLUMNS})
        provenance = from_json(header["info"], Provenance)
        gates = {name: _values(table[_GATE + name]) for name in provenance.gates}
        return replace(read, provenance=provenance, gates=gates)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, pa.ArrowException) as error:
        raise InputError(f"{path} is a damaged score table ({describe(error)})") from error
