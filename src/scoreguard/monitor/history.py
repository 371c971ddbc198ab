"""The latest queries of all callers, and which of them a new one resembles."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scoreguard.images.signatures import Codes, directions, product, similarities
from scoreguard.monitor.entries import ENTRY, Entries, Noted
from scoreguard.monitor.index import WINDOW, KeyIndex

BURST = 5
"""So many shots of one scene are honest."""
_OWN_WINDOW, _OWN_CANDIDATES, _BLOCK = 128, 10, 128


@dataclass(frozen=True)
class Resemblance:
    """Similarities to earlier entries, one for each new file; -1 where there is none."""

    pictures: NDArray[np.int64]
    """How many it holds. Each similarity is that of the nearest."""
    searched: NDArray[np.int64]
    """How many entries came before it."""
    is_known: NDArray[np.bool_]
    """Anyone has sent the very same pixels."""
    is_retry: NDArray[np.bool_]
    """This caller has."""
    anyones: NDArray[np.float32]
    own: NDArray[np.float32]
    own_suspicious: NDArray[np.float32]
    past_a_burst: NDArray[np.float32]
    """That which `BURST` different images of the caller's own all reach."""


class History:
    """A ring of entries. Each is numbered, and links to the same caller's one before it."""

    def __init__(self, most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        self._first = self._count = 0
        self._entries = np.zeros(most + WINDOW, ENTRY)
        self._previous = np.zeros(len(self._entries), np.int64)
        self._latest: dict[int, int] = {}
        self._index = KeyIndex(most)

    def __len__(self) -> int:
        return self._count - self._first

    def entries(self) -> Entries:
        """Oldest first."""
        return self._entries.take(np.arange(self._first, self._count), mode="wrap")

    def extend(self, entries: Entries, now: float) -> None:
        entries = entries[-self._most :]
        entries = entries[entries["time"] >= now - self._seconds]
        for start in range(0, len(entries), WINDOW):
            self._add(entries[start : start + WINDOW])
            self.expire(now)

    def compare(self, noted: Noted, now: float) -> Resemblance:
        """Add these files, each compared with all that came before it."""
        blocks = [
            vars(self._compare(noted, slice(start, start + _BLOCK), now)).values()
            for start in range(0, len(noted.entries), _BLOCK)
        ]
        columns, files = map(np.concatenate, zip(*blocks, strict=True)), noted.siblings == 0
        return Resemblance(*(np.maximum.reduceat(each, files.nonzero()[0]) for each in columns))

    def expire(self, now: float) -> None:
        """Erase what is too old, or too many."""
        ring, first = self._entries, max(self._first, self._count - self._most)
        times, oldest = ring["time"], now - self._seconds
        if times[first % len(ring)] < oldest:
            kept = range(first, self._count)
            first += bisect_left(kept, oldest, key=lambda n: times[n % len(ring)])
        if first == self._first:
            return
        numbers, self._first = np.arange(self._first, first), first
        places = numbers % len(ring)
        for number, caller in zip(numbers.tolist(), ring["caller"][places].tolist(), strict=True):
            if self._latest[caller] == number:
                del self._latest[caller]
        ring[places] = np.zeros((), ENTRY)
        self._index.forget(numbers)

    def _compare(self, noted: Noted, rows: slice, now: float) -> Resemblance:
        self.expire(now)
        entries, siblings = noted.entries[rows], noted.siblings[rows]
        numbers = self._add(entries)
        before, oldest = numbers - siblings, np.maximum(numbers - self._most, self._first)
        keys = np.ascontiguousarray(entries["key"])
        found = np.hstack([self._index.nearest(keys, before), self._own(entries, numbers, before)])
        others = self._entries.take(found, mode="wrap")
        is_valid = (found >= oldest[:, None]) & (found < before[:, None])
        is_own = is_valid & (others["caller"] == entries["caller"][:, None])
        is_same = is_valid & (others["digest"] == entries["digest"][:, None])
        alike = similarities(noted.miniatures[rows], others["patch"])
        # One file counts once, however often it was sent or found.
        order = np.argsort(-(own := np.where(is_own, alike, -1)), axis=1)
        digests, ranked = (np.take_along_axis(each, order, 1) for each in (others["digest"], own))
        ranked[np.tril(digests[:, :, None] == digests[:, None], -1).any(axis=2)] = -1
        self.expire(now)
        return Resemblance(
            pictures=siblings + 1,
            searched=before - oldest,
            is_known=is_same.any(axis=1),
            is_retry=(is_same & is_own).any(axis=1),
            anyones=np.where(is_valid, alike, -1).max(axis=1),
            own=ranked[:, 0],
            own_suspicious=np.where(others["is_suspicious"], own, -1).max(axis=1),
            past_a_burst=np.sort(ranked, axis=1)[:, -BURST],
        )

    def _add(self, entries: Entries) -> NDArray[np.int64]:
        ring, numbers = self._entries, np.arange(self._count, self._count + len(entries))
        places, latest = numbers % len(ring), ring["time"][(self._count - 1) % len(ring)]
        ring[places] = entries
        # Servers' clocks differ, and expiry needs the times in order.
        ring["time"][places] = np.maximum.accumulate(np.maximum(entries["time"], latest))
        for number, caller in zip(numbers.tolist(), entries["caller"].tolist(), strict=True):
            self._previous[number % len(ring)] = self._latest.get(caller, -1)
            self._latest[caller] = number
        self._count += len(entries)
        self._index.add(entries["key"], self._first)
        return numbers

    def _own(
        self, entries: Entries, numbers: NDArray[np.int64], before: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """The nearest among each caller's latest entries, which no other caller can crowd out."""
        found = np.full((len(entries), _OWN_CANDIDATES), -1)
        for caller in set(entries["caller"].tolist()):
            rows = np.flatnonzero(entries["caller"] == caller)
            chain = self._chain(int(numbers[rows[-1]]), len(rows) + _OWN_WINDOW)
            own = self._entries.take(chain, mode="wrap")
            distinct = np.unique(own["digest"] ^ _first_word(own["key"]), return_index=True)[1]
            chain, keys = chain[distinct], own["key"][distinct]
            closeness = product(directions(entries["key"][rows]), directions(keys).T)
            closeness[chain >= before[rows, None]] = -2
            nearest = chain[np.argsort(-closeness, axis=1)[:, :_OWN_CANDIDATES]]
            found[rows, : nearest.shape[1]] = nearest
        return found

    def _chain(self, number: int, most: int) -> NDArray[np.int64]:
        """One caller's entries up to `number`, oldest first."""
        chain, previous, size = list[int](), self._previous.item, len(self._previous)
        while number >= self._first and len(chain) < most:
            chain.append(number)
            number = previous(number % size)
        return np.array(chain[::-1])


def _first_word(keys: Codes) -> NDArray[np.uint64]:
    """Enough to tell the pictures of one file apart."""
    return np.ascontiguousarray(keys[:, :8]).view(np.uint64)[:, 0]
