"""What a saved detector would catch at any rate, without running an attack."""

from typing import TYPE_CHECKING

from scoreguard.detection.detector import Detector
from scoreguard.evaluation.outlook import outlook_of
from scoreguard.records import Json, to_json

if TYPE_CHECKING:
    from scoreguard.guard import Guard


def outlook(source: Guard | Detector, fpr: float | None = None) -> Json:
    """The share caught at `fpr`, by `attackers` and by `attacks`, worst first.

    It rests on the scores of the attacks that `fit` measured. Both are empty where the detector
    keeps none, or where that rate needs `more_images` to calibrate on.

    >>> scoreguard.outlook(guard)["attackers"]["white-box"]["rate"] > 0.5
    True
    >>> scoreguard.outlook(guard, fpr=0.001)["more_images"] > 900
    True
    """
    return to_json(outlook_of(source if isinstance(source, Detector) else source.detector, fpr))
