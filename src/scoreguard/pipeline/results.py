"""The end of every fit: three methods side by side, and the run's four files."""

from functools import partial
from pathlib import Path
from typing import Any

from scoreguard.detection.detector import Detector, require_method
from scoreguard.detection.features import METHODS
from scoreguard.detection.labelled import as_table, combine
from scoreguard.detection.measuring import measure
from scoreguard.detection.table import ScoreTable
from scoreguard.detection.user_scores import read_scores
from scoreguard.files import PathLike, write_bytes, write_json
from scoreguard.pipeline.run_folder import DETECTOR, METRICS, REPORT, SCORES, RunFolder, open_run
from scoreguard.report.gallery import Example

FIT_OUTPUTS = (SCORES, METRICS, REPORT, DETECTOR)


def fit_methods(
    table: ScoreTable, method: str, fpr: float, seed: int
) -> tuple[Detector, dict[str, Any]]:
    """The detector asked for, and the metrics of all three methods."""
    detectors = {name: Detector.from_table(table, name, fpr, seed) for name in METHODS}
    return detectors[method], measure(table, detectors, method)


def publish(
    folder: RunFolder,
    table: ScoreTable,
    metrics: dict[str, Any],
    examples: list[Example],
    detector: Detector | None = None,
) -> None:
    def write_report(path: Path) -> None:
        from scoreguard.report.page import render

        write_bytes(path, render(metrics, examples).encode(errors="backslashreplace"))

    outputs: dict[str, Any] = {
        SCORES: table.write,
        METRICS: partial(write_json, content=metrics),
        REPORT: write_report,
    }
    folder.publish(
        outputs | ({DETECTOR: partial(detector.save, overwrite=True)} if detector else {})
    )


def fit_scores(
    scores: PathLike,
    adversarial: PathLike | None = None,
    *,
    method: str = "views",
    fpr: float = 0.05,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> tuple[Detector, dict[str, Any]]:
    """Fit and measure a detector on a score table, with no model and no torch.

    `scores` holds clean and attacked rows or, with `adversarial`, the clean rows alone.
    """
    require_method(method)
    with open_run(out, FIT_OUTPUTS, overwrite=overwrite) as folder:
        folder.spare([scores, adversarial])
        given = (
            read_scores(scores, labelled=True)
            if adversarial is None
            else combine(scores, adversarial)
        )
        table = given if isinstance(given, ScoreTable) else as_table(given, fpr, seed, test=True)
        detector, metrics = fit_methods(table, method, fpr, seed)
        publish(folder, table, metrics, [], detector)
    return detector, metrics
