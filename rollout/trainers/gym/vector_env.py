"""Presents remote sessions with the arrays, infos and autoreset modes that Gymnasium expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollout_transports.errors import UsageError

from ...options import EnvOptions, PlayOptions, accepts
from ...pool.context import PoolStats
from ...pool.targets import Targets
from .env_batch import NOT_FOR_VECTOR_ENVS, EnvBatch
from .lockstep import Transition


class PoolVectorEnv(VectorEnv[Any, Any, Any]):
    """A Gymnasium vector env of sessions on a server, or of Gymnasium envs that it hosts.

    The spaces are the adapter's. With no adapter they are the env's own, if it is `gym:ID` or a
    `Local` Gymnasium env, and its seeds, arrays and infos are then those of `SyncVectorEnv`.
    An episode that is lost or fails ends as truncated, and `info["outcome"]` says why.

    Args:
        endpoints: As for `Pool`.
        num_envs: The number of sessions.
        autoreset_mode: `"next_step"`, `"same_step"` or `"disabled"`.
        task: Arguments for every reset, which is also sent a seed. A Gymnasium env gets them as
            its `options`.
        tasks: A list of reset arguments, a file of them, or `hf:OWNER/NAME`. Each reset takes the
            next. They start over after the last, and at a `reset` with a seed.
        **options: The options of the env, and `max_steps`, `max_failure_rate` and `penalty`. With
            a penalty, a timeout or an env error terminates the episode with that reward.

    Raises:
        UsageError: An argument is bad, or there are no spaces.
    """

    @accepts(EnvOptions, PlayOptions, without=NOT_FOR_VECTOR_ENVS)
    def __init__(
        self,
        endpoints: Targets,
        *,
        num_envs: int,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        task: Mapping[str, Any] | None = None,
        tasks: Any = None,
        **options: Any,
    ) -> None:
        self._batch = EnvBatch(endpoints, num_envs, autoreset_mode, task, tasks, **options)
        self._envs = envs = self._batch.envs
        self.num_envs, self.render_mode = num_envs, envs.render_mode
        self.metadata = envs.metadata | {"autoreset_mode": self._batch.mode}
        self.single_observation_space = envs.observation_space
        self.single_action_space = envs.action_space
        self.observation_space = batch_space(envs.observation_space, num_envs)
        self.action_space = envs.action_batches

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs, and return their observations. Env `i` gets `seed + i`, or `seed[i]`.

        `options` join `task`, here and in the autoresets after it. A Gymnasium env gets them here
        only. With a `reset_mask` among them, only those envs are reset.
        """
        indices, envs = self._batch.reset(seed, options), self._envs
        self.np_random = envs.seeds
        restarted = [Transition()] * self.num_envs
        for index in indices:
            restarted[index] = envs.latest[index]
        return envs.stacked(envs.latest), envs.infos(restarted, self._add_info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env. Raises `TooManyFailures` when too many episodes have failed."""
        transitions, envs = self._batch.step(actions), self._envs
        return (
            envs.stacked(envs.latest),
            np.array([transition.reward for transition in transitions], dtype=np.float64),
            np.array([transition.terminated for transition in transitions]),
            np.array([transition.truncated for transition in transitions]),
            envs.infos(transitions, self._add_info),
        )

    def action_masks(self) -> Any:
        """Return each env's legal actions, from the adapter or the env's own `action_masks`."""
        return np.asarray(self.call("action_masks"), dtype=bool)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each Gymnasium env, or read an attribute.

        Raises `AttributeError` if they have none, and `UsageError` for any other kind of env.
        """
        return tuple(self._envs.call(range(self.num_envs), name, args, kwargs))

    def render(self) -> tuple[Any, ...]:
        """Return what each Gymnasium env renders. Raises as `call` does."""
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each Gymnasium env, or the `task` of any other kind.

        As in Gymnasium, a method is called. Raises `AttributeError` if there is none.
        """
        values = self._envs.get_attribute(range(self.num_envs), name)
        return self.call(name) if any(map(callable, values)) else tuple(values)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each Gymnasium env, or any other kind's `task` for its next resets.

        `values` is one for all, or a list with one for each. Raises `UsageError` if it cannot be.
        """
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UsageError(f"there are {self.num_envs} envs and {len(values)} values")
        self._envs.set_attribute(name, dict(enumerate(values)))

    def stats(self) -> PoolStats:
        """Return what the pool has counted."""
        return self._envs.pool.stats()

    def close_extras(self, **kwargs: Any) -> None:
        """Free every session. Gymnasium's `close` calls this."""
        self._envs.close()

    def __enter__(self) -> "PoolVectorEnv":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
