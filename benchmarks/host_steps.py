"""Steps a second on the host, by default and packed, beside the stock client and server.

All sessions stay open, and each round times the `WAYS` one after another. The stock client and
server have their default settings too, so they compress their messages, which rollout's client on
that server does not. Name some numbers of sessions to measure only those.
"""

import asyncio
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

import rollout
from tests.support.processes import Server

from . import clients
from .table import at_least, show

ENV, ROUNDS, SECONDS = "benchmarks.host_env", 15, 0.3
# For each number of sessions: the characters of a reply, and the seconds of Python in a step.
CASES = {
    16: [(200, 0)],
    64: [(200, 0), (10_000, 0), (100_000, 0), (200, 0.003)],
    256: [(200, 0)],
    1024: [(200, 0)],
}
TARGETS = {
    (16, 200, 0): [5],
    (64, 200, 0): [4, 10],
    (64, 200, 0.003): [1.7],
    (256, 200, 0): [3, 10],
}
Batch = Callable[[dict[str, Any]], Awaitable[list[Any]]]


class Figures(NamedTuple):
    rate: float
    server: float
    """Microseconds of CPU for a step, as is the next."""
    client: float


def cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(OSError):  # finer than the ticks that psutil counts
            tasks = Path(f"/proc/{process.pid}/task").iterdir()
            total += sum(int((each / "schedstat").read_text().split()[0]) for each in tasks)
    return total / 1e9


async def timed(batch: Batch, action: dict[str, Any], servers: list[psutil.Process]) -> Figures:
    replies, steps = await batch(action), 0
    before = cpu_seconds(servers)
    with clients.measured(0) as cost:
        until = time.perf_counter() + SECONDS
        while time.perf_counter() < until:
            steps += len(replies := await batch(action))
    assert all(len(each.observation["text"]) == action["size"] for each in replies)
    spent = cpu_seconds(servers) - before
    return Figures(steps / cost.wall, 1e6 * spent / steps, 1e6 * cost.cpu / steps)


async def stock_client(stack: AsyncExitStack, url: str, count: int) -> Batch:
    envs = await stack.enter_async_context(clients.stock_clients(url, count))
    return lambda action: asyncio.gather(*(each.step(action) for each in envs))


async def our_client(stack: AsyncExitStack, url: str, count: int, **options: Any) -> Batch:
    pool = await stack.enter_async_context(rollout.Pool(url, size=count, **options))
    envs = await stack.enter_async_context(pool.sessions(count))
    await pool.gather_resets(envs)
    return lambda action: pool.gather_steps(envs, [action] * count)


def stock_server(stack: AsyncExitStack) -> str:
    return stack.enter_context(Server(f"{ENV}:make_app")).url


def bare_server(stack: AsyncExitStack) -> str:
    command = [sys.executable, "-m", "benchmarks.bare_server"]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.kill)
    return server.stdout.readline().strip()


def host(stack: AsyncExitStack) -> str:
    return f"local:{ENV}:app"


WAYS = {
    "stock": (stock_client, stock_server),
    "rollout, stock server": (our_client, stock_server),
    "bare forks": (our_client, bare_server),
    "host": (our_client, host),
    "packed": (partial(our_client, pack=True), host),
}


async def compare(count: int) -> list[tuple[tuple[int, int, float], list[list[Figures]]]]:
    """Return each case with its rounds, which have the figures of the `WAYS`."""
    ways, known, found = [], set(), []
    async with AsyncExitStack() as stack:
        for client, server in WAYS.values():
            batch = await client(stack, server(stack), count)
            servers = set(psutil.Process().children(recursive=True)) - known
            known |= servers
            ways.append((batch, list(servers)))
        for size, work in CASES[count]:
            action = {"add": 1, "size": size} | ({"work": work} if work else {})
            rounds = [[await timed(b, action, s) for b, s in ways] for _ in range(ROUNDS + 1)]
            found.append(((count, size, work), rounds[1:]))
    return found


def main() -> None:
    speeds, costs = [], []
    for count in map(int, sys.argv[1:] or CASES):
        for case, rounds in asyncio.run(compare(count)):
            names = [count, f"{case[1]:,}", f"{case[2] * 1000:g} ms"]
            ways = list(zip(*rounds, strict=True))
            ratios = [median(it[n].rate / it[0].rate for it in rounds) for n in range(len(WAYS))]
            rates = [median(each.rate for each in way) for way in ways]
            cells = [f"{rate:,.0f} ({it:.1f}x)" for rate, it in zip(rates, ratios, strict=True)]
            verdict = "; ".join(map(at_least, ratios[-2:], TARGETS.get(case, ())))
            speeds.append([*names, *cells, verdict])
            cpu = [[median(each[n] for each in way) for n in (1, 2)] for way in ways]
            costs.append([*names, *(f"{server:.0f} + {client:.0f}" for server, client in cpu)])
    header = ["sessions", "reply, bytes", "a step's own work", *WAYS]
    show("Steps a second, and the ratio to stock", [*header, ""], speeds)
    show("Microseconds of CPU for a step, in the server and in the client", header, costs)


if __name__ == "__main__":
    main()
