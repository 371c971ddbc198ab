"""The server's side of the monitor: who is calling, their share of the queue, and the alarms."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastapi import APIRouter, Response
from msgspec import structs
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from scoreguard.errors import InputError
from scoreguard.monitor.callers import caller_name
from scoreguard.monitor.monitor import Monitor
from scoreguard.records import Json

_SHARES = 4


@dataclass(frozen=True)
class Callers:
    header: str
    max_queue: int
    _requests: Counter[str] = field(default_factory=Counter)

    def of(self, headers: Headers) -> str:
        # With two, a caller's own header could stand in for the one that a proxy added.
        if len(given := headers.getlist(self.header)) != 1:
            raise HTTPException(400, f"the request needs its caller in one {self.header} header")
        try:
            return caller_name(given[0].encode("latin-1").decode(errors="surrogateescape"))
        except InputError as error:
            raise HTTPException(400, f"{self.header}: {error}") from error

    @contextmanager
    def place(self, caller: str) -> Iterator[None]:
        if self._requests[caller] >= (most := max(self.max_queue // _SHARES, 1)):
            message = f"this caller has {most} requests in progress; try again"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._requests[caller] += 1
        try:
            yield
        finally:
            self._requests[caller] -= 1
            if not self._requests[caller]:
                del self._requests[caller]


def alarm_routes(monitor: Monitor) -> APIRouter:
    router = APIRouter(prefix="/alarms")

    @router.get("")
    def alarms() -> Json:
        found = monitor.alarms().items()
        return {"alarms": [{"caller": name, **structs.asdict(alarm)} for name, alarm in found]}

    @router.delete("/{caller:path}")
    def clear(caller: str) -> Response:
        if not monitor.clear(caller):
            raise HTTPException(404, "that caller has no alarm")
        return Response(status_code=204)

    return router
