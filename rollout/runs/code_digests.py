"""Digests of the user's code and plain values behind a function, an object or a hosted env.

Of a function's own file, only what it uses counts, so that a script may change its other lines.
"""

import ast
import hashlib
import inspect
import os
import re
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import cached_property, partial
from logging import Logger
from numbers import Number
from operator import itemgetter
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

from rollout_host.loading import app_in, split_spec
from rollout_transports.errors import UsageError
from rollout_transports.launchers import split_command
from rollout_transports.redaction import (
    distinctive_secrets,
    holds_secret,
    known_secrets,
    masked_command,
)

from ..agents.harness.harness import Harness
from ..agents.judge import Judge
from ..agents.players import Players
from ..agents.policy import ModelPolicy
from ..store.masking import checksum
from .user_code import (
    bytecode,
    imported_files,
    instructions,
    is_own,
    module_files,
    scripts_in,
    source_of,
)

Scope: TypeAlias = dict[str, Any]

VALUE = "the value of "
"""The prefix of a digest's name if it is of a value, which may change during the run."""

_WRAPPERS = (partial, MethodType, property, cached_property, staticmethod, classmethod)
_WRAPPED = ("func", "args", "keywords", "__func__", "__self__", "fget")
_KNOWN_BY_VALUE = str | Number | type | FunctionType
_NAMESPACES = ModuleType | Namespace | SimpleNamespace
_MIN_UNGUESSABLE = 64  # characters, below which a text could be found from a full digest


def digests_of(given: object) -> dict[str, str]:
    """Return the digests by name, such as `act in my_policy.py`. Library code has none."""
    walk = _CodeWalker()
    walk.add_value("the function and its arguments", given, {})
    return found if len(found := walk.finish()) > 1 else {}


def digests_of_env(spec: str) -> dict[str, str]:
    """Return digests of the files that the host would import, and not of the env's output."""
    where, name = split_spec(spec)
    path, walk = Path(where), _CodeWalker()
    script = vars(sys.modules["__main__"])
    is_this_script = os.path.abspath(script.get("__file__") or "") == where
    if is_this_script and isinstance(env := script.get(name or ""), type | FunctionType):
        return digests_of(env)
    if name is None:
        with suppress(UsageError):  # the host will say what is wrong
            app = app_in(path, spec)
            walk.add_files(module_files(app.module, [app.root], path), path)
    elif where.endswith(".py"):
        walk.add_files([path], path.parent)
    else:
        walk.add_files(module_files(where, [], Path.cwd()), Path.cwd())
    return walk.finish()


