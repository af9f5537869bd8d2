"""Finds what limited the speed of a cell, from how its episodes spent their time."""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass
from time import monotonic
from typing import Literal, NoReturn

from ..episodes.episode import Episode
from ..episodes.tally import Sum
from ..episodes.timing import Latency, parts_of

SHORTEST_RUN = 2.0
"""The seconds of play below which the time mostly shows how long it takes to start."""
_Slowing = Literal["slower", "no slower", "unknown"]
_SAMPLE_EVERY, _TIMER_SLACK = 0.02, 0.002  # seconds
_TURNS_FOR_A_REPLY = 2  # of the event loop, to read the reply and wake its task
_HELD_BACK = {
    "rate": (
        "the model's stated rate limit",
        "raise --requests-per-minute or --tokens-per-minute, if the provider allows it",
    ),
    "concurrency": (
        "the model's stated concurrency",
        "raise --model-concurrency, if the server has room",
    ),
    "server": (
        "the model",
        "calls waited for room or a retry; add replicas or quota, or check its log",
    ),
}


class LoopLag:
    """Samples how long this process's event loop delays each reply, while `watch` runs."""

    def __init__(self) -> None:
        self.seconds = Sum()

    async def watch(self) -> NoReturn:
        while True:
            due = monotonic() + _SAMPLE_EVERY + _TIMER_SLACK
            await asyncio.sleep(_SAMPLE_EVERY)
            began = min(due, monotonic())
            for _ in range(_TURNS_FOR_A_REPLY):
                await asyncio.sleep(0)
            self.seconds.add(monotonic() - began)


@dataclass(frozen=True)
class Sessions:
    """What is known of an env's sessions once all its cells have played."""

    size: int
    were_refused: bool
    """Whether the servers gave fewer than `size`."""
    were_all_needed: bool
    """Whether episodes were waiting to start, and kept most of the sessions busy."""
    loop_lag: float


class _LatencyByLoad:
    """The count, sum and sum of squares of the latencies' logarithms, at each load."""

    def __init__(self) -> None:
        self.sums: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * 3)

    def add(self, load: int, seconds: float) -> None:
        sums, value = self.sums[load], math.log(max(seconds, 1e-9))
        sums[:] = sums[0] + 1, sums[1] + value, sums[2] + value * value

    def growth(self, most: int) -> tuple[float, float]:
        """Return the error and the logarithm of the latency's growth from half the load to all."""
        light, heavy = (
            [sum(it[n] for at, it in self.sums.items() if (2 * at > most) is top) for n in range(3)]
            for top in (False, True)
        )
        if not light[0] or heavy[0] < 3:
            return math.inf, 0.0
        mean = heavy[1] / heavy[0]
        variance = max(heavy[2] / heavy[0] - mean**2, 0)
        return math.sqrt(variance * (1 / light[0] + 1 / heavy[0])), mean - light[1] / light[0]


