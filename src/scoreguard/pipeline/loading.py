"""Opening a detector file, with or without its model."""

from typing import TYPE_CHECKING, Any, overload

from scoreguard.detection.detector import Detector
from scoreguard.files import PathLike

if TYPE_CHECKING:
    from scoreguard.pipeline.guard import Guard


@overload
def load(path: PathLike) -> Detector: ...
@overload
def load(path: PathLike, model: Any) -> "Guard": ...
def load(path: PathLike, model: Any = None) -> "Detector | Guard":
    """With `model`, a `Guard` that checks images; any other model than the fitted one is refused.

    Without, a `Detector` that checks scores, and torch is not imported.
    """
    detector = Detector.load(path)
    if model is None:
        return detector
    from scoreguard.pipeline.guard import Guard

    return Guard.attach(detector, model)
