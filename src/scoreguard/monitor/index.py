"""Finding the keys that are nearest to a new one, among entries that are numbered as they come."""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from usearch.index import Index

from scoreguard.images.signatures import KEY_SIZE, Codes, directions, product

WINDOW = 4096
"""So many of the newest keys are searched by a matrix product, and older ones in graphs."""
_CANDIDATES, _GRAPH_CANDIDATES, _PARALLEL_KEYS = 6, 3, 16


class KeyIndex:
    """A graph loses paths when keys are taken out, so each is filled once and dropped whole."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0
        self._window = np.zeros((WINDOW, KEY_SIZE), np.int8)
        self._directions = np.zeros((WINDOW, KEY_SIZE), np.float32)
        self._numbers = np.full(WINDOW, -1)
        self._graphs: deque[Index] = deque()
        self._ends: deque[int] = deque()

    def add(self, keys: Codes, first: int) -> None:
        """At most `WINDOW` keys. Those numbered below `first` are no longer wanted."""
        numbers = np.arange(self._count, self._count + len(keys))
        places, self._count = numbers % WINDOW, self._count + len(keys)
        # A flat picture's key has no direction.
        leaving = (numbers - WINDOW >= first) & self._window[places].any(axis=1)
        if leaving.any():
            self._graph(numbers[leaving] - WINDOW, self._window[places[leaving]])
        self._window[places], self._numbers[places] = keys, numbers
        self._directions[places] = directions(keys)

    def forget(self, numbers: NDArray[np.int64]) -> None:
        """These are the oldest."""
        places = numbers[numbers >= self._count - WINDOW] % WINDOW
        self._window[places], self._directions[places], self._numbers[places] = 0, 0, -1
        while self._ends and self._ends[0] <= numbers[-1]:
            self._graphs.popleft()
            self._ends.popleft()

    def nearest(self, keys: Codes, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each key, some numbers of near ones that came before it. Any of them may be stale."""
        closeness = product(directions(keys), self._directions.T)
        np.copyto(closeness, -2, where=self._numbers >= numbers[:, None])
        found = [self._numbers[torch.from_numpy(closeness).topk(_CANDIDATES).indices.numpy()]]
        for graph in self._graphs:
            count = min(_GRAPH_CANDIDATES, len(graph))
            matches = graph.search(keys, count, threads=_threads(keys)).keys
            found.append(matches.astype(np.int64).reshape(len(keys), -1))
        return np.concatenate(found, axis=1)

    def _graph(self, numbers: NDArray[np.int64], keys: Codes) -> None:
        if not self._graphs or len(self._graphs[-1]) >= self._most // 2:
            settings: Any = {"connectivity": 20, "expansion_add": 64, "expansion_search": 64}
            self._graphs.append(
                Index(ndim=KEY_SIZE, dtype="i8", enable_key_lookups=False, **settings)
            )
            self._ends.append(0)
        self._graphs[-1].add(numbers, keys, threads=_threads(keys))
        self._ends[-1] = int(numbers[-1])


def _threads(keys: Codes) -> int:
    return torch.get_num_threads() if len(keys) >= _PARALLEL_KEYS else 1
