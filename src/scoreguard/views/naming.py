"""From what a user passes as `views=` to views, when fitting and again when loading."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from scoreguard.errors import DetectorFileError, InputError
from scoreguard.plugins import load_function, name_of
from scoreguard.scores.provenance import Provenance
from scoreguard.views.library import LIBRARY
from scoreguard.views.view import View

Views = str | Callable[[Any], Any] | Sequence[str | Callable[[Any], Any]]
"""Names from the library, functions, "file.py:function", or a text with commas between them."""


def count_or_views(views: int | Views) -> int | list[View]:
    """How many views to choose, or the very views to use."""
    count: Any = (
        int(views) if isinstance(views, str) and views.removeprefix("-").isdecimal() else views
    )
    if isinstance(count, Iterable) or callable(count):
        return read_views(count)  # type: ignore[arg-type]
    if count not in range(len(LIBRARY) + 1):
        raise InputError(f"views must be from 0 to {len(LIBRARY)}, not {views}")
    return int(count)


def read_views(views: Views) -> list[View]:
    items = views.split(",") if isinstance(views, str) else [views] if callable(views) else views
    found: dict[str, View] = {}
    for item in items:
        if isinstance(item, str) and ":" not in item:
            if (name := item.strip()) not in LIBRARY:
                raise InputError(f"unknown view {item!r}; choose from {', '.join(LIBRARY)}")
            item = View(name)
        elif not isinstance(item, View):
            name = name_of(function := load_function(item, "view"))
            is_taken = name in found or name in LIBRARY
            item = View(f"{name} #{len(found) + 1}" if is_taken else name, function)
        found[item.name] = item
    return list(found.values())


def saved_views(provenance: Provenance, given: Views, shape: tuple[int, int, int]) -> list[View]:
    """A detector's views. A user's own are never imported: they come again, and must match."""
    offered = [(view, view.fingerprint(shape)) for view in read_views(given) if view.own]
    views = []
    for name in provenance.views:
        if (saved := provenance.own_views.get(name)) is None:
            if name not in LIBRARY:
                raise DetectorFileError(f"the detector uses the view {name!r}; upgrade scoreguard")
            views.append(View(name))
            continue
        allowed = 1e-3 * np.linalg.norm(saved) + 1e-5
        same = [pair for pair in offered if np.linalg.norm(np.subtract(pair[1], saved)) <= allowed]
        if not same:
            other = "none of the given functions does the same" if offered else "it is never stored"
            raise InputError(
                f"the detector was fitted with your own view {name!r}, and {other}; "
                "give it again with --views file.py:function, or load(..., views=[function])"
            )
        offered.remove(same[0])
        views.append(View(name, same[0][0].own))
    if offered:
        raise InputError(f"the detector was not fitted with the view {offered[0][0].name!r}")
    return views
