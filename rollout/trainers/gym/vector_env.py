"""Presents remote sessions with the arrays, infos and autoreset modes that Gymnasium expects."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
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
from ...pool.env_settings import EnvSettings
from ...pool.sync import SyncPool
from ...pool.targets import Targets
from .gym_lockstep import GymLockstep
from .lockstep import Lockstep, Transition

NOT_FOR_VECTOR_ENVS = PlayOptions.model_fields.keys() - {"max_steps", "penalty", "max_failure_rate"}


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
        modes = {key: it for it in AutoresetMode for key in (it, it.name.lower(), it.value)}
        if autoreset_mode not in modes:
            raise UsageError(
                f"autoreset_mode is {autoreset_mode}; use 'next_step', 'same_step' or 'disabled'"
            )
        self._tasks = [dict(task or {})] * num_envs
        self._options: list[dict[str, Any]] = [{}] * num_envs
        self._all_tasks = [{}] if tasks is None else iter_tasks(TaskOptions(tasks=tasks))
        self._next_tasks = itertools.cycle(self._all_tasks)
        settings = EnvSettings.of(endpoints, size=num_envs, **env.given())
        self._gym = GymLockstep.open(settings, play)
        self._pool = self._gym.pool if self._gym else SyncPool.from_settings(settings)
        self._lockstep = lockstep = self._gym or Lockstep(self._pool, play)
        if lockstep.observation_space is None or lockstep.action_space is None:
            lockstep.close()
            raise UsageError(
                f"{type(settings.adapter).__name__} has no spaces; give gym:ID, or an adapter with "
                "observation_space, action_space, to_array and from_array"
            )
        self.num_envs, self._mode = num_envs, modes[autoreset_mode]
        self.metadata = (self._gym.metadata if self._gym else {}) | {"autoreset_mode": self._mode}
        self.render_mode = self._gym.render_mode if self._gym else None
        self.single_observation_space = lockstep.observation_space
        self.single_action_space = lockstep.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    @property
    def has_masks(self) -> bool:
        """Whether the adapter or the env's own `action_masks` says which actions are legal."""
        if self._gym:
            return self._gym.has_masks
        return type(self._pool.adapter).action_mask is not Adapter.action_mask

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
        self._lockstep.reset(self._tasks_for(indices, seeds))
        latest = self._lockstep.latest
        restarted = [each if mask[index] else Transition() for index, each in enumerate(latest)]
        if self._gym:
            self._options = [{}] * self.num_envs
        infos = self._gym_infos(restarted, restarted) if self._gym else _metadata_of(restarted)
        return self._stacked(latest), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env. Raises `TooManyFailures` when too many episodes have failed."""
        observations, transitions, latest = self._transitions(actions)
        return (
            observations,
            np.array([transition.reward for transition in transitions], dtype=np.float64),
            np.array([transition.terminated for transition in transitions]),
            np.array([transition.truncated for transition in transitions]),
            (self._gym_infos if self._gym else self._infos)(transitions, latest),
        )

    def action_masks(self) -> Any:
        """Return each env's legal actions. Raises `UsageError` if the adapter gives no mask."""
        if self._gym and self._gym.has_masks:
            return np.asarray(self.call("action_masks"), dtype=bool)
        replies = [each.reply for each in self._lockstep.latest]
        masks = [
            each and deepcopy(self._pool.adapter.action_mask(each.observation)) for each in replies
        ]
        if any(each is None for each in masks):
            raise UsageError("there are no masks; reset first, and give the adapter an action_mask")
        return np.asarray(masks, dtype=bool)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each Gymnasium env, or read an attribute.

        Raises `AttributeError` if they have none, and `UsageError` for any other kind of env.
        """
        if self._gym is None:
            raise UsageError(f"{name} cannot be called on a remote env; it has reset and step")
        return self._gym.call(range(self.num_envs), name, args, kwargs)

    def render(self) -> tuple[Any, ...]:
        """Return what each Gymnasium env renders. Raises as `call` does."""
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each env's `task`, or else a Gymnasium env's attribute, or else this object's."""
        if name == "task":
            return tuple(map(dict, self._tasks))
        return self.call(name) if self._gym else (getattr(self, name),) * self.num_envs

    def set_attr(self, name: str, values: Any) -> None:
        """Set `task` from each env's next reset on, or else an attribute of each Gymnasium env.

        `values` is one for all, or a list with one for each. Raises `UsageError` if it cannot be.
        """
        values = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if name == "task":
            if len(values) != self.num_envs or not all(isinstance(it, Mapping) for it in values):
                raise UsageError(f"task is a dict of reset arguments, or a list of {self.num_envs}")
            self._tasks = list(map(dict, values))
        elif self._gym is None:
            raise UsageError(f"{name} cannot be set on a remote env; send it in `task`")
        elif len(values) != self.num_envs:
            raise UsageError(f"there are {self.num_envs} envs and {len(values)} values")
        else:
            self._gym.set_attribute(name, dict(enumerate(values)))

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

    def _transitions(self, actions: Any) -> tuple[Any, list[Transition], list[Transition]]:
        """Step, and return the observations, the transitions, and those after any autoreset."""
        actions = list(iterate(self.action_space, actions))
        if len(actions) != self.num_envs:
            raise UsageError(f"there are {self.num_envs} envs and {len(actions)} actions")
        lockstep, ended = self._lockstep, self._ended()  # none in same-step mode
        if ended and self._mode is AutoresetMode.DISABLED:
            raise UsageError(f"env {ended[0]} has ended; reset it, with a reset_mask in `options`")
        lockstep.step(actions, self._tasks_for(ended))
        transitions = list(lockstep.latest)
        if self._mode is AutoresetMode.SAME_STEP and (ended := self._ended()):
            lockstep.reset(self._tasks_for(ended))
        return self._stacked(lockstep.latest), transitions, lockstep.latest

    def _infos(self, transitions: list[Transition], latest: list[Transition]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for index, transition in enumerate(transitions):
            info = transition.info
            if transition is not latest[index]:
                info = info | {"final_obs": self._typed_observation(transition), "final_info": info}
            infos = self._add_info(infos, info, index)
        return infos | _metadata_of(transitions)

    def _gym_infos(self, transitions: list[Transition], latest: list[Transition]) -> dict[str, Any]:
        """Merge the envs' own infos as Gymnasium does. Only a failure adds keys of ours."""
        infos: dict[str, Any] = {}
        failures: dict[str, Any] = {}
        for index, (transition, now) in enumerate(zip(transitions, latest, strict=True)):
            if transition is not now:
                last = deepcopy(transition.observation)  # which may be read-only
                self._add_info(infos, {"final_obs": last, "final_info": transition.metadata}, index)
            if now.reply and now.reply.metadata:
                self._add_info(infos, now.reply.metadata, index)
            if "error" in transition.info:
                self._add_info(failures, transition.info, index)
        return failures | infos

    def _ended(self) -> list[int]:
        latest = enumerate(self._lockstep.latest)
        return [index for index, each in latest if each.terminated or each.truncated]

    def _seeds_from(self, seed: Any) -> list[int | None]:
        if np.ndim(seed) == 0:
            return [None if seed is None else int(seed) + i for i in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise UsageError(f"there are {self.num_envs} envs and {len(seed)} seeds")
        return [None if each is None else int(each) for each in seed]

    def _tasks_for(self, indices: list[int], seeds: Sequence[int | None] = ()) -> dict[int, Any]:
        tasks = {}
        for index in indices:
            seed = seeds[index] if seeds else None
            # An episode with no seed cannot be replayed, unless it is a Gymnasium env's. That goes
            # on with its own generator, which a failure may have lost.
            if seed is None and (not self._gym or "error" in self._lockstep.latest[index].info):
                seed = int(self.np_random.integers(2**31))
            if (task := next(self._next_tasks, None)) is None:
                raise UsageError("there are no tasks; give at least one")
            tasks[index] = {"seed": seed, **task} | self._tasks[index] | self._options[index]
        return tasks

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
