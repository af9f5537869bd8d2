"""Finds an env that keeps an episode's state where the other sessions of its pack have it too.

That is a global, a class attribute or an environment variable which two envs have each changed.
A value that is set once, or a dict that gains keys, is taken for a cache.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..disks.open_files import working_directory
from ..instance import CannotPack, Instance
from ..trials.counting import only_incremented
from ..trials.snapshots import LENGTH, Location, Snapshot, env_modules, roots_of, snapshot
from .random_state import RandomStates

# A snapshot costs far more than a quick step, so only the start of a pack is watched.
WATCHED_ENVS, WATCHED_REQUESTS = 6, 12


class CommonVariables:
    """Compares the variables before and after each request that it is asked to watch."""

    def __init__(self, env: Instance, states: RandomStates) -> None:
        self._states, self._at_rest = states, states.new_state()
        # Gymnasium is large, and its own envs are made to share a process.
        modules = env_modules(roots_of(env)).items()
        self._modules = {name: it for name, it in modules if name.partition(".")[0] != "gymnasium"}
        self._directory = working_directory()
        self._writers: dict[Location, object] = {}
        self._harmless: set[Location] = set()
        self._problem: str | None = None

    @contextmanager
    def watching(self, writer: object) -> Iterator[None]:
        """Take what changes in the block to be the doing of `writer`, which stands for one env."""
        before = self._snapshot()
        yield
        for where, _ in self._snapshot().items() - before.items():
            last, self._writers[where] = self._writers.get(where, writer), writer
            if last is writer or where not in before or where in self._harmless:
                continue
            if self._is_harmless(where):
                self._harmless.add(where)
            else:
                self._problem = f"its sessions change {_name_of(where)}, which they would share"

    def check(self) -> None:
        """Raise `CannotPack` if the sessions have been seen to share something."""
        if working_directory() != self._directory:
            self._problem = "it changes the working directory, which its sessions would share"
        if self._problem:
            raise CannotPack(self._problem)

    def _snapshot(self) -> Snapshot:
        self._states.switch_to(self._at_rest)  # so that a session's own draws are no change
        variables = {("os.environ", f".{name}"): hash(text) for name, text in os.environ.items()}
        return snapshot(dict(self._modules), self._modules) | variables

    def _is_harmless(self, where: Location) -> bool:
        """Return whether it is a count that nothing reads, or the size of what may be a dict."""
        module, *keys, last = map(str, where)
        if last != LENGTH:
            return last in only_incremented({last}, self._modules.values())
        found: object = self._modules[module]
        for key in keys:
            found = getattr(found, key[1:], {})
        return isinstance(found, dict)


def _name_of(where: Location) -> str:
    """Return the dotted name of the variable, without the keys of any container."""
    module, *keys = map(str, where)
    return (module + "".join(key for key in keys if key.startswith(".")))[:200]
