"""Finds whether an env's constructor does anything that must be done anew for each episode."""

import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..audit import acts
from ..seeding import Generators
from ..stopwatch import Stopwatch

_SLOW = 0.1  # seconds
_WRAPPERS = ("random", "secrets", __package__.partition(".")[0])


@dataclass
class Seen:
    each_episode: str | None = None
    """Why it must run for each episode, in words that follow "the env's constructor"."""
    drew: bool = False
    """Whether a seed would change what it builds."""
    is_its_own: bool = False
    """Whether what it made belongs to one episode, even if resets are run before that."""


@contextmanager
def watch(generators: Generators, may_write: Callable[[str], bool]) -> Iterator[Seen]:
    """Watch a constructor run. What is yielded is filled in when the block ends.

    `may_write` says whether a path is private, or is one that the user has shared.
    """
    seen, done, stopwatch, started = Seen(), acts(), Stopwatch(), time.monotonic()
    stamps: dict[str, object] = {}

    def before_write(name: str) -> None:
        with suppress(OSError, ValueError):
            path = os.path.realpath(name)
            is_state = "__pycache__" not in path and not path.startswith(("/dev/", "/proc/"))
            if is_state and path not in stamps and not may_write(path):
                stamps[path] = _stamp(path)

    stopwatch.is_past(_SLOW, os.getpid(), 0)
    done.clear()
    with generators.noting_new_ones() as draws:
        done.before_write = before_write
        generators.source.on_use = lambda: draws.from_system.add(_purpose())
        try:
            yield seen
        finally:
            done.before_write = generators.source.on_use = None
    is_slow = stopwatch.is_past(_SLOW, os.getpid(), time.monotonic() - started)
    written = next((path for path, was in stamps.items() if was != _stamp(path)), None)
    reasons = {
        "starts a process": done.started,
        "connects to a socket": done.connected,
        "opens a port": done.listened,
        f"writes {written}": written,
        "draws at random": draws.from_generator or "secret" in draws.from_system,
        "seeds a generator from the clock": draws.from_clock,
        # It may be a secret, but it is far more often an id that is not worth a slow start.
        "makes a random name": "name" in draws.from_system and not is_slow,
    }
    seen.each_episode = next((why for why, holds in reasons.items() if holds), None)
    seen.drew = draws.from_generator
    acted = done.started or done.connected or done.listened or bool(written)
    seen.is_its_own = acted or "secret" in draws.from_system


def _purpose() -> str:
    """Entropy is for a name if it is `uuid`, `tempfile` or the like that asks, or an import."""
    stack = traceback.walk_stack(inspect.currentframe())
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack]
    asker = next((each for each in packages if each not in _WRAPPERS), None)
    return "name" if asker in sys.stdlib_module_names or "importlib" in packages else "secret"


def _stamp(path: str) -> object:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None
