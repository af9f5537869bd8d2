"""Many sessions, large replies, long episodes and a mass cut, each beside the stock client.

Every measurement runs in a new process, so that its memory is its own.
"""

import asyncio
import gc
import multiprocessing
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import psutil

from rollout_transports.open_files import reserve_files
from tests.support.nginx import behind_tls

from .clients import ACTION, measured, our_sessions, stock_clients
from .table import at_most, show
from .trivial_server import MOST_SESSIONS, trivial_server

CLIENTS = ("stock", "rollout")
COUNTS = (256, 2048, 16_384)


def rss() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


@asynccontextmanager
async def stepper(
    client: str, url: str, count: int
) -> AsyncIterator[Callable[[Any], Awaitable[Any]]]:
    if client == "stock":
        async with stock_clients(url, count) as clients:
            yield lambda action: asyncio.gather(*(each.step(action) for each in clients))
    else:
        async with our_sessions(url, count) as (pool, envs):
            yield lambda action: pool.gather_steps(envs, [action] * count)


async def cost(
    client: str, url: str, count: int, steps: int, action: Any = ACTION
) -> tuple[float, int]:
    """Microseconds of CPU per step, and bytes of memory gained, over one episode per session."""
    async with stepper(client, url, 1) as step:  # loads the client's modules
        await step(action)
    gc.freeze()
    before = rss()
    async with stepper(client, url, count) as step:
        with measured(count * steps) as spent:
            for _ in range(steps):
                await step(action)
        return spent.microseconds, rss() - before


async def mass_cut(url: str, count: int) -> list[Any]:
    async with our_sessions(url, count) as (pool, envs), aiohttp.ClientSession(url) as http:
        for _ in range(5):
            await pool.gather_steps(envs, [ACTION] * count)
        await http.post("/cut")
        started = time.perf_counter()
        await pool.gather_steps(envs, [ACTION] * count)
        seconds = time.perf_counter() - started
        dials = await (await http.get("/dials")).json()
        return [
            f"{pool.stats().replays:,}",
            f"{seconds:.1f}",
            f"{dials['count']:,}",
            dials["most_at_once"],
        ]


def _run(measure: Callable[..., Any], *args: Any) -> Any:
    reserve_files(MOST_SESSIONS)
    return asyncio.run(measure(*args))


def apart(measure: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(_run, (measure, *args))


def many_sessions(url: str) -> None:
    curves, rows = {}, []
    for client, repeats in zip(CLIENTS, (1, 3), strict=True):
        curve = curves[client] = []
        for count in COUNTS:
            steps = max(10, 25_600 // count)
            runs = [apart(cost, client, url, count, steps) for _ in range(repeats)]
            microseconds, memory = map(median, zip(*runs, strict=True))
            curve.append(microseconds)
        growth, kib = curve[-1] / curve[0], memory / count / 1024
        rows.append([client, *(f"{each:.0f}" for each in curve), f"{growth:.2f}x", f"{kib:.1f}"])
    rows.append(["target", *[""] * len(COUNTS), at_most(growth, 2), at_most(kib, 20, " KiB")])
    header = ["client", *(f"µs at {count:,}" for count in COUNTS), "growth", "KiB per session"]
    show("Many sessions", header, rows)
    plot(curves)


def under_tls(url: str, count: int = 2000) -> None:
    with behind_tls(url) as endpoint:
        plain, tls = (
            apart(cost, "rollout", each, count, 10)[1] / count / 1024 for each in (url, endpoint)
        )
    row = [f"{plain:.1f}", f"{tls:.1f}", at_most(tls, 64, " KiB")]
    show(f"KiB per session, at {count:,}", ["plain", "TLS, behind nginx", "target"], [row])


def plot(curves: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for (client, curve), colour in zip(curves.items(), ("#777777", "#1f6feb"), strict=True):
        axes.plot(COUNTS, curve, "o-", color=colour, label=client)
    axes.set(xscale="log", xlabel="sessions in one process", ylabel="client CPU per step (µs)")
    axes.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(Path(__file__).with_name("sessions.png"), dpi=120)


def large_and_long(url: str) -> None:
    cases = {
        "100 replies of 100 kB": (100, {"pad": 10**5}),
        "100 replies of 1 MB": (100, {"pad": 10**6}),
        "1,000 replies of 1 MB": (1000, {"pad": 10**6}),
        "1,000 small replies": (1000, ACTION),
        "10,000 small replies": (10_000, ACTION),
    }
    rows = []
    for name, (steps, action) in cases.items():
        (stock, _), (ours, memory) = (apart(cost, each, url, 1, steps, action) for each in CLIENTS)
        rows.append([name, f"{stock:,.0f}", f"{ours:,.0f}", f"{memory / 2**20:.1f}"])
    show(
        "One long episode",
        ["episode", "stock, µs per step", "rollout, µs per step", "rollout, MiB kept"],
        rows,
    )


def main() -> None:
    reserve_files(MOST_SESSIONS)  # nginx inherits the limit
    with trivial_server() as url:
        many_sessions(url)
        under_tls(url)
        large_and_long(url)
        header = ["replayed", "seconds", "connections made", "most dialling at once"]
        show(
            "4,096 sessions cut at once, 5 steps into their episodes",
            header,
            [apart(mass_cut, url, 4096)],
        )


if __name__ == "__main__":
    main()
