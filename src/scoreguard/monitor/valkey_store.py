"""One state for several replicas, in Valkey or Redis.

Entries go through a stream, from which each replica fills a history of its own. Callers' records
change in transactions. Each replica also keeps the records that it has seen, with which it goes on
while the store is out, and which it puts back if the store has lost them.
"""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import msgspec
import numpy as np

from scoreguard.errors import InputError, describe, require
from scoreguard.monitor.callers import Caller
from scoreguard.monitor.entries import ENTRY, FORMAT_VERSION, Entries
from scoreguard.monitor.stores import Callers, Change, MemoryStore, cleared
from scoreguard.terminal import notify

_STREAM, _RECENT, _ALARMED, _CALLER = (
    f"scoreguard:{FORMAT_VERSION}:{name}" for name in ("entries", "recent", "alarmed", "caller:")
)
_TIMEOUT_SECONDS, RETRY_SECONDS, _PAGE, _MOST_TRIES = 0.5, 2.0, 2000, 50


class ValkeyStore(MemoryStore):
    def __init__(self, url: str, most: int, seconds: float) -> None:
        super().__init__(most, seconds)
        self._valkey = valkey = require("valkey", "valkey")
        waits = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
        try:
            self._client = valkey.Valkey.from_url(url, **waits)
        except ValueError:  # Its message may hold the password.
            raise InputError("the store's address is not like valkey://HOST:PORT") from None
        self._last, self._retry_at = b"0-0", 0.0

    @property
    def is_out(self) -> bool:
        return self._retry_at > 0

    def exchange(self, entries: Entries, now: float) -> Entries:
        shared = self._attempt(partial(self._exchange, entries, now), now)
        return np.frombuffer(shared or b"", ENTRY)

    def update(self, names: Collection[str], change: Change, now: float) -> Callers:
        callers = self._attempt(partial(self._update, list(names), change, now), now)
        return super().update(names, change, now) if callers is None else callers

    def clear(self, name: str, now: float) -> bool:
        """Only in the store, so that an alarm is never cleared on one replica alone."""
        found: list[bool] = []
        self._attempt(partial(self._update, [name], partial(cleared, name, now, found), now), now)
        return any(found[-1:])

    def alarmed(self, now: float) -> Callers:
        names = self._attempt(partial(self._client.zrangebyscore, _ALARMED, now, "+inf"), now)
        self.update({*map(bytes.decode, names or ()), *super().alarmed(now)}, lambda _: None, now)
        return super().alarmed(now)

    def _attempt[Result](self, work: Callable[[], Result], now: float) -> Result | None:
        """None if the store is out. It is then left alone for a while, so that no check waits."""
        if time.monotonic() < self._retry_at:
            return None
        was_out = self.is_out
        try:
            if was_out:
                self._update(list(super().alarmed(now)), lambda _: None, now)
            result = work()
        except (self._valkey.ValkeyError, OSError, msgspec.DecodeError) as error:
            if not was_out:
                notify(f"The monitor's store is out ({describe(error)}); it goes on alone.")
            self._retry_at = time.monotonic() + RETRY_SECONDS
            return None
        if was_out:
            notify("The monitor's store is back.")
        self._retry_at = 0
        return result

    def _exchange(self, entries: Entries, now: float) -> bytes:
        steps = self._client.pipeline()
        steps.xrange(_STREAM, b"(" + self._last, "+", _PAGE)
        for entry in entries:
            steps.xadd(_STREAM, {"entry": entry.tobytes()})
        steps.xtrim(_STREAM, maxlen=self.most, approximate=False)
        steps.xtrim(_STREAM, minid=max(int(1000 * (now - self.seconds)), 0), approximate=False)
        steps.pexpire(_STREAM, _milliseconds(self.seconds))
        page, *ours, _, _, _ = steps.execute()
        parts, last = [], self._last
        while page:
            parts += [fields.get(b"entry", b"") for _, fields in page]
            last, end = page[-1][0], b"(" + ours[0] if ours else "+"
            page = len(page) == _PAGE and self._client.xrange(_STREAM, b"(" + last, end, _PAGE)
        self._last = ours[-1] if ours else last
        return b"".join(part for part in parts if len(part) == ENTRY.itemsize)

    def _update(self, names: list[str], change: Change, now: float) -> Callers:
        keys = [_CALLER + name for name in names]

        def transaction(steps: Any) -> None:
            callers.update(self.recall(names, now))
            for name, text in zip(names, steps.mget(keys), strict=True):
                stored = text and msgspec.json.decode(text, type=Caller)
                if stored and stored.revision >= callers[name].revision:
                    callers[name] = stored
            change(callers)
            steps.multi()
            for name, caller in callers.items():
                self._write(steps, name, caller, now)
            steps.zremrangebyscore(_ALARMED, "-inf", now)
            steps.zremrangebyscore(_RECENT, "-inf", now - self.seconds)
            steps.zrange(_RECENT, 0, -self.most - 1)

        callers: Callers = {}
        if names:
            *_, surplus = self._client.transaction(transaction, *keys, max_tries=_MOST_TRIES)
            if surplus:
                steps = self._client.pipeline().zrem(_RECENT, *surplus)
                steps.delete(*(_CALLER.encode() + name for name in surplus)).execute()
            self.keep(callers, now)
        return callers

    def _write(self, steps: Any, name: str, caller: Caller, now: float) -> None:
        lifetime = _milliseconds(self.expiry(caller) - now)
        steps.set(_CALLER + name, msgspec.json.encode(caller), px=lifetime)
        if caller.alarm and caller.is_alarmed(now):
            steps.zadd(_ALARMED, {name: caller.alarm.until}).zrem(_RECENT, name)
        else:
            steps.zadd(_RECENT, {name: caller.seen}).zrem(_ALARMED, name)


def _milliseconds(seconds: float) -> int:
    return max(int(1000 * seconds), 1)
