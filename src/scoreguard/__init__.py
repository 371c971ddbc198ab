"""Tell which images were adversarially perturbed, from a classifier's class scores alone."""

import importlib
from typing import TYPE_CHECKING, Any

from scoreguard.errors import ScoreguardError

if TYPE_CHECKING:
    from scoreguard import attacks
    from scoreguard.detection.detector import Detector
    from scoreguard.detection.verdicts import Verdicts
    from scoreguard.models.classifier import Classifier
    from scoreguard.pipeline.attacking import write_attacked
    from scoreguard.pipeline.auditing import audit
    from scoreguard.pipeline.evaluation import evaluate
    from scoreguard.pipeline.fitting import fit
    from scoreguard.pipeline.guard import Guard
    from scoreguard.pipeline.loading import load
    from scoreguard.pipeline.results import fit_scores

__version__ = "0.2.0"
__all__ = [
    "Classifier",
    "Detector",
    "Guard",
    "ScoreguardError",
    "Verdicts",
    "attacks",
    "audit",
    "evaluate",
    "fit",
    "fit_scores",
    "load",
    "write_attacked",
]

# Imported on first use, so that work on scores alone never loads torch.
_HOMES = {
    "Classifier": "models.classifier",
    "Detector": "detection.detector",
    "Guard": "pipeline.guard",
    "Verdicts": "detection.verdicts",
    "audit": "pipeline.auditing",
    "evaluate": "pipeline.evaluation",
    "fit": "pipeline.fitting",
    "fit_scores": "pipeline.results",
    "load": "pipeline.loading",
    "write_attacked": "pipeline.attacking",
}


def __getattr__(name: str) -> Any:
    if name in ("attacks", "deploy", "paper"):
        return importlib.import_module(f"scoreguard.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"scoreguard.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'scoreguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
