"""Plays episodes whose session is in a Ray actor, while their policy stays in the driver.

The actor's runner leases, recovers and restarts as usual. In place of asking a policy, it carries
out the resets and steps that an episode loop in the driver sends to it.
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

from ..episodes.episode import Decision, Episode, Job, Outcome, Step, carry_over
from ..episodes.fork_choice import Forkable
from ..episodes.loop import Env, EpisodeLoop
from ..episodes.rules import Rules
from ..episodes.runner import PoolRunner
from ..episodes.spending import current_charges
from ..episodes.stepwise import StepwiseEpisode
from ..episodes.timing import parts_of
from ..pool.pool import Pool
from .worker import portable

Call = Callable[..., Awaitable[Any]]
"""A function that calls a method of the actor's `RemoteRunner`, by name."""

_ABANDON_TIMEOUT = 15
_stepwise: ContextVar[StepwiseEpisode[Any]] = ContextVar("stepwise")


@dataclass(frozen=True)
class _Ended:
    """The command that tells the actor how the driver's loop ended the episode."""

    outcome: Outcome | None
    steps: int


class RemoteRunner(PoolRunner):
    """The actor's side. Each call returns a reply, an error, a new attempt or the final episode."""

    def __init__(self, pool: Pool, rules: Rules) -> None:
        super().__init__(pool, lambda episode: None, rules)
        self._playing: dict[str, StepwiseEpisode[Any]] = {}

    async def begin(self, key: str, job: Job) -> Any:
        async def play() -> Episode:
            _stepwise.set(stepwise)
            return await self.play(job)

        stepwise = self._playing[key] = StepwiseEpisode[Any]()
        await stepwise.start(play())
        return self._next_reply(key, stepwise)

    async def execute(self, key: str, command: Any) -> Any:
        """Carry out a reset, a step or an `_Ended` in the episode with this `key`."""
        await (stepwise := self._playing[key]).answer(command)
        return self._next_reply(key, stepwise)

    async def abandon(self, key: str) -> None:
        if stepwise := self._playing.pop(key, None):
            await stepwise.aclose()

    async def aclose(self) -> None:
        for key in list(self._playing):
            await self.abandon(key)
        self.close()

    async def take_turns(self, env: Env, episode: Episode) -> None:
        reply: Any = episode
        while not isinstance(command := await _stepwise.get().ask(reply), _Ended):
            method, given = command
            if method == "branch_out":
                reply = await _branch_out(env, episode, *given)
                continue
            try:
                reply = await (env.reset(**given) if method == "reset" else env.step(given))
                episode.first = episode.first or reply
            except Exception as error:
                episode.error, reply = error, portable(error)
                episode.last_decision = Decision(None) if method == "step" else None
        episode.outcome = command.outcome
        episode.steps = [Step(None, None, None, False)] * command.steps  # a restart counts them

    def _next_reply(self, key: str, stepwise: StepwiseEpisode[Any]) -> Any:
        if (episode := stepwise.result) is None:
            return stepwise.question
        self._playing.pop(key, None)
        episode.error = episode.error and portable(episode.error)
        return episode


async def _branch_out(env: Env, episode: Episode, so_far: Episode, saw_turn: bool) -> Any:
    """Fork the leaf of a tree, and return the error if that ended its episode."""
    assert isinstance(env, Forkable)
    try:
        await env.branch_out(so_far, saw_turn=saw_turn)
    except Exception as error:
        episode.error = error
        return portable(error)
    return None


@dataclass(frozen=True)
class _RemoteEnv:
    """The env that the driver's loop plays, which forwards each request to the actor."""

    call: Call
    key: str

    async def reset(self, /, **arguments: Any) -> StepResult:
        return await self._send("reset", arguments)

    async def step(self, action: Any) -> StepResult:
        return await self._send("step", action)

    async def branch_out(self, so_far: Episode, *, saw_turn: bool = False) -> None:
        await self._send("branch_out", (so_far, saw_turn))

    async def _send(self, *command: Any) -> StepResult:
        reply: StepResult | Exception = await self.call("execute", self.key, command)
        if isinstance(reply, Exception):
            raise reply
        return reply


async def play_remotely(call: Call, loop: EpisodeLoop, job: Job) -> Episode:
    """Play `job` with `loop` in this process, and its session in the actor behind `call`."""
    key, played = uuid.uuid4().hex, Episode({}, attempts=0)
    played.costs.charges = current_charges.get()
    played.clock.switch("session")
    try:
        reply: Episode = await call("begin", key, job)
        while reply.outcome is None:
            carry_over(played, reply)
            played = reply
            await loop.play(_RemoteEnv(call, key), played)
            reply = await call("execute", key, _Ended(played.outcome, len(played.steps)))
    except BaseException:
        await uninterrupted(_abandon(call, key))
        raise
    played.clock.switch(None)
    played.timing = reply.timing = parts_of(played.clock.seconds)
    if played.attempts < reply.attempts:  # the last had no session
        carry_over(played, reply)
        return reply
    if played.outcome != reply.outcome:  # it was lost while its scores were being read
        played.outcome, played.error, played.bonus = reply.outcome, reply.error, None
    played.cautions, played.readings = reply.cautions, reply.readings
    played.score_errors, played.wire = played.score_errors | reply.score_errors, reply.wire
    played.written, played.weight = reply.written, reply.weight
    return played


async def _abandon(call: Call, key: str) -> None:
    with anyio.move_on_after(_ABANDON_TIMEOUT), suppress(RolloutError):
        await call("abandon", key)