class _CodeWalker:
    """Follows what a value uses, and collects a text for each part that is the user's own.

    A `scope` is the globals of the module in which something was written.
    """

    def __init__(self) -> None:
        self._texts = defaultdict[str, list[str]](list)
        self._added: set[object] = set()
        self._objects: dict[int, tuple[object, str]] = {}  # held, so that no id is reused
        self._waiting = deque[Any]()
        self._arguments: list[object] = []
        self._used: set[str] = set()
        self._secrets = distinctive_secrets(known_secrets())

    def finish(self) -> dict[str, str]:
        """Follow everything that is still waiting, and return the digests."""
        while self._waiting:
            self._add_own(self._waiting.popleft())
        for each in self._arguments:
            self._add_variable("arguments", each, {}, self._used)
        return {name: _digest(texts) for name, texts in sorted(self._texts.items())}

    def add_files(self, files: Iterable[Path], root: Path) -> None:
        """Add each file whole, and the user's files that it imports."""
        waiting = deque(files)
        while waiting:
            if self._is_new(file := waiting.popleft()):
                tree = source_of(file).when_imported
                self._texts[file.name].append(ast.unparse(tree))
                waiting += imported_files(tree, file.parent, [root])

    def _add_command(self, words: list[str], folder: Path) -> None:
        """Add the user's scripts that a command names, and what those in Python import."""
        for file in scripts_in(words, folder):
            if file.suffix == ".py":
                self._texts[file.name].append(ast.unparse(tree := source_of(file).when_run))
                self.add_files(imported_files(tree, file.parent, [file.parent]), file.parent)
            else:
                self._texts[file.name].append(hashlib.sha256(file.read_bytes()).hexdigest())

    def add_value(self, name: str, value: object, scope: Scope) -> str:
        if text := self._text(value, name.rpartition(".")[2], _folder(scope)):
            self._texts[VALUE + name + _place(scope)].append(text)
        return text

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._added
        self._added.add(key)
        return is_new

    def _text(self, value: Any, name: str, folder: Path) -> str:
        """Return a text that stands for the value, or "" if it is neither plain data nor code."""
        if isinstance(value, str | PurePath):
            if holds_secret(name, value) or value in self._secrets:
                return "a secret"
            text = str(value)
            if os.path.isabs(text) and Path(text).is_relative_to(folder.parent):
                text = os.path.relpath(text, folder)
            return checksum(ascii(text)) if len(text) < _MIN_UNGUESSABLE else _digest(text)
        if value is None or isinstance(value, Number | bytes | range | re.Pattern):
            return ascii(value)
        if id(value) not in self._objects:
            self._objects[id(value)] = value, "itself"
            self._objects[id(value)] = value, self._text_of_object(value, name, folder)
        return self._objects[id(value)][1]

    def _text_of_object(self, value: Any, name: str, folder: Path) -> str:
        text = partial(self._text, folder=folder)
        if own := is_own(_scope_of(value)):
            self._waiting.append(value)
        if isinstance(value, dict):
            items = sorted(((text(k, ""), k, v) for k, v in list(value.items())), key=itemgetter(0))
            return _digest([(known_as, text(each, str(key))) for known_as, key, each in items])
        if isinstance(value, list | tuple):
            return _digest([text(each, name) for each in list(value)])
        if isinstance(value, set | frozenset):
            return _digest(sorted(text(each, name) for each in list(value)))
        if isinstance(value, Namespace | SimpleNamespace):  # added last, when its uses are known
            self._arguments.append(value)
        if isinstance(value, _WRAPPERS):
            return text([getattr(value, each, None) for each in _WRAPPED], name)
        if isinstance(value, Judge):
            return text(value.identity, name)
        if isinstance(value, Players):
            policies = {  # a model's address may move, and the rest of it is a setting of the run
                player: [each.model, each.options.decisive(), each.options.template]
                if isinstance(each, ModelPolicy)
                else each
                for player, each in value.policies.items()
            }
            return text([policies, value.turn, value.seats, repr(value.game)], name)
        if isinstance(value, Harness):
            agent, options = value.agent, value.options
            if not callable(agent):
                self._add_command(words := split_command(agent), value.relative_to)
                agent = masked_command(words)
            return text([agent, value.model, options.decisive(), options.template], name)
        if isinstance(value, ModelPolicy):
            return text([repr(value), value.options.decisive(), value.options.template], name)
        if not (own or callable(value)):
            return ""
        is_named = isinstance(value, type) or inspect.isroutine(value)
        label = getattr(value if is_named else type(value), "__name__", "")
        held = () if own or isinstance(value, type) else _members_of(value).values()
        return " ".join([label, *(text(each, "") for each in held if callable(each))])

    def _add_own(self, value: Any) -> None:
        """Add a function, a class or an instance that the user's own code defines."""
        scope = _scope_of(value)
        if scope.get("__name__") != "__main__" and self._is_new(id(scope)):
            effects = ast.unparse(source_of(_file(scope)).side_effects)
            self._texts[f"the top level{_place(scope)}"].append(effects)
        if isinstance(value, FunctionType):
            used = self._add_code(value.__code__, scope)
            for name, each in _members_of(value).items():
                self._add_variable(f"{value.__name__}.{name}", each, scope, used)
                if name in value.__code__.co_freevars and not isinstance(each, _KNOWN_BY_VALUE):
                    self._add_statements(name, each, scope)
            return
        kind = value if isinstance(value, type) else type(value)
        if self._is_new(id(kind)):
            self._add_statements(kind.__name__, kind, scope)
            self.add_value(f"{kind.__name__}.mro", kind.__mro__[:-1], scope)
        for name, each in _members_of(value).items():
            if not name.startswith("__") or isinstance(each, FunctionType):
                self.add_value(f"{kind.__name__}.{name}", each, scope)

    def _add_code(self, code: CodeType, scope: Scope) -> Set[str]:
        """Add a function's code and the globals that it uses. Return its names and strings."""
        listed = [(it.opname, it.argval) for it in instructions(code) if type(it.argval) is str]
        used = frozenset(name for _, name in listed)
        self._used |= used
        if self._is_new((code, id(scope))):
            node = source_of(_file(scope)).functions.get(compiled := bytecode(code))
            text = ast.unparse(node) if node else compiled
            self._texts[code.co_name + _place(scope)].append(text)
            imports = [ast.alias(name) for op, name in listed if op == "IMPORT_NAME"]
            self._add_imports(node or ast.Import(imports), scope)
            names = [name for op, name in listed if op in ("LOAD_GLOBAL", "LOAD_NAME")]
            self._add_globals(names + (_names_in(node.args) if node else []), scope, used)
            if {"globals", "eval"}.intersection(names):
                self.add_files(filter(None, [_file(scope)]), _folder(scope))
        return used

    def _add_globals(self, names: Iterable[str], scope: Scope, used: Set[str]) -> None:
        for name in names:
            if name in scope and not name.startswith("__"):
                has_parts = isinstance(value := scope[name], _NAMESPACES)
                if self._is_new((name, id(scope), used if has_parts else None)):
                    self._add_variable(name, value, scope, used)
                    self._add_statements(name, value, scope)

    def _add_variable(self, name: str, value: Any, scope: Scope, used: Set[str]) -> None:
        """Add a variable. Of a module or a namespace, add only the attributes in `used`."""
        if not isinstance(value, _NAMESPACES):
            self.add_value(name, value, scope)
        elif not isinstance(value, ModuleType):
            for key in sorted(used & vars(value).keys()):
                self.add_value(f"{name}.{key}", getattr(value, key), scope)
        elif is_own(inner := vars(value)):
            self.add_files(filter(None, [_file(inner)]), _folder(scope))
            self._add_globals(sorted(used), inner, used)

    def _add_statements(self, name: str, value: object, scope: Scope) -> None:
        """Add the statements that set or change a variable, as an array cannot be hashed."""
        follow = not isinstance(value, _KNOWN_BY_VALUE | _NAMESPACES | Logger)
        for node in source_of(_file(scope)).statements.get(name, ()):
            if isinstance(node, ast.ImportFrom):
                if follow:
                    self._add_imports(node, scope)
            elif (follow or not isinstance(node, ast.Expr)) and self._is_new(
                (name, node, id(scope))
            ):
                self._texts[name + _place(scope)].append(ast.unparse(node))
                if follow:
                    attributes = {it.attr for it in ast.walk(node) if isinstance(it, ast.Attribute)}
                    self._add_globals(_names_in(node), scope, frozenset(attributes))

    def _add_imports(self, node: ast.AST, scope: Scope) -> None:
        self.add_files(imported_files(node, _folder(scope), []), _folder(scope))


