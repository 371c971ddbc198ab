"""What every job takes, beside its own arguments."""

from typing import TypedDict

from msgspec import Struct

from scoreguard.errors import InputError
from scoreguard.files import PathLike


class JobOptions(TypedDict, total=False):
    use_labels: bool
    overwrite: bool
    progress: bool


class AuditOptions(JobOptions, total=False):
    out: PathLike | None


class RunOptions(AuditOptions, total=False):
    limit: int | None
    ray: str | None


class Settings(Struct, frozen=True):
    seed: int = 0
    limit: int | None = None
    ray: str | None = None
    use_labels: bool = True
    out: PathLike | None = None
    overwrite: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"seed must be 0 or more, not {self.seed}")
