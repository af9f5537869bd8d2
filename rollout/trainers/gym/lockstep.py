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
from rollout_transports.messages import Kind, StepResult
from rollout_transports.wire.replies import BAD_REWARD

from ...episodes.blame import blame_for
from ...episodes.episode import Episode
from ...episodes.rules import FailureBudget, Rules
from ...options import PlayOptions
from ...pool.channel import Channel, run_batch
from ...pool.sync import SyncPool

_RESET_TRIES = 5
_FINISHED = Episode({}, outcome="done")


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


class Lockstep:
    """Resets and steps all of a pool's sessions together, and keeps each one's `latest` state.

    The pool's adapter converts between the env's messages and arrays.
    """

    def __init__(self, pool: SyncPool, options: PlayOptions) -> None:
        self.latest = [Transition() for _ in range(pool.size)]
        self.observation_space = pool.adapter.observation_space
        self.action_space = pool.adapter.action_space
        self._pool = pool
        self._rules = Rules(max_steps=options.max_steps, penalty=options.penalty)
        self._max_steps = options.max_steps or math.inf
        self._budget = FailureBudget(options.max_failure_rate)
        self._channels: list[Channel] = []
        self._lease = ExitStack()
        self._warned: set[str] = set()
        self.can_step = False  # not after a call that raised: its results never reached the caller

    def reset(self, tasks: Mapping[int, Mapping[str, Any]]) -> None:
        """Reset the sessions at these indices, each with its task. A failed reset is retried."""
        self._play({}, tasks)

    def step(self, actions: Sequence[Any], tasks: Mapping[int, Mapping[str, Any]]) -> None:
        """Reset the sessions that have a task, and give each of the others its action."""
        if not self.can_step:
            raise UsageError("call reset before the first step, and after a step or reset raises")
        convert = self._action_for
        self._play({i: convert(each) for i, each in enumerate(actions) if i not in tasks}, tasks)

    def close(self) -> None:
        try:
            self._lease.close()
        finally:
            self._pool.close()

    def _play(self, actions: Mapping[int, Any], tasks: Mapping[int, Mapping[str, Any]]) -> None:
        self.can_step, latest = False, self.latest
        self._warn_of_doubts(tasks)  # about the episodes that have just ended
        for _ in range(_RESET_TRIES):
            kinds: list[Kind] = ["step"] * len(actions)
            kinds += ["reset"] * len(tasks)
            arguments = [*actions.values(), *(self._reset_for(*each) for each in tasks.items())]
            results = self._send(kinds, [*actions, *tasks], arguments)
            for index, result in zip(actions, results, strict=False):
                if type(result) is StepResult:
                    latest[index] = self._advance(latest[index], result)
                else:
                    latest[index] = self._end_on_error(latest[index], result)
            self._warn_of_doubts(tasks)
            failed: dict[int, RolloutError] = {}
            for index, result in zip(tasks, results[len(actions) :], strict=True):
                if isinstance(result, EpisodeLost | EnvError | StepTimeout):
                    failed[index] = result
                elif isinstance(result, RolloutError):
                    raise result
                elif result.done:
                    raise UsageError("the env was done at its reset; check the reset arguments")
                else:
                    latest[index] = Transition(self._array_of(result), reply=result)
            actions, tasks = {}, {index: tasks[index] for index in failed}
            if not failed:
                self.can_step = True
                return
        raise failed.popitem()[1]

    def _send(self, kinds: list[Kind], indices: Iterable[int], arguments: list[Any]) -> list[Any]:
        """Send one batch, and return each reply or error. The first call leases the sessions."""
        if not self._channels:
            sessions = self._lease.enter_context(self._pool.sessions(len(self.latest)))
            self._channels = [each.inner.channel for each in sessions]
            for channel in self._channels:
                channel.lease.diagnose_failures()
        channels = [self._channels[index] for index in indices]
        return self._pool.thread().run(run_batch, kinds, channels, arguments)

    def _warn_of_doubts(self, indices: Iterable[int]) -> None:
        settings = self._pool.inner.context.settings
        for index in indices if self._channels else ():
            for kind, message in self._channels[index].lease.cautions(settings).items():
                if kind not in self._warned:
                    self._warned.add(kind)
                    warnings.warn(f"{kind.partition(' ')[0]}: {message}", stacklevel=1)

    def _action_for(self, array: Any) -> Any:
        return deepcopy(self._pool.adapter.from_array(array))

    def _reset_for(self, index: int, task: Mapping[str, Any]) -> Any:
        return task

    def _advance(self, transition: Transition, result: StepResult) -> Transition:
        if BAD_REWARD in result.metadata:
            error = ProtocolError(f"the reward was {result.metadata[BAD_REWARD]}; fix the env")
            return self._end_on_error(transition, error)
        steps = transition.steps + 1
        terminated = result.done and not (
            result.truncated or self._pool.adapter.was_truncated(result)
        )
        truncated = not terminated and (result.done or steps >= self._max_steps)
        info = self._end(terminated) if terminated or truncated else {}
        reward = result.reward or 0.0
        return Transition(
            self._array_of(result), reward, terminated, truncated, info, steps, result
        )

    def _array_of(self, result: StepResult) -> Any:
        """Return a copy of the observation's array, since an adapter may reuse one buffer."""
        return deepcopy(self._pool.adapter.to_array(result.observation))

    def _end(self, terminated: bool) -> dict[str, Any]:
        """Count an episode that has ended with no error, and return its info."""
        self._budget.spend(_FINISHED)
        return {"outcome": "done" if terminated else "truncated", "lost": False}

    def _end_on_error(self, transition: Transition, error: RolloutError) -> Transition:
        """Truncate at the last real observation, so that a learner bootstraps from its value."""
        if isinstance(error, UsageError):
            raise error  # the adapter or the caller is at fault, and would be again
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
