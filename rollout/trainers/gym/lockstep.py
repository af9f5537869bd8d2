"""A fixed number of sessions that step together, each in an episode of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rollout_transports.errors import EnvError, EpisodeLost, RolloutError, StepTimeout, UsageError
from rollout_transports.messages import Kind, StepResult

from ...episodes.blame import blame_for
from ...episodes.episode import Episode
from ...episodes.rules import FailureBudget, Rules
from ...options import PlayOptions
from ...pool.channel import Channel, run_batch
from ...pool.env_settings import EnvSettings
from ...pool.sync import SyncPool

AddInfo: TypeAlias = Callable[[dict[str, Any], dict[str, Any], int], object]
"""Gymnasium's way to add one env's info to the batch's."""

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

    @property
    def has_failed(self) -> bool:
        return "error" in self.info


class Lockstep(ABC):
    """Resets and steps all of a pool's sessions together, and keeps each one's `latest` state."""

    observation_space: Any
    action_space: Any
    render_mode: str | None = None

    def __init__(self, settings: EnvSettings, options: PlayOptions) -> None:
        self.pool = SyncPool.from_settings(settings)
        self.latest = [Transition() for _ in range(settings.size)]
        self.metadata: dict[str, Any] = {}
        self.seeds = np.random.default_rng()
        """Draws the seed of a reset that needs one and was given none."""
        self.can_step = False  # not after a call that raised: its results never reached the caller
        self._options: list[Mapping[str, Any] | None] = [None] * settings.size
        self._rules = Rules(max_steps=options.max_steps, penalty=options.penalty)
        self._max_steps = options.max_steps or math.inf
        self._budget = FailureBudget(options.max_failure_rate)
        self._channels: list[Channel] = []
        self._lease = ExitStack()

    @cached_property
    def action_batches(self) -> Any:
        return batch_space(self.action_space, len(self.latest))

    def set_options(self, indices: Iterable[int], options: Mapping[str, Any] | None) -> None:
        """Keep the options that the user has given to `reset`, for `reset_for`."""
        for index in indices:
            self._options[index] = options

    @abstractmethod
    def reset_for(self, index: int, seed: int | None, task: Mapping[str, Any]) -> Any:
        """Return the request that starts an env's next episode."""

    def split(self, actions: Any) -> list[Any]:
        """Return each env's part of a batch of actions, for `step`."""
        return list(iterate(self.action_batches, actions))

    def reset(self, resets: Mapping[int, Any]) -> None:
        """Send these resets to the sessions at their indices. A failed reset is retried."""
        self._play({}, resets)

    def step(self, actions: Sequence[Any], resets: Mapping[int, Any]) -> None:
        """Send these resets, and give each of the other sessions its action."""
        self._play({i: each for i, each in enumerate(actions) if i not in resets}, resets)

    def stacked(self, transitions: Sequence[Transition]) -> Any:
        """Return the observations as one batch."""
        space, observations = self.observation_space, [each.observation for each in transitions]
        try:
            if type(space) in (Box, Discrete):  # this is faster, but checks and converts nothing
                batch = np.array(observations)
                if batch.dtype == space.dtype and batch.shape[1:] == space.shape:
                    return batch
            return concatenate(space, observations, create_empty_array(space, len(transitions)))
        except (TypeError, ValueError, KeyError) as error:
            raise UsageError(
                f"an observation does not fit {space} ({error}); check the adapter's to_array, or "
                "the env's observation_space"
            ) from error

    def typed_observation(self, transition: Transition) -> Any:
        """Return one observation with the space's own dtype, as it would be in a batch."""
        return next(iterate(self._batches_of_one, self.stacked([transition])))

    @abstractmethod
    def own_info(self, transition: Transition) -> dict[str, Any]:
        """Return a new dict with one env's info."""

    @abstractmethod
    def infos(self, transitions: Sequence[Transition], add: AddInfo) -> dict[str, Any]:
        """Return the infos of all the envs, batched. One that was left out has no `reply`."""

    @abstractmethod
    def call(
        self, indices: Sequence[int], name: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> list[Any]:
        """Return each env's attribute, or what it gives for these arguments if it is a method."""

    @abstractmethod
    def get_attribute(self, indices: Sequence[int], name: str) -> list[Any]:
        """Return each env's attribute, without calling it. Raises `AttributeError`."""

    @abstractmethod
    def set_attribute(self, name: str, values: Mapping[int, Any]) -> None: ...

    def close(self) -> None:
        try:
            self._lease.close()
        finally:
            self.pool.close()

    @cached_property
    def _batches_of_one(self) -> Any:
        return batch_space(self.observation_space, 1)

    def _play(self, actions: dict[int, Any], resets: Mapping[int, Any]) -> None:
        bodies = self._steps_for(actions)
        self.can_step, latest = False, self.latest
        self._warn_of_doubts(resets)  # about the episodes that have just ended
        for _ in range(_RESET_TRIES):
            kinds: list[Kind] = ["step"] * len(actions)
            kinds += ["reset"] * len(resets)
            results = self._exchange(kinds, [*actions, *resets], [*bodies, *resets.values()])
            for index, result in zip(actions, results, strict=False):
                if type(result) is StepResult:
                    latest[index] = self._advance(latest[index], result)
                else:
                    latest[index] = self._end_on_error(latest[index], result)
            self._warn_of_doubts(resets)
            failed: dict[int, RolloutError] = {}
            for index, result in zip(resets, results[len(actions) :], strict=True):
                if isinstance(result, EpisodeLost | EnvError | StepTimeout):
                    failed[index] = result
                elif isinstance(result, RolloutError):
                    raise result
                elif result.done:
                    raise UsageError("the env was done at its reset; check the reset arguments")
                else:
                    latest[index] = Transition(self._array_of(result), reply=result)
            actions, bodies, resets = {}, [], {index: resets[index] for index in failed}
            if not failed:
                self.can_step = True
                return
        raise failed.popitem()[1]

    def _exchange(self, kinds: list[Kind], indices: list[int], bodies: list[Any]) -> list[Any]:
        """Send a batch of steps and then resets, and return each result or error."""
        return self._send(kinds, indices, bodies)

    def _send(self, kinds: list[Kind], indices: Iterable[int], arguments: list[Any]) -> list[Any]:
        """Send one batch, and return each reply or error. The first call leases the sessions."""
        if not self._channels:
            sessions = self._lease.enter_context(self.pool.sessions(len(self.latest)))
            self._channels = [each.inner.channel for each in sessions]
            for channel in self._channels:
                channel.lease.diagnose_failures()
        channels = [self._channels[index] for index in indices]
        return self.pool.thread().run(run_batch, kinds, channels, arguments)

    def _warn_of_doubts(self, indices: Iterable[int]) -> None:  # noqa: B027
        """Warn once of each caution that these sessions' replies have carried."""

    @abstractmethod
    def _steps_for(self, actions: dict[int, Any]) -> list[Any]: ...

    @abstractmethod
    def _advance(self, transition: Transition, result: StepResult) -> Transition: ...

    @abstractmethod
    def _array_of(self, result: StepResult) -> Any: ...

    def _method(self, index: int, name: str) -> Callable[..., Any]:
        return lambda *arguments, **named: self.call([index], name, arguments, named)[0]

    def _new_seed(self) -> int:
        return int(self.seeds.integers(2**31))

    def _count_finished(self) -> None:
        self._budget.spend(_FINISHED)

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
