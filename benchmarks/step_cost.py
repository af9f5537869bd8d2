"""Client CPU per step at 256 sessions, beside openenv's own client under `asyncio.gather`."""

import asyncio
import gc
from statistics import median

from . import clients
from .table import at_least, at_most, show
from .trivial_server import trivial_server

SESSIONS, ROUNDS, REPEATS = 256, 60, 7
WAYS = {
    "stock `GenericEnvClient`": clients.stock,
    "the same, compressing": clients.stock_compressing,
    "`Pool.gather_steps`": clients.gather_steps,
    "`SyncPool.gather_steps`": clients.sync_gather_steps,
    "`session.step` under `asyncio.gather`": clients.session_step,
    "`collect`": clients.collect,
    "floor: bare picows, no JSON": clients.floor,
}


def main() -> None:
    runs: dict[str, list[float]] = {name: [] for name in WAYS}
    with trivial_server() as url:
        asyncio.run(clients.stock(url, 1, 1))
        gc.freeze()  # or collections would charge every client for openenv's many imports
        for _ in range(REPEATS):  # interleaved, so that a noisy moment falls on all alike
            for name, way in WAYS.items():
                runs[name].append(asyncio.run(way(url, SESSIONS, ROUNDS)).microseconds)
    stock, compressing, batch, sync, single, collected, _ = costs = [
        median(each) for each in runs.values()
    ]
    targets = [
        "",
        "",
        at_least(stock / batch, 5),
        f"{sync / batch:.2f}x the async cost; {at_most(sync / batch, 1.2)}",
        at_least(stock / single, 2),
        at_least(stock / collected, 2),
        "",
    ]
    show(
        "Client CPU per step",
        ["how", "µs", "less than stock", "less than compressing", "target"],
        (
            [name, f"{cost:.1f}", f"{stock / cost:.1f}x", f"{compressing / cost:.1f}x", target]
            for name, cost, target in zip(WAYS, costs, targets, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
