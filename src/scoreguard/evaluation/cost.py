"""What a check costs on this machine, and the best detector within a given cost."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from scoreguard.detection.detector import Detector
from scoreguard.detection.methods import Method
from scoreguard.detection.svm import SVM, Tuning
from scoreguard.errors import InputError
from scoreguard.generation.scoring import Scored
from scoreguard.generation.survey import Survey
from scoreguard.images.arrays import from_array
from scoreguard.images.decode import Pixels
from scoreguard.models.runner import Runner
from scoreguard.terminal import notify
from scoreguard.views import Observer
from scoreguard.views.readings import Checker

_SPARE = 0.9
_LEAST_SHARE, _FLAGGED_ANYWAY = 0.07, 0.02
"""Of clean images: the fewest worth passing on, and those that get all views for their label."""
_NO_VIEW = (
    "No view fits in {most:g} times the model's time, so the detector has none, and misses most "
    "faint attacks. It costs {none:.1f} times, and with one view it would cost {one:.1f}."
)


def require_cost(most: float | None) -> None:
    if most is not None and not most >= 1:
        raise InputError(f"max_cost is a multiple of the model's time, 1 or more, not {most}")


def model_and_check(checker: Checker, survey: Survey) -> tuple[float, float]:
    """The milliseconds for each image in a batch."""
    pixels = _sample(survey)
    works: list[Callable[[], object]] = [
        *_bare(checker.runner, pixels),
        partial(checker.pixels, pixels),
    ]
    *model, check = (1000 * each / len(pixels) for each in _seconds(works, rounds=1))
    return min(model), check


def within_cost(
    most: float, scored: Scored, method: Method, fpr: float, seed: int
) -> tuple[Scored, float]:
    """The first views that fit in `most` times the model's time, and the share of clean images
    that can get more than one of them."""
    runner, pixels = scored.survey.runner, _sample(scored.survey)
    detector = Detector.from_table(scored.table, method, fpr, Tuning(seed), scored.networks.weights)
    networks = replace(scored.networks, weights=detector.networks).built(runner)
    checker = Checker(detector, runner, Observer(scored.views, networks))
    own = Observer().pixels(runner, pixels).logits[:, 0]
    model, smaller, whole, seeing, gates, *views = _seconds(
        [
            *_bare(runner, pixels),
            partial(checker.files, from_array(pixels), range(len(pixels))),
            partial(checker.seen, pixels),
            partial(Observer((), networks).pixels, runner, pixels),
            *(partial(Observer([view]).pixels, runner, pixels, own) for view in scored.views),
        ],
        rounds=4,
    )
    model, fixed = min(model, smaller), gates + max(whole - seeing, 0)
    # The first view is worth too much to give it up for a margin.
    budget = max(_SPARE * most * model - fixed, min([most * model - fixed, *views[:1]]))
    count, share = affordable(budget, views, method.rule is SVM)
    notices = [
        _NO_VIEW.format(most=most, none=fixed / model, one=(fixed + first) / model)
        for first in views[:1]
        if not count
    ]
    for notice in notices:
        notify(notice)
    table, plain = (each.with_views(range(count)) for each in (scored.table, scored.plain[0]))
    kept: Any = {"table": table, "views": scored.views[:count], "plain": (plain, scored.plain[1])}
    return replace(scored, **kept, notices=scored.notices + notices), share


def affordable(budget: float, views: Sequence[float], can_exit: bool) -> tuple[int, float]:
    """More views for fewer images catch more than fewer views for all."""
    for count in range(len(views), 0, -1):
        left, later = budget - views[0], sum(views[1:count])
        if later <= left:
            return count, 1
        if can_exit and later and (share := left / later - _FLAGGED_ANYWAY) >= _LEAST_SHARE:
            return count, share
    return 0, 1


def _sample(survey: Survey) -> Pixels:
    return survey.decoded[survey.rows[: 2 * survey.runner.batch_size]]


def _bare(runner: Runner, pixels: Pixels) -> list[Callable[[], object]]:
    """The user's model as it is, in large and in small batches."""
    images = torch.from_numpy(pixels).to(runner.device)

    def work(passes: int) -> object:
        return runner.in_batches(
            lambda rows: runner.adapter(images[rows]).cpu(), len(images), passes
        )

    return [partial(work, 1), partial(work, 4)]


def _seconds(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The quickest of each. They take turns, since a machine's speed drifts."""
    moments = [time.perf_counter()]
    for work in [*works] * (1 + rounds):
        work()
        moments.append(time.perf_counter())
    return np.diff(moments).reshape(-1, len(works)).min(axis=0).tolist()
