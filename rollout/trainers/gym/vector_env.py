"""Presents remote sessions with the arrays, infos and autoreset modes that Gymnasium expects."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import UsageError

from ...collection.mix import Mix
from ...collection.task_stream import iter_tasks
from ...options import EnvOptions, PlayOptions, TaskOptions, accepts, require_counts, split_keywords
from ...pool.context import PoolStats
from ...pool.sync import SyncPool
from ...pool.targets import Targets
from .lockstep import Lockstep, Transition

NOT_FOR_VECTOR_ENVS = PlayOptions.model_fields.keys() - {"max_steps", "penalty", "max_failure_rate"}
_MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP}


class PoolVectorEnv(VectorEnv[Any, Any, Any]):
    """A Gymnasium vector env of remote sessions. The spaces are the adapter's.

    An episode that is lost or fails ends as truncated, and `info["outcome"]` says why.

    Args:
        endpoints: As for `Pool`.
        num_envs: The number of sessions, which are leased at the first reset.
        autoreset_mode: `"next_step"` or `"same_step"`.
        task: Arguments for every reset, which is also sent a seed.
        tasks: A list of reset arguments, a file of them, or `hf:OWNER/NAME`. Each reset takes the
            next. They start over after the last, and at a `reset` with a seed.
        **options: The options of the env, and `max_steps`, `max_failure_rate` and `penalty`. With
            a penalty, a timeout or an env error terminates the episode with that reward.

    Raises:
        UsageError: An argument is bad, or the adapter has no spaces.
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
        if isinstance(endpoints, Mix):
            raise UsageError(
                "a vector env has one pair of spaces; make one for each env of the Mix"
            )
        if refused := options.keys() & NOT_FOR_VECTOR_ENVS:
            raise UsageError(
                f"a vector env cannot take {min(refused)}, since the learner takes each step and "
                "its reward as they come; wrap the vector env, or use collect"
            )
        if isinstance(tasks, Iterator):
            raise UsageError("a vector env starts its tasks over, so give a list or a file of them")
        env, play = split_keywords(options, EnvOptions, PlayOptions)
        require_counts(num_envs=num_envs)
        modes = {key: mode for name, mode in _MODES.items() for key in (name, mode, mode.value)}
        if autoreset_mode not in modes:
            raise UsageError(f"autoreset_mode is {autoreset_mode}; use 'next_step' or 'same_step'")
        self._pool = SyncPool(endpoints, size=num_envs, **env.given())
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
        self._tasks = [dict(task or {})] * num_envs
        self._options: list[dict[str, Any]] = [{}] * num_envs
        self._all_tasks = [{}] if tasks is None else iter_tasks(TaskOptions(tasks=tasks))
        self._next_tasks = itertools.cycle(self._all_tasks)
        self._lockstep = Lockstep(self._pool, play)

    @property
    def has_masks(self) -> bool:
        """Whether the adapter can say which actions are legal."""
        return type(self._pool.adapter).action_mask is not Adapter.action_mask

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs, and return their observations. Env `i` gets `seed + i`, or `seed[i]`.

        `options` join `task`, here and in the autoresets after it. With a `reset_mask` among them,
        only those envs are reset.
        """
        seeds, options = self._seeds_from(seed), dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, dtype=bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise UsageError(f"reset_mask is {self.num_envs} booleans, of which some are true")
        if not (mask.all() or self._lockstep.can_step):
            raise UsageError("reset every env first, and after a step or reset raises")
        indices = np.flatnonzero(mask).tolist()
        super().reset(seed=next((seeds[i] for i in indices if seeds[i] is not None), None))
        if mask.all() and any(each is not None for each in seeds):
            self._next_tasks = itertools.cycle(self._all_tasks)  # one seed must give one run
        for index in indices:
            self._options[index] = options
        self._restart(indices, seeds)
        latest = self._lockstep.latest
        restarted = [each if mask[index] else Transition() for index, each in enumerate(latest)]
        return self._stacked(latest), _metadata_of(restarted)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env. Raises `TooManyFailures` when too many episodes have failed."""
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
            info = transition.info
            if same_step and transition.ended:
                info = info | {"final_obs": self._typed_observation(transition), "final_info": info}
            infos = self._add_info(infos, info, index)
        infos |= _metadata_of(transitions)
        return (
            self._stacked(self._lockstep.latest),
            np.array([transition.reward for transition in transitions], dtype=np.float64),
            np.array([transition.terminated for transition in transitions]),
            np.array([transition.truncated for transition in transitions]),
            infos,
        )

    def action_masks(self) -> Any:
        """Return each env's legal actions. Raises `UsageError` if the adapter gives no mask."""
        replies = [each.reply for each in self._lockstep.latest]
        masks = [
            each and deepcopy(self._pool.adapter.action_mask(each.observation)) for each in replies
        ]
        if any(each is None for each in masks):
            raise UsageError("there are no masks; reset first, and give the adapter an action_mask")
        return np.asarray(masks, dtype=bool)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each env's `task`, or for any other name the vector env's own attribute."""
        if name == "task":
            return tuple(map(dict, self._tasks))
        return (getattr(self, name),) * self.num_envs

    def set_attr(self, name: str, values: Any) -> None:
        """Set `task` from each env's next reset on: one dict for all, or a list with one for each.

        Raises `UsageError` for any other name, since the envs are remote.
        """
        if name != "task":
            raise UsageError(f"{name} cannot be set on a remote env; send it in `task`")
        tasks = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(tasks) != self.num_envs or not all(isinstance(each, Mapping) for each in tasks):
            raise UsageError(f"task is a dict of reset arguments, or a list of {self.num_envs}")
        self._tasks = list(map(dict, tasks))

    def stats(self) -> PoolStats:
        """Return what the pool has counted."""
        return self._pool.stats()

    def close_extras(self, **kwargs: Any) -> None:
        """Free every session. Gymnasium's `close` calls this."""
        self._lockstep.close()

    def __enter__(self) -> "PoolVectorEnv":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _ended(self) -> set[int]:
        return {index for index, transition in enumerate(self._lockstep.latest) if transition.ended}

    def _seeds_from(self, seed: Any) -> list[int | None]:
        if np.ndim(seed) == 0:
            return [None if seed is None else int(seed) + i for i in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise UsageError(f"there are {self.num_envs} envs and {len(seed)} seeds")
        return [None if each is None else int(each) for each in seed]

    def _restart(self, indices: Iterable[int], seeds: Sequence[int | None] = ()) -> None:
        tasks = {}
        for index in sorted(indices):
            given = seeds[index] if seeds else None
            # Always a seed, because an episode without one cannot be replayed.
            seed = int(self.np_random.integers(2**31)) if given is None else given
            if (task := next(self._next_tasks, None)) is None:
                raise UsageError("there are no tasks; give at least one")
            tasks[index] = {"seed": seed, **task} | self._tasks[index] | self._options[index]
        if tasks:
            self._lockstep.reset(tasks)

    def _typed_observation(self, transition: Transition) -> Any:
        """Return one observation with the space's own dtype, as it would be in a batch."""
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


def _metadata_of(transitions: Sequence[Transition]) -> dict[str, Any]:
    """Return the envs' metadata as an array of dicts, since a key may differ in type by env."""
    has_some = np.array([bool(each.metadata) for each in transitions])
    dicts = np.array([each.metadata for each in transitions], dtype=object)
    return {"metadata": dicts, "_metadata": has_some} if has_some.any() else {}
