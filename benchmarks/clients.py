"""Each way of stepping many sessions, timed over the stepping alone."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import rollout

ACTION = {"add": 1}


@dataclass
class Cost:
    steps: int
    cpu: float = 0.0
    wall: float = 0.0

    @property
    def microseconds(self) -> float:
        return 1e6 * self.cpu / self.steps


@contextmanager
def measured(steps: int) -> Iterator[Cost]:
    cost, cpu, wall = Cost(steps), time.process_time(), time.perf_counter()
    yield cost
    cost.cpu, cost.wall = time.process_time() - cpu, time.perf_counter() - wall


@asynccontextmanager
async def stock_clients(url: str, count: int, **reset: Any) -> AsyncIterator[list[Any]]:
    from openenv.core.generic_client import GenericEnvClient

    clients = [GenericEnvClient(base_url=url, connect_timeout_s=120) for _ in range(count)]

    async def start(client: Any) -> None:
        await client.connect()
        await client.reset(**reset)

    try:
        for first in range(0, count, 64):
            await asyncio.gather(*map(start, clients[first : first + 64]))
        yield clients
    finally:
        await asyncio.gather(*(client.close() for client in clients))


@asynccontextmanager
async def our_sessions(url: str, count: int, **reset: Any) -> AsyncIterator[tuple[Any, list[Any]]]:
    async with rollout.Pool(url, size=count) as pool, pool.sessions(count) as envs:
        await pool.gather_resets(envs, [reset] * count)
        yield pool, envs
        assert pool.stats().lost == 0


async def stock(url: str, count: int, rounds: int, action: Any = ACTION) -> Cost:
    async with stock_clients(url, count, length=rounds) as clients:
        with measured(count * rounds) as cost:
            for _ in range(rounds):
                await asyncio.gather(*(client.step(action) for client in clients))
    return cost


async def gather_steps(url: str, count: int, rounds: int, action: Any = ACTION) -> Cost:
    async with our_sessions(url, count, length=rounds) as (pool, envs):
        with measured(count * rounds) as cost:
            for _ in range(rounds):
                await pool.gather_steps(envs, [action] * count)
        assert pool.stats().steps == cost.steps
    return cost


async def sync_gather_steps(url: str, count: int, rounds: int) -> Cost:
    with rollout.SyncPool(url, size=count) as pool, pool.sessions(count) as envs:
        pool.gather_resets(envs)
        with measured(count * rounds) as cost:
            for _ in range(rounds):
                pool.gather_steps(envs, [ACTION] * count)
        assert pool.stats().steps == cost.steps
    return cost


async def session_step(url: str, count: int, rounds: int) -> Cost:
    async with our_sessions(url, count) as (_, envs):
        with measured(count * rounds) as cost:
            for _ in range(rounds):
                await asyncio.gather(*(env.step(ACTION) for env in envs))
    return cost


async def collect(url: str, count: int, rounds: int) -> Cost:
    """Episodes of 20 steps. Their leases and resets are charged to the steps."""

    async def policy(episode: rollout.Episode) -> Any:
        return ACTION

    async with rollout.Pool(url, size=count) as pool:
        async with pool.sessions(count):
            pass
        tasks = [{}] * (count * rounds // 20)
        with measured(20 * len(tasks)) as cost:
            async with rollout.collect(pool, policy, tasks, max_steps=20) as groups:
                async for _ in groups:
                    pass
        assert pool.stats().steps == cost.steps
    return cost


async def stock_compressing(url: str, count: int, rounds: int) -> Cost:
    return await stock(f"{url}/deflate", count, rounds)


async def floor(url: str, count: int, rounds: int) -> Cost:
    """A compiled WebSocket client that sends fixed bytes and drops the replies unread."""
    from picows import WSListener, WSMsgType, ws_connect

    waiting, answered = 0, asyncio.Event()

    class Listener(WSListener):
        def on_ws_frame(self, transport: Any, frame: Any) -> None:
            nonlocal waiting
            waiting -= 1
            if not waiting:
                answered.set()

    sockets = [(await ws_connect(Listener, f"ws{url[4:]}/ws"))[0] for _ in range(count)]
    with measured(count * rounds) as cost:
        for _ in range(rounds):
            waiting = count
            answered.clear()
            for socket in sockets:
                socket.send(WSMsgType.TEXT, b'{"type":"step","data":{"add":1}}')
            await answered.wait()
    for socket in sockets:
        socket.disconnect()
    return cost
