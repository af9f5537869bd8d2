"""One run of a launched server: its start, the wait for `/health`, and its end."""

import asyncio
import itertools
import os
from contextlib import ExitStack

import anyio

from .auth import is_secret
from .backoff import Backoff
from .concurrency import TaskOwner, uninterrupted
from .endpoint import Endpoint
from .errors import ConnectFailed, RolloutError
from .events import log
from .http_client import HttpClient
from .launchers import Launch
from .link import LinkSettings
from .output import TAIL_LINES, Output
from .waiting import Wait

_POLL = Backoff(0.05, 0.2)
_ECHO_EVERY = 0.05
_LOOK_EVERY = 0.2
_STOP_TIMEOUT = 30


class LaunchedServer:
    """Starts at once. The owner must call `stop`."""

    def __init__(self, launch: Launch, endpoint: Endpoint) -> None:
        self.was_healthy = False
        self._launch = launch
        self._endpoint = endpoint
        inherited = {value for name, value in os.environ.items() if is_secret(name, value)}
        secrets = launch.secrets | inherited | endpoint.secrets
        try:
            with ExitStack() as undo:
                self._output = Output(secrets, echoes=launch.echoes)
                undo.callback(self._output.close)
                self._group = launch.start(endpoint.address.port, self._output.file)
                undo.pop_all()
        except OSError as error:
            raise ConnectFailed(
                f"cannot start it ({error}); check the program and this machine's limits",
                permanent=True,
                endpoint=launch.url,
            ) from None
        self._tasks = TaskOwner()
        self._following = self._tasks.spawn(self._follow())

    @property
    def exit_code(self) -> int | None:
        return self._group.exit_code

    async def become_healthy(self, wait: Wait, connect_timeout: float) -> None:
        """Returns too if it exits first. Raises if it runs and is of no use."""
        client = HttpClient(self._endpoint, LinkSettings(connect_timeout=connect_timeout))
        try:
            with anyio.move_on_after(wait.left):
                for failures in itertools.count(1):
                    healthy = await self._is_healthy(client)
                    if self.exit_code is not None:
                        return
                    if healthy:
                        break
                    wait.report("no answer from /health yet", output=self.tail(1)[:200] or None)
                    await anyio.sleep(_POLL.pause(failures))
                self.was_healthy = True
                self._output.release()
                return
        finally:
            await uninterrupted(client.aclose())
        raise self.failure(
            f"/health was not ready within {wait.timeout:g} s; {self._launch.advice}, "
            "or raise the startup timeout"
        )

    async def exited(self) -> None:
        await asyncio.wait([self._following])

    async def stop(self) -> None:
        was_running = self.exit_code is None
        # What a dead server has left running gets no grace, since it may hold the port.
        grace = self._launch.grace if was_running else 0
        cleaned = await self._group.stop(grace=grace, timeout=_STOP_TIMEOUT)
        if self.was_healthy and was_running and not cleaned:
            log(endpoint=self._launch.url).warning(
                "cleanup_failed", advice="see docker ps --filter label=openenv-rollout"
            )
        await self._tasks.aclose()
        self._output.close()

    def failure(self, what: str) -> ConnectFailed:
        tail = self.tail()
        output = f"The end of its output:\n{tail}" if tail else "It wrote nothing."
        return ConnectFailed(f"{what}. {output}", permanent=True, endpoint=self._launch.url)

    def tail(self, lines: int = TAIL_LINES) -> str:
        self._output.collect()
        return self._output.tail(lines)

    async def _follow(self) -> None:
        while self.exit_code is None:
            self._output.collect()
            await anyio.sleep(_ECHO_EVERY if self._launch.echoes else _LOOK_EVERY)

    async def _is_healthy(self, client: HttpClient) -> bool:
        try:
            is_an_env = await client.require_up() or await _has_env_routes(client)
        except RolloutError as error:
            return error.status in (401, 403)  # the pool has better words for a refused token
        if not is_an_env and self.exit_code is None:
            raise self.failure("it has no /health, /ws or /reset; check that it is an env's server")
        return True


async def _has_env_routes(client: HttpClient) -> bool:
    """A reset comes last, since it may move the server on to its next task."""
    for path in ("/openapi.json", "/ws", "/state", "/reset"):
        if (await client.fetch(path)).status != 404:
            return True
    return (await client.fetch("/reset", b"{}")).status not in (404, 501)
