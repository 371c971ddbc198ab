"""Results as plain text, for the terminal."""

from scoreguard.evaluation.metrics import Audit, Metrics, Outlook
from scoreguard.report.wording import (
    counted,
    direction,
    floor_verdict,
    gates_alone,
    hardening_advice,
    harmless_cost,
    interval,
    levels,
    mistakes,
    percent,
    rare_names,
    share,
    shortage,
    transfer_caveat,
    worst,
)
from scoreguard.scores.table import OWN


def summary(metrics: Metrics) -> list[str]:
    """A fit or an evaluation in a few lines of plain text."""
    methods, own = metrics.methods.values(), metrics.own
    table = [["caught", *metrics.methods]]
    for name in metrics.attacks:
        table.append([name, *(counted(m.attacks[name].detection_rate) for m in methods)])
    table.append(["mean", *(counted(m.detection_rate) for m in methods)])
    for side in own.sides:
        table.append(
            [f"out of {side} classes", *(counted(m.sides[side].detection_rate) for m in methods)]
        )
    table.append(["false alarms", *(counted(m.false_alarm_rate, 1) for m in methods)])
    lines = [
        f"Method {metrics.method} caught {counted(own.detection_rate)} successful "
        f"attacks{direction(metrics)}, with {percent(own.false_alarm_rate, 1)} false alarms "
        f"(asked for: {share(metrics.fpr)}) on {metrics.images['test']} held-out images."
    ]
    if rare := own.sides.get("rare"):
        lines.append(
            f"Attacks out of {rare_names(metrics)} weigh half: it caught "
            f"{counted(rare.detection_rate)}, and flagged {counted(rare.false_alarm_rate)} "
            "clean images there."
        )
    lines += ["", *aligned(_by_attacker(metrics)), *filter(None, [transfer_caveat(metrics)])]
    lines += ["", *aligned(table), "", *_operating_points(metrics), *filter(None, [mistakes(own)])]
    if cost := [[title, *map(counted, rates)] for title, *rates in harmless_cost(metrics)]:
        lines += ["", *aligned([["your harmless images", "not fitted", "fitted"], *cost])]
    elif OWN in own.false_alarms_after:
        lines.append(f"It flagged {counted(own.false_alarms_after[OWN], 1)} harmless images.")
    lines += ["", *map(floor_verdict, metrics.floors)]
    if "views" in metrics.methods and not metrics.views:
        lines.append("No views were scored, so the method views had only the ranked scores.")
    advice = list(filter(None, [hardening_advice(metrics)]))
    if not (audit := metrics.audit):
        return [*lines, "These rates are for attackers who do not know of the detector.", *advice]
    evaded = ", ".join(f"{b.evasion_rate:.0%} at {levels(b.epsilon)}" for b in audit.budgets)
    undefended = ", ".join(percent(b.attackers["undefended"]) for b in audit.budgets)
    return [
        *lines,
        f"An attacker who holds the detector file got past it on at least {evaded}, "
        f"of {audit.images} images (with no detector: {undefended}).",
        *advice,
    ]


def _operating_points(metrics: Metrics) -> list[str]:
    points = metrics.operating_points
    rows = [["rate asked for", "false alarms", "worst attacker", "hardest attack"]]
    rows += [
        [share(p.fpr), counted(p.false_alarm_rate, 1), worst(p.attackers), worst(p.attacks)]
        for p in points
        if not p.more_images
    ]
    return [*aligned(rows), *(f"{share(p.fpr)} {shortage(p)}." for p in points if p.more_images)]


def outlook_summary(point: Outlook) -> list[str]:
    return [
        line
        for title, rates in {"attacker": point.attackers, "attack": point.attacks}.items()
        for line in aligned(
            [[f"{title}, worst first", "caught", "95% interval"]]
            + [[name, counted(rate, 1), interval(rate)] for name, rate in rates.items()]
        )
        if rates
    ]


def _by_attacker(metrics: Metrics) -> list[list[str]]:
    gates = gates_alone(metrics)
    titles = ["attacker, worst first", "caught", *(f"{gate} alone" for gate in gates)]
    return [[*titles, "at 1% alarms", "fools and passes", "label recovered"]] + [
        [
            who,
            counted(each.detection_rate),
            *(percent(each.gates[gate]) for gate in gates),
            percent(each.at_1_percent),
            counted(each.gets_through),
            percent(each.recovered),
        ]
        for who, each in metrics.own.attackers.items()
    ]


def audit_summary(audit: Audit) -> list[str]:
    rows = [["budget", *audit.budgets[0].attackers]]
    rows += [[levels(b.epsilon), *map(percent, b.attackers.values())] for b in audit.budgets]
    title = f"Misclassified and unflagged, of {audit.images} correctly classified images:"
    return [title, *aligned(rows)]


def aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        title.ljust(first)
        + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for title, *cells in rows
    ]
