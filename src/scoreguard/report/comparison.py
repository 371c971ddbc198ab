"""Two runs side by side, as a table for the terminal or in Markdown."""

import re

from scoreguard.evaluation.comparison import WORSE, Comparison, Row
from scoreguard.evaluation.rates import Rate
from scoreguard.report.text import aligned
from scoreguard.report.wording import counted, interval, share

_TITLES = ["", "first (95% interval)", "second", "change in points", "the second is"]


def as_table(comparison: Comparison) -> list[str]:
    return [_conclusion(comparison), "", *aligned([_TITLES, *map(_cells, comparison.rows)])]


def as_markdown(comparison: Comparison) -> list[str]:
    header, *rows = (
        f"| {' | '.join(map(_escaped, cells))} |"
        for cells in (_TITLES, *map(_cells, comparison.rows))
    )
    return [_escaped(_conclusion(comparison)), "", header, "|---|--:|--:|--:|---|", *rows]


def _conclusion(comparison: Comparison) -> str:
    first, second = comparison.runs
    finding = "no worse than chance allows"
    if worse := sum(row.verdict == WORSE for row in comparison.rows):
        finding = f"WORSE beyond chance, in {worse} of {len(comparison.rows)} rows"
    return f"At {share(comparison.fpr)} false alarms and against {first}, {second} is {finding}."


def _cells(row: Row) -> list[str]:
    rates = (
        f"{counted(r, 1)} ({interval(r)})" if r.count else "n/a" for r in (row.first, row.second)
    )
    verdict = row.verdict.upper() if row.verdict == WORSE else row.verdict
    return [f"{row.measure}: {row.name}", *rates, _change(row.difference), verdict]


def _change(change: Rate) -> str:
    ends = [100 * each for each in (change.rate, change.low, change.high) if each is not None]
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*ends) if ends else "n/a"


def _escaped(text: str) -> str:
    """Names of attacks and runs are the user's. No web address, mention or markup is made."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=\S)|(?<=www)\.", lambda m: f"&#{ord(m[0])};", text)
