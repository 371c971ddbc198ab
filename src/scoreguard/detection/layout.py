"""Which field of a detector is which array of its file. docs/formats.md describes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from scoreguard.detection.attack_scores import AttackScores
from scoreguard.detection.gates import SCORES, Gate
from scoreguard.detection.likeness import Likeness
from scoreguard.detection.methods import METHODS
from scoreguard.detection.recovery import Recovery
from scoreguard.detection.scorer import FITTED
from scoreguard.detection.screening import Screen
from scoreguard.detection.storage import NETWORKS, Arrays, Header
from scoreguard.detection.svm import SVM
from scoreguard.scores.kinds import Array

_FACTS, _PLAIN = ("method", "fpr", "classes", "passes"), ("calibration", "shifts", "harmless")


def laid_out(fields: Mapping[str, Any]) -> tuple[Header, Arrays]:
    parts = {name: vars(fields[name]) for name in (*FITTED, "likeness") if fields[name]}
    parts["flawed"], attacked = fields["flawed"], fields["attacked"]
    if screen := fields["screen"]:
        parts["screen.features"], parts["screen.rule"] = vars(screen.features), vars(screen.rule)
        parts["screen.exit"] = {"limit": screen.limit, "width": screen.width}
    for name, gate in fields["gates"].items():
        parts[f"gates.{name}"] = {k: v for k, v in vars(gate).items() if k != "network"}
        parts[NETWORKS + name] = gate.network
    arrays = {f"{name}.{k}": v for name, part in parts.items() for k, v in part.items()}
    arrays |= {name: fields[name] for name in _PLAIN} | {"attacked": attacked.rows}
    facts = {name: fields[name] for name in _FACTS}
    return Header(**facts, info=fields["provenance"], attacked=attacked.names), arrays


def gathered(header: Header, arrays: Arrays) -> dict[str, Any]:
    def part(prefix: str) -> Mapping[str, Array]:
        named = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        return {name: values if values.ndim else float(values) for name, values in named.items()}

    method, recovery, likeness = METHODS[header.method], part("recovery."), part("likeness.")
    screen = None
    if bounds := part("screen.exit."):
        fitted = method.features(**part("screen.features.")), SVM(**part("screen.rule."))
        screen = Screen(*fitted, **bounds)
    return {
        "screen": screen,
        **{name: getattr(header, name) for name in _FACTS},
        "shifts": np.zeros(header.classes),
        **{name: arrays[name] for name in _PLAIN if name in arrays},
        "provenance": header.info,
        "features": method.features(**part("features.")),
        "rule": method.rule(**part("rule.")),
        "recovery": Recovery(**recovery) if recovery else Recovery.plain(header.passes),
        "likeness": Likeness(**likeness) if likeness else None,
        "flawed": part("flawed."),
        "attacked": AttackScores(header.attacked, arrays.get("attacked", AttackScores().rows)),
        "gates": {
            name: Gate(**part(f"gates.{name}."), network=part(f"{NETWORKS}{name}."))
            for name in ((SCORES, *header.info.gates) if header.info.gates else ())
        },
    }
