"""Finds the installed packages that a reset imports, so that they are imported only once."""

import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..instance import Instance
from . import try_env

_MIN_CPU_SECONDS = 0.02  # a quicker start is not worth a template process


class LazyImports(NamedTuple):
    """The modules that a trial imported, in order, and its variables and `sys.path` afterwards."""

    modules: list[str]
    environment: object


def find(start: Callable[[], Instance], arguments: dict[str, Any]) -> LazyImports | None:
    """Start and reset an env in a fork, and return what that imported, if it took long."""
    before, order = set(sys.modules), list[str]()

    def watched_start() -> Instance:
        sys.addaudithook(lambda event, given: order.append(given[0]) if event == "import" else None)
        return start()

    def reset(env: Instance) -> Iterator[LazyImports]:
        env.reset(arguments)
        new = [name for name in dict.fromkeys([*order, *sys.modules]) if name not in before]
        if (modules := list(filter(_is_installed, new))) and time.process_time() > _MIN_CPU_SECONDS:
            yield LazyImports(modules, _environment())

    return try_env(watched_start, reset)


def repeat(imports: LazyImports) -> bool:
    """Import the modules in this process, and return whether the result matches the trial's.

    It does not if the reset first sets a variable for a package to read, such as `MUJOCO_GL`.
    """
    for name in imports.modules:
        with suppress(Exception):
            importlib.import_module(name)
    return set(imports.modules) <= set(sys.modules) and imports.environment == _environment()


def _is_installed(name: str) -> bool:
    module = sys.modules.get(name)
    return "-packages/" in str(getattr(module, "__dict__", {}).get("__file__"))


def _environment() -> object:
    return dict(os.environ), list(sys.path)
