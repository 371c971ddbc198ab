"""The check command."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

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
    detector: o.DetectorFile,
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH]...", help="Images, folders, parquet or .npz files."),
    ] = None,
    model: o.Model = None,
    scores: o.Scores = None,
    format: Annotated[
        Literal["table", "json", "csv"], Option(help="json is JSON Lines.")
    ] = "table",
    fpr: o.NewRate = None,
    weights: o.Weights = None,
    preprocess: o.Preprocess = None,
    device: o.Device = None,
) -> None:
    """Give a verdict for each image. Exit status: 0 none flagged, 1 some flagged, 2 error."""
    passed_over = PassedOver()
    if scores:
        from scoreguard.detection.detector import Detector

        if paths:
            raise InputError("give images or --scores, not both")
        o.refuse_with_scores(model=model, preprocess=preprocess)
        loaded = Detector.load(detector).with_fpr(fpr)
        batches = _rows(loaded, scores)
    else:
        if not paths:
            raise InputError("give the images to check, or --scores")
        guard = o.guard(detector, model, weights, device, preprocess, fpr)
        loaded, batches = guard.detector, guard.stream_paths(paths, passed_over=passed_over)
    write = None
    counts = Counter[str]()
    for names, verdicts in batches:
        write = write or verdict_writer(format, loaded.info.get("class_names"))
        for name, record in zip(names, verdicts.records(), strict=True):
            write({"path": name, **record})
            counts[
                "errors" if record["error"] else "flagged" if record["flagged"] else "clean"
            ] += 1
        sys.stdout.flush()
    if not counts:
        raise InputError(f"found no images to check. {passed_over}".strip(" ."))
    notify(
        f"{counts['clean']} clean, {counts['flagged']} flagged, "
        f"{counts['errors']} could not be judged. {passed_over}".strip()
    )
    raise Exit(2 if counts["errors"] else 1 if counts["flagged"] else 0)


def _rows(detector: "Detector", table: Path) -> Iterator[tuple[list[str], "Verdicts"]]:
    from scoreguard.detection.user_scores import read_scores

    given = read_scores(table)
    logits, errors = detector.logits_of(given)
    verdicts, names = detector.judge(logits, errors=errors), getattr(given, "names", None)
    for start in range(0, len(verdicts), _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(verdicts)))
        yield names[rows] if names else list(map(str, range(rows.start, rows.stop))), verdicts[rows]
