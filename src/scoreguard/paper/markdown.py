"""The measured tables as Markdown, with the published figures beside them."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from scoreguard.detection.methods import BASELINES
from scoreguard.evaluation.rates import Rate
from scoreguard.paper import published
from scoreguard.paper.results import Network, Tables
from scoreguard.report.wording import settings


def markdown(result: Tables) -> str:
    networks = result.networks
    sections = [
        "Rates are in percent, with 95% intervals in brackets.",
        "### Table 1: attacks",
        _attacks(networks),
    ]
    for title, rows in (("2: one attack", published.ATTACKS), ("3: two attacks", published.PAIRS)):
        for figure, name in (("accuracy", "accuracy"), ("f1", "F1")):
            sections += [f"### Table {title}, {name}", _detection(networks, rows, figure)]
    return "\n\n".join([*sections, _errors(networks)]) + "\n"


def _errors(networks: dict[str, Network]) -> str:
    rows = [row for found in networks.values() for row in found.detection.values()]
    means = [
        f"`{method}` {100 * mean(1 - getattr(row, method)['accuracy'].rate for row in rows):.1f}"
        for method in BASELINES
    ]
    return f"Mean error over the {len(rows)} rows: {', '.join(means)}."


def _attacks(networks: dict[str, Network]) -> str:
    lines = []
    for name, found in networks.items():
        title, clean = published.NETWORKS[name], published.CLEAN_ACCURACY[name]
        lines.append([title, "None", "", "", f"{100 * found.accuracy:.2f}", clean, "", ""])
        for attack, facts in found.attacks.items():
            accuracy, norm = published.ATTACK_RESULTS[name, attack]
            cells = [settings(facts.settings), facts.accuracy.count, _cell(facts.success)]
            cells += [_cell(facts.accuracy), f"{accuracy:.2f}"]
            cells += [f"{facts.mean_l2:.4f}", f"{norm:.4f}"]
            lines.append([title, *cells])
    header = ["Network", "Attack", "Images", "Success", "Accuracy", "Published", "Mean L2"]
    return _table([*header, "Published"], lines)


def _detection(networks: dict[str, Network], rows: Sequence[str], figure: str) -> str:
    lines, values = [], []
    for name, found in networks.items():
        for row in rows:
            measured = [getattr(found.detection[row], method)[figure] for method in BASELINES]
            printed = published.DETECTION[name, row][2 * (figure == "f1") :][:2]
            values.append([*printed, *(100 * each.rate for each in measured)])
            cells = [*(f"{value:.2f}" for value in printed), *map(_cell, measured)]
            lines.append([published.NETWORKS[name], row, *cells])
    lines.append(["Mean", "", *(f"{mean(column):.1f}" for column in zip(*values, strict=True))])
    header = ["Network", "Attack", "Published margin", "Published SVM"]
    return _table([*header, *(f"`{method}`" for method in BASELINES)], lines)


def _cell(rate: Rate) -> str:
    figures = [100 * value for value in (rate.rate, rate.low, rate.high) if value is not None]
    return "{:.1f} ({:.1f}\N{EN DASH}{:.1f})".format(*figures) if figures else "n/a"


def _table(header: Sequence[str], lines: Sequence[Sequence[Any]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
