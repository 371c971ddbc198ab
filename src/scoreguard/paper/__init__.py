"""Uelwer, Michels and De Candido, "Learning to Detect Adversarial Examples Based on Class Scores".

Its three networks, their training, and its tables with the method `views` beside them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scoreguard.paper.networks import network
    from scoreguard.paper.protocol import Scale, reproduce
    from scoreguard.paper.tables import recompute

__all__ = ["Scale", "network", "recompute", "reproduce"]

# Imported on first use, since the tables can be recomputed without torch.
_HOMES = {
    "Scale": "protocol",
    "network": "networks",
    "recompute": "tables",
    "reproduce": "protocol",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
