"""The test of a caller: bets that an honest one cannot be expected to lose.

Each bet multiplies a stake by a factor whose mean is at most one for an honest caller. A new stake
is put down at every image, so that an attack need not first make up for an honest past. The stakes
add up to one, and so by Ville's inequality their worth ever reaches 1 / rate with a chance of at
most that rate (an e-detector; Shin, Ramdas and Rinaldo, 2023).
"""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple
from uuid import UUID

from msgspec import Struct

from scoreguard.errors import InputError
from scoreguard.monitor.history import BURST

REPEATS, FLAGS = "repeats", "flags"
LONGEST_NAME = 256
_STAKES = (0.4, 0.5, 0.1)
"""On near-copies, on nearly all images being suspicious, and on more than is honest."""
_RISKED, _MOST_GAIN = 0.05, math.exp(4)
_SAME_SCENE = 0.01
_NARROWNESS = 10
"""A caller's images may be this many times as likely to look alike as the clean ones are."""


class Alarm(Struct, frozen=True):
    """`cause` is "repeats" or "flags". The times are seconds since 1970."""

    cause: str
    since: float
    until: float


class Caller(Struct):
    seen: float = 0.0
    revision: int = 0
    """Of two records of one caller, the later one has the higher."""
    images: int = 0
    worth: tuple[float, float, float] = (0.0, 0.0, 0.0)
    alarm: Alarm | None = None

    def is_alarmed(self, now: float) -> bool:
        return self.alarm is not None and now < self.alarm.until


class Query(NamedTuple):
    """The chances are those of one unrelated image being as near as these of the caller's own."""

    is_suspicious: bool
    is_retry: bool
    nearest: float
    nearest_suspicious: float
    past_a_burst: float


@dataclass(frozen=True)
class CallerTest:
    rate: float
    honest_share: float
    alarm_seconds: float

    def advance(self, caller: Caller, query: Query, now: float, *, is_exempt: bool) -> None:
        if query.is_retry or caller.is_alarmed(now):
            return
        pairs = _NARROWNESS * caller.images
        caller.images += 1
        factors = [
            1.0 if is_exempt or not pairs else _for_repeats(pairs * query.past_a_burst),
            1,
            1,
        ]
        # Shots of one scene are suspicious together, so one counts only if it is the first such.
        is_new, is_first = (
            max(pairs, 1) * chance > _SAME_SCENE
            for chance in (query.nearest, query.nearest_suspicious)
        )
        if is_new or (query.is_suspicious and is_first and not is_exempt):
            factors[1:] = self._for_flags(query.is_suspicious)
        stake = _left(caller.images - 1) - _left(caller.images)
        repeats, most, more = (
            factor * (worth + share * stake)
            for factor, worth, share in zip(factors, caller.worth, _STAKES, strict=True)
        )
        caller.worth, caller.alarm = (repeats, most, more), None
        if repeats + most + more >= 1 / self.rate:
            cause = REPEATS if repeats > most + more else FLAGS
            caller.worth, caller.alarm = (0, 0, 0), Alarm(cause, now, now + self.alarm_seconds)

    def _for_flags(self, is_suspicious: bool) -> list[float]:
        """Likelihood ratios, for two shares of suspicious images against the honest one."""
        honest = self.honest_share
        shares = (0.85, min(2.2 * honest, 0.85))
        return [each / honest if is_suspicious else (1 - each) / (1 - honest) for each in shares]


def _for_repeats(chance: float) -> float:
    """If one shot of a burst matches by chance then all do, so each gets only its root."""
    calibrated = 0.1 * min(max(chance, 1e-300), 1) ** -0.9  # Its mean is one for a uniform chance.
    return min((1 - _RISKED + _RISKED * calibrated) ** (1 / BURST), _MOST_GAIN)


def _left(images: int) -> float:
    """What has not been staked yet. It falls so slowly that late stakes are not much smaller."""
    return 1 / math.log(images + math.e)


def caller_name(caller: object) -> str:
    name = str(caller) if isinstance(caller, str | Integral | UUID) else ""
    if not (0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise InputError(
            f"a caller's id is a number, or 1 to {LONGEST_NAME} printable characters on one line"
        )
    return name
