"""Imports ahead of time the installed packages that each episode's start would import."""

import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..instance import Instance
from ..worker import Arguments
from . import in_a_fork

_WORTH_IT = 0.02  # seconds of CPU


class Imports(NamedTuple):
    modules: list[str]
    surroundings: object


def find(start: Callable[[], Instance], arguments: Arguments) -> Imports | None:
    """`start` is called in a fork."""

    before, order = set(sys.modules), list[str]()

    def watched_start() -> Instance:
        sys.addaudithook(lambda event, given: order.append(given[0]) if event == "import" else None)
        return start()

    def reset(env: Instance) -> Iterator[Imports]:
        env.reset(arguments)
        new = [name for name in dict.fromkeys([*order, *sys.modules]) if name not in before]
        if (modules := list(filter(_is_installed, new))) and time.process_time() > _WORTH_IT:
            yield Imports(modules, _surroundings())

    return in_a_fork(watched_start, reset)


def repeat(imports: Imports) -> bool:
    """Import them here, and say whether that came to the same as in the reset.

    It does not if the reset first sets a variable for a package to read, as for `MUJOCO_GL`.
    """
    for name in imports.modules:
        with suppress(Exception):
            importlib.import_module(name)
    return set(imports.modules) <= set(sys.modules) and imports.surroundings == _surroundings()


def _is_installed(name: str) -> bool:
    module = sys.modules.get(name)
    return "-packages/" in str(getattr(module, "__dict__", {}).get("__file__"))


def _surroundings() -> object:
    return dict(os.environ), list(sys.path)
