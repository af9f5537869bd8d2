"""Plays stock servers, the host, the gateway and a server written by hand under every fault.

It exits 1 if any episode or score is wrong. `--steps 10000000 --seconds 7200` is the long run.
"""

import argparse
import multiprocessing
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import psutil

from benchmarks.table import show

from . import client
from .audit import FAULTS, has_passed, steps_run_twice
from .world import World

COLUMNS = ("steps", "right", "penalised", "unscored", "replays", "restarts", *FAULTS)


def held_by(pid: int) -> str:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return f"{process.memory_info().rss / 2**20:.0f} MiB, {len(process.net_connections())}"
    return "down"


async def soak(options: argparse.Namespace, ledger: Path) -> bool:
    context, samples = multiprocessing.get_context("spawn"), []
    pipe, far_end = context.Pipe()

    def sample(steps: int, tasks: int) -> None:
        pids = (process.pid, world.gateway.process.pid, world.host.process.pid)
        moment = [f"{time.monotonic() - started:.0f}", f"{steps:,}"]
        samples.append([*moment, tasks, *map(held_by, pids), len(world.sessions())])
        print(*samples[-1], sep=" | ", file=sys.stderr)

    async def watch() -> dict[str, Any]:
        while True:
            await anyio.wait_readable(pipe.fileno())
            if isinstance(message := pipe.recv(), dict):
                return message
            sample(*message)

    async with World(ledger, options.pace) as world:
        arguments = (
            lanes := await world.open(),
            options.steps,
            options.seconds,
            options.pace,
            far_end,
        )
        (process := context.Process(target=client.main, args=arguments)).start()
        world.callback(process.kill)
        far_end.close()
        started = time.monotonic()
        async with anyio.create_task_group() as group:
            group.start_soon(world.disturb, psutil.Process(process.pid))
            result = await watch()
            group.cancel_scope.cancel()
        total = Counter[str]()
        for counts in result["counts"].values():
            total.update(counts)
        sample(total["steps"], 0)
    twice = steps_run_twice((ledger / "repeats").read_text().splitlines(), world.killed)
    named = {**result["counts"], "all": total}.items()
    rows = [[name, *(f"{counts[each]:,}" for each in COLUMNS)] for name, counts in named]
    show("Soak: the audit", ["lane", *COLUMNS], rows)
    print(f"\nSteps run twice on the host: {twice}")
    faults = dict(sorted((world.faults() + Counter({"blocked loop": result["blocks"]})).items()))
    show("Soak: the faults", list(faults), [[f"{count:,}" for count in faults.values()]])
    header = ["seconds", "steps", "client's tasks", "client", "gateway", "host", "its processes"]
    show("Soak: memory and sockets", header, samples)
    return not twice and all(has_passed(lane, result["counts"][lane.name]) for lane in lanes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--pace", type=float, default=60, help="seconds between large faults")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repeats").touch()
        for name, entries in ("runners", 2 * options.steps + 2**18), ("playing", 2**22):
            with Path(folder, name).open("wb") as sparse:
                sparse.truncate(4 * entries)
        sys.exit(not anyio.run(soak, options, Path(folder)))


if __name__ == "__main__":
    main()
