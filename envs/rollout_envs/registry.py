"""Adapters by name: ours, those of the `rollout.adapters` entry points, and `module:Class`."""

import pkgutil
from importlib.metadata import entry_points
from typing import Any

from rollout_transports.errors import UsageError

from .adapter import Adapter

_OURS = {
    "generic": "rollout_envs.adapter:Adapter",
    "tools": "rollout_envs.tools:ToolsAdapter",
}


def load_object(path: str) -> Any:
    """What `module:name` refers to."""
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # importing runs the user's code
        raise UsageError(
            f"cannot load {path!r} ({type(error).__name__}: {error}); "
            "write module:name, for a module that is installed or in the current directory"
        ) from error


def find_adapter(adapter: Adapter | type[Adapter] | str | None) -> Adapter:
    found: Any = Adapter if adapter is None else adapter
    if isinstance(found, str):
        found = load_object(found if ":" in found else _path_of(found))
    if isinstance(found, type) and issubclass(found, Adapter):
        found = found()
    if not isinstance(found, Adapter):
        raise UsageError(f"{adapter!r} is not an adapter; subclass rollout.Adapter")
    return found


def _path_of(name: str) -> str:
    if name in _OURS:
        return _OURS[name]
    theirs = {each.name: each.value for each in entry_points(group="rollout.adapters")}
    if name not in theirs:
        names = ", ".join(sorted(_OURS | theirs))
        raise UsageError(f"no adapter is named {name!r}; use module:Class or one of: {names}")
    return theirs[name]
