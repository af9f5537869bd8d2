"""Plays one episode to its outcome: one lease, and a restart from the reset if it is lost."""

import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

import anyio

from rollout_transports.errors import (
    ConnectFailed,
    EnvError,
    EpisodeLost,
    InvalidAction,
    PoolTimeout,
    ProtocolError,
    StepTimeout,
    UsageError,
)

from ..pool.pool import Pool
from ..pool.recovery import MOST_DEATHS
from ..pool.session import Session
from ..pool.settings import require_counts
from .episode import Decision, EndEpisode, Episode, Outcome, Policy, Step

_ATOMS = frozenset({str, int, float, bool, type(None)})
_OUTCOMES: dict[type[Exception], Outcome] = {
    StepTimeout: "timeout",
    EnvError: "env_error",
    ProtocolError: "env_error",
    InvalidAction: "policy_error",
    EpisodeLost: "lost",
    ConnectFailed: "lost",  # these two can end a reset that is replacing its link
    PoolTimeout: "lost",
}


@dataclass(frozen=True, slots=True)
class Job:
    """One episode that is owed."""

    task: Mapping[str, Any]
    task_index: int = 0
    sample: int = 0


class Player:
    """`penalty` is the reward of an episode whose step timed out or raised in the env."""

    def __init__(
        self,
        pool: Pool,
        policy: Policy,
        *,
        max_steps: int | None = None,
        restarts: int = 5,
        penalty: float | None = None,
    ) -> None:
        require_counts(max_steps=max_steps)
        if not isinstance(pool, Pool):
            raise UsageError(f"this needs a Pool, not {type(pool).__name__}")
        if not callable(policy):
            raise UsageError(f"a policy is a function of the episode, not {type(policy).__name__}")
        if restarts < 0:
            raise UsageError(f"restarts is {restarts}; use 0 or more")
        self.pool = pool
        self._policy = as_async(policy)
        self._max_steps = max_steps or math.inf
        self._restarts = restarts
        self._penalty = penalty
        self._playing = 0
        self._played = 0

    async def play(self, job: Job) -> Episode:
        """Raises only what would fail every episode alike, such as a server that is gone."""
        if not isinstance(job.task, Mapping):
            kind = type(job.task).__name__
            raise UsageError(
                f"task {job.task_index} is a {kind}; give a dict such as {{'seed': 1}}"
            )
        attempts, deaths = 1, 0
        while True:
            episode = Episode(dict(job.task), job.task_index, job.sample, attempts)
            played = self._played
            try:
                await self._attempt(episode)
            except PoolTimeout:
                if self._playing or self._played > played:
                    continue  # the queue is long, but it is our own and it moves
                raise
            except EnvError as error:  # the server could not build an env for the lease
                episode.outcome, episode.error = "env_error", error
            deaths += getattr(episode.error, "_server_deaths", 0)
            hopeless = deaths >= MOST_DEATHS or not getattr(episode.error, "restartable", True)
            if episode.outcome != "lost" or hopeless or attempts > self._restarts:
                return episode
            attempts += 1

    async def _attempt(self, episode: Episode) -> None:
        async with self.pool.session() as session:
            self._playing += 1
            started = monotonic()
            try:
                episode.outcome = await self._run(session, episode)
            except tuple(_OUTCOMES) as error:
                episode.outcome, episode.error = _OUTCOMES[type(error)], error
            finally:
                self._playing -= 1
                self._played += 1
        episode.seconds = monotonic() - started
        episode.reward = self._score(episode)

    async def _run(self, session: Session, episode: Episode) -> Outcome:
        result = episode.first = await session.reset(**episode.task)
        steps = episode.steps
        while not result.done:
            if len(steps) >= self._max_steps:
                return "truncated"
            try:
                choice = await self._policy(episode)
                decision = choice if isinstance(choice, Decision) else None
                action = snapshot(decision.action if decision else choice)
            except EndEpisode as end:
                episode.last_decision, episode.error = end.decision, end
                return "truncated"
            except Exception as error:
                episode.error = error
                return "policy_error"
            try:
                result = await session.step(action)
            except Exception as error:
                episode.last_decision = last = decision or Decision(action)
                if last.reward_if_refused is None or not _is_refusal(error):
                    raise
                reason = f"the env refused the action: {error}"
                episode.error = EndEpisode(reason, last, last.reward_if_refused)
                return "truncated"
            steps.append(
                Step(
                    action,
                    result.observation,
                    result.reward,
                    result.done,
                    result.metadata,
                    decision,
                )
            )
        return "done"

    def _score(self, episode: Episode) -> float | None:
        if episode.outcome in ("done", "truncated"):
            rewards = [step.reward for step in episode.steps if step.reward is not None]
            if isinstance(episode.error, EndEpisode) and episode.error.reward is not None:
                rewards.append(episode.error.reward)
            return sum(rewards) if rewards else None
        blamed = episode.last_decision and isinstance(episode.error, StepTimeout | EnvError)
        return self._penalty if blamed else None


def snapshot(action: Any) -> Any:
    """A copy, since a policy may fill in the same dict again for its next turn."""
    flat = type(action) is dict and _ATOMS.issuperset(map(type, action.values()))
    return action.copy() if flat else copy.deepcopy(action)


def _is_refusal(error: Exception) -> bool:
    invalid = isinstance(error, EnvError) and error.code == "VALIDATION_ERROR"
    return invalid or isinstance(error, InvalidAction)


def as_async(policy: Policy) -> Callable[[Episode], Awaitable[Any]]:
    if any(map(inspect.iscoroutinefunction, (policy, type(policy).__call__))):
        return policy
    threads = anyio.CapacityLimiter(math.inf)  # the number of episodes in play bounds them

    async def off_the_loop(episode: Episode) -> Any:
        choice = await anyio.to_thread.run_sync(
            policy, episode, abandon_on_cancel=True, limiter=threads
        )
        return await choice if inspect.isawaitable(choice) else choice

    return off_the_loop
