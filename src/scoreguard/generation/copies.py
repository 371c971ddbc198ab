"""Getting a run its hardened copy: trained once, however often the run is resumed, or given."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scoreguard.detection.methods import Method
from scoreguard.errors import InputError, ModelError
from scoreguard.generation.assignment import Assignment
from scoreguard.generation.run_folder import RunFolder
from scoreguard.hardening import training
from scoreguard.hardening.copy import Copy, own_network
from scoreguard.hardening.pool import pooled
from scoreguard.hardening.recipe import EPSILON, Hardening
from scoreguard.models.classifier import Classifier, as_classifier
from scoreguard.models.trainer import Weights
from scoreguard.records import to_text
from scoreguard.scores.table import FIT
from scoreguard.terminal import notify

_PROBES = 256


@dataclass(frozen=True)
class Hardened:
    weights: Weights
    model: Classifier | None = None
    seen: str = ""
    """The digests of the images that trained it, in hexadecimal."""
    notices: list[str] = field(default_factory=list)


def wanted_copy(
    method: Method, model: Classifier, images: Any, steps: int | None, epsilon: float, robust: Any
) -> Hardening | Classifier | None:
    if images is None and (steps is not None or epsilon != EPSILON):
        raise InputError(
            "the steps and epsilon of hardening have a use only with --harden (harden=)"
        )
    if images is None and robust is None:
        return None
    if images is not None and robust is not None:
        raise InputError("give images to harden a copy on, or a hardened model, not both")
    if not method.takes_gates:
        raise InputError(f"the method {method.name} takes no hardened copy; use the method views")
    if robust is not None:
        return as_classifier(robust)
    return Hardening.on(images, model.inputs.channels, steps, epsilon)


def hardened(
    wanted: Hardening | Classifier, assignment: Assignment, folder: RunFolder, show: bool
) -> Hardened:
    survey, seed, runner = assignment.survey, assignment.seed, assignment.survey.runner
    rows = survey.balanced(assignment.parts == FIT, assignment.scarce, seed)[:_PROBES]
    probe = survey.sample(np.sort(rows))
    if isinstance(wanted, Classifier):
        return Hardened(Copy.given(wanted, probe).stored(runner, with_weights=False), wanted)
    network, images = own_network(runner), wanted.usable(runner, seed)
    if not runner.has_gradients:
        raise ModelError(
            "the model gives no gradients, so no copy of it can be hardened; "
            "fit with a robust model of your own (--hardened-model)"
        )
    taken = np.concatenate([survey.digests, *(own.survey.digests for own in assignment.own)])
    taken = taken if wanted.is_watched else taken[:0]
    with pooled(images, runner, taken, folder.scratch, show) as pool:
        for notice in pool.notices:
            notify(notice)
        seen = pool.digests.tobytes().hex()
        # Named by all that it follows from, so that a run may go on with other training images.
        key = to_text([seen, wanted.steps, wanted.epsilon])
        name = f"copy-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        checkpoint = folder.scratch and folder.scratch / f"{name}.checkpoint"
        weights = folder.trained(
            name, lambda: training.train(network, pool, probe, wanted, seed, checkpoint, show)
        )
        return Hardened(weights, None, seen, pool.notices)
