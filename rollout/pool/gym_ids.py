"""Looks up `gym:ID` in this process, where the user's own script may have registered it."""

import copy
import importlib
import sys
from typing import Any

from rollout_transports.errors import UsageError

GYM = "gym:"


def find_registered(name: str) -> tuple[Any, str]:
    """Return the entry point of `ID` or `MODULE:ID`, and the rest of its `EnvSpec` as JSON.

    The entry point is `MODULE:NAME`, or the object itself. Raises `UsageError` if there is none.
    """
    module, _, env_id = name.rpartition(":")
    try:
        import gymnasium
    except ImportError:
        raise UsageError(f"{GYM}{name} needs Gymnasium; run `pip install gymnasium`") from None
    try:
        if module:
            importlib.import_module(module)
        spec = copy.copy(gymnasium.spec(env_id))
    except Exception as error:
        raise UsageError(
            f"there is no {GYM}{name} ({error}). If importing a module registers it, write "
            f"{GYM}MODULE:{env_id}"
        ) from None
    entry_point, spec.entry_point, spec.vector_entry_point = spec.entry_point, None, None
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        entry_point = getattr(sys.modules["__main__"], entry_point.partition(":")[2], entry_point)
    try:
        return entry_point, spec.to_json()
    except (TypeError, ValueError):
        raise UsageError(
            f"{GYM}{name} is registered with arguments that JSON cannot hold; make the env in a "
            "function at the top level of a module, and give Local(FUNCTION)"
        ) from None
