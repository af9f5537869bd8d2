"""The files that an episode has to itself: the env's folder and the temporary folders."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from rollout_transports.errors import RolloutError, UsageError

from ..settings import HostSettings
from .copying import is_under

DEFAULT_MAX_DISK = 1024  # megabytes


class DiskFull(RolloutError):
    """An episode has no room for its files. That episode fails, and the others go on."""


class SharedFile(UsageError):
    """Episodes would meet in a file, so that one could change another's result. The run stops."""


class Disk(ABC):
    """One process's view of the files. The master opens it before the import, and forks inherit it.

    A fork shares its parent's files until it calls `add_layer` or `copy_layer`. Both also give it
    its own working directory, open files and mapped files, and may raise `DiskFull`.
    """

    kind: str
    """What a client is told: `"overlay"` or `"copies"`."""
    scratch: Path | None = None
    """A real folder that must be removed when the host has gone, however it went."""

    def __init__(self, settings: HostSettings) -> None:
        self._shared = sorted(set(map(os.path.realpath, settings.shared)))

    def locate(self, spec: str) -> str:
        """Return the spec by which this process finds its own copy of the env."""
        return spec

    @abstractmethod
    def add_layer(self, *, shares: bool = True) -> None:
        """Start from the parent's files, which the parent will never change again.

        Without `shares`, which is for a trial, the `shared` paths are private too where possible.
        """

    @abstractmethod
    def copy_layer(self) -> None:
        """Start from a copy of the parent's files. The parent waits until this returns."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Name what a fork could not have its own of, in words that follow "the env has".

        Forks rely on what the last call found, so call it again after the env's code has run.
        """

    @abstractmethod
    def is_private(self, path: str) -> bool:
        """Say whether a write to this absolute path is this process's alone."""

    def may_write(self, path: str) -> bool:
        """Say whether this real path is private, or is one that the user has shared."""
        return is_under(path, *self._shared) or self.is_private(path)

    @abstractmethod
    def check(self, request: bytes) -> None:
        """Raise `DiskFull` or `SharedFile` if the reply to this reset or step cannot be trusted."""

    @abstractmethod
    def written(self) -> dict[str, Path | None]:
        """Return each file, link and folder that differs from the start, or `None` if it is gone.

        Those of the env's folder are named relative to it. Those of `/tmp` and `TMPDIR` begin with
        `tmp/`, and any others with their own path, less its first slash.
        """

    @abstractmethod
    def mark_start(self) -> None:
        """Start the episode's limit, and leave what is there out of `written` until it changes."""

    def leave(self) -> None:  # noqa: B027  # only copies are used again
        """Note that this process is about to exit, and has killed all that it started."""

    def release(self, pid: int) -> None:  # noqa: B027  # a namespace ends with its processes
        """In the master, free the files of a process that has ended."""
