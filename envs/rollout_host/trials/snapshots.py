"""Hashes a bounded sample of an env's variables, so that forks can compare their states."""

import gc
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date
from heapq import heappop, heappush
from itertools import count, islice
from numbers import Number
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from ..seeding import state_of

Location: TypeAlias = tuple[object, ...]
"""The keys that lead from a root to a value. An attribute's name has a dot before it."""
Snapshot: TypeAlias = dict[Location, int]
"""The hash of the value at each location."""
_Child: TypeAlias = tuple[int, object, Any]
"""A value inside another: its added distance from the env, its key, and the value itself."""

LENGTH = "len()"
_MAX_VALUES = 5000
_ITEMS_PER_END = 16  # of a container
_BYTES_PER_END = 2**12  # of a text
_CONTAINERS = list, tuple, deque, dict, set, frozenset
# Objects from these packages count calls and descriptors, but never choose an env's problem.
_INFRASTRUCTURE = (
    *("asyncio.", "concurrent.", "logging.", "multiprocessing.", "socket.", "subprocess."),
    *("threading.", "_io.", "tempfile.", "typing.", "anyio.", "fastmcp.", "mcp.", "starlette."),
    *("fastapi.", "flask.", "a2wsgi.", "rollout_host."),
)
_NOT_ENV_MODULES = (*_INFRASTRUCTURE, "__main__.", "openenv.", "rollout.", "rollout_")
_WRAPPER_ATTRIBUTES = ("env", "_app", "app", "router", "endpoint", "state", "_state", "config")


def roots_of(wrapper: Any) -> Iterator[Any]:
    """Yield the env inside an `Instance`, and the handlers and state of its app."""
    if isinstance(wrapper, dict) or not _is_infrastructure(type(wrapper)):
        yield wrapper
        return
    attributes = getattr(wrapper, "__dict__", {})
    wrapped = (attributes[name] for name in _WRAPPER_ATTRIBUTES if name in attributes)
    handlers = *attributes.get("routes", ()), *attributes.get("view_functions", {}).values()
    for each in (*wrapped, *handlers):
        yield from roots_of(each)


def env_modules(roots: Iterable[Any]) -> dict[str, ModuleType]:
    """Return the loaded modules that are not installed, or are in the package of a root."""
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in roots}
    library, found = sysconfig.get_path("stdlib"), {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and not f"{name}.".startswith(_NOT_ENV_MODULES):
            is_installed = "-packages/" in file
            if name.partition(".")[0] in packages if is_installed else not file.startswith(library):
                found[name] = module
    return found


def snapshot(roots: dict[str, Any], modules: Collection[str] = ()) -> Snapshot:
    """Hash the values nearest to the roots. Classes and functions are entered if in `modules`."""
    found: Snapshot = {}
    visited: dict[int, Any] = {}
    waiting: list[tuple[int, int, Location, Iterable[_Child]]] = []
    waiting.append((0, 0, (), [(0, *each) for each in roots.items()]))
    while waiting and len(found) + len(visited) < _MAX_VALUES:
        distance, _, location, children = heappop(waiting)
        with suppress(Exception):  # any object may refuse to be looked at
            for step, key, value in children:
                if (number := value if key is LENGTH else _hash_if_plain(value)) is not None:
                    found[*location, key] = number
                elif id(value) not in visited:
                    visited[id(value)] = value
                    inside = _children(value, modules)
                    heappush(waiting, (distance + step, len(visited), (*location, key), inside))
    return found


def _hash_if_plain(value: Any) -> int | None:
    kind = type(value)
    if issubclass(kind, str | bytes | bytearray):
        return hash(repr(value[:_BYTES_PER_END] + value[-_BYTES_PER_END:]))
    if issubclass(kind, int):
        return hash(hex(value))
    if value is None or issubclass(kind, Number | date | PurePath | range | count):
        return hash(repr(value))
    return None


def _children(parent: Any, modules: Collection[str]) -> Iterator[_Child]:
    """Yield what an object holds. The env's attributes are nearest, then a library's, then data."""
    kind = type(parent)
    if issubclass(kind, type | FunctionType | ModuleType):
        yield 0, "name", parent.__name__
        if getattr(parent, "__module__", parent.__name__) not in modules:
            return
        for name in "__closure__", "__defaults__", "__bases__":
            yield from ((1, (name, n), it) for n, it in enumerate(getattr(parent, name, ()) or ()))
    elif issubclass(kind, _CONTAINERS) or kind.__name__ == "ndarray":
        yield from _items(parent)
    elif _is_infrastructure(kind):
        return
    elif issubclass(kind, random.Random) or hasattr(kind, "manual_seed"):
        yield 0, "state", hash(state_of(parent))
    elif not hasattr(parent, "__dict__"):  # it has slots, or is written in C, as most iterators are
        yield 0, "left", operator.length_hint(parent) if issubclass(kind, Iterator) else 0
        yield from ((1, n, it) for n, it in enumerate(gc.get_referents(parent)[:_ITEMS_PER_END]))
    if kind.__module__ in modules:
        yield 1, "class", kind
    step = 1 if kind.__module__ in modules or kind.__module__ == "builtins" else 2
    for name, value in list(islice(getattr(parent, "__dict__", {}).items(), _MAX_VALUES)):
        if not (name.startswith("__") and name.endswith("__")):
            yield step, f".{name}", value


def _items(container: Any) -> Iterator[_Child]:
    """Yield the length and the end items, keyed so that appending changes only the length."""
    is_array = type(container).__name__ == "ndarray"
    yield 0, LENGTH, (size := container.size if is_array else len(container))
    if isinstance(container, dict):
        items = dict.items(container)
        first, last = islice(items, 4 * _ITEMS_PER_END), islice(reversed(items), _ITEMS_PER_END)
        for key, value in (*first, *last):
            yield 2, hash(key), value
    elif not isinstance(container, set | frozenset):
        for n in sorted({*range(size)[:_ITEMS_PER_END], *range(size)[-_ITEMS_PER_END:]}):
            yield 3, n, container.item(n) if is_array else container[n]


def _is_infrastructure(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(_INFRASTRUCTURE)
