"""A guard that remembers what it was asked, and by whom."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError, StoreError
from scoreguard.files import PathLike, refuse_existing
from scoreguard.guard import Guard
from scoreguard.images.image_set import ImageSet
from scoreguard.models.context import neutral
from scoreguard.monitor import saving
from scoreguard.monitor.callers import Alarm, CallerTest, Query, caller_name
from scoreguard.monitor.entries import ENTRY, Glimpse, noted
from scoreguard.monitor.history import History
from scoreguard.monitor.stores import Callers, MemoryStore
from scoreguard.monitor.verdicts import MonitoredVerdicts

DAY = 86_400
MOST_ENTRIES = 10**8
SUSPICIOUS = 0.02
"""The p-value up to which an image counts against its caller."""
_FALSE_REPEATS, _BLOCK = 5e-4, 128


class Monitor:
    """Checks images as its guard does, and also judges the stream and each caller.

    Args:
        store: "valkey://HOST:PORT" to share one state with other replicas. Or a file, from which
            the state is restored if it is there. By default the state is in memory alone.
        alarm_rate: The chance of ever alarming on an honest caller.
        honest_share: The most of an honest caller's images that have a p-value of 2% or less.
        alarm_seconds: How long an alarm lasts, unless it is cleared.
        max_entries, max_age: How many queries are remembered, and for how many seconds.
        exempt: Callers whose near-copies are no evidence, such as those who send video.

    >>> monitor = scoreguard.Monitor(guard)
    >>> monitor.check(images[:2], caller="first").repeat
    array([False, False])
    >>> monitor.check(images[1:3], caller="second").repeat
    array([ True, False])
    """

    def __init__(
        self,
        guard: Guard,
        store: PathLike | None = None,
        *,
        alarm_rate: float = 0.001,
        honest_share: float = 0.2,
        alarm_seconds: float = DAY,
        max_entries: int = 100_000,
        max_age: float = 7 * DAY,
        exempt: Iterable[str] = (),
    ) -> None:
        if not isinstance(guard, Guard):
            raise InputError("a monitor needs the images, so load the detector with its model")
        if guard.detector.likeness is None:
            raise InputError(
                "the detector does not know yet how alike your clean images are; "
                "run `scoreguard calibrate` (guard.calibrate) on clean images first"
            )
        if not (0 < alarm_rate < 1 and 0 < honest_share <= 0.5):
            raise InputError("alarm_rate is between 0 and 1, and honest_share between 0 and 0.5")
        if not (isinstance(max_entries, int | np.integer) and 0 < max_entries <= MOST_ENTRIES):
            raise InputError(f"max_entries is a whole number from 1 to {MOST_ENTRIES:,}")
        if not all(0 < seconds < 1e10 for seconds in (max_age, alarm_seconds)):
            raise InputError("max_age and alarm_seconds are positive, finite numbers of seconds")
        self.guard, self._likeness = guard, guard.detector.likeness
        self.exempt = set(map(caller_name, [exempt] if isinstance(exempt, str) else exempt))
        self._test = CallerTest(alarm_rate, honest_share, alarm_seconds)
        self._history, self._lock = History(max_entries, max_age), threading.Lock()
        self._store, self.path = MemoryStore(max_entries, max_age), None
        if isinstance(store, str) and "://" in store:
            from scoreguard.monitor.valkey_store import ValkeyStore

            self._store = ValkeyStore(store, max_entries, max_age)
        elif store is not None:
            self.path = os.fspath(store)
        self._restore(time.time())

    @property
    def remembered(self) -> int:
        """How many queries its history holds."""
        return len(self._history)

    @property
    def is_out(self) -> bool:
        return self._store.is_out

    def check(self, images: Any, caller: str, fpr: float | None = None) -> MonitoredVerdicts:
        """The guard's verdicts, with `repeat`, `caller_alarm` and `monitor_out` for each image.

        Images count in their order, as if each were a query of its own.

        >>> probes = images[0] + numpy.random.default_rng(0).normal(0, 0.002, (20, 1, 16, 16))
        >>> verdicts = scoreguard.Monitor(guard).check(probes.clip(0, 1), caller="prober")
        >>> verdicts[0].caller_alarm, verdicts[-1].caller_alarm
        (False, True)
        """
        parts = [verdicts for _, verdicts in self.judging(self.guard.batches(images), caller, fpr)]
        return MonitoredVerdicts.join(parts or [self.files(self.guard, ImageSet.join([]), [])])

    def judging(
        self, batches: Iterable[ImageSet], caller: str, fpr: float | None = None
    ) -> Iterator[tuple[list[str], MonitoredVerdicts]]:
        guard = replace(self.guard, detector=self.guard.detector.with_fpr(fpr))
        name = caller_name(caller)
        return ((part.names(), self.files(guard, part, [name] * len(part))) for part in batches)

    def files(self, guard: Guard, images: ImageSet, callers: Sequence[str]) -> MonitoredVerdicts:
        """Judge one batch with `guard`, each picture from its own caller."""
        glimpses = [Glimpse() for _ in range(len(images))]
        verdicts = guard.files(images, range(len(images)), [each.add for each in glimpses])
        return self.watched(verdicts, glimpses, callers)

    @neutral()
    def watched(
        self, verdicts: Verdicts, glimpses: Sequence[Glimpse], callers: Sequence[str]
    ) -> MonitoredVerdicts:
        fields = np.zeros((3, len(verdicts)), dtype=bool)
        for start in range(0, len(verdicts), _BLOCK):
            rows = np.arange(start, min(start + _BLOCK, len(verdicts)))
            with self._lock:
                fields[:2, rows] = self._watch(verdicts, glimpses, callers, rows, time.time())
                fields[2, rows] = self.is_out
        return MonitoredVerdicts(*vars(verdicts).values(), *fields)

    def alarms(self) -> dict[str, Alarm]:
        """The alarmed callers, each with the alarm's `cause`, `since` and `until`.

        >>> scoreguard.Monitor(guard).alarms()
        {}
        """
        with self._lock:
            alarmed = self._store.alarmed(time.time())
            self._require_store()
        return {name: caller.alarm for name, caller in alarmed.items() if caller.alarm}

    def known_alarms(self) -> int:
        """How many of them this replica has met. It does not wait for the store."""
        return self._store.count_alarms(time.time())

    def clear(self, caller: str) -> bool:
        """End a caller's alarm. Returns whether there was one.

        >>> scoreguard.Monitor(guard).clear("prober")
        False
        """
        with self._lock:
            was_alarmed = self._store.clear(caller_name(caller), time.time())
            self._require_store()
        return was_alarmed

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the state, for `Monitor(guard, path)`, to a file that only its owner may read.

        >>> scoreguard.Monitor(guard).save("monitor.safetensors")
        """
        refuse_existing(path, overwrite=overwrite)
        with self._lock:
            self._history.expire(now := time.time())
            entries, callers = self._history.entries(), self._store.everyone(now)
        saving.write(path, entries, callers)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Where the store is a file, write it at the end, however that comes."""
        if self.path is not None and not os.path.lexists(self.path):
            self.save(self.path)  # So that a place that cannot be written shows at once.
        try:
            yield
        finally:
            if self.path is not None:
                self.save(self.path, overwrite=True)

    @neutral()
    def _restore(self, now: float) -> None:
        entries = self._store.exchange(np.zeros(0, ENTRY), now)
        if self.path is not None and os.path.lexists(self.path):
            entries, callers = saving.read(self.path)
            self._store.keep(callers, now)
        self._history.extend(entries, now)

    def _require_store(self) -> None:
        if self.is_out:
            raise StoreError("the monitor's store cannot be reached")

    def _watch(
        self,
        verdicts: Verdicts,
        glimpses: Sequence[Glimpse],
        callers: Sequence[str],
        rows: NDArray[np.int64],
        now: float,
    ) -> NDArray[np.bool_]:
        """Whether each of these rows is a repeat, and whether its caller is then alarmed."""
        found, queries = np.zeros((2, len(rows)), dtype=bool), dict[int, Query]()
        if len(judged := rows[verdicts.label[rows] >= 0]):
            level = max(SUSPICIOUS, 1 / (len(self.guard.detector.calibration) + 1))
            is_suspicious, chance = verdicts.p_value[judged] <= level, self._likeness.chance
            names = [callers[row] for row in judged]
            new = noted([glimpses[row] for row in judged], names, is_suspicious, now)
            self._history.extend(self._store.exchange(new.entries, now), now)
            alike = self._history.compare(new, now)
            pairs = np.maximum(alike.searched, 1) * alike.pictures
            is_near = pairs * chance(alike.anyones) <= _FALSE_REPEATS
            found[0, judged - rows[0]] = alike.is_known | is_near
            chances = chance(np.stack([alike.own, alike.own_suspicious, alike.past_a_burst]))
            chances *= alike.pictures**2  # The caller's earlier files may hold as many.
            columns = is_suspicious.tolist(), alike.is_retry.tolist(), *chances.tolist()
            queries = dict(zip(judged.tolist(), map(Query, *columns, strict=True), strict=True))

        def change(records: Callers) -> None:
            for place, row in enumerate(rows.tolist()):
                record, is_exempt = records[callers[row]], callers[row] in self.exempt
                record.seen, record.revision = now, record.revision + 1
                if row in queries:
                    self._test.advance(record, queries[row], now, is_exempt=is_exempt)
                found[1, place] = record.is_alarmed(now)

        self._store.update({callers[row] for row in rows}, change, now)
        return found
