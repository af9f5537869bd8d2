"""Keeps a launcher's servers running: starts them, restarts the dead, and always stops them."""

import asyncio
import itertools
import os
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from time import monotonic

import anyio

from .auth import is_secret
from .backoff import Backoff
from .concurrency import TaskOwner, uninterrupted
from .endpoint import Endpoint
from .errors import ConnectFailed, LinkLost, RolloutError, describe
from .events import Wait, log
from .http_client import HttpClient
from .launchers import Launcher
from .life import Life
from .link import LinkSettings
from .output import TAIL_LINES, Output

_QUIET_START = 2
_QUIET_RESTART = 30  # the death has just been reported
_RESTART = Backoff(0.25, 4)
_EARLY = 5  # seconds after it became healthy
_MARGIN = 0.25
_MOST_EARLY_DEATHS = 5
_POLL = Backoff(0.05, 0.2)
_ECHO_EVERY = 0.05
_LOOK_EVERY = 0.2
_STOP_TIMEOUT = 30

_promised_ports: set[int] = set()  # a port looks free until its server has got round to binding it


@asynccontextmanager
async def running(
    launcher: Launcher, *, timeout: float, connect_timeout: float
) -> AsyncIterator[list[Endpoint]]:
    """Yield an endpoint for each replica, once the first of the list is healthy.

    The `Life` of each says when it can be dialled.
    """
    replicas: list[_Replica] = []
    tasks, wait = TaskOwner(), _wait_for(launcher, timeout)
    try:
        for _ in range(launcher.replicas):
            replicas.append(_Replica(launcher, replicas, connect_timeout))
        for each in replicas:
            tasks.spawn(each.keep_alive(wait))
        starts = [tasks.spawn(each.life.settled()) for each in replicas]
        await asyncio.wait(starts, return_when=asyncio.FIRST_COMPLETED)
        for each in replicas:
            if each.life.has_ended:
                each.life.require_up()
        yield [each.endpoint for each in sorted(replicas, key=lambda each: not each.life.is_up)]
    finally:
        try:
            await tasks.aclose()
        finally:
            _promised_ports.difference_update(each.port for each in replicas)


class LaunchedServer:
    """Starts at once. The owner must call `stop`."""

    def __init__(self, launcher: Launcher, endpoint: Endpoint) -> None:
        self.was_healthy = False
        self._launcher = launcher
        self._endpoint = endpoint
        inherited = {value for name, value in os.environ.items() if is_secret(name, value)}
        secrets = launcher.secrets | inherited | endpoint.secrets
        try:
            with ExitStack() as undo:
                self._output = Output(secrets, echoes=launcher.echoes)
                undo.callback(self._output.close)
                self._group = launcher.start(endpoint.address.port, self._output.file)
                undo.pop_all()
        except OSError as error:
            raise ConnectFailed(
                f"cannot start it ({error}); check the program and this machine's limits",
                permanent=True,
                endpoint=launcher.url,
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
            f"/health was not ready within {wait.timeout:g} s; {self._launcher.advice}, "
            "or raise the startup timeout"
        )

    async def exited(self) -> None:
        await asyncio.wait([self._following])

    async def stop(self) -> None:
        was_running = self.exit_code is None
        # What a dead server has left running gets no grace, since it may hold the port.
        grace = self._launcher.grace if was_running else 0
        cleaned = await self._group.stop(grace=grace, timeout=_STOP_TIMEOUT)
        if self.was_healthy and was_running and not cleaned:
            log(endpoint=self._launcher.url).warning(
                "cleanup_failed", advice="see docker ps --filter label=openenv-rollout"
            )
        await self._tasks.aclose()
        self._output.close()

    def failure(self, what: str) -> ConnectFailed:
        tail = self.tail()
        output = f"The end of its output:\n{tail}" if tail else "It wrote nothing."
        return ConnectFailed(f"{what}. {output}", permanent=True, endpoint=self._launcher.url)

    def tail(self, lines: int = TAIL_LINES) -> str:
        self._output.collect()
        return self._output.tail(lines)

    async def _follow(self) -> None:
        while self.exit_code is None:
            self._output.collect()
            await anyio.sleep(_ECHO_EVERY if self._launcher.echoes else _LOOK_EVERY)

    async def _is_healthy(self, client: HttpClient) -> bool:
        try:
            is_an_env = await client.require_up() or await _has_env_routes(client)
        except RolloutError as error:
            return error.status in (401, 403)  # the pool has better words for a refused token
        if not is_an_env and self.exit_code is None:
            raise self.failure("it has no /health, /ws or /reset; check that it is an env's server")
        return True


