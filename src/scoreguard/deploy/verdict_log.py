"""One JSON line for each verdict that the server gives."""

import json
import os
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial

from scoreguard.errors import describe
from scoreguard.files import PathLike
from scoreguard.records import Scalars
from scoreguard.terminal import notify


class VerdictLog:
    """The file is opened anew for each request, so that it can be rotated by renaming it."""

    def __init__(self, path: PathLike, count_failure: Callable[[], None]) -> None:
        self._path, self._count_failure, self._is_failing = path, count_failure, False
        self._append("")

    def write(self, caller: str | None, records: Iterable[Scalars]) -> None:
        """A log that cannot be written fails no request."""
        head = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "caller": caller}
        try:
            self._append("".join(json.dumps(head | record) + "\n" for record in records))
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                notify(f"Verdicts are missing from the log ({describe(error)}).")
            self._is_failing = True
            self._count_failure()

    def _append(self, text: str) -> None:
        with open(self._path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
            file.write(text.encode())
