"""The measured tables as records. docs/formats.md describes tables.json."""

from msgspec import Struct

from scoreguard.evaluation.rates import Rate
from scoreguard.records import Scalars

FORMAT_VERSION = 1


class AttackRow(Struct, frozen=True):
    settings: Scalars
    accuracy: Rate
    success: Rate
    mean_l2: float


class DetectionRow(Struct, frozen=True):
    """For each method, its "accuracy" and its "f1"."""

    test_rows: int
    margin: dict[str, Rate]
    paper: dict[str, Rate]
    views: dict[str, Rate]


class Network(Struct, frozen=True):
    protocol: Scalars
    accuracy: float
    views: list[str]
    attacks: dict[str, AttackRow]
    detection: dict[str, DetectionRow]


class Tables(Struct, frozen=True):
    format_version: int
    networks: dict[str, Network]
