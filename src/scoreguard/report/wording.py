"""How figures are written, in the HTML report and in the terminal alike."""

from scoreguard.detection.calibration import clean_images_needed
from scoreguard.detection.gates import COPY, SCORES, TEXTURE
from scoreguard.evaluation.floors import DETECTION
from scoreguard.evaluation.metrics import Floor, MethodMetrics, Metrics, Outlook
from scoreguard.evaluation.rates import Rate
from scoreguard.images.readings import ALIASED, FRAME, RAW_COLOUR, RESIZED, SIDEWAYS
from scoreguard.records import Scalars
from scoreguard.scores.table import OWN

_GATES = {
    SCORES: "reads the class scores",
    TEXTURE: "reads the fine detail of the pixels",
    COPY: "asks a hardened model whether it believes the label",
}
_REASONS = {
    SCORES: "Its class scores are unlike an honest image's.",
    TEXTURE: "Its fine detail looks like a perturbation.",
    COPY: "The hardened model doubts its label.",
    SIDEWAYS: "It is suspect without its orientation tag.",
    RAW_COLOUR: "It is suspect without its transparency or colour profile.",
    ALIASED: "It is suspect once shrunk without antialiasing.",
    RESIZED: "It is suspect after the model's own resizing.",
    FRAME: "One of its later frames is suspect.",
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
    return f"the rare {_classes(metrics.rare_classes)}"


def direction(metrics: Metrics) -> str:
    return f" out of the {_classes(metrics.protected)}" if metrics.protected else ""


def _classes(names: list[str]) -> str:
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"class{'es' * (len(names) > 1)} {shown}"


def share(fpr: float) -> str:
    return f"{100 * fpr:g}%"


def worst(rates: dict[str, Rate]) -> str:
    return next((f"{counted(rate)} ({name})" for name, rate in rates.items()), "n/a")


def shortage(point: Outlook) -> str:
    needed = clean_images_needed(point.fpr)
    return f"needs {point.more_images:,} more clean images to calibrate on, {needed:,} in all"


def catches(point: Outlook) -> str:
    if not point.attacks:
        return "The detector keeps no attack scores, so run `evaluate` to see what this catches."
    return (
        f"At {share(point.fpr)} false alarms, expect to catch {worst(point.attackers)} for the "
        f"worst attacker, and {worst(point.attacks)} for the hardest attack."
    )


def mistakes(method: MethodMetrics) -> str:
    alarms, flagged = method.mistaken_false_alarms, method.false_alarms_on_mistakes
    if not alarms.count:
        return ""
    return (
        f"{counted(alarms)} false alarms are images that the model gets wrong by itself. "
        f"The detector flags {counted(flagged)} such mistakes."
    )


def floor_verdict(floor: Floor) -> str:
    found = f"false alarms are {counted(floor.measured, 1)}, and may be at most"
    if floor.name == DETECTION:
        found = f"{counted(floor.measured, 1)} attacks are caught for the worst attacker "
        found += f"({floor.subject}), and the least allowed is"
    return f"{'Floor met' if floor.is_met else 'FLOOR MISSED'}: {found} {share(floor.limit)}."


def harmless_cost(metrics: Metrics) -> list[tuple[str, Rate, Rate]]:
    """Each figure without the user's harmless images in the fit, and with them."""
    if not (plain := metrics.without_harmless):
        return []
    both = plain, metrics.own
    rows = {
        "False alarms on your harmless images": [
            m.false_alarms_after.get(OWN, Rate()) for m in both
        ],
        "False alarms on clean images": [m.false_alarm_rate for m in both],
    }
    for who in metrics.own.attackers:
        rows[f"Caught: {who}"] = [m.attackers[who].detection_rate for m in both]
    return [(title, before, after) for title, (before, after) in rows.items()]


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


def gates_alone(metrics: Metrics) -> list[str]:
    return metrics.gates if len(metrics.gates) > 1 else []


def reason_meaning(reason: str) -> str:
    return _REASONS[reason]


def gate_meanings(metrics: Metrics) -> str:
    return "; ".join(f"{gate} {_GATES[gate]}" for gate in metrics.gates)