class Bottleneck:
    """Gathers the clocks of the episodes that one cell plays, and says what limited them."""

    def __init__(self) -> None:
        self.episodes = 0
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._replies = 0
        self._latencies = defaultdict[tuple[str, bool], _LatencyByLoad](_LatencyByLoad)
        self._most_load = 0
        self._began, self._played, self._ended = math.inf, 0.0, 0.0
        self._first_scoring: float | None = None

    def add(self, episode: Episode) -> None:
        """Count an episode that has just been scored."""
        seconds, now = episode.clock.seconds, monotonic()
        self.episodes += 1
        for cause, spent in seconds.items():
            self._seconds[cause] += spent
        self._replies += 1 + len(episode.steps) + len(episode.clock.latencies)
        for latency in episode.clock.latencies:
            self._add_latency(latency)
        scoring = seconds.get("scoring", 0.0)
        self._began, self._ended = min(self._began, now - sum(seconds.values())), now
        self._played = max(self._played, now - scoring)
        self._first_scoring = self._first_scoring or scoring

    @property
    def in_session(self) -> float:
        """The seconds for which the episodes held their sessions."""
        outside = ("session", "admission", "room", "scoring")
        return sum(each for cause, each in self._seconds.items() if cause not in outside)

    def line(self, sessions: Sessions) -> str | None:
        """Return what limited the cell, the shares that show it, and what to change."""
        if not self.in_session:
            return None
        (what, advice), timing = self._find(sessions), parts_of(self._seconds)
        # `Episode.timing` counts an agent's own work as the model's.
        timing |= {"model": self._seconds["request"], "policy": self._seconds["policy"]}
        total = sum(timing.values())
        shares = ", ".join(
            f"{name} {timing[name] / total:.0%}"
            for name in sorted(timing, key=timing.__getitem__, reverse=True)
            if timing[name] >= total / 20
        )
        return f"{what} ({shares}): {advice}"

    def _add_latency(self, latency: Latency) -> None:
        # A server that queues is slow for those sent last, and one that batches while it is full.
        loads = {"sent": latency.load_when_sent, "mean": round(latency.mean_load)}
        self._most_load = max(self._most_load, latency.load_when_sent)
        for name, load in loads.items():
            self._latencies[name, False].add(load, latency.seconds)
            self._latencies[name, True].add(load, latency.seconds / max(latency.tokens, 1))

    def _slowing(self, load: str) -> _Slowing:
        """Compare latencies under two loads, for a reply or a token, whichever varies less."""
        tables = (self._latencies[load, per_token] for per_token in (False, True))
        error, growth = min(each.growth(self._most_load) for each in tables)
        # At half the load, a server that is full would answer in half the time.
        if growth - 2 * error > math.log(1.3):
            return "slower"
        return "no slower" if growth + 2 * error < math.log(1.5) else "unknown"

    def _scorer_is_behind(self, playing: float) -> bool:
        """Return whether play waited for the scorer, or the run did once play was over."""
        # If scoring grew slower, episodes queued for it, and a shorter wait at the end shows that.
        alone = (self._ended - self._played) / (self._ended - self._began)
        queued = self._seconds["scoring"] > 2 * self.episodes * (self._first_scoring or 0)
        return self._seconds["room"] > playing / 2 or alone > (0.2 if queued else 0.5)

    def _find(self, sessions: Sessions) -> tuple[str, str]:
        seconds, held = self._seconds, self.in_session
        if seconds["admission"] + seconds["budget"] > held + seconds["scoring"]:
            return "max_cost", "episodes waited until the money was sure to last; raise --max-cost"
        if self._scorer_is_behind(held + seconds["session"]):
            return "the scorer", "play got ahead of it; make it faster, or let it do more at once"
        cause = max(_HELD_BACK, key=seconds.__getitem__)
        if seconds[cause] > held / 4:
            return _HELD_BACK[cause]
        if sessions.loop_lag * self._replies > held / 2:
            may_block = seconds["policy"] > (self._ended - self._began) / 2
            advice = "keep an async policy from blocking it, or " * may_block + "try --ray"
            return "this process", f"its event loop was busy; {advice}"
        leader = max(("request", "env", "policy"), key=seconds.__getitem__)
        if leader == "request" and "slower" in (self._slowing("sent"), self._slowing("mean")):
            return "the model", (
                f"its replies slowed as the calls in flight rose to {self._most_load:,}; "
                "add replicas"
            )
        if sessions.were_refused and seconds["session"] > held / 4:
            return "the pool's size", (
                f"the env had room for fewer than {sessions.size:,} sessions; "
                "give it more slots or servers"
            )
        if seconds["session"] > held:
            return "the env", "its sessions were slow to open"
        if leader == "request":
            return self._model_or_pool(sessions)
        more = ", or try a higher --concurrency" if sessions.were_all_needed else ""
        return f"the {leader}", f"speed it up{more}"

    def _model_or_pool(self, sessions: Sessions) -> tuple[str, str]:
        """Judge a run that mostly waited for a model, which was not seen to slow under load."""
        if not sessions.were_all_needed:
            return (
                "the model",
                "more sessions would go unused, so only faster replies help",
            )
        if self._slowing("sent") != "no slower":
            return "the model or the pool's size", (
                "this run cannot tell which; see whether a higher --concurrency helps"
            )
        seen = f"the model was no slower with {self._most_load:,} calls in flight than with fewer"
        if self._slowing("mean") != "no slower":
            seen = f"the model queued none of {self._most_load:,} calls, but may slow them all"
        return "the pool's size", f"{seen}; raise --concurrency"
