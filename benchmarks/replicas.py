"""Four replicas of a model against one, and four of which one is killed. `--quick` is shorter."""

import asyncio
import sys
import time
import warnings
from contextlib import ExitStack

import rollout
from tests.support.processes import Server
from tests.support.replica_app import replica, share_at_home

from .table import at_least, show

SLOTS, LATENCY, TURNS, AT_ONCE = 8, 0.1, 5, 64


async def play(
    servers: list[Server], count: int, kill: bool
) -> tuple[float, list[rollout.Episode]]:
    """Return the episodes a second, and the episodes."""
    policy = rollout.ModelPolicy("m", base_url=[each.url for each in servers])
    tasks, episodes = [{"seed": seed} for seed in range(count)], list[rollout.Episode]()
    async with rollout.Pool("builtin:guess", size=AT_ONCE) as pool:
        began = time.perf_counter()
        async with rollout.collect(pool, policy, tasks, max_steps=TURNS) as groups:
            async for group in groups:
                episodes += group.episodes
                if kill and len(episodes) == count // 2:
                    servers[-1].stop()
        return count / (time.perf_counter() - began), episodes


def main() -> None:
    warnings.filterwarnings("ignore", "identical_tasks")  # the stand-in always guesses the same
    per_replica = 80 if "--quick" in sys.argv else 400
    rows, one = [], None
    with ExitStack() as stack:
        servers = [stack.enter_context(replica(slots=SLOTS, latency=LATENCY)) for _ in range(4)]
        for name, size, kill in ("1", 1, False), ("4", 4, False), ("4, one killed", 4, True):
            rate, episodes = asyncio.run(play(servers[:size], size * per_replica, kill))
            one, home = one or rate, share_at_home(episodes)
            lost = size * per_replica - sum(len(each.steps) == TURNS for each in episodes)
            verdicts = [at_least(rate / one, 3.6)] if size > 1 and not kill else []
            verdicts.append(
                f"over 95% and none lost: {'MISSED' if lost or home <= 0.95 else 'met'}"
            )
            redrawn = sum(each.redrawn for each in episodes)
            figures = [f"{rate:.1f}", f"{rate / one:.2f}x", f"{home:.1%}", lost, redrawn]
            rows.append([name, *figures, "; ".join(verdicts)])
    header = ["replicas", "episodes a second", "over one", "turns at home", "lost", "redrawn", ""]
    show(f"Replicas of {SLOTS} slots and {LATENCY:g} s a reply, {AT_ONCE} episodes", header, rows)


if __name__ == "__main__":
    main()
