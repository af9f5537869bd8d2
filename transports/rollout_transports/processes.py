"""A process group of ours, with its output, that does not outlive this process."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from os import PathLike

import anyio

_TAIL_BYTES = 16 * 1024
_POLL = 0.02


class ProcessGroup:
    """Starts at once, with no await, so that no cancellation can lose track of it.

    `cleanup` is a command that removes what ending the group does not, such as a container.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: str | PathLike[str] | None = None,
        cleanup: Sequence[str] = (),
    ) -> None:
        with contextlib.ExitStack() as undo:
            # A file, since a full pipe would stall the server whenever our loop is busy.
            self._output = undo.enter_context(tempfile.TemporaryFile())
            self._process = subprocess.Popen(
                argv,
                env={**os.environ, **env},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for us: sessions close before their server
            )
            undo.callback(self._signal, signal.SIGKILL)
            # The keeper acts when its pipe closes, which it does even if we are killed outright.
            script = f'read _; kill -s KILL -- -{self._process.pid}; exec "$@"'
            self._keeper = subprocess.Popen(
                ["/bin/sh", "-c", script, "rollout-keeper", *(cleanup or ["true"])],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            undo.pop_all()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def output(self) -> str:
        """The end of what it has written."""
        file = self._output.fileno()
        start = max(0, os.fstat(file).st_size - _TAIL_BYTES)
        tail = os.pread(file, _TAIL_BYTES, start)  # a seek would move the writer too
        return (tail.partition(b"\n")[2] or tail if start else tail).decode(errors="replace")

    async def stop(self, *, grace: float, timeout: float) -> bool:
        """SIGTERM, then SIGKILL after `grace`, then the cleanup. Says whether that succeeded."""
        if grace:
            self._signal(signal.SIGTERM)
            with anyio.move_on_after(grace):
                while self.exit_code is None or self._signal(0):
                    await anyio.sleep(_POLL)
        assert self._keeper.stdin is not None
        self._signal(signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._keeper.stdin as pipe:
            pipe.write(b"\n")  # closing is not enough if a fork of ours holds the pipe too
        with anyio.move_on_after(timeout):
            while self.exit_code is None or self._keeper.poll() is None:
                await anyio.sleep(_POLL)
        self._output.close()
        return self._keeper.returncode == 0

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            return False
        return True
