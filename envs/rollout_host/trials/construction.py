"""Finds whether an env's constructor does anything that must be done anew for each episode."""

import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..audit import FileListener, WriteKind, auditor
from ..disks.paths import Stamp, stamp
from ..process_tree import Stopwatch
from ..seeding import Generators

_SLOW_SECONDS = 0.1
_URANDOM_WRAPPERS = ("random", "secrets", __package__.partition(".")[0])


@dataclass
class ConstructorEffects:
    """What a constructor was seen to do, which decides whether episodes may share its env."""

    rerun_reason: str | None = None
    """Why it must run for each episode, in words that follow "the env's constructor"."""
    depends_on_seed: bool = False
    """Whether it drew from a random generator, so that a seed would change what it builds."""
    is_single_use: bool = False
    """Whether it acted outside its process or drew a secret, so its env must never be forked."""


class _RealWrites(FileListener):
    """Remembers how each real file was before it was first opened for writing or changed."""

    def __init__(self, may_write: Callable[[str], bool]) -> None:
        self._may_write = may_write
        self._before: dict[str, Stamp | None] = {}

    def on_write(self, path: str, kind: WriteKind) -> None:
        path = os.path.realpath(path)
        if kind == "attributes" or "__pycache__" in path or path.startswith(("/dev/", "/proc/")):
            return
        if path not in self._before and not self._may_write(path):
            self._before[path] = stamp(path, date_folders=True)

    def first_changed(self) -> str | None:
        stamps = self._before.items()
        return next((path for path, was in stamps if was != stamp(path, date_folders=True)), None)


@contextmanager
def watch(generators: Generators, may_write: Callable[[str], bool]) -> Iterator[ConstructorEffects]:
    """Watch a constructor run in the block. The yielded effects are filled in when it ends.

    `may_write` says whether a path is private, or is one that the user has shared.
    """
    effects, audit, writes = ConstructorEffects(), auditor(), _RealWrites(may_write)
    stopwatch, started = Stopwatch(), time.monotonic()
    stopwatch.is_past(_SLOW_SECONDS, os.getpid(), 0)
    audit.clear()
    with generators.tracking() as draws:
        audit.listeners.append(writes)
        generators.entropy.on_use = lambda: draws.from_system.add(_purpose_of_entropy())
        try:
            yield effects
        finally:
            audit.listeners.remove(writes)
            generators.entropy.on_use = None
    is_slow = stopwatch.is_past(_SLOW_SECONDS, os.getpid(), time.monotonic() - started)
    written, drew_secret = writes.first_changed(), "secret" in draws.from_system
    outside_effects = {
        "starts a process": audit.started_process,
        "connects to a socket": audit.connected,
        "opens a port": audit.opened_port,
        f"writes {written}": bool(written),
    }
    reasons = outside_effects | {
        "draws at random": draws.from_generator or drew_secret,
        "seeds a generator from the clock": draws.from_clock,
        # A name may be a secret, but it is far more often an id that is not worth a slow start.
        "makes a random name": "name" in draws.from_system and not is_slow,
    }
    effects.rerun_reason = next((reason for reason, holds in reasons.items() if holds), None)
    effects.depends_on_seed = draws.from_generator
    effects.is_single_use = any(outside_effects.values()) or drew_secret


def _purpose_of_entropy() -> str:
    """Return "name" if an import or a module such as `uuid` asks for entropy, or else "secret"."""
    stack = traceback.walk_stack(inspect.currentframe())
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack]
    caller = next((each for each in packages if each not in _URANDOM_WRAPPERS), None)
    return "name" if caller in sys.stdlib_module_names or "importlib" in packages else "secret"
