"""How figures are written, in the HTML report and in the terminal alike."""

from scoreguard.detection.gates import COPY, SCORES, TEXTURE
from scoreguard.evaluation.metrics import Audit, MethodMetrics, Metrics
from scoreguard.evaluation.rates import Rate
from scoreguard.records import Scalars

_GATES = {
    SCORES: "reads the class scores",
    TEXTURE: "reads the fine detail of the pixels",
    COPY: "asks a hardened model whether it believes the label",
}
_IN_LEVELS = ("fgsm", "pgd", "apgd", "momentum", "transfer", "square")


def percent(rate: Rate | None, decimals: int = 0) -> str:
    if not rate or rate.rate is None:
        return "n/a"
    # Rounding must not turn a miss into 100%, or an evasion into 0%.
    return f"{rate.rate:.{1 if 0 < min(rate.rate, 1 - rate.rate) <= 0.00501 else decimals}%}"


def counted(rate: Rate | None, decimals: int = 0) -> str:
    return f"{percent(rate, decimals)} of {rate.count:,}" if rate and rate.count else "n/a"


def interval(rate: Rate | None) -> str:
    if not rate or rate.low is None or rate.high is None:
        return ""
    return f"{100 * rate.low:.0f}\N{EN DASH}{100 * rate.high:.0f}"


def hardest(method: MethodMetrics) -> str | None:
    rates = {name: each.detection_rate for name, each in method.attacks.items()}
    return min((n for n in rates if rates[n].count), key=lambda n: rates[n].rate or 0, default=None)


def transfer_caveat(metrics: Metrics) -> str:
    if "transfer" in metrics.own.attackers:
        return ""
    risk = "may be harder to catch" if len(metrics.gates) > 1 else "scores alone miss most of them"
    return f"Attacks transferred from a similar model were not measured, and {risk}." + (
        " Name one with --surrogate." if metrics.model else ""
    )


def hardening_advice(metrics: Metrics) -> str:
    if COPY in metrics.gates or not metrics.model:
        return ""
    return (
        "This detector has no hardened copy of the model. One makes an attacker who knows the "
        "detector pay, and recovers more true labels; fit with --harden and your training images."
    )


def rare_names(metrics: Metrics) -> str:
    names = metrics.rare_classes
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"the rare class{'es' * (len(names) > 1)} {shown}"


def levels(epsilon: float) -> str:
    return f"{255 * epsilon:.3g}/255"


def settings(attack: Scalars | None) -> str:
    if not attack:
        return "your own"
    name = str(attack["attack"])
    words = [name.upper() if len(name) < 5 else name[0].upper() + name[1:]]
    if isinstance(epsilon := attack.get("epsilon"), int | float):
        in_general = f"{'L2' if name == 'bim' else 'epsilon'} {epsilon:.3g}"
        words.append(levels(epsilon) if name in _IN_LEVELS else in_general)
    if "surrogate" in attack:
        words.append(f"from {attack['surrogate']}")
    if attack.get("confidence"):
        words.append(f"confidence {attack['confidence']:g}")
    if "steps" in attack:
        words.append(f"{attack['steps']} steps" + (" a round" if "rounds" in attack else ""))
    return ", ".join(words)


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
        f"attacks, with {percent(own.false_alarm_rate, 1)} false alarms "
        f"(asked for: {100 * metrics.fpr:g}%) on {metrics.images['test']} held-out images."
    ]
    if rare := own.sides.get("rare"):
        lines.append(
            f"Attacks out of {rare_names(metrics)} weigh half: it caught "
            f"{counted(rare.detection_rate)}, and flagged {counted(rare.false_alarm_rate)} "
            "clean images there."
        )
    lines += ["", *_aligned(_by_attacker(metrics)), *filter(None, [transfer_caveat(metrics)])]
    lines += ["", *_aligned(table), ""]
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


def gates_alone(metrics: Metrics) -> list[str]:
    return metrics.gates if len(metrics.gates) > 1 else []


def gate_meanings(metrics: Metrics) -> str:
    return "; ".join(f"{gate} {_GATES[gate]}" for gate in metrics.gates)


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
    return [title, *_aligned(rows)]


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        title.ljust(first)
        + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for title, *cells in rows
    ]
