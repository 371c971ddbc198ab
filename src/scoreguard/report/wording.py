"""How figures are written, in the HTML report and in the terminal alike."""

from typing import Any


def percent(rate: dict[str, Any] | None, decimals: int = 0) -> str:
    if not rate or rate["rate"] is None:
        return "n/a"
    # Rounding must not turn a miss into 100%.
    return f"{rate['rate']:.{1 if 0.995 <= rate['rate'] < 1 else decimals}%}"


def counted(rate: dict[str, Any] | None, decimals: int = 0) -> str:
    return f"{percent(rate, decimals)} of {rate['count']:,}" if rate and rate["count"] else "n/a"


def rare_names(metrics: dict[str, Any]) -> str:
    names = metrics["rare_classes"]
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"the rare class{'es' * (len(names) > 1)} {shown}"


def interval(rate: dict[str, Any] | None) -> str:
    if not rate or rate["rate"] is None:
        return ""
    return f"{100 * rate['low']:.0f}\N{EN DASH}{100 * rate['high']:.0f}"


def levels(epsilon: float) -> str:
    return f"{255 * epsilon:.3g}/255"


def settings(attack: dict[str, Any] | None) -> str:
    if not attack:
        return "your own"
    words = [attack["attack"].upper() if len(attack["attack"]) < 5 else attack["attack"].title()]
    if "epsilon" in attack:
        words.append(
            f"L2 {attack['epsilon']:g}" if attack["attack"] == "bim" else levels(attack["epsilon"])
        )
    if attack.get("confidence"):
        words.append(f"confidence {attack['confidence']:g}")
    if "steps" in attack:
        words.append(f"{attack['steps']} steps" + (" a round" if "rounds" in attack else ""))
    return ", ".join(words)


def summary(metrics: dict[str, Any]) -> list[str]:
    """A fit or an evaluation in a few lines of plain text."""
    methods = metrics["methods"]
    own = methods[metrics["method"]]
    table = [["caught", *methods]]
    table += [
        [name, *(counted(m["attacks"][name]["detection_rate"]) for m in methods.values())]
        for name in metrics["attacks"]
    ]
    table.append(["mean", *(counted(m["detection_rate"]) for m in methods.values())])
    for side in own["sides"]:
        rates = (m["sides"][side]["detection_rate"] for m in methods.values())
        table.append([f"out of {side} classes", *map(counted, rates)])
    table.append(["false alarms", *(counted(m["false_alarm_rate"], 1) for m in methods.values())])
    lines = [
        f"Method {metrics['method']} caught {counted(own['detection_rate'])} successful "
        f"attacks, with {percent(own['false_alarm_rate'], 1)} false alarms "
        f"(asked for: {100 * metrics['fpr']:g}%) on {metrics['images']['test']} held-out images."
    ]
    if own["sides"]:
        rare = own["sides"]["rare"]
        lines.append(
            f"Attacks out of {rare_names(metrics)} weigh half: it caught "
            f"{counted(rare['detection_rate'])}, "
            f"and flagged {counted(rare['false_alarm_rate'])} clean images there."
        )
    lines += ["", *_aligned(table), ""]
    if "views" in methods and not metrics["views"]:
        lines.append("No views were scored, so the method views had only the ranked scores.")
    if audit := metrics.get("audit"):
        evaded = ", ".join(
            f"{b['evasion_rate']:.0%} at {levels(b['epsilon'])}" for b in audit["budgets"]
        )
        undefended = ", ".join(percent(b["attackers"]["undefended"]) for b in audit["budgets"])
        return [
            *lines,
            f"An attacker who holds the detector file got past it on at least {evaded}, "
            f"of {audit['images']} images (with no detector: {undefended}).",
        ]
    return [*lines, "These rates are for attackers who do not know of the detector."]


def audit_summary(audit: dict[str, Any]) -> list[str]:
    names = list(audit["budgets"][0]["attackers"])
    rows = [["budget", *names]]
    rows += [
        [levels(b["epsilon"]), *(percent(b["attackers"][name]) for name in names)]
        for b in audit["budgets"]
    ]
    return [
        f"Misclassified and unflagged, of {audit['images']} correctly classified images:",
        *_aligned(rows),
    ]


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        title.ljust(first)
        + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for title, *cells in rows
    ]
