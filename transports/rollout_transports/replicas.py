"""Keeps a launcher's servers running: starts them, restarts the dead, and always stops them."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

import anyio

from .backoff import Backoff
from .concurrency import TaskOwner, uninterrupted
from .endpoint import Endpoint
from .errors import ConnectFailed, LinkLost, RolloutError, describe
from .events import log
from .launched import LaunchedServer
from .launchers import Launch
from .life import Life
from .output import TAIL_LINES
from .waiting import Wait

_QUIET_START = 2
_QUIET_RESTART = 30  # the death has just been reported
_RESTART = Backoff(0.25, 4)
_EARLY = 5  # seconds after it became healthy
_MARGIN = 0.25
_MOST_EARLY_DEATHS = 5

_promised_ports: set[int] = set()  # a port looks free until its server has got round to binding it


@asynccontextmanager
async def running(
    launch: Launch, *, timeout: float, connect_timeout: float
) -> AsyncIterator[list[Endpoint]]:
    """Yield an endpoint for each replica, once the first of the list is healthy.

    The `Life` of each says when it can be dialled.
    """
    replicas: list[_Replica] = []
    tasks, wait = TaskOwner(), _wait_for(launch, timeout)
    try:
        for _ in range(launch.replicas):
            replicas.append(_Replica(launch, replicas, connect_timeout))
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


class _Replica:
    """One port, and the servers that listen on it one after another."""

    def __init__(self, launch: Launch, fellows: list["_Replica"], connect_timeout: float) -> None:
        self.port = _promise_port()
        address = launch.endpoint.derive(url=f"http://127.0.0.1:{self.port}")
        self.life = Life(LinkLost("it is still starting", endpoint=address.url))
        self.endpoint = address.derive(life=self.life)
        self.has_served = False
        self._probation = 0.0
        self._launch = launch
        self._fellows = fellows
        self._connect_timeout = connect_timeout
        self._log = log(
            endpoint=launch.url, **({} if (address.label is not None) else {"port": self.port})
        )

    async def keep_alive(self, wait: Wait) -> None:
        try:
            while True:
                await self._run_once(wait)
                await anyio.sleep(_RESTART.pause(max(self.life.early_deaths, 1)))
                wait = _wait_for(self._launch, wait.timeout, restart=True)
        except RolloutError as error:
            self._give_up(error)
        except Exception as error:  # whatever it is, callers are waiting for an answer
            why = f"running it raised {describe(error)}; check the launcher's arguments"
            self._give_up(ConnectFailed(why, permanent=True, endpoint=self._launch.url))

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
        server = LaunchedServer(self._launch, self.endpoint)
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
        lines = 1 if self._launch.echoes and server.was_healthy else TAIL_LINES
        self._log.warning(
            "server_had_exited",
            code=server.exit_code,
            restarting=restarting,
            output=server.tail(lines),
        )


def _wait_for(launch: Launch, timeout: float, *, restart: bool = False) -> Wait:
    quiet_for = _QUIET_RESTART if restart else _QUIET_START
    return Wait("waiting_for_server", launch.url, timeout, quiet_for=quiet_for)


def _promise_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _promised_ports:
            _promised_ports.add(port)
            return port