def _members_of(value: Any) -> dict[str, Any]:
    """Return the value's attributes, and a function's closure and defaults."""
    if isinstance(value, type):
        return dict(vars(value))
    if not isinstance(value, FunctionType):
        state: Any = object.__getstate__(value)  # a pair, if it has slots
        parts = state if isinstance(state, tuple) else [state]
        return {name: each for part in parts for name, each in (part or {}).items()}
    code, held = value.__code__, vars(value) | (value.__kwdefaults__ or {})
    parameters = code.co_varnames[: code.co_argcount]
    held |= zip(reversed(parameters), reversed(value.__defaults__ or ()), strict=False)
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            held[name] = cell.cell_contents
    return held


def _scope_of(value: Any) -> Scope:
    if isinstance(value, FunctionType):
        return value.__globals__
    module = (value if isinstance(value, type) else type(value)).__module__
    if module in sys.modules:
        return vars(sys.modules[module])
    methods = vars(value if isinstance(value, type) else type(value)).values()
    return next((each.__globals__ for each in methods if isinstance(each, FunctionType)), globals())


def _names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]


def _file(scope: Scope) -> Path | None:
    return Path(file).absolute() if isinstance(file := scope.get("__file__"), str) else None


def _folder(scope: Scope) -> Path:
    return file.parent if (file := _file(scope)) else Path.cwd()


def _place(scope: Scope) -> str:
    return f" in {file.name}" if (file := _file(scope)) else ""


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
