"""Results on standard output."""

import csv
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from scoreguard.terminal import printable, spreadsheet_text


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def print_summary(metrics: Any, out: Path) -> None:
    from scoreguard.evaluation.metrics import Metrics
    from scoreguard.records import from_json
    from scoreguard.report.text import summary

    say(*summary(from_json(metrics, Metrics)), f"Report: {out / 'report.html'}")


def verdict_writer(
    format: str, fields: Sequence[str], class_name: Callable[[int], str]
) -> Callable[[Any], Any]:
    """Print the format's header, and return a function that prints one verdict."""
    if format == "json":
        return lambda record: print(json.dumps(record))
    if format == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(("path", *fields))
        return lambda record: writer.writerow(map(_cell, record.values()))

    width = 9 * ("repeat" in fields)

    def row(record: Any) -> None:
        stream = "ALARM" if record.get("caller_alarm") else "repeat" if record.get("repeat") else ""
        if record["error"]:
            say(f"{'ERROR':9}{stream:{width}}{'':68}{record['path']}: {record['error']}")
            return
        label, recovered = (
            class_name(record[key]).split(",")[0][:17] for key in ("label", "recovered_label")
        )
        verdict = "FLAGGED" if record["flagged"] else "clean"
        say(
            f"{verdict:9}{stream:{width}}{record['p_value']:7.4f}{record['score']:9.3f}  "
            f"{label:19}{recovered if record['flagged'] else '':19}"
            f"{record['reason'] or '':12}{record['path']}"
        )

    first = f"{'verdict':9}{'monitor':{width}.{width}}"
    say(f"{first}{'p-value':>7}{'score':>9}  {'label':19}{'recovered':19}{'reason':12}path")
    return row


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return spreadsheet_text(value) if isinstance(value, str) else value
