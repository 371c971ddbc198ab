"""The user's own code, named as "file.py:name" or "package.module:name"."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import zlib
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from scoreguard.errors import InputError, describe


def load_named(text: str, what: str) -> tuple[ModuleType, Any]:
    """The module that `text` names, and the thing in it."""
    place, _, attribute = text.rpartition(":")
    if not place:
        raise InputError(f"name the {what} as file.py:function, not as {text!r}")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"the {what} file {place} does not exist")
    try:
        module = _import(place)
    except Exception as error:  # This runs the user's code.
        raise InputError(f"cannot load the {what} {text} ({describe(error)})") from error
    if not hasattr(module, attribute):
        raise InputError(f"{place} defines no {attribute!r}")
    return module, getattr(module, attribute)


def load_function(function: Any, what: str) -> Callable[..., Any]:
    """A function, or the one that a text names."""
    function = load_named(function, what)[1] if isinstance(function, str) else function
    if not callable(function):
        raise InputError(f"the {what} must be a function, not a {type(function).__name__}")
    return function


def signature_of(thing: Any) -> inspect.Signature:
    """Its annotations may name what is imported for type checking alone."""
    return inspect.signature(thing, annotation_format=Format.FORWARDREF)


def built(thing: Any) -> Any:
    """What `thing` returns, if it is a class or function that needs no arguments; else itself."""
    if not (inspect.isroutine(thing) or inspect.isclass(thing) or hasattr(thing, "func")):
        return thing
    try:
        (signature := signature_of(thing)).bind()
    except TypeError:
        return thing
    # A decorator's wrapper takes anything, and needs what the function inside it does.
    is_open = any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values())
    return thing if is_open and not inspect.isclass(thing) else thing()


def name_of(thing: Any) -> str:
    thing = getattr(thing, "func", thing)
    return str(getattr(thing, "__name__", type(thing).__name__)).strip("<>")


def code_digest(thing: Any) -> str:
    """Changes when a function's or an object's code is edited, or one of its plain settings."""
    settings = {**getattr(thing, "__dict__", {}), **getattr(thing, "keywords", {})}
    text = repr(sorted((k, v) for k, v in settings.items() if isinstance(v, int | float | str)))
    thing = getattr(thing, "func", thing)
    with suppress(OSError, TypeError):
        text += inspect.getsource(thing if inspect.isroutine(thing) else type(thing))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    # As for `python file.py` and `python -m`, the code may import its neighbours.
    folder = str(Path(place).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not is_file:
        return importlib.import_module(place)
    name = f"scoreguard_user_{zlib.crc32(os.fsencode(Path(place).resolve())):x}"
    spec = importlib.util.spec_from_file_location(name, place)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
