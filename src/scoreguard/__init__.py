"""Tell which images were adversarially perturbed, from class scores and from their texture."""

import importlib
from typing import TYPE_CHECKING, Any

from scoreguard.errors import ScoreguardError

if TYPE_CHECKING:
    from scoreguard import attacks
    from scoreguard.detection.detector import Detector
    from scoreguard.detection.methods import Method
    from scoreguard.detection.verdicts import Verdicts
    from scoreguard.guard import Guard
    from scoreguard.models.classifier import Classifier
    from scoreguard.monitor.monitor import Monitor
    from scoreguard.pipeline.attack import write_attacked
    from scoreguard.pipeline.audit import audit
    from scoreguard.pipeline.compare import compare
    from scoreguard.pipeline.evaluate import evaluate
    from scoreguard.pipeline.fit import fit
    from scoreguard.pipeline.fit_scores import fit_scores
    from scoreguard.pipeline.load import load
    from scoreguard.pipeline.outlook import outlook

__version__ = "0.2.0"
__all__ = [
    "Classifier",
    "Detector",
    "Guard",
    "Method",
    "Monitor",
    "ScoreguardError",
    "Verdicts",
    "attacks",
    "audit",
    "compare",
    "evaluate",
    "fit",
    "fit_scores",
    "load",
    "outlook",
    "write_attacked",
]

# Imported on first use, so that work on scores alone never loads torch.
_HOMES = {
    "Classifier": "models.classifier",
    "Detector": "detection.detector",
    "Guard": "guard",
    "Method": "detection.methods",
    "Monitor": "monitor.monitor",
    "Verdicts": "detection.verdicts",
    "audit": "pipeline.audit",
    "compare": "pipeline.compare",
    "evaluate": "pipeline.evaluate",
    "fit": "pipeline.fit",
    "fit_scores": "pipeline.fit_scores",
    "load": "pipeline.load",
    "outlook": "pipeline.outlook",
    "write_attacked": "pipeline.attack",
}


def __getattr__(name: str) -> Any:
    if name in ("attacks", "deploy", "paper"):
        return importlib.import_module(f"scoreguard.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"scoreguard.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'scoreguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
