"""Runs a launcher's servers: starts them, waits for `/health`, and always stops them."""

import asyncio
import itertools
import os
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import anyio

from .auth import is_secret
from .backoff import Backoff
from .concurrency import TaskOwner, side_by_side, uninterrupted
from .endpoint import Endpoint, derive, secrets_of
from .errors import ConnectFailed, RolloutError
from .events import log
from .http_client import HttpClient
from .launchers import Launch
from .link import LinkSettings
from .output import TAIL_LINES, Output
from .waiting import Wait

_FOLLOW = 0.05
_QUIET_START = 2
_POLL = Backoff(0.05, 0.2)
_STOP_TIMEOUT = 30

_promised_ports: set[int] = set()  # a port looks free until its server has got round to binding it


@asynccontextmanager
async def running(
    launch: Launch, *, timeout: float, connect_timeout: float
) -> AsyncIterator[list[Endpoint]]:
    """Yield one healthy endpoint for each replica."""
    replicas: list[_Replica] = []
    wait = Wait("waiting_for_server", launch.url, timeout, quiet_for=_QUIET_START)
    try:
        for _ in range(launch.replicas):
            replicas.append(_Replica(launch))
        await side_by_side(each.become_healthy(wait, connect_timeout) for each in replicas)
        yield [each.endpoint for each in replicas]
    finally:
        await uninterrupted(_stop(replicas))


async def _stop(replicas: list["_Replica"]) -> None:
    await asyncio.gather(*(each.stop() for each in replicas))


class _Replica:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._port = _free_port()
        self.endpoint = derive(launch.endpoint, url=f"http://127.0.0.1:{self._port}")
        self._was_healthy = False
        inherited = {value for name, value in os.environ.items() if is_secret(name, value)}
        secrets = launch.secrets | inherited | secrets_of(self.endpoint)
        try:
            with ExitStack() as undo:
                self._output = Output(secrets, echoes=launch.echoes)
                undo.callback(self._output.close)
                self._group = launch.start(self._port, self._output.file)
                undo.pop_all()
        except OSError as error:
            raise ConnectFailed(
                f"cannot start it ({error}); check the program and this machine's limits",
                permanent=True,
                endpoint=launch.url,
            ) from None
        _promised_ports.add(self._port)
        self._tasks = TaskOwner()
        self._tasks.spawn(self._follow())

    async def become_healthy(self, wait: Wait, connect_timeout: float) -> None:
        client = HttpClient(self.endpoint, LinkSettings(connect_timeout=connect_timeout))
        try:
            with anyio.move_on_after(wait.left):
                for failures in itertools.count(1):
                    if await self._is_healthy(client):
                        break
                    last = self._tail(1)[:200] or None
                    wait.report("no answer from /health yet", output=last)
                    await anyio.sleep(_POLL.pause(failures))
                self._was_healthy = True
                self._output.release()
                return
        finally:
            await uninterrupted(client.aclose())
        raise self._failed(
            f"/health was not ready within {wait.timeout:g} s; {self._launch.advice}, "
            "or raise the startup timeout"
        )

    async def stop(self) -> None:
        events, code = log(endpoint=self._launch.url), self._group.exit_code
        if self._was_healthy and code is not None:
            events.warning("server_had_exited", code=code, output=self._tail(TAIL_LINES))
        cleaned = await self._group.stop(grace=self._launch.grace, timeout=_STOP_TIMEOUT)
        if self._was_healthy and code is None and not cleaned:
            events.warning("cleanup_failed", advice="see docker ps --filter label=openenv-rollout")
        await self._tasks.aclose()
        self._output.close()
        _promised_ports.discard(self._port)

    async def _is_healthy(self, client: HttpClient) -> bool:
        is_an_env = True
        try:
            is_an_env = await client.require_up() or await _has_env_routes(client)
        except RolloutError as error:
            healthy = error.status in (401, 403)  # the pool has better words for a refused token
        else:
            healthy = True
        if (code := self._group.exit_code) is not None:
            raise self._failed(
                f"it exited with code {code} during start-up"
                + ("; keep the server in the foreground" if code == 0 else "")
            )
        if not is_an_env:
            raise self._failed("it has no /health, /ws or /reset; check that it is an env's server")
        return healthy

    def _failed(self, what: str) -> ConnectFailed:
        tail = self._tail(TAIL_LINES)
        output = f"The end of its output:\n{tail}" if tail else "It wrote nothing."
        return ConnectFailed(f"{what}. {output}", permanent=True, endpoint=self._launch.url)

    async def _follow(self) -> None:
        while True:
            self._output.collect()
            await anyio.sleep(_FOLLOW)

    def _tail(self, lines: int) -> str:
        self._output.collect()
        return self._output.tail(lines)


async def _has_env_routes(client: HttpClient) -> bool:
    """A reset comes last, since it may move the server on to its next task."""
    for path in ("/openapi.json", "/ws", "/state", "/reset"):
        if (await client.fetch(path)).status != 404:
            return True
    return (await client.fetch("/reset", b"{}")).status not in (404, 501)


def _free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _promised_ports:
            return port
