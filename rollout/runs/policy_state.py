"""Finds out whether a user's policy remembers anything between its calls.

One that does would come to a stored step without its memory, so its episodes must start again.
"""

import asyncio
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from io import IOBase
from logging import Logger
from numbers import Number
from operator import is_
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from ..agents.harness.harness import Harness
from ..agents.judge import Judge
from ..agents.players import policies_in
from ..agents.policy import ModelPolicy
from .user_code import instructions, is_own

_MOST_VALUES = 100_000  # they are all looked at before each write
_NO_MEMORY = (str, bytes, Number, range, Enum, PurePath, re.Pattern, Logger, IOBase, random.Random)
_LIMITERS = (asyncio.Lock, asyncio.Semaphore)
# Objects of these packages are clients, locks and types. Those of any other may hold anything.
_FORGETFUL = {"openai", "anthropic", "httpx", "requests", "aiohttp", "anyio", "structlog", "jinja2"}
_FORGETFUL |= {"typing", "os._Environ", "builtins.NoneType", "rollout_envs", "rollout_transports"}
_FORGETFUL |= {"_thread.lock", "_thread.RLock", "threading.Semaphore"}
_FORGETFUL |= {"numpy.random._generator.Generator"}


class PolicyState:
    """What the policy's variables held before it played: its globals, closure and attributes."""

    def __init__(self, policy: object) -> None:
        self._watched: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        self._count = 0
        self.has_memory = False
        """Whether it has been seen to remember something, or holds what cannot be looked into."""
        self.is_only_models = all(type(each) is ModelPolicy for each in policies_in(policy))
        self._homes = {_package_of(each) for each in policies_in(policy)} - {"", "rollout"}
        """The packages that the policies come from, which are looked into even if installed."""
        self._waiting, self._seen = deque(policies_in(policy)), dict[object, object]()
        while self._waiting and not self.has_memory:
            if id(value := self._waiting.popleft()) not in self._seen:
                self._seen[id(value)] = value
                try:
                    self._visit(value)
                except Exception:  # the user's objects may raise anything when looked at
                    self.has_memory = True
        self._waiting, self._seen = deque(), {}

    def has_changed(self) -> bool:
        """Look at the variables again, and return `has_memory`."""
        try:
            self.has_memory = self.has_memory or not all(
                len(now := read()) == len(before) and all(map(is_, now, before))
                for read, before in self._watched
            )
        except RuntimeError:  # another episode's thread is changing it just now
            self.has_memory = True
        return self.has_memory

    def _watch(self, read: Callable[[], list[Any]]) -> None:
        self._watched.append((read, values := read()))
        self._follow(values)
        self._count += len(values)
        self.has_memory |= self._count > _MOST_VALUES

    def _is_users(self, scope: dict[str, Any]) -> bool:
        return is_own(scope) or str(scope.get("__name__")).partition(".")[0] in self._homes

    def _follow(self, values: Any) -> None:
        self._waiting += (each for each in values if not isinstance(each, _NO_MEMORY))

    def _visit(self, value: Any) -> None:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if isinstance(value, Harness):
            self.has_memory = True
        elif isinstance(value, (ModelPolicy, Judge, ModuleType, *_LIMITERS)):
            return
        elif isinstance(value, dict):
            self._watch(lambda: [*value, *value.values()])
        elif isinstance(value, list | set | deque):
            self._watch(partial(list, value))
        elif isinstance(value, tuple | frozenset):
            self._follow(value)
        elif isinstance(value, partial):
            self._follow([value.func, *value.args, *value.keywords.values()])
        elif isinstance(value, MethodType | BuiltinFunctionType | staticmethod | classmethod):
            self._follow(getattr(value, name, None) for name in ("__self__", "__func__"))
        elif isinstance(value, property):
            self._follow([value.fget])
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif package == "rollout":  # such as `batched`, which only calls another
            self._follow(_policies_in(value))
        elif package in _FORGETFUL or f"{kind.__module__}.{kind.__name__}" in _FORGETFUL:
            return
        elif self._is_users(_scope_of(kind)) or package in ("types", "argparse"):
            self.has_memory |= isinstance(value, Iterator)
            self._watch(partial(_attributes, value))
            self._follow([kind])
        else:
            self.has_memory = True

    def _visit_class(self, kind: type) -> None:
        if self._is_users(_scope_of(kind)):
            own = vars(kind)
            self._follow([*kind.__bases__, own.get("__call__")])
            self._watch(lambda: [each for name, each in own.items() if not _is_inner(name, each)])

    def _visit_function(self, function: FunctionType) -> None:
        def enclosed() -> list[Any]:
            found = []
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is not set yet
                    found.append(cell.cell_contents)
            return found

        # A library's function is a tool of the user's, or a decorator that holds the user's.
        if not self._is_users(scope := function.__globals__):
            self._follow(filter(callable, enclosed()))
            return
        listed = [(it.opname, it.argval) for it in instructions(function.__code__)]
        names = sorted({name for _, name in listed if type(name) is str})
        used = [name for name in names if ("LOAD_GLOBAL", name) in listed]
        used += [name for op, name in listed if op == "STORE_GLOBAL"]
        self._watch(lambda: [*map(scope.get, used), *enclosed(), *vars(function).values()])
        self._follow([function.__defaults__, *(function.__kwdefaults__ or {}).values()])
        imported = [sys.modules.get(name) for op, name in listed if op == "IMPORT_NAME"]
        self.has_memory |= None in imported  # it is imported only when the function is called
        for module in [*map(scope.get, used), *enclosed(), *imported]:
            if isinstance(module, ModuleType) and self._is_users(inner := vars(module)):
                self._watch(partial(_values_of, inner, names))


def _values_of(scope: dict[str, Any], names: list[str]) -> list[Any]:
    return [scope[name] for name in names if name in scope and not name.startswith("__")]


def _scope_of(kind: type) -> dict[str, Any]:
    return vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}


def _package_of(policy: object) -> str:
    inner = policy.func if isinstance(policy, partial) else policy
    return str(getattr(inner, "__module__", None) or "").partition(".")[0]


def _is_inner(name: str, value: object) -> bool:
    """Return whether a class's member is Python's own or pydantic's, and not a variable."""
    is_slot = isinstance(value, MemberDescriptorType)
    return is_slot or name.startswith(("__", "_abc_", "model_"))


def _attributes(value: object) -> list[Any]:
    state: Any = object.__getstate__(value)  # a pair, if it has slots
    parts = state if isinstance(state, tuple) else [state]
    return [each for part in parts for each in (part or {}).values()]


def _policies_in(value: object) -> list[Any]:
    held = _attributes(value)
    held += [each for table in held if isinstance(table, dict) for each in table.values()]
    return list(filter(callable, held))
