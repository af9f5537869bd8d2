"""Runs a command in a process group that cannot outlive this process."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import IO

import anyio

_POLL = 0.02

_keeper_pipes: set[IO[bytes]] = set()
_fork_lock = threading.RLock()  # a fork from another thread would get pipes that are not yet listed


def _close_pipes_in_child() -> None:
    """Close the keepers' pipes in a forked child, or the groups would outlive its parent."""
    while _keeper_pipes:
        _keeper_pipes.pop().close()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_lock.acquire,
        after_in_parent=_fork_lock.release,
        after_in_child=_close_pipes_in_child,
    )


class ProcessGroup:
    """A command with all its children, and a keeper process that kills them if we die.

    It starts without an await, so no cancellation can lose track of it. `cleanup` is a command that
    removes what killing the group does not, such as a container.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        output: IO[bytes],
        cwd: str | PathLike[str] | None = None,
        cleanup: Sequence[str] = (),
    ) -> None:
        with _fork_lock, contextlib.ExitStack() as undo:
            self._process = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C must not stop it before its sessions close
            )
            undo.callback(self._signal, signal.SIGKILL)
            # The keeper acts when its pipe closes, which it does even if we are killed outright.
            script = f'read _; kill -s KILL -- -{self._process.pid}; exec "$@"'
            self._keeper = subprocess.Popen(
                ["/bin/sh", "-c", script, "rollout-keeper", *(cleanup or ["true"])],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert self._keeper.stdin is not None
            self._pipe = self._keeper.stdin
            _keeper_pipes.add(self._pipe)
            undo.pop_all()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    async def stop(self, *, grace: float, timeout: float) -> bool:
        """Send SIGTERM, and SIGKILL after `grace` seconds. Return whether the cleanup worked."""
        if grace:
            self._signal(signal.SIGTERM)
            with anyio.move_on_after(grace):
                while self.exit_code is None or self._signal(0):
                    await anyio.sleep(_POLL)
        self._signal(signal.SIGKILL)
        _keeper_pipes.discard(self._pipe)
        with contextlib.suppress(BrokenPipeError), self._pipe:
            self._pipe.write(b"\n")  # closing is not enough if a fork made in C holds the pipe too
        with anyio.move_on_after(timeout):
            while self.exit_code is None or self._keeper.poll() is None:
                await anyio.sleep(_POLL)
        return self._keeper.returncode == 0

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            return False
        return True
