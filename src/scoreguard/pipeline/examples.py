"""What a report shows beyond the score table: sample attacks, and the time that a check takes."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scoreguard.attacks.driver import Sample, run
from scoreguard.data.readings import has_several
from scoreguard.detection.metrics import rate
from scoreguard.detection.sides import COMMON, sides_of
from scoreguard.detection.splits import TEST
from scoreguard.detection.table import ScoreTable
from scoreguard.pipeline.guard import Guard
from scoreguard.pipeline.mixture import Recipe
from scoreguard.pipeline.survey import Survey
from scoreguard.report.gallery import Example


def gallery(
    guard: Guard, seen: Survey, table: ScoreTable, recipes: Sequence[Recipe]
) -> list[Example]:
    """One success of each attack in the test part, made again since shards keep no pixels."""
    names = guard.detector.info["class_names"]
    examples = []
    for turn, recipe in enumerate(recipes):
        tried = (table.attack == recipe.name) & (table.part == TEST)
        rows = np.flatnonzero(tried & table.success & sides_of(table)[recipe.side or COMMON])
        if not len(rows):
            continue
        row = rows[turn % len(rows)]
        original = seen.images.read([table.source[row]], guard.runner.frame).pixels
        sample = Sample.of(
            guard.runner, torch.from_numpy(original), torch.tensor([table.label[row]])
        )
        result = run(recipe.attack, sample)
        if not result.success[0]:  # The row was that of a copy.
            continue
        attacked = result.images.numpy()
        verdict = guard.check_pixels(attacked)
        before, after = (
            names[i] if names else str(i) for i in (table.label[row], verdict.label[0])
        )
        examples.append(
            Example(recipe.name, original[0], attacked[0], before, after, bool(verdict.flagged[0]))
        )
    return examples


def add_readings(
    metrics: dict[str, Any], guard: Guard, seen: Survey, chosen: NDArray[np.bool_]
) -> None:
    """The score table has each file's first reading. Measure false alarms with the others too."""
    images, frame = seen.images, guard.runner.frame
    rows = [row for row in seen.rows[chosen].tolist() if has_several(images.fetch(row)[0], frame)]
    if rows:
        flagged = guard.check(images.subset(rows)).flagged
        metrics["methods"][metrics["method"]]["false_alarms_after"]["readings"] = rate(flagged)


def model_facts(guard: Guard, seen: Survey) -> dict[str, Any]:
    runner = guard.runner
    pixels = seen.images.read(seen.rows[: runner.batch_size], runner.frame).pixels
    images = torch.from_numpy(pixels).to(runner.device)

    def milliseconds(work: Any) -> float:
        work()
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start) / len(pixels)

    return {
        "name": guard.classifier.name,
        "accuracy": seen.accuracy,
        "output": runner.output,
        "has_gradients": runner.has_gradients,
        "device": str(runner.device),
        "model_milliseconds": milliseconds(
            lambda: runner.in_batches(lambda rows: runner.adapter(images[rows]).cpu(), len(images))
        ),
        "check_milliseconds": milliseconds(lambda: guard.check_pixels(pixels)),
    }
