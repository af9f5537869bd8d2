"""Finds out whether a user's policy acts on anything that it remembers between its calls.

One that does would come to a stored step without its memory, so its episodes must start again.
"""

import ast
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from io import IOBase
from operator import is_
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ..agents.harness.harness import Harness
from ..agents.judge import Judge
from ..agents.players import policies_in
from ..agents.policy import ModelPolicy
from .user_code import bytecode, instructions, is_own, module_files, source_of

_MOST_VALUES = 100_000  # they are all looked at before each write
_ADDS = {"append", "add", "extend", "update"}
_LOGS = {"print", "write", "debug", "info", "warning"}


class PolicyState:
    """What the variables that the policy acts on held before it played.

    They are its globals, closure, defaults and attributes, and all that those hold. The objects of
    other libraries, such as clients and random generators, are not looked into.
    """

    def __init__(self, policy: object) -> None:
        self._watched: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        self._count = 0
        self.has_memory = False
        self.is_only_models = all(type(each) is ModelPolicy for each in policies_in(policy))
        self._homes = {_package_of(each) for each in policies_in(policy)} - {"", "rollout"}
        """The packages that the policies come from, which are looked into even if installed."""
        self._named, self._used = set[str](), {"__call__", "__getitem__", "__wrapped__"}
        self._owners: list[object] = []
        self._waiting = deque(policies_in(policy))
        try:
            self._visit_all()
        except Exception:  # the user's objects may raise anything when looked at
            self.has_memory = True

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

    def _visit_all(self) -> None:
        seen: dict[int, object] = {}
        while self._waiting and not self.has_memory:
            while self._waiting and not self.has_memory:
                if id(value := self._waiting.popleft()) not in seen:
                    seen[id(value)] = value
                    self._visit(value)
            # Which attributes matter depends on the code, and they may hold more code.
            held = (each for owner in self._owners for each in self._attributes(owner))
            self._waiting += (each for each in held if id(each) not in seen)
        for owner in self._owners:
            self._watch(partial(self._attributes, owner))
        self._waiting.clear()

    def _attributes(self, owner: object) -> list[Any]:
        if isinstance(owner, ModuleType):
            return [each for name, each in vars(owner).items() if name in self._used]
        return [
            each
            for name, each in _variables(owner).items()
            if name in self._used or not (name in self._named or name.startswith(("__", "_abc_")))
        ]

    def _watch(self, read: Callable[[], list[Any]]) -> None:
        self._watched.append((read, values := read()))
        self._waiting += values
        self._count += len(values)
        self.has_memory |= self._count > _MOST_VALUES

    def _is_users(self, scope: dict[str, Any]) -> bool:
        return is_own(scope) or str(scope.get("__name__")).partition(".")[0] in self._homes

    def _visit(self, value: Any) -> None:
        kind = value if isinstance(value, type) else type(value)
        package = kind.__module__.partition(".")[0]
        if isinstance(value, str | int | float | ModelPolicy | Judge | IOBase | itertools.count):
            return
        if isinstance(value, Harness | Iterator):
            self.has_memory = True
        elif isinstance(value, dict):
            self._watch(lambda: [*value, *value.values()])
        elif isinstance(value, list | set | deque | tuple | frozenset):
            self._watch(partial(list, value))
        elif isinstance(value, partial):
            self._waiting += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType | BuiltinFunctionType | staticmethod | classmethod):
            self._waiting += (getattr(value, name, None) for name in ("__self__", "__func__"))
        elif isinstance(value, property):
            self._waiting.append(value.fget)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._owners += [value] * self._is_users(vars(value))
        elif isinstance(value, Mapping) and package == "weakref":
            self._watch(lambda: [*value.values()])
        elif package == "rollout" and value is not kind:  # such as `batched`, which calls another
            self._waiting += _policies_in(value)
        elif self._is_users(_scope_of(kind)) or kind.__name__ in ("SimpleNamespace", "Namespace"):
            self._owners.append(value)
            self._waiting += [kind, *kind.__bases__]

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__

        def enclosed(names: Iterable[str]) -> Iterator[Any]:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is not set yet
                    yield from [cell.cell_contents] * (name in names)

        # A library's function is a tool of the user's, or a decorator that holds the user's.
        if not self._is_users(scope):
            self._waiting += filter(callable, enclosed(code.co_freevars))
            return
        listed = [(it.opname, it.argval) for it in instructions(code) if type(it.argval) is str]
        named = used = {name for _, name in listed}
        found = {name for op, name in listed if op in ("LOAD_GLOBAL", "STORE_GLOBAL")}
        if node := source_of(Path(code.co_filename)).functions.get(bytecode(code)):
            used = named - (_names(node) - _acted_on(node, {*found, *code.co_freevars, "self"}))
        self._named |= named
        self._used |= used
        found &= used
        self._watch(lambda: [*map(scope.get, found), *enclosed(used)])
        self._owners.append(function)
        self._waiting += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        for name in (name for op, name in listed if op == "IMPORT_NAME"):
            self._waiting.append(sys.modules.get(name))
            if name not in sys.modules and module_files(name, [], Path(code.co_filename).parent):
                self.has_memory = True  # it is imported only when the function is called


def _acted_on(function: ast.AST, outer: set[str]) -> set[str]:
    """Return the names in a function that its action may depend on."""
    used = set[str]()
    while more := _names(function, partial(_gives_no_action, outer=outer, used=used)) - used:
        used |= more
    return used


def _names(node: ast.AST, skips: Callable[[ast.AST], bool] = lambda node: False) -> set[str]:
    if skips(node):
        return set()
    own = getattr(node, "id", None) or getattr(node, "attr", None)
    inner = (_names(each, skips) for each in ast.iter_child_nodes(node))
    return set([own] if own else []).union(*inner)


def _gives_no_action(node: ast.AST, outer: set[str], used: set[str]) -> bool:
    """Return whether the statement only logs, fails, or sets a variable that is `outer` or unused.

    What it writes can reach an action only through a variable that has changed.
    """
    match node:
        case ast.If(body=[*_, ast.Raise() as last], orelse=[]) if "EndEpisode" not in _names(last):
            return True
        case ast.If(body=body, orelse=otherwise):
            return all(_gives_no_action(each, outer, used) for each in [*body, *otherwise])
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))) if name in _LOGS:
            return True
        case ast.Expr(ast.Call(ast.Attribute(target, name))) if name in _ADDS:
            return _root(target) in outer
        case ast.AugAssign(target):
            return _root(target) in outer
        case ast.Assign(targets):
            return all(
                _root(each) in outer or (isinstance(each, ast.Name) and each.id not in used)
                for each in targets
            )
    return False


def _root(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Call(inner):
            return _root(inner)
    return getattr(node, "id", None)


def _scope_of(kind: type) -> dict[str, Any]:
    return vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}


def _package_of(policy: object) -> str:
    inner = policy.func if isinstance(policy, partial) else policy
    return str(getattr(inner, "__module__", None) or "").partition(".")[0]


def _variables(owner: object) -> Mapping[str, Any]:
    if isinstance(owner, type | FunctionType):
        return vars(owner)
    state: Any = object.__getstate__(owner)  # a pair, if it has slots
    parts = state if isinstance(state, tuple) else [state]
    return {name: each for part in parts for name, each in (part or {}).items()}


def _policies_in(value: object) -> list[Any]:
    held = list(_variables(value).values())
    held += [each for table in held if isinstance(table, dict) for each in table.values()]
    return list(filter(callable, held))
