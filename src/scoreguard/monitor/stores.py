"""Where the monitor keeps what it knows of callers."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
from msgspec import structs

from scoreguard.monitor.callers import Caller
from scoreguard.monitor.entries import ENTRY, Entries

Callers = dict[str, Caller]
Change = Callable[[Callers], None]


def cleared(name: str, now: float, found: list[bool], callers: Callers) -> None:
    """Ends an alarm, and notes in `found` whether there was one."""
    found.append((caller := callers[name]).is_alarmed(now))
    caller.alarm, caller.seen, caller.revision = None, now, caller.revision + 1


class MemoryStore:
    """At most `most` callers, for `seconds` after each was last seen. Alarms are bounded apart,
    so that a flood of new ids cannot push one out."""

    def __init__(self, most: int, seconds: float) -> None:
        self.most, self.seconds = most, seconds
        self._plain, self._alarmed = OrderedDict[str, Caller](), OrderedDict[str, Caller]()

    @property
    def is_out(self) -> bool:
        """Whether the last call could not reach the state that it shares with others."""
        return False

    def exchange(self, entries: Entries, now: float) -> Entries:
        """Share these entries. Returns those that others have shared since the last call."""
        return np.zeros(0, ENTRY)

    def update(self, names: Collection[str], change: Change, now: float) -> Callers:
        """Apply `change` to these callers' records as one step. It may be called more than once."""
        change(callers := self.recall(names, now))
        self.keep(callers, now)
        return callers

    def clear(self, name: str, now: float) -> bool:
        found: list[bool] = []
        self.update([name], partial(cleared, name, now, found), now)
        return found[-1]

    def alarmed(self, now: float) -> Callers:
        return {name: each for name, each in self._alarmed.items() if each.is_alarmed(now)}

    def count_alarms(self, now: float) -> int:
        return sum(each.is_alarmed(now) for each in list(self._alarmed.values()))

    def everyone(self, now: float) -> Callers:
        callers = self._plain | self._alarmed
        return {name: each for name, each in callers.items() if now < self.expiry(each)}

    def recall(self, names: Collection[str], now: float) -> Callers:
        found = {name: self._alarmed.get(name) or self._plain.get(name) for name in names}
        return {
            name: structs.replace(each) if each and now < self.expiry(each) else Caller()
            for name, each in found.items()
        }

    def keep(self, callers: Callers, now: float) -> None:
        for name, caller in callers.items():
            self._plain.pop(name, None)
            self._alarmed.pop(name, None)
            (self._alarmed if caller.is_alarmed(now) else self._plain)[name] = caller
        for kept in (self._plain, self._alarmed):
            while kept and (len(kept) > self.most or self.expiry(next(iter(kept.values()))) <= now):
                kept.popitem(last=False)

    def expiry(self, caller: Caller) -> float:
        return max(caller.seen + self.seconds, caller.alarm.until if caller.alarm else 0)
