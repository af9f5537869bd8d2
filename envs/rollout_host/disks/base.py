"""The interface to an episode's private files, and the folders that it covers."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from rollout_transports.errors import RolloutError, UsageError

from ..loading import split_spec
from ..settings import HostSettings
from .paths import is_under

MB = 2**20
DEFAULT_MAX_DISK = 1024  # megabytes


class DiskFull(RolloutError):
    """An episode has no room for its files. That episode fails, and the others go on."""


class SharedFile(UsageError):
    """Episodes would write the same file, so one could change another's result. The run stops."""


class Disk(ABC):
    """One process's view of the files. The master opens it before the import, and forks inherit it.

    A fork shares its parent's files until it calls `add_layer` or `copy_layer`. Both also give it
    its own working directory, open files and mapped files, and may raise `DiskFull`.
    """

    kind: str
    """The name that clients are told: `"overlay"`, `"copies"` or `"real"`."""
    scratch: Path | None = None
    """A real folder that must be removed when the host has ended, even if it was killed."""
    check_due = 0.0
    """The time on the monotonic clock before which `check` would find nothing."""

    def __init__(self, settings: HostSettings) -> None:
        self._shared = sorted(set(map(os.path.realpath, settings.shared)))

    def locate(self, spec: str) -> str:
        """Return the spec by which this process finds its own copy of the env."""
        return spec

    def mark_imported(self) -> None:  # noqa: B027  # no fork can reach the master's overlay
        """In the master, before any fork, record the files that all processes start from."""

    @abstractmethod
    def add_layer(self, *, is_trial: bool = False) -> None:
        """Start from the parent's files, which the parent will never change again.

        In a trial, the paths that the user has shared are private too, where that is possible.
        """

    def prepare_layer(self) -> None:  # noqa: B027
        """Do what can be done of `add_layer` before the episode is asked for.

        An overlay does nothing, since it must have the sockets and shared files that exist by then.
        """

    @abstractmethod
    def copy_layer(self) -> None:
        """Start from a copy of the parent's files. The parent must wait until this returns."""

    @abstractmethod
    def fork_obstacle(self) -> str | None:
        """Describe what cannot be copied for a fork, in words that follow "the env has".

        Forks rely on what the last call found, so call it again after the env's code has run.
        """

    @abstractmethod
    def is_private(self, path: str) -> bool:
        """Return whether a write to this absolute path is hidden from other episodes."""

    def may_write(self, path: str) -> bool:
        """Return whether this real path is private, or is one that the user has shared."""
        return is_under(path, *self._shared) or self.is_private(path)

    @abstractmethod
    def check(self, request: bytes) -> None:
        """Raise `DiskFull` or `SharedFile` if the reply to this reset or step cannot be trusted."""

    @abstractmethod
    def written(self) -> dict[str, Path | None]:
        """Map the name of each entry that the episode changed to its path, or to `None` if deleted.

        Names in the env's folder are relative to it. Those in `/tmp` and `TMPDIR` begin with
        `tmp/`, and any other is the absolute path without its first slash. This may open the
        files, so call it within `open_files.keeping_locks`.
        """

    def is_unwritten(self) -> bool:
        """Return true if a quick look shows that `written` would be empty."""
        return False

    @abstractmethod
    def mark_start(self) -> None:
        """Take the present files as the start that `written` and the size limit count from."""

    def mark_reusable(self) -> None:  # noqa: B027  # only copies are used again
        """Let a later process recycle these files. Call it after killing all child processes."""

    def release(self, pid: int) -> None:  # noqa: B027  # a namespace ends with its processes
        """In the master, free the files of a process that has ended."""


def env_folders(spec: str) -> tuple[str, str | None]:
    """Return the real paths of the env's folder and, for `FILE.py:NAME`, of the file's folder.

    The env's folder is the working directory, unless the spec names a folder.
    """
    where, name = split_spec(spec)
    path = Path(where).expanduser().resolve()
    return os.getcwd() if name else str(path), str(path.parent) if where.endswith(".py") else None


def temporary_folders(tmpdir: str) -> dict[str, str]:
    """Map the real path of each temporary folder, `tmpdir` last, to its name in `written`."""
    names = {"/dev/shm": "dev/shm", "/var/tmp": "var/tmp", "/tmp": "tmp", tmpdir: "tmp"}
    return {os.path.realpath(path): name for path, name in names.items()}
