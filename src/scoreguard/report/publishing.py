"""The files that a fit, an evaluation and an audit leave in their folder."""

from collections.abc import Callable, Sequence
from functools import partial

from scoreguard.detection.detector import Detector
from scoreguard.evaluation.metrics import Audit, Example, Metrics
from scoreguard.files import PathLike, write_bytes
from scoreguard.generation.run_folder import (
    AUDIT_OUTPUTS,
    DETECTOR,
    METRICS,
    REPORT,
    SCORES,
    RunFolder,
)
from scoreguard.records import write_json
from scoreguard.scores.table import ScoreTable


def publish(
    folder: RunFolder,
    table: ScoreTable,
    metrics: Metrics,
    examples: Callable[[], Sequence[Example]],
    detector: Detector | None = None,
) -> None:
    """`examples` is called only if there is a folder to write to."""
    if folder.path:
        report = partial(write_page, "report.html", metrics=metrics, examples=examples())
        outputs = {
            SCORES: table.write,
            METRICS: partial(write_json, content=metrics),
            REPORT: report,
        }
        saving = {DETECTOR: partial(detector.save, overwrite=True)} if detector else {}
        folder.publish({**outputs, **saving})  # type: ignore[dict-item]


def publish_audit(folder: RunFolder, audit: Audit) -> None:
    writers = partial(write_json, content=audit), partial(write_page, "audit.html", audit=audit)
    folder.publish(dict(zip(AUDIT_OUTPUTS, writers, strict=True)))


def write_page(template: str, path: PathLike, **values: object) -> None:
    from scoreguard.report.page import render  # Matplotlib is slow to import.

    write_bytes(path, render(template, **values).encode(errors="backslashreplace"))
