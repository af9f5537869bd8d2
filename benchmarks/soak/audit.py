"""Checks each episode and its score by the env's rule, which the client knows nothing of."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import rollout
from tests.support import history

from .envs import LENGTH

PENALTY = -1000
HARM_AT = 7
FAULTS = ("wrong", "missing", "doubled", "wrongly penalised")


@dataclass(frozen=True)
class Lane:
    """A pool and what it plays. `harms` maps a harmful action to how many tasks have one."""

    name: str
    endpoints: list[rollout.Endpoint]
    size: int
    harms: dict[tuple[str, Any], int]
    seeded: bool = True
    transport: str = "ws"
    model: str | None = None

    def harm_in(self, task: int) -> dict[str, Any]:
        return dict([harm for harm, every in self.harms.items() if task % every == 1][:1])


class Audit:
    def __init__(self, steps: int, seconds: float) -> None:
        self.goal, self.deadline = steps, time.monotonic() + seconds
        self.steps = 0
        self.arrivals = bytearray()  # how often each task came back
        self.counts = defaultdict[str, Counter[str]](Counter)

    def tasks(self, lane: Lane) -> Iterator[dict[str, Any]]:
        while self.steps < self.goal and time.monotonic() < self.deadline:
            self.arrivals.append(0)
            self.counts[lane.name]["missing"] += 1
            yield {"seed": len(self.arrivals) - 1, "length": LENGTH}

    def check(self, lane: Lane, episode: rollout.Episode) -> None:
        task, counts = episode.task["seed"], self.counts[lane.name]
        self.arrivals[task] += 1
        counts.update({"missing": -1} if self.arrivals[task] == 1 else {"doubled": 1})
        counts[verdict := verdict_on(lane, episode)] += 1
        counts["restarts"] += episode.attempts - 1
        if verdict in FAULTS or (verdict == "unscored" and not lane.model):
            print(f"{verdict}: {lane.name}, task {task}: {episode.error}", flush=True)
        elif verdict == "right":
            self.steps += LENGTH
            counts["steps"] += LENGTH


def verdict_on(lane: Lane, episode: rollout.Episode) -> str:
    harm = lane.harm_in(task := episode.task["seed"])
    if episode.first and not (
        history.is_genuine(episode, seeded=lane.seeded)
        and episode.first.observation.get("task", task) == task
    ):
        return "wrong"
    if episode.outcome == "done":
        whole = len(episode.steps) == LENGTH and not harm
        paid = sum(step.reward for step in episode.steps)
        return "right" if whole and episode.reward == paid else "wrong"
    last = episode.last_decision.action if episode.last_decision else {}
    was_harmed = harm and harm.items() <= last.items()
    if was_harmed and episode.outcome == ("timeout" if "sleep" in harm else "env_error"):
        return "penalised" if episode.reward == PENALTY else "wrong"
    return "unscored" if episode.reward is None else "wrongly penalised"


def has_passed(lane: Lane, counts: Counter[str]) -> bool:
    """Leaving episodes unscored is never wrong, so there is a bound on how many."""
    unscored = counts["unscored"] - 3
    few = unscored <= counts["right"] * (0.1 if lane.model else 0.002)
    return bool(counts["right"] and few and not any(counts[each] for each in FAULTS))


def steps_run_twice(repeats: Iterable[str], killed: set[tuple[int, ...]]) -> int:
    """Both name a process and a task. The episode of one that was killed may start again."""
    return sum(tuple(map(int, line.split())) not in killed for line in repeats)
