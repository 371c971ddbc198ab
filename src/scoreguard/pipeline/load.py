"""Opening a detector file, with or without its model."""

from typing import TYPE_CHECKING, Any, overload

from scoreguard.detection.detector import Detector
from scoreguard.files import PathLike

if TYPE_CHECKING:
    from scoreguard.guard import Guard


@overload
def load(path: PathLike) -> Detector: ...
@overload
def load(path: PathLike, model: Any, *, views: Any = (), hardened_model: Any = None) -> Guard: ...
def load(
    path: PathLike, model: Any = None, *, views: Any = (), hardened_model: Any = None
) -> Detector | Guard:
    """With `model`, a `Guard` that checks images. Without, a `Detector` that needs no torch.

    Any other model than the fitted one is refused. `views` takes your own view functions again,
    and `hardened_model` your own robust model.

    >>> guard.save("detector.safetensors")
    >>> scoreguard.load("detector.safetensors", model).views
    ['median']
    """
    detector = Detector.load(path)
    if model is None:
        return detector
    from scoreguard.guard import Guard

    return Guard.attach(detector, model, views, hardened_model)
