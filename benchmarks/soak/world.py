"""The servers, and all that goes wrong with them."""

import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import anyio
import psutil
from aiohttp import web

import rollout
from rollout.testing import FaultRelay
from tests.support import history, hosts
from tests.support.chat_server import chat_server
from tests.support.nginx import behind_tls
from tests.support.processes import Server, until

from .audit import Lane
from .client import STALL, STEP_TIMEOUT
from .envs import table

CUTS = ["before", "after", "idle"]
RAISES, CRASHES, HANGS = ("fail", "on purpose"), ("end", "server"), ("sleep", 6 * STALL)


class Serve(Server):
    """`rollout serve`, to be killed and started on the same port."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__("", **options)
        arguments = ("serve", *arguments, "--port", self.port)
        self._command = [sys.executable, "-m", "rollout", *map(str, arguments)]

    def _spawn(self, log: object) -> subprocess.Popen:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": log}
        return subprocess.Popen(self._command, env=self._env, process_group=0, **quiet)


class World(AsyncExitStack):
    """`pace` is the seconds between one large fault and the next of its kind, at least."""

    def __init__(self, ledger: Path, pace: float) -> None:
        super().__init__()
        self.killed: set[tuple[int, ...]] = set()
        self._playing = table(ledger, "playing")
        self.tally = Counter[str]()
        self._pace, self._draw = pace, random.Random(0)
        self._relays: list[FaultRelay] = []
        self.stock = [Server(history.APP, env={"SLOTS": "16"}) for _ in range(2)]
        self.fragile = Server(history.APP)
        self.by_hand = Server("benchmarks.soak.envs:by_hand")
        self.host = Serve(
            "local:benchmarks.soak.envs:Ledgered", "--share", ledger, env={"LEDGER": str(ledger)}
        )

    async def open(self) -> list[Lane]:
        for server in (*self.stock, self.fragile, self.by_hand, self.host):
            self.enter_context(server)
        one, other = [await self._through_faults(each.url) for each in self.stock]
        self.gateway = Serve(one, other, "--keepalive", STALL, "--step-timeout", 4 * STALL)
        await anyio.to_thread.run_sync(self.enter_context, self.gateway)  # it needs the relays
        host, gateway = [await self._through_faults(each.url) for each in (self.host, self.gateway)]
        # Over HTTP, a proxy that swallows one request cannot be told from a step that hangs.
        by_hand = await self._through_faults(self.by_hand.url, CUTS)
        model = await self.enter_async_context(chat_server(self._flaky_answer))
        self._model, plain = model, rollout.Endpoint
        host_tls, uncut, other_tls, by_hand_tls = (
            self.enter_context(behind_tls(each)) for each in (host, self.host.url, other, by_hand)
        )
        on_host = {RAISES: 499, CRASHES: 997, HANGS: 4999}
        return [
            Lane("stock servers", [plain(one), other_tls], 16, {RAISES: 499, HANGS: 2999}),
            Lane("stock, unseeded", [plain(f"{one}/unseeded")], 4, {RAISES: 499}, seeded=False),
            Lane("stock, fatal actions", [plain(self.fragile.url)], 4, {CRASHES: 9973}),
            Lane("host", [plain(host), host_tls], 32, on_host, seeded=False),
            # The relay that cuts links costs more than the host's step does.
            Lane("host, no cuts", [uncut], 96, on_host, seeded=False),
            Lane("host, a model", [plain(host)], 4, {}, seeded=False, model=model.url),
            Lane("gateway", [plain(gateway)], 8, {RAISES: 499, HANGS: 2999}),
            Lane("written by hand", [by_hand_tls], 4, {RAISES: 499}, transport="http"),
        ]

    async def disturb(self, client: psutil.Process) -> None:
        servers = itertools.cycle([self.stock[0], self.by_hand, self.stock[1], self.gateway])
        signals = itertools.cycle([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])

        async def restart() -> None:
            await self._restart(next(servers), next(signals), "server restarts")

        async def stop_client() -> None:
            client.suspend()
            try:
                await anyio.sleep(STALL)
            finally:
                client.resume()
            self.tally["stopped client"] += 1

        async def every(paces: float, fault: Callable[[], Awaitable[None]]) -> None:
            while True:
                await anyio.sleep(paces * self._pace)
                await fault()

        async with anyio.create_task_group() as group:
            group.start_soon(every, 0.9, restart)
            group.start_soon(every, 2.3, stop_client)
            group.start_soon(every, 2.9, self._kill_host)
            group.start_soon(every, 0.05, self._kill_session)
            group.start_soon(every, 0.08, self._change_weather)
            group.start_soon(every, 0.01, self._revive_fragile)
            group.start_soon(every, 0.1, self._crowd)

    def faults(self) -> Counter[str]:
        return sum((relay.injected for relay in self._relays), self.tally)

    def sessions(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return hosts.Host(self.host.url, self.host.process).workers()
        return []

    async def _through_faults(self, url: str, faults: list[str] | None = None) -> str:
        faults = faults or [*CUTS * 3, "blackhole"]
        relay = FaultRelay(url, rate=0.002, faults=faults, seed=len(self._relays))
        self._relays.append(await self.enter_async_context(relay))
        return relay.url

    def _flaky_answer(self, body: dict) -> object:
        self._model.bodies.clear()
        self._model.headers.clear()
        if self._draw.random() > 0.01:
            return json.dumps({"add": self._draw.randrange(16)})
        self.tally["model errors"] += 1
        failed = web.json_response({"error": {"message": "overloaded", "code": 502}})
        statuses = [web.Response(status=each) for each in (429, 500, 503)]
        return self._draw.choice([None, failed, web.Response(text="<html>"), *statuses])

    async def _restart(self, server: Server, how: signal.Signals, what: str) -> None:
        await anyio.to_thread.run_sync(server.stop, how)
        await anyio.to_thread.run_sync(server.start)
        self.tally[what] += 1

    async def _kill_host(self) -> None:
        os.kill(self.host.process.pid, signal.SIGSTOP)  # so that it forks none unseen
        sessions = self.sessions()
        os.kill(self.host.process.pid, signal.SIGKILL)
        await self._note_deaths(sessions)  # which must follow from the host's
        await self._restart(self.host, signal.SIGKILL, "killed host")

    async def _kill_session(self) -> None:
        with suppress(IndexError, psutil.NoSuchProcess):
            (session := self._draw.choice(self.sessions())).kill()
            await self._note_deaths([session])
            self.tally["killed sessions"] += 1

    async def _note_deaths(self, sessions: list[psutil.Process]) -> None:
        with anyio.CancelScope(shield=True):
            await until(lambda: not any(map(hosts.is_running, sessions)))
        self.killed.update((each.pid, self._playing[each.pid]) for each in sessions)

    async def _revive_fragile(self) -> None:
        if self.fragile.process.poll() is not None:
            await self._restart(self.fragile, signal.SIGKILL, "deaths by an action")

    async def _change_weather(self) -> None:
        for relay in self._relays:
            relay.delay = self._draw.choice([0, 0, 0, 0.02])
            relay.close_code = self._draw.choice([None, None, 1011, 1012])

    async def _crowd(self) -> None:
        with suppress(rollout.RolloutError), anyio.move_on_after(STEP_TIMEOUT):
            async with (
                rollout.Pool(self._draw.choice(self.stock).url, size=8) as pool,
                AsyncExitStack() as held,
            ):
                for _ in range(pool.size):
                    await held.enter_async_context(pool.session())
                    self.tally["slots taken by a rival"] += 1
                await asyncio.Event().wait()
