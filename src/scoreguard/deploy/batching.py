"""Checking concurrent requests' images together, on threads beside the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from scoreguard.detection.verdicts import Verdicts
from scoreguard.images.image_set import ImageSet

_PAUSE_SECONDS, _MOST_PAUSES = 0.003, 6


@dataclass
class _Job:
    images: ImageSet
    caller: str
    answer: asyncio.Future[Verdicts]
    parts: list[Verdicts] = field(default_factory=list)
    taken: int = 0


Judge = Callable[[ImageSet, list[str]], Verdicts]
"""Takes pictures, and the caller of each."""
_Share = tuple[_Job, range]


class FairLock:
    """A thread that lets go cannot take it again ahead of one that is waiting."""

    def __init__(self) -> None:
        self._door, self._room = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._door:
            self._room.acquire()

    def __exit__(self, *_: object) -> None:
        self._room.release()


class Batcher:
    """A lone request is checked at once. Under load, a batch holds what arrived meanwhile."""

    def __init__(self, judge: Judge, max_batch: int, count_batch: Callable[[], None]) -> None:
        self._check, self._max_batch, self._count_batch = judge, max_batch, count_batch
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def check(self, images: ImageSet, caller: str) -> Verdicts:
        job = _Job(images, caller, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.answer

    async def _work(self) -> None:
        while shares := self._next_batch():
            results = await asyncio.wrap_future(self._thread.submit(self._judge, shares))
            self._count_batch()
            for (job, _), result in zip(shares, results, strict=True):
                if job.answer.done():
                    continue
                if isinstance(result, Exception):
                    job.answer.set_exception(result)
                    continue
                job.parts.append(result)
                if job.taken == len(job.images):
                    job.answer.set_result(Verdicts.join(job.parts))
                else:  # To the back, so that one large request does not hold up the small ones.
                    self._waiting.append(job)
            if len(shares) > 1:
                await self._gather()

    async def _gather(self) -> None:
        """Wait while requests keep arriving. HTTP work beside a batch stalls the model."""
        for _ in range(_MOST_PAUSES):
            before = len(self._waiting)
            if sum(len(job.images) - job.taken for job in self._waiting) >= self._max_batch:
                return
            await asyncio.sleep(0)  # Lets the answers go out.
            await asyncio.sleep(_PAUSE_SECONDS)
            if len(self._waiting) == before:
                return

    def _next_batch(self) -> list[_Share]:
        shares, room = [], self._max_batch
        while self._waiting and room:
            if (job := self._waiting.popleft()).answer.done():
                continue  # Its client has gone.
            rows = range(job.taken, min(job.taken + room, len(job.images)))
            job.taken, room = rows.stop, room - len(rows)
            shares.append((job, rows))
        return shares

    def _judge(self, shares: list[_Share]) -> list[Verdicts | Exception]:
        try:
            images = ImageSet.join([job.images.subset(rows) for job, rows in shares])
            verdicts = self._check(images, [job.caller for job, rows in shares for _ in rows])
        except Exception as error:  # Only the request that caused it may fail.
            return [error] if len(shares) == 1 else [self._judge([share])[0] for share in shares]
        ends = np.cumsum([len(rows) for _, rows in shares]).tolist()
        return [verdicts[start:end] for start, end in zip([0, *ends], ends, strict=False)]
