"""The stock client under cuts: straight to a real openenv server, and through `rollout serve`."""

import asyncio
from time import perf_counter
from typing import Any

from rollout.testing import FaultRelay
from tests.support import history
from tests.support.doc_pages import served
from tests.support.gateways import stock_verdicts
from tests.support.processes import Server

from .table import show

EPISODES = 200


def play(url: str, *, seeded: bool) -> list[Any]:
    began = perf_counter()
    verdicts = asyncio.run(stock_verdicts(url, EPISODES, seeded=seeded))
    counts = [verdicts[each] for each in ("right", "wrong", "failed")]
    return [*counts, f"{perf_counter() - began:.1f}"]


def compare(name: str, url: str, rate: float, *, seeded: bool = True) -> list[list[Any]]:
    with FaultRelay(url, rate=rate) as relay:
        straight = [*play(relay.url, seeded=seeded), relay.injected.total()]
    with FaultRelay(url, rate=rate) as relay, served(relay.url) as gateway:
        through = [*play(gateway, seeded=seeded), relay.injected.total()]
    return [[name, "straight", *straight], [name, "gateway", *through]]


def main() -> None:
    with Server(history.APP) as server:
        asyncio.run(stock_verdicts(server.url, 8))  # the client's imports are not to be timed
        show(
            f"The stock client, {EPISODES} episodes of 10 steps, 8 at once",
            ["case", "way", "right", "wrong", "failed", "seconds", "cuts"],
            compare("seeded, 2% of requests cut", server.url, 0.02)
            + compare("ignores its seed, 2% cut", f"{server.url}/unseeded", 0.02, seeded=False)
            + compare("a server with 3 slots", f"{server.url}/slots3", 0)
            + compare("no cuts, room for all", server.url, 0),
        )


if __name__ == "__main__":
    main()
