"""A bounded look at what an env holds, as numbers that its forks can compare."""

import gc
import heapq
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date
from itertools import count, islice
from numbers import Number
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from ..seeding import state_of

Place: TypeAlias = tuple[object, ...]
"""The way to a value. An attribute's name has a dot before it."""
_Part: TypeAlias = tuple[int, object, Any]
"""How much further from the env a value is than what holds it, its key, and the value."""

LENGTH = "len()"
_MOST_VALUES = 5000
_ENDS = 16  # the items that are read at each end of a container
_MOST_BYTES = 2**12  # of a text, at each end
# These count their own calls and descriptors, and deal no problems.
_PLUMBING = (
    *("asyncio.", "concurrent.", "logging.", "multiprocessing.", "socket.", "subprocess."),
    *("threading.", "_io.", "tempfile.", "typing.", "anyio.", "fastmcp.", "mcp.", "starlette."),
    *("fastapi.", "flask.", "a2wsgi.", "rollout_host."),
)
_NOT_THE_ENVS = (*_PLUMBING, "__main__.", "openenv.", "rollout.", "rollout_")
_WAYS_IN = ("_env", "_app", "app", "router", "endpoint", "state", "_state", "config")


def roots_of(holder: Any) -> Iterator[Any]:
    """From an `Instance`, yield its env, and the handlers and state of its app."""
    if isinstance(holder, dict) or not _is_plumbing(type(holder)):
        yield holder
        return
    held = getattr(holder, "__dict__", {})
    handlers = *held.get("routes", ()), *held.get("view_functions", {}).values()
    for each in (*(held[name] for name in _WAYS_IN if name in held), *handlers):
        yield from roots_of(each)


def own_modules(roots: Iterable[Any]) -> dict[str, ModuleType]:
    """Return those that are not installed, and those in the package of one of the roots."""
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in roots}
    library, found = sysconfig.get_path("stdlib"), {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and not f"{name}.".startswith(_NOT_THE_ENVS):
            is_installed = "-packages/" in file
            if name.partition(".")[0] in packages if is_installed else not file.startswith(library):
                found[name] = module
    return found


def snapshot(roots: dict[str, Any], own: Collection[str] = ()) -> dict[Place, int]:
    """Hash the values nearest to the roots. `own` names the modules whose code is looked into."""
    found: dict[Place, int] = {}
    met: dict[int, Any] = {}
    waiting: list[tuple[int, int, Place, Iterable[_Part]]] = []
    waiting.append((0, 0, (), [(0, *each) for each in roots.items()]))
    while waiting and len(found) + len(met) < _MOST_VALUES:
        distance, _, place, parts = heapq.heappop(waiting)
        with suppress(Exception):  # any object may refuse to be looked at
            for step, key, value in parts:
                if (number := value if key is LENGTH else _hash_if_plain(value)) is not None:
                    found[*place, key] = number
                elif id(value) not in met:
                    met[id(value)] = value
                    later = distance + step, len(met), (*place, key), _parts(value, own)
                    heapq.heappush(waiting, later)
    return found


def _hash_if_plain(value: Any) -> int | None:
    kind = type(value)
    if issubclass(kind, str | bytes | bytearray):
        return hash(repr(value[:_MOST_BYTES] + value[-_MOST_BYTES:]))
    if issubclass(kind, int):
        return hash(hex(value))
    if value is None or issubclass(kind, Number | date | PurePath | range | count):
        return hash(repr(value))
    return None


def _parts(holder: Any, own: Collection[str]) -> Iterator[_Part]:
    """The env's attributes count as nearer than a library's, and both as nearer than data."""
    kind = type(holder)
    if issubclass(kind, type | FunctionType | ModuleType):
        yield 0, "name", holder.__name__
        if getattr(holder, "__module__", holder.__name__) not in own:
            return
        for name in "__closure__", "__defaults__", "__bases__":
            yield from ((1, (name, n), it) for n, it in enumerate(getattr(holder, name, ()) or ()))
    elif (
        issubclass(kind, list | tuple | deque | dict | set | frozenset)
        or kind.__name__ == "ndarray"
    ):
        yield from _items(holder)
    elif _is_plumbing(kind):
        return
    elif issubclass(kind, random.Random) or hasattr(kind, "manual_seed"):
        yield 0, "state", hash(state_of(holder))
    elif not hasattr(holder, "__dict__"):  # it has slots, or is written in C, as most iterators are
        yield 0, "left", operator.length_hint(holder) if issubclass(kind, Iterator) else 0
        yield from ((1, n, each) for n, each in enumerate(gc.get_referents(holder)[:_ENDS]))
    if kind.__module__ in own:
        yield 1, "class", kind
    step = 1 if kind.__module__ in own or kind.__module__ == "builtins" else 2
    for name, value in list(islice(getattr(holder, "__dict__", {}).items(), _MOST_VALUES)):
        if not (name.startswith("__") and name.endswith("__")):
            yield step, f".{name}", value


def _items(holder: Any) -> Iterator[_Part]:
    """An item keeps its key as the container grows, so growth alone changes only the length."""
    is_array = type(holder).__name__ == "ndarray"
    yield 0, LENGTH, (size := holder.size if is_array else len(holder))
    if isinstance(holder, dict):
        items = dict.items(holder)
        for key, value in (*islice(items, 4 * _ENDS), *islice(reversed(items), _ENDS)):
            yield 2, hash(key), value
    elif not isinstance(holder, set | frozenset):
        for n in sorted({*range(size)[:_ENDS], *range(size)[-_ENDS:]}):
            yield 3, n, holder.item(n) if is_array else holder[n]


def _is_plumbing(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(_PLUMBING)
