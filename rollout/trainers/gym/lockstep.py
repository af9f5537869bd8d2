"""A fixed number of sessions that step together, each in an episode of its own."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from rollout_transports.errors import (
    EnvError,
    EpisodeLost,
    ProtocolError,
    RolloutError,
    StepTimeout,
    UsageError,
)
from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import BAD_REWARD

from ...episodes.blame import blame_for
from ...episodes.episode import Episode
from ...episodes.rules import FailureBudget, Rules
from ...options import PlayOptions
from ...pool.sync import SyncPool, SyncSession

_RESET_TRIES = 5


@dataclass(slots=True)
class Transition:
    """The result of a session's latest reset or step, in Gymnasium's terms."""

    observation: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    reply: StepResult | None = None
    """The env's latest reply, as the adapter read it."""

    @property
    def metadata(self) -> dict[str, Any]:
        return self.reply.metadata if self.reply else {}

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class Lockstep:
    """Resets and steps all of a pool's sessions together, and keeps each one's `latest` state."""

    def __init__(self, pool: SyncPool, options: PlayOptions) -> None:
        self.latest = [Transition() for _ in range(pool.size)]
        self._pool = pool
        self._rules = Rules(max_steps=options.max_steps, penalty=options.penalty)
        self._budget = FailureBudget(options.max_failure_rate)
        self._sessions: list[SyncSession] = []
        self._lease = ExitStack()
        self._warned: set[str] = set()
        self.can_step = False  # not after a call that raised: its results never reached the caller

    def reset(self, tasks: Mapping[int, Mapping[str, Any]]) -> None:
        """Reset the sessions at these indices, each with its task. A failed reset is retried."""
        self.can_step = False
        if not self._sessions:
            self._sessions = self._lease.enter_context(self._pool.sessions(len(self.latest)))
            for session in self._sessions:
                session.inner.channel.lease.diagnose_failures()
        self._warn_of_doubts(tasks)  # about the episodes that have just ended
        for _ in range(_RESET_TRIES):
            results = self._pool.gather_resets([self._sessions[i] for i in tasks], tasks.values())
            self._warn_of_doubts(tasks)
            failed: dict[int, RolloutError] = {}
            for index, result in zip(tasks, results, strict=True):
                if isinstance(result, EpisodeLost | EnvError | StepTimeout):
                    failed[index] = result
                elif isinstance(result, RolloutError):
                    raise result
                elif result.done:
                    raise UsageError("the env was done at its reset; check the reset arguments")
                else:
                    self.latest[index] = Transition(self._array_of(result), reply=result)
            if not (tasks := {index: tasks[index] for index in failed}):
                self.can_step = True
                return
        raise failed.popitem()[1]

    def step(self, indices: Sequence[int], actions: Sequence[Any]) -> None:
        """Step the sessions at these indices. `actions` has one for every session."""
        if not self.can_step:
            raise UsageError("call reset before the first step, and after a step or reset raises")
        chosen = [deepcopy(self._pool.adapter.from_array(actions[index])) for index in indices]
        self.can_step = False
        results = self._pool.gather_steps([self._sessions[i] for i in indices], chosen)
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, UsageError):
                raise result  # the adapter or the caller is at fault, and would be again
            if isinstance(result, StepResult) and BAD_REWARD in result.metadata:
                result = ProtocolError(f"the reward was {result.metadata[BAD_REWARD]}; fix the env")
            if isinstance(result, StepResult):
                self.latest[index] = self._advance(self.latest[index], result)
            else:
                self.latest[index] = self._end_on_error(self.latest[index], result)
        self.can_step = True

    def close(self) -> None:
        try:
            self._lease.close()
        finally:
            self._pool.close()

    def _warn_of_doubts(self, indices: Iterable[int]) -> None:
        settings = self._pool.inner.context.settings
        for index in indices:
            lease = self._sessions[index].inner.channel.lease
            for kind, message in lease.cautions(settings).items():
                if kind not in self._warned:
                    self._warned.add(kind)
                    warnings.warn(f"{kind.partition(' ')[0]}: {message}", stacklevel=1)

    def _advance(self, transition: Transition, result: StepResult) -> Transition:
        steps = transition.steps + 1
        terminated = result.done and not (
            result.truncated or self._pool.adapter.was_truncated(result)
        )
        truncated = not terminated and (result.done or steps >= (self._rules.max_steps or math.inf))
        info: dict[str, Any] = {}
        if terminated or truncated:
            info = {"outcome": "done" if terminated else "truncated", "lost": False}
            self._budget.spend(Episode({}, outcome=info["outcome"]))
        reward = result.reward or 0.0
        return Transition(
            self._array_of(result), reward, terminated, truncated, info, steps, result
        )

    def _array_of(self, result: StepResult) -> Any:
        """Return a copy of the observation's array, since an adapter may reuse one buffer."""
        return deepcopy(self._pool.adapter.to_array(result.observation))

    def _end_on_error(self, transition: Transition, error: RolloutError) -> Transition:
        """Truncate at the last real observation, so that a learner bootstraps from its value."""
        outcome = blame.outcome if (blame := blame_for(error)) else "lost"
        info = {"outcome": outcome, "lost": outcome == "lost", "error": str(error)}
        penalty = self._rules.penalty_for(error)
        self._budget.spend(Episode({}, outcome=outcome, reward=penalty, error=error))
        scored = penalty is not None
        return Transition(
            transition.observation,
            penalty or 0.0,
            scored,
            not scored,
            info,
            reply=transition.reply and replace(transition.reply, metadata={}),
        )
