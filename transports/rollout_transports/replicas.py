"""Keeps a launcher's servers running: starts them, restarts those that die, and stops them all."""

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
from .events import StartupWait, log
from .http_client import HttpClient
from .launchers import Launcher
from .lifecycle import Lifecycle
from .link import LinkSettings
from .output import TAIL_LINES, Output

_QUIET_START = 2
_QUIET_RESTART = 30  # the death has just been reported
_RESTART = Backoff(0.25, 4)
_EARLY_DEATH = 5  # a death within this many seconds of becoming healthy is early
_PROBATION_MARGIN = 0.25
_MAX_EARLY_DEATHS = 5
_POLL = Backoff(0.05, 0.2)
_ECHO_EVERY = 0.05
_CHECK_EVERY = 0.2
_STOP_TIMEOUT = 30

_reserved_ports: set[int] = set()  # a port looks free until its server has bound it


@asynccontextmanager
async def running(
    launcher: Launcher, *, timeout: float, connect_timeout: float
) -> AsyncIterator[list[Endpoint]]:
    """Start the launcher's servers, and yield their endpoints once the first listed is healthy.

    The `lifecycle` of each endpoint says when it can be connected to. Raises `ConnectFailed` if a
    server fails or is not healthy within `timeout` seconds, and `UsageError` if its program cannot
    be run.
    """
    replicas: list[_Replica] = []
    tasks, wait = TaskOwner(), _startup_wait(launcher, timeout)
    try:
        for _ in range(launcher.replicas):
            replicas.append(_Replica(launcher, replicas, connect_timeout))
        for each in replicas:
            tasks.spawn(each.keep_alive(wait))
        starts = [tasks.spawn(each.lifecycle.settled()) for each in replicas]
        await asyncio.wait(starts, return_when=asyncio.FIRST_COMPLETED)
        for each in replicas:
            if each.lifecycle.has_ended:
                each.lifecycle.require_up()
        yield [
            each.endpoint for each in sorted(replicas, key=lambda each: not each.lifecycle.is_up)
        ]
    finally:
        try:
            await tasks.aclose()
        finally:
            _reserved_ports.difference_update(each.port for each in replicas)


class LaunchedServer:
    """One run of a server process. Creating it starts the process; the owner must call `stop`."""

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
        self._collecting = self._tasks.spawn(self._collect_output())

    @property
    def exit_code(self) -> int | None:
        return self._group.exit_code

    async def become_healthy(self, wait: StartupWait, connect_timeout: float) -> None:
        """Wait until it is healthy or has exited. Raise `ConnectFailed` if neither happens."""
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
        await asyncio.wait([self._collecting])

    async def stop(self) -> None:
        was_running = self.exit_code is None
        # The children of a dead server are killed at once, since they may hold the port.
        grace = self._launcher.grace if was_running else 0
        cleaned = await self._group.stop(grace=grace, timeout=_STOP_TIMEOUT)
        if self.was_healthy and was_running and not cleaned:
            log(endpoint=self._launcher.url).warning(
                "cleanup_failed", advice="see docker ps --filter label=openenv-rollout"
            )
        await self._tasks.aclose()
        self._output.close()

    def failure(self, what: str) -> ConnectFailed:
        """Return an error that says `what` went wrong, and quotes the last lines of output."""
        tail = self.tail()
        output = f"The end of its output:\n{tail}" if tail else "It wrote nothing."
        return ConnectFailed(f"{what}. {output}", permanent=True, endpoint=self._launcher.url)

    def tail(self, lines: int = TAIL_LINES) -> str:
        self._output.collect()
        return self._output.tail(lines)

    async def _collect_output(self) -> None:
        while self.exit_code is None:
            self._output.collect()
            await anyio.sleep(_ECHO_EVERY if self._launcher.echoes else _CHECK_EVERY)

    async def _is_healthy(self, client: HttpClient) -> bool:
        try:
            is_an_env = await client.require_up() or await _has_env_routes(client)
        except RolloutError as error:
            return error.status in (401, 403)  # the pool reports a refused token
        if not is_an_env and self.exit_code is None:
            raise self.failure("it has no /health, /ws or /reset; check that it is an env's server")
        return True


