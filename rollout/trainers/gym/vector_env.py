"""Sessions in lockstep, in the arrays, infos and autoreset modes that Gymnasium expects."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rollout_transports.errors import UsageError

from ...episodes.rules import MAX_FAILURE_RATE, FailureBudget, Rules
from ...pool.arguments import require_counts
from ...pool.context import PoolStats
from ...pool.sync import SyncPool
from ...pool.targets import Targets
from .lockstep import Lockstep, Transition

_MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP}


class PoolVectorEnv(VectorEnv[Any, Any, Any]):
    """`num_envs` sessions, leased at the first reset. The spaces are the adapter's.

    Every reset is sent `task` and a seed. An episode that is lost or fails ends as truncated, and
    `info["outcome"]` says why. With a `penalty`, a timeout or an env error terminates with that
    reward instead. `max_steps` and `max_failure_rate` are as for `collect`, and other options go to
    the `Pool`. Raises `UsageError` for a bad argument, or an adapter that has no spaces.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        num_envs: int,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        task: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        penalty: float | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
        **pool_options: Any,
    ) -> None:
        require_counts(num_envs=num_envs, max_steps=max_steps)
        modes = {key: mode for name, mode in _MODES.items() for key in (name, mode, mode.value)}
        if autoreset_mode not in modes:
            raise UsageError(f"autoreset_mode is {autoreset_mode}; use 'next_step' or 'same_step'")
        self._pool = SyncPool(endpoints, size=num_envs, **pool_options)
        adapter = self._pool.adapter
        if adapter.observation_space is None or adapter.action_space is None:
            raise UsageError(
                f"{type(adapter).__name__} has no spaces; give an adapter with observation_space, "
                "action_space, to_array and from_array"
            )
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": modes[autoreset_mode]}
        self.single_observation_space = adapter.observation_space
        self.single_action_space = adapter.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._task = self._arguments = dict(task or {})
        self._lockstep = Lockstep(
            self._pool, Rules(max_steps=max_steps, penalty=penalty), FailureBudget(max_failure_rate)
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Env `i` gets `seed + i`. `options` join `task`, here and in the autoresets after it."""
        super().reset(seed=seed)
        self._arguments = self._task | (options or {})
        self._restart(range(self.num_envs), seed)
        return self._observations(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Gymnasium's five results. Raises `TooManyFailures` when the failure budget is spent."""
        actions = list(iterate(self.action_space, actions))
        if len(actions) != self.num_envs:
            raise UsageError(f"there are {self.num_envs} envs and {len(actions)} actions")
        ended = self._ended()  # none in same-step mode
        self._lockstep.step([i for i in range(self.num_envs) if i not in ended], actions)
        self._restart(ended)
        transitions = list(self._lockstep.latest)
        same_step = self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        if same_step:
            self._restart(self._ended())
        infos: dict[str, Any] = {}
        for index, transition in enumerate(transitions):
            final = (
                {"final_obs": self._as_member(transition), "final_info": transition.info}
                if (same_step and transition.ended)
                else {}
            )
            infos = self._add_info(infos, transition.info | final, index)
        return (
            self._observations(),
            np.array([transition.reward for transition in transitions], dtype=np.float64),
            np.array([transition.terminated for transition in transitions]),
            np.array([transition.truncated for transition in transitions]),
            infos,
        )

    def stats(self) -> PoolStats:
        """What its pool has counted."""
        return self._pool.stats()

    def close_extras(self, **kwargs: Any) -> None:
        """Gymnasium's `close` calls this. It frees every session."""
        self._lockstep.close()

    def __enter__(self) -> "PoolVectorEnv":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _ended(self) -> set[int]:
        return {index for index, transition in enumerate(self._lockstep.latest) if transition.ended}

    def _restart(self, indices: Iterable[int], seed: int | None = None) -> None:
        # Always a seed, because an episode without one cannot be replayed.
        seeds = {
            index: int(self.np_random.integers(2**31)) if seed is None else seed + index
            for index in sorted(indices)
        }
        if seeds:
            self._lockstep.reset({i: {"seed": each} | self._arguments for i, each in seeds.items()})

    def _observations(self) -> Any:
        return self._stacked(self._lockstep.latest)

    def _as_member(self, transition: Transition) -> Any:
        """With the space's own dtype, as in a batch."""
        return next(iterate(self.observation_space, self._stacked([transition])))

    def _stacked(self, transitions: list[Transition]) -> Any:
        space = self.single_observation_space
        observations = [transition.observation for transition in transitions]
        try:
            return concatenate(space, observations, create_empty_array(space, len(transitions)))
        except (TypeError, ValueError, KeyError) as error:
            raise UsageError(
                f"an observation does not fit {space} ({error}); check the adapter's to_array"
            ) from error
