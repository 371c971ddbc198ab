"""Progress and notices on stderr, and making users' text safe to print."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

_bar_is_open = ContextVar("bar_is_open", default=False)


def printable(text: str) -> str:
    """Escape control characters, so that a file name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def spreadsheet_text(text: str) -> str:
    """Text for a CSV cell that a spreadsheet will not run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def notify(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextmanager
def progress(description: str, total: int, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar with the time left. Nested bars stay hidden."""
    if not show or _bar_is_open.get():
        yield lambda _: None
        return
    from tqdm import tqdm

    # A log file gets a line now and then; a terminal gets a live bar. Quick jobs get neither.
    interval = 0.2 if sys.stderr.isatty() else 15
    token = _bar_is_open.set(True)
    try:
        with tqdm(desc=printable(description), total=total, delay=1, mininterval=interval) as bar:
            yield bar.update
    finally:
        _bar_is_open.reset(token)


@dataclass
class PassedOver:
    """Counts the files in a folder that are no pictures."""

    count: int = 0
    first: Path | None = None

    def __call__(self, path: Path) -> None:
        self.count, self.first = self.count + 1, self.first or path

    def __str__(self) -> str:
        if not self.count:
            return ""
        if self.count == 1:
            return f"Passed over 1 file that is no image: {self.first}."
        return f"Passed over {self.count} files that are no images, such as {self.first}."
