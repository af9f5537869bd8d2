"""Episodes whose sessions are in an actor, while their policy stays in this process.

The actor's runner leases, recovers and restarts as usual. In place of taking turns, it carries out
the resets and steps of an episode loop that runs here.
"""

import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio

from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import RolloutError
from rollout_transports.messages import StepResult

from ..episodes.driven import Driven
from ..episodes.episode import Decision, Episode, Job, Outcome, Step
from ..episodes.loop import Env, EpisodeLoop
from ..episodes.rules import Rules
from ..episodes.runner import PoolRunner
from ..pool.pool import Pool
from .worker import portable

Call = Callable[..., Awaitable[Any]]
"""Calls a method of the actor's `FarRunner`, by name."""

_ABANDON_TIMEOUT = 15
_driven: ContextVar[Driven[Any]] = ContextVar("driven")


@dataclass(frozen=True)
class _Ended:
    outcome: Outcome | None
    steps: int


class FarRunner(PoolRunner):
    """The actor's side. Each call returns a reply, an error, a new attempt or the final episode."""

    def __init__(self, pool: Pool, rules: Rules) -> None:
        super().__init__(pool, lambda episode: None, rules)
        self._playing: dict[str, Driven[Any]] = {}

    async def begin(self, key: str, job: Job) -> Any:
        async def play() -> Episode:
            _driven.set(driven)
            return await self.play(job)

        driven = self._playing[key] = Driven[Any]()
        await driven.start(play())
        return self._news(key, driven)

    async def order(self, key: str, order: Any) -> Any:
        await (driven := self._playing[key]).answer(order)
        return self._news(key, driven)

    async def abandon(self, key: str) -> None:
        if driven := self._playing.pop(key, None):
            await driven.aclose()

    async def aclose(self) -> None:
        for key in list(self._playing):
            await self.abandon(key)
        self.close()

    async def take_turns(self, env: Env, episode: Episode) -> None:
        news: Any = episode
        while not isinstance(order := await _driven.get().ask(news), _Ended):
            method, given = order
            try:
                news = await (env.reset(**given) if method == "reset" else env.step(given))
                episode.first = episode.first or news
            except Exception as error:
                episode.error, news = error, portable(error)
                episode.last_decision = Decision(None) if method == "step" else None
        episode.outcome = order.outcome
        episode.steps = [Step(None, None, None, False)] * order.steps  # a restart counts them

    def _news(self, key: str, driven: Driven[Any]) -> Any:
        if (episode := driven.result) is None:
            return driven.question
        self._playing.pop(key, None)
        episode.steps, episode.error = [], episode.error and portable(episode.error)
        return episode


@dataclass(frozen=True)
class _FarEnv:
    call: Call
    key: str

    async def reset(self, /, **arguments: Any) -> StepResult:
        return await self._send("reset", arguments)

    async def step(self, action: Any) -> StepResult:
        return await self._send("step", action)

    async def _send(self, *order: Any) -> StepResult:
        reply: StepResult | Exception = await self.call("order", self.key, order)
        if isinstance(reply, Exception):
            raise reply
        return reply


async def play_far(call: Call, loop: EpisodeLoop, job: Job) -> Episode:
    key, usage = uuid.uuid4().hex, dict[str, int]()
    played: Episode | None = None
    try:
        news: Episode = await call("begin", key, job)
        while news.outcome is None:
            played, news.usage = news, usage
            await loop.play(_FarEnv(call, key), played)
            news = await call("order", key, _Ended(played.outcome, len(played.steps)))
    except BaseException:
        await uninterrupted(_abandon(call, key))
        raise
    if played is None or played.attempts < news.attempts:  # the last had no session
        return news
    if played.outcome != news.outcome:  # it was lost while its scores were being read
        played.outcome, played.error, played.bonus = news.outcome, news.error, None
    played.cautions, played.readings = news.cautions, news.readings
    played.score_errors, played.wire = news.score_errors, news.wire
    played.written = news.written
    return played


async def _abandon(call: Call, key: str) -> None:
    with anyio.move_on_after(_ABANDON_TIMEOUT), suppress(RolloutError):
        await call("abandon", key)
