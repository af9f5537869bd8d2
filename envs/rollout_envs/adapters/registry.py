"""Finds an adapter by its name, entry point or `module:Class`, and the dialect that it needs."""

import copy
import importlib
import pkgutil
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeAlias

from rollout_transports.dialects import Dialect, HttpBodies, StatedFrames
from rollout_transports.errors import UsageError
from rollout_transports.wire.shape import Wire, WireLike, as_wire, stated

from .adapter import Adapter
from .client import ClientAdapter, instantiate, is_env_client

AdapterLike: TypeAlias = Adapter | type[Any] | str | None
"""An adapter, its class or its name, or an OpenEnv `EnvClient` subclass."""

_BUNDLED = {
    "benchmark": "rollout_envs.adapters.benchmark:BenchmarkAdapter",
    "code_fixer": "rollout_envs.adapters.code_fixer:CodeFixerAdapter",
    "codesensei": "rollout_envs.adapters.codesensei:CodeSenseiAdapter",
    "generic": "rollout_envs.adapters.adapter:Adapter",
    "kernel": "rollout_envs.adapters.kernel:KernelAdapter",
    "math": "rollout_envs.adapters.math:MathAdapter",
    "tools": "rollout_envs.adapters.tools:ToolsAdapter",
}
OTHER_DIALECTS = {"codesensei": "rollout_envs.adapters.codesensei:CodeSenseiDialect"}
"""The bundled dialects besides the standard one. Each has an adapter of the same name."""


def load_object(path: str) -> Any:
    """Import the object named `module:name` or `file.py:name`. Raises `UsageError` on failure."""
    where, _, name = path.rpartition(":")
    try:
        if where.endswith(".py") and (file := _find_file(where)):
            return pkgutil.resolve_name(f"{_import_file(file)}:{name}")
        return pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise UsageError(
            f"cannot load {path!r} ({type(error).__name__}: {error}); "
            "write module:name, for a module that is installed or in the current directory, "
            "or path/to/file.py:name"
        ) from error


def _find_file(name: str) -> Path | None:
    """Return the file that the name means in the first folder of the import path that has it."""
    files = (Path(folder, name).resolve() for folder in [*sys.path, "."])
    return next(filter(Path.is_file, files), None)


def _import_file(file: Path) -> str:
    """Import a file as a script would see it, beside its helpers, and return the module's name."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    found = getattr(importlib.import_module(file.stem), "__file__", None)
    if found is None or Path(found).resolve() != file:
        raise ImportError(f"another module is already called {file.stem}, so rename the file")
    return file.stem


def find_adapter(adapter: AdapterLike) -> Adapter:
    """Return an adapter instance, the generic one for `None`. Raises `UsageError` if it cannot."""
    found: Any = Adapter if adapter is None else adapter
    if isinstance(found, str):
        found = load_object(found if ":" in found else _path_of(found))
    if isinstance(found, type) and issubclass(found, Adapter):
        found = instantiate(found, "give an instance, or name one as module:variable")
    if isinstance(found, Adapter):
        return found
    if is_env_client(found):
        return ClientAdapter(found)
    raise UsageError(
        f"{adapter!r} is not an adapter; give a subclass of rollout.Adapter or of EnvClient"
    )


def wire_for(adapter: Adapter, given: WireLike) -> Wire:
    """Return the adapter's own wire, overridden key by key with the `given` one."""
    return as_wire(adapter.wire if isinstance(adapter.wire, Wire) else None, given)


def dialect_for(adapter: Adapter, transport: str | None, given: Wire) -> Dialect:
    """Return the dialect for an adapter and wire. Raises `UsageError` if they do not fit."""
    if transport not in (None, "ws", "http"):
        raise UsageError(f"unknown transport {transport!r}; use 'ws' or 'http'")
    own: Any = adapter.dialect
    wire = wire_for(adapter, given)
    if own == "standard":
        if transport == "http":
            return HttpBodies(wire)
        if setting := http_setting(wire):
            raise UsageError(
                f'the wire\'s {setting} is for HTTP; use --transport http (transport="http")'
            )
        return StatedFrames(wire) if stated(wire) else Dialect()
    if isinstance(own, str) and own in OTHER_DIALECTS:
        own = load_object(OTHER_DIALECTS[own])
    dialect = own() if isinstance(own, type) else copy.copy(own)
    if not isinstance(dialect, Dialect):
        names = ", ".join(OTHER_DIALECTS)
        raise UsageError(f"unknown dialect {own!r}; use a Dialect, or standard or {names}")
    dialect.wire = as_wire(dialect.wire, wire)
    return dialect


def http_setting(wire: Wire) -> str | None:
    """Return the first of the wire's settings that only HTTP has, as KEY=VALUE."""
    for key, value in stated(wire).items():
        is_a_route = key.endswith("_route") and value != "none"
        is_a_session = key == "session" and value != "global"
        if is_a_route or is_a_session or (key in ("action", "reset") and value == "query"):
            return f"{key}={value}"
    return None


def name_of(adapter: Adapter) -> str | None:
    """Return the name of the bundled adapter that has exactly this one's class, if any."""
    path = f"{type(adapter).__module__}:{type(adapter).__qualname__}"
    return next((name for name, bundled in _BUNDLED.items() if bundled == path), None)


def bundled_name_for_class(class_name: object) -> str | None:
    """Return the name of the bundled, typed adapter whose class has this name, if any."""
    names = (name for name, path in _BUNDLED.items() if path.endswith(f":{class_name}"))
    return next((name for name in names if name != "generic"), None)


def _path_of(name: str) -> str:
    if name in _BUNDLED:
        return _BUNDLED[name]
    points = entry_points(group="rollout.adapters")
    installed = {each.name: f"{each.module}:{each.attr or ''}" for each in points}
    if name not in installed:
        names = ", ".join(sorted(_BUNDLED | installed))
        raise UsageError(f"no adapter is named {name!r}; use module:Class or one of: {names}")
    return installed[name]
