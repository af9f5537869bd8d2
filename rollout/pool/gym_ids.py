"""Looks up `gym:ID` in this process, where the user's own script may have registered it."""

import base64
import copy
import importlib
import io
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from types import FunctionType
from typing import Any

from rollout_transports.errors import UsageError

GYM = "gym:"
_MAX_BYTES = 90_000  # which an environment variable can still hold in base64


def find_registered(name: str, import_spec: Callable[[object], str]) -> tuple[str, str]:
    """Return the host's `spec` and `registration` for `gym:ID` or `gym:MODULE:ID`.

    `import_spec` names an object so that the host can import it. Raises `UsageError` if there is no
    such env, or it cannot be described to another process.
    """
    spec = copy.copy(_look_up(name))
    entry_point, spec.entry_point, spec.vector_entry_point = spec.entry_point, None, None
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        entry_point = getattr(sys.modules["__main__"], entry_point.partition(":")[2], entry_point)
    if entry_point is None:
        raise UsageError(f"{name} is registered only as a vector env; give it an entry_point")

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            in_script = isinstance(part, type | FunctionType) and part.__module__ == "__main__"
            return import_spec(part) if in_script else None

    try:
        Writer(written := io.BytesIO(), protocol=4).dump(spec)
        problem = f"are over {_MAX_BYTES:,} bytes" if written.tell() > _MAX_BYTES else None
    except Exception:
        problem = "cannot be pickled"
    if problem:
        raise UsageError(
            f"{name} is registered with arguments that {problem}; make the env in a function at "
            "the top level of a module, and give Local(FUNCTION)"
        )
    where = entry_point if isinstance(entry_point, str) else import_spec(entry_point)
    return where, base64.b64encode(written.getvalue()).decode()


def _look_up(name: str) -> Any:
    module, _, env_id = name.removeprefix(GYM).rpartition(":")
    try:
        import gymnasium
    except ImportError:
        raise UsageError(f"{name} needs Gymnasium; run `pip install gymnasium`") from None
    if not env_id:
        raise UsageError(f"{name} names no env; write its id, as in {GYM}CartPole-v1")
    if module:
        try:
            with redirect_stdout(sys.stderr):
                importlib.import_module(module)
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
            raise UsageError(f"cannot import {module} for {name} ({why})") from None
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        prefix = re.sub(r"(-v\d+)?$", "-v", env_id, count=1)
        versions = [each for each in gymnasium.registry if each.startswith(prefix)]
        advice = f"If importing a module registers it, write {GYM}MODULE:{env_id}"
        advice = f"Write {GYM}{versions[-1]}" if versions else advice
        raise UsageError(f"there is no {name} ({str(error).rstrip('.')}). {advice}") from None