class _Replica:
    """One port, and the servers that listen on it one after another."""

    def __init__(
        self, launcher: Launcher, fellows: list["_Replica"], connect_timeout: float
    ) -> None:
        self.port = _promise_port()
        address = launcher.endpoint.derive(url=f"http://127.0.0.1:{self.port}")
        self.life = Life(LinkLost("it is still starting", endpoint=address.url))
        self.endpoint = address.derive(life=self.life)
        self.has_served = False
        self._probation = 0.0
        self._launcher = launcher
        self._fellows = fellows
        self._connect_timeout = connect_timeout
        self._log = log(
            endpoint=launcher.url, **({} if (address.label is not None) else {"port": self.port})
        )

    async def keep_alive(self, wait: Wait) -> None:
        try:
            while True:
                await self._run_once(wait)
                await anyio.sleep(_RESTART.pause(max(self.life.early_deaths, 1)))
                wait = _wait_for(self._launcher, wait.timeout, restart=True)
        except RolloutError as error:
            self._give_up(error)
        except Exception as error:  # whatever it is, callers are waiting for an answer
            why = f"running it raised {describe(error)}; check the launcher's arguments"
            self._give_up(ConnectFailed(why, permanent=True, endpoint=self._launcher.url))

    @property
    def _is_in_use(self) -> bool:
        """Whether `running` has yielded. Until then it raises a failure itself."""
        return any(each.has_served for each in self._fellows)

    def _give_up(self, error: RolloutError) -> None:
        self.life.note_ended(error)
        if self._is_in_use:
            self._log.warning("server_given_up", reason=error.message)

    async def _run_once(self, wait: Wait) -> None:
        """Returns when the server has died and been cleared away. Raises if it is the last."""
        server = LaunchedServer(self._launcher, self.endpoint)
        try:
            await server.become_healthy(wait, self._connect_timeout)
            since = monotonic()
            if self._probation:
                with anyio.move_on_after(self._probation):
                    await server.exited()
            if server.exit_code is None:
                self.has_served, since = True, monotonic()
                self.life.note_up()
                await server.exited()
            self._note_death(server, monotonic() - since)
        except asyncio.CancelledError:
            if server.exit_code is not None and self._is_in_use:
                self._warn_of_exit(server, restarting=False)
            raise
        finally:
            await uninterrupted(server.stop())

    def _note_death(self, server: LaunchedServer, lived: float) -> None:
        life, what = self.life, f"it exited with code {server.exit_code}"
        if not self.has_served:
            advice = "; keep the server in the foreground" if server.exit_code == 0 else ""
            raise server.failure(f"{what} during start-up{advice}")
        life.note_down(LinkLost(f"{what}, and is being restarted", endpoint=self.endpoint.url))
        early = lived < max(_EARLY, self._probation)
        # The next must outlive it unused, or a step would be blamed for a death that comes anyway.
        self._probation = 1.5 * min(lived, _EARLY) + _MARGIN if early else 0
        unexplained = not server.was_healthy or (early and life.sees_steps)
        life.early_deaths = life.early_deaths + 1 if unexplained else 0
        if not life.restarts:
            raise server.failure(what)
        if life.early_deaths >= _MOST_EARLY_DEATHS:
            raise server.failure(
                f"it died {life.early_deaths} times in a row, during start-up or within {_EARLY} s "
                f"of it; fix the cause, which may be in a reset. The last time {what}"
            )
        self._warn_of_exit(server, restarting=True)

    def _warn_of_exit(self, server: LaunchedServer, *, restarting: bool) -> None:
        lines = 1 if self._launcher.echoes and server.was_healthy else TAIL_LINES
        self._log.warning(
            "server_had_exited",
            code=server.exit_code,
            restarting=restarting,
            output=server.tail(lines),
        )


def _wait_for(launcher: Launcher, timeout: float, *, restart: bool = False) -> Wait:
    quiet_for = _QUIET_RESTART if restart else _QUIET_START
    return Wait("waiting_for_server", launcher.url, timeout, quiet_for=quiet_for)


def _promise_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _promised_ports:
            _promised_ports.add(port)
            return port


async def _has_env_routes(client: HttpClient) -> bool:
    """A reset comes last, since it may move the server on to its next task."""
    for path in ("/openapi.json", "/ws", "/state", "/reset"):
        if (await client.fetch(path)).status != 404:
            return True
    return (await client.fetch("/reset", b"{}")).status not in (404, 501)