class _Replica:
    """One port, and the servers that listen on it one after another."""

    def __init__(
        self, launcher: Launcher, replicas: list["_Replica"], connect_timeout: float
    ) -> None:
        self.port = _reserve_port()
        address = launcher.endpoint.derive(url=f"http://127.0.0.1:{self.port}")
        self.lifecycle = Lifecycle(LinkLost("it is still starting", endpoint=address.url))
        self.endpoint = address.derive(lifecycle=self.lifecycle)
        self.has_served = False
        self._probation = 0.0
        """The seconds that the next server must stay up before it is given any session."""
        self._launcher = launcher
        self._replicas = replicas
        self._connect_timeout = connect_timeout
        self._log = log(endpoint=launcher.url, **({} if address.label else {"port": self.port}))

    async def keep_alive(self, wait: StartupWait) -> None:
        try:
            while True:
                await self._run_once(wait)
                await anyio.sleep(_RESTART.pause(max(self.lifecycle.early_deaths, 1)))
                wait = _startup_wait(self._launcher, wait.timeout, restart=True)
        except RolloutError as error:
            self._give_up(error)
        except Exception as error:  # callers are waiting, so every error must reach them
            why = f"running it raised {describe(error)}; check the launcher's arguments"
            self._give_up(ConnectFailed(why, permanent=True, endpoint=self._launcher.url))

    @property
    def _is_in_use(self) -> bool:
        """Whether `running` has yielded. Until then it raises a failure itself."""
        return any(each.has_served for each in self._replicas)

    def _give_up(self, error: RolloutError) -> None:
        self.lifecycle.note_ended(error)
        if self._is_in_use:
            self._log.warning("server_given_up", reason=error.message)

    async def _run_once(self, wait: StartupWait) -> None:
        """Run one server until it dies, and clean up. Raise if it must not be restarted."""
        server = LaunchedServer(self._launcher, self.endpoint)
        try:
            await server.become_healthy(wait, self._connect_timeout)
            since = monotonic()
            if self._probation:
                with anyio.move_on_after(self._probation):
                    await server.exited()
            if server.exit_code is None:
                self.has_served, since = True, monotonic()
                self.lifecycle.note_up()
                await server.exited()
            self._note_death(server, monotonic() - since)
        except asyncio.CancelledError:
            if server.exit_code is not None and self._is_in_use:
                self._warn_of_exit(server, restarting=False)
            raise
        finally:
            await uninterrupted(server.stop())

    def _note_death(self, server: LaunchedServer, lived: float) -> None:
        lifecycle, what = self.lifecycle, f"it exited with code {server.exit_code}"
        if not self.has_served:
            advice = "; keep the server in the foreground" if server.exit_code == 0 else ""
            raise server.failure(f"{what} during start-up{advice}")
        lifecycle.note_down(LinkLost(f"{what}, and is being restarted", endpoint=self.endpoint.url))
        early = lived < max(_EARLY_DEATH, self._probation)
        # The next server must last longer unused, or a step is blamed for a death that came anyway.
        self._probation = 1.5 * min(lived, _EARLY_DEATH) + _PROBATION_MARGIN if early else 0
        unexplained = not server.was_healthy or (early and lifecycle.sees_steps)
        lifecycle.early_deaths = lifecycle.early_deaths + 1 if unexplained else 0
        if not lifecycle.restarts:
            raise server.failure(what)
        if lifecycle.early_deaths >= _MAX_EARLY_DEATHS:
            raise server.failure(
                f"it died {lifecycle.early_deaths} times in a row, during start-up or within "
                f"{_EARLY_DEATH} s of it; fix the cause, which may be in a reset. The last time "
                + what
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


def _startup_wait(launcher: Launcher, timeout: float, *, restart: bool = False) -> StartupWait:
    quiet_for = _QUIET_RESTART if restart else _QUIET_START
    return StartupWait("waiting_for_server", launcher.url, timeout, quiet_for=quiet_for)


def _reserve_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _reserved_ports:
            _reserved_ports.add(port)
            return port


async def _has_env_routes(client: HttpClient) -> bool:
    """Look for any route of an env. A reset is tried last, since it may use up a task."""
    for path in ("/openapi.json", "/ws", "/state", "/reset"):
        if (await client.fetch(path)).status != 404:
            return True
    return (await client.fetch("/reset", b"{}")).status not in (404, 501)
