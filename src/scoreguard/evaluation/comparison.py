"""Whether one run is worse than another beyond chance.

Chance has three parts: which images were measured, which set the threshold, and how the fit fell
out. The interval of each difference is Newcombe's, at a level that holds for all rows together.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from scoreguard.errors import InputError
from scoreguard.evaluation.metrics import FORMAT_VERSION, AttackFacts, Metrics
from scoreguard.evaluation.rates import Rate, widened
from scoreguard.records import Scalars
from scoreguard.scores.table import CALIBRATION, OWN, TEST

CAUGHT, FALSE_ALARMS, EVASION = "caught", "false alarms", "evasion"
BETTER, WORSE, SAME, SHOWN = "better", "worse", "within chance", "not judged"
_FALSE_FAILURES = 0.025
_FIT_IMAGES = 400
"""Two fits with one set-up differ about as two samples of so many images do."""
_FEWEST_ALARMS = 5


class Row(Struct, frozen=True):
    measure: str
    name: str
    first: Rate
    second: Rate
    verdict: str
    difference: Rate
    """The second less the first."""


class Comparison(Struct, frozen=True):
    format_version: int
    runs: list[str]
    fpr: float
    is_worse: bool
    rows: list[Row]


class _Figure(NamedTuple):
    rate: Rate
    wobble: float
    """Its standard deviation over the calibration images that might have been drawn."""
    is_judged: bool = True


def compared(runs: Sequence[Metrics], names: list[str]) -> Comparison:
    _require_alike(*runs)
    first, second = (dict(_figures(run)) for run in runs)
    retuned = {(CAUGHT, name) for name in runs[0].attacks if _differs(name, *runs)}
    keys = [key for key in first if key in second]
    judged = {
        key
        for key in keys
        if first[key].is_judged and first[key].rate.count and second[key].rate.count
        if key not in retuned
    }
    if not any(measure == CAUGHT for measure, _ in judged):
        raise InputError("the runs cannot be compared: no attack succeeded in both")
    z = NormalDist().inv_cdf(1 - _FALSE_FAILURES / len(judged))
    rows = [_row(*key, first[key], second[key], z, is_judged=key in judged) for key in keys]
    is_worse = any(row.verdict == WORSE for row in rows)
    return Comparison(FORMAT_VERSION, names, runs[0].fpr, is_worse, rows)


def _require_alike(first: Metrics, second: Metrics) -> None:
    kinds = [
        {name: _settings(each).get("attack") for name, each in run.attacks.items()}
        for run in (first, second)
    ]
    shared = kinds[0].items() & kinds[1].items()
    facts: dict[str, Sequence[object]] = {
        "false-alarm rates": (first.fpr, second.fpr),
        "numbers of classes": (first.classes or second.classes, second.classes or first.classes),
        "protected classes": (first.protected, second.protected),
        "rare classes": (first.rare_classes, second.rare_classes),
        "attacks": [sorted(name for name, _ in each.items() - shared) for each in kinds],
    }
    for what, (ours, theirs) in facts.items():
        if ours != theirs or (what == "attacks" and ours):
            raise InputError(
                f"the runs cannot be compared: they have different {what} ({ours} and {theirs})"
            )
    for name, attack in first.attacks.items():
        if attack.is_fixed and second.attacks[name].is_fixed and _differs(name, first, second):
            ours, theirs = (_settings(run.attacks[name]) for run in (first, second))
            changed = ", ".join(k for k in ours | theirs if ours.get(k) != theirs.get(k))
            raise InputError(f"the runs cannot be compared: the attack {name} differs in {changed}")


def _settings(attack: AttackFacts) -> Scalars:
    return {k: v for k, v in (attack.settings or {}).items() if k not in ("seed", "surrogate")}


def _differs(name: str, first: Metrics, second: Metrics) -> bool:
    return _settings(first.attacks[name]) != _settings(second.attacks[name])


def _figures(run: Metrics) -> Iterator[tuple[tuple[str, str], _Figure]]:
    own = run.own
    # The true false-alarm rate of a threshold is off by about this factor's logarithm.
    slack = (run.fpr * run.images[CALIBRATION]) ** -0.5
    middle = min(max(run.fpr, _FEWEST_ALARMS / max(run.images[TEST], 1)), 0.5)

    def caught(rate: Rate, attacks: Sequence[str]) -> _Figure:
        ends = np.log([middle / 2, middle * 2])
        curves = [curve for name in attacks if (curve := own.attacks[name].roc)]
        rises = [np.ptp(np.interp(ends, np.log(own.roc_false_alarms), c)) for c in curves]
        return _Figure(rate, slack * float(np.mean(rises or 0)) / math.log(4))

    for who, each in own.attackers.items():
        yield (CAUGHT, f"{who} attacker"), caught(each.detection_rate, each.attacks)
    yield (CAUGHT, "mean of all attacks"), caught(own.detection_rate, list(own.attacks))
    for name, attack in own.attacks.items():
        yield (CAUGHT, name), caught(attack.detection_rate, [name])
    yield (FALSE_ALARMS, "clean"), _Figure(own.false_alarm_rate, slack * run.fpr)
    for name, rate in own.false_alarms_after.items():
        yield (FALSE_ALARMS, name), _Figure(rate, slack * run.fpr, is_judged=name == OWN)
    for budget in run.audit.budgets if run.audit else ():
        name = f"full knowledge at {255 * budget.epsilon:.3g}/255"
        yield (EVASION, name), _Figure(budget.attackers["full_knowledge"], 0)


def _row(
    measure: str, name: str, first: _Figure, second: _Figure, z: float, *, is_judged: bool
) -> Row:
    if first.rate.rate is None or second.rate.rate is None:
        return Row(measure, name, first.rate, second.rate, SHOWN, Rate())
    others = _FIT_IMAGES if measure == CAUGHT else math.inf
    old, new = (widened(each.rate, z, others) for each in (first, second))
    (old_down, old_up), (new_down, new_up) = (
        np.diff(np.array([each.low, each.rate, each.high])).tolist() for each in (old, new)
    )
    change, wobbles = second.rate.rate - first.rate.rate, (z * first.wobble, z * second.wobble)
    low = max(change - math.hypot(new_down, old_up, *wobbles), -1)
    high = min(change + math.hypot(new_up, old_down, *wobbles), 1)
    is_better = (change > 0) == (measure == CAUGHT)
    verdict = SAME if low <= 0 <= high else BETTER if is_better else WORSE
    difference = Rate(change, low, high, min(old.count, new.count))
    return Row(measure, name, first.rate, second.rate, verdict if is_judged else SHOWN, difference)
