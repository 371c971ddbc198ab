"""Every error that scoreguard raises on purpose. Each message names its cause."""

import importlib
from types import ModuleType


class ScoreguardError(Exception):
    """The base of the errors below; the command line prints these as one line.

    >>> try:
    ...     scoreguard.load("missing.safetensors")
    ... except scoreguard.ScoreguardError as error:
    ...     print(error)
    there is no detector file at missing.safetensors
    """


class InputError(ScoreguardError, ValueError):
    """Images, scores, labels or settings that cannot be used."""


class UnreadableImageError(InputError):
    """One image that cannot be decoded. The images beside it may be fine."""


class ModelError(ScoreguardError, ValueError):
    """A classifier that cannot be loaded, run or trusted."""


class WrongModelError(ModelError):
    """A classifier other than the one that a detector was fitted for."""


class HardeningError(InputError):
    """A hardened copy that could not be trained on the given images."""


class DetectorFileError(ScoreguardError, ValueError):
    """A damaged, foreign or newer detector file."""


class OutputError(ScoreguardError):
    """A destination that is taken, or in use by another process."""


class StoreError(ScoreguardError):
    """A monitor's shared store that cannot be reached."""


class MissingExtraError(ScoreguardError, ImportError):
    """An optional dependency that is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}, which did not import ({error}); "
            f'in the scoreguard checkout, run: pip install ".[{extra}]"'
        ) from error


def describe(error: BaseException) -> str:
    """Someone else's exception as one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
