"""The check command."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from scoreguard.cli import options as o
from scoreguard.cli.output import verdict_writer
from scoreguard.errors import InputError
from scoreguard.terminal import PassedOver, notify

if TYPE_CHECKING:
    from scoreguard.detection.detector import Detector
    from scoreguard.detection.verdicts import Verdicts

_ROWS_AT_ONCE = 10_000


def check(
    saved: o.Saved,
    watching: o.Watching,
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH]...", help="Images, folders, parquet or .npz files."),
    ] = None,
    scores: o.Scores = None,
    format: Annotated[
        Literal["table", "json", "csv"], Option(help="json is JSON Lines.")
    ] = "table",
    caller: Annotated[str, Option(help="Whose images the monitor takes these for.")] = "check",
    report: Annotated[
        Path | None, Option(help="Write an HTML page of the flagged images, for their review.")
    ] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Give a verdict for each image. Exit status: 0 none flagged, 1 some flagged, 2 error."""
    from scoreguard.report.review import Review

    passed_over = PassedOver()
    if bool(scores) == bool(paths):
        raise InputError(
            "give images or --scores, not both"
            if paths
            else "give the images to check, or --scores"
        )
    with ExitStack() as stack:
        if scores:
            o.refuse_with_scores(
                model=saved.model, preprocess=saved.preprocess, monitor=watching.monitor
            )
            detector, inputs = saved.detector(), [scores]
        else:
            guard = saved.guard()
            detector, inputs = guard.detector, [*(paths or ()), *guard.files_read]
        review = Review(report, detector, [saved.path, *inputs], overwrite=overwrite)
        if scores:
            batches = review.of_scores(_rows(detector, scores))
        else:
            judging: Any = guard.judging
            if watching.monitor:
                judging = partial((monitor := watching.around(guard)).judging, caller=caller)
                stack.enter_context(monitor.saving())
            parts = guard.batches_under(paths or (), passed_over)
            batches = review.of_images(parts, judging, guard.pictured)
        with review:
            counts = _print(batches, format, detector)
    if not counts:
        raise InputError("found no images to check")
    notify(
        f"{counts['clean']} clean, {counts['flagged']} flagged, "
        f"{counts['error']} could not be judged. {passed_over}".strip()
    )
    if watching.monitor:
        notify(
            f"{counts['repeat']} were repeats, and {counts['caller_alarm']} came under an alarm."
        )
    is_failed = counts["error"] or counts["monitor_out"]
    raise Exit(2 if is_failed else 1 if counts["flagged"] or counts["caller_alarm"] else 0)


def _print(
    batches: Iterable[tuple[list[str], Verdicts]], format: str, detector: Detector
) -> Counter[str]:
    write, counts = None, Counter[str]()
    for names, verdicts in batches:
        write = write or verdict_writer(format, verdicts.fields, detector.provenance.class_name)
        for name, record in zip(names, verdicts.records(), strict=True):
            write({"path": name, **record})
            counts["error" if record["error"] else "flagged" if record["flagged"] else "clean"] += 1
            counts.update(
                key for key in ("repeat", "caller_alarm", "monitor_out") if record.get(key)
            )
        sys.stdout.flush()
    return counts


def _rows(detector: Detector, table: Path) -> Iterator[tuple[list[str], Verdicts]]:
    from scoreguard.scores.user_tables import read_scores

    given = read_scores(table)
    verdicts, names = detector.check_table(given), getattr(given, "names", None)
    for start in range(0, len(verdicts), _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(verdicts)))
        yield names[rows] if names else list(map(str, range(rows.start, rows.stop))), verdicts[rows]
