"""Decoding on several cores, ahead of whoever uses the pixels."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from scoreguard.errors import UnreadableImageError
from scoreguard.images.decode import Picture

THREADS = min(os.process_cpu_count() or 1, 8)
"""Each may hold one picture at its full size."""
_WORTH_A_THREAD = 2**13
"""In bytes. A smaller file's time goes to Python, which threads do not share out."""


def ahead[Result](
    work: Callable[[Picture], Result], pictures: Iterable[Picture | UnreadableImageError], most: int
) -> Iterator[Result | UnreadableImageError]:
    """`work` on each picture in turn, with up to `most` large files begun before their turn.

    `pictures` is read in the caller's thread, and so are a caller's own PIL images.
    """

    def attempt(picture: Picture | UnreadableImageError) -> Result | UnreadableImageError:
        try:
            return picture if isinstance(picture, UnreadableImageError) else work(picture)
        except UnreadableImageError as error:
            return UnreadableImageError(str(error))  # Its traceback would hold the pixels.

    waiting: deque[Callable[[], Result | UnreadableImageError]] = deque()
    pool = ThreadPoolExecutor(THREADS)
    try:
        for picture in pictures:
            is_large = most > 0 and _size(picture) >= _WORTH_A_THREAD
            waiting.append(
                pool.submit(attempt, picture).result if is_large else partial(attempt, picture)
            )
            # What is decoded in its turn may be large, or be changed by the next fetch.
            while len(waiting) > (most if isinstance(picture, bytes | Path) else 0):
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()
    finally:
        pool.shutdown(cancel_futures=True)


def _size(picture: object) -> int:
    if isinstance(picture, Path):
        with suppress(OSError, ValueError):  # Decoding names the cause.
            return picture.stat().st_size
    return len(picture) if isinstance(picture, bytes) else 0
