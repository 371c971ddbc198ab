"""What every request passes first: the token, the limits, and reading the body."""

import asyncio
import hmac
import time
from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scoreguard.deploy.callers import Callers
from scoreguard.deploy.prometheus import Meters

BODY_SECONDS = 30
_LARGEST_BODIES_AT_ONCE, _LEAST_ROOM = 4, 2**26


def error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers)


@dataclass(eq=False)
class _Body:
    deadline: asyncio.Timeout
    chunks: deque[bytes] = field(default_factory=deque)
    size: int = 0


@dataclass(eq=False)
class Gate:
    """A request takes a place in the queue once all of it is here, so slow ones lock nobody out."""

    app: ASGIApp
    meters: Meters
    token: str | None
    max_queue: int
    max_body_bytes: int
    callers: Callers | None = None
    requests: int = 0
    held_bytes: int = 0
    arriving: set[_Body] = field(default_factory=set)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        began, headers = time.perf_counter(), Headers(scope=scope)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["method"] == "POST":
                self.meters.answered(message["status"], time.perf_counter() - began)
            await send(message)

        try:
            if not scope["path"].startswith("/v2/health/"):
                self._require_token(headers.get("authorization", ""))
            if scope["method"] == "POST":
                await self._admit(scope, headers, receive, counted)
            else:
                await self.app(scope, receive, send)
        except HTTPException as refusal:
            response = error_response(refusal.status_code, refusal.detail, refusal.headers)
            await response(scope, receive, counted)
        return None

    def _require_token(self, authorization: str) -> None:
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        if self.token and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self.token.encode())
        ):
            raise HTTPException(
                401, "a valid bearer token is needed", {"WWW-Authenticate": "Bearer"}
            )

    async def _admit(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        self._require_size(int(headers.get("content-length", 0)))
        if headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "compressed bodies are not accepted")
        self._require_place()
        scope["caller"] = caller = self.callers and self.callers.of(headers)
        body = _Body(asyncio.timeout(BODY_SECONDS))
        try:
            if await self._read(receive, body):
                self._require_place()
                self.requests += 1
                try:
                    with self.callers.place(caller) if self.callers and caller else nullcontext():
                        await self._answer(scope, body, receive, send)
                finally:
                    self.requests -= 1
        finally:
            self.held_bytes -= body.size

    async def _read(self, receive: Receive, body: _Body) -> bool:
        """Fill `body`. False if the client left first."""
        self.arriving.add(body)
        try:
            async with body.deadline:
                while (message := await receive())["type"] == "http.request":
                    body.chunks.append(message["body"])
                    body.size += len(message["body"])
                    self.held_bytes += len(message["body"])
                    self._require_size(body.size)
                    self._make_room()
                    if body not in self.arriving:
                        raise _busy()
                    if not message.get("more_body"):
                        return True
        except TimeoutError:
            if body not in self.arriving:
                raise _busy() from None
            raise HTTPException(
                408, f"the body took over {BODY_SECONDS} s to arrive", {"Connection": "close"}
            ) from None
        finally:
            self.arriving.discard(body)
        return False

    def _make_room(self) -> None:
        """When memory is short, the largest unfinished bodies give way."""
        room = max(_LARGEST_BODIES_AT_ONCE * self.max_body_bytes, _LEAST_ROOM)
        while self.held_bytes > room and self.arriving:
            largest = max(self.arriving, key=lambda body: body.size)
            self.arriving.remove(largest)
            self.held_bytes, largest.size = self.held_bytes - largest.size, 0
            largest.chunks.clear()
            if not largest.deadline.expired():
                largest.deadline.reschedule(0)

    def _require_place(self) -> None:
        if self.requests >= self.max_queue:
            raise _busy()

    async def _answer(self, scope: Scope, body: _Body, receive: Receive, send: Send) -> None:
        """Run the route, and drop its work if the client leaves."""

        async def replay() -> Message:
            chunk = body.chunks.popleft() if body.chunks else b""
            return {"type": "http.request", "body": chunk, "more_body": bool(body.chunks)}

        route = asyncio.ensure_future(self.app(scope, replay, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, leaving], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            leaving.cancel()

    def _require_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise HTTPException(413, f"the body is over the limit of {self.max_body_bytes:,} bytes")


def _busy() -> HTTPException:
    return HTTPException(503, "the queue is full; try again", {"Retry-After": "1"})
