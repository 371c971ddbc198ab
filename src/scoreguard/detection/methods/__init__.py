"""The detection methods. Each file here is imported, and its `Method` registers itself."""

import importlib
import pkgutil

from scoreguard.detection.methods.base import METHODS, Method, method_for

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

BASELINES = ("margin", "paper", "views")
"""The methods that every report sets side by side."""
__all__ = ["BASELINES", "METHODS", "Method", "method_for"]
