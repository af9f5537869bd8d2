"""What both vector envs share: their arguments, and each env's seeds, tasks and autoresets."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollout_transports.errors import UsageError

from ...collection.mix import Mix
from ...collection.task_stream import iter_tasks
from ...options import EnvOptions, PlayOptions, TaskOptions, require_counts, split_keywords
from ...pool.env_settings import EnvSettings
from ...pool.targets import Targets
from .adapter_lockstep import AdapterLockstep
from .gym_lockstep import GymLockstep
from .lockstep import Lockstep, Transition

NOT_FOR_VECTOR_ENVS = PlayOptions.model_fields.keys() - {"max_steps", "penalty", "max_failure_rate"}

_MODES = {key: it for it in AutoresetMode for key in (it, it.name.lower(), it.value)}


class EnvBatch:
    """Decides which of the `envs` to reset, and with what. See `PoolVectorEnv` for arguments."""

    def __init__(
        self,
        endpoints: Targets,
        num_envs: int,
        autoreset_mode: AutoresetMode | str,
        /,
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
        if autoreset_mode not in _MODES:
            raise UsageError(
                f"autoreset_mode is {autoreset_mode}; use 'next_step', 'same_step' or 'disabled'"
            )
        self.size, self.mode = num_envs, _MODES[autoreset_mode]
        self._all_tasks = [{}] if tasks is None else iter_tasks(TaskOptions(tasks=tasks))
        self._next_tasks = itertools.cycle(self._all_tasks)
        settings = EnvSettings.of(endpoints, size=num_envs, **env.given())
        has_own_spaces = settings.hosted and env.adapter is None
        kind = GymLockstep if has_own_spaces else AdapterLockstep
        self.envs: Lockstep = kind(settings, play, dict(task or {}))
        if self.envs.observation_space is None or self.envs.action_space is None:
            self.envs.close()
            raise UsageError(
                f"{settings.label if has_own_spaces else type(settings.adapter).__name__} has no "
                "spaces; give a Gymnasium env, as in gym:ID, or an adapter with observation_space, "
                "action_space, to_array and from_array"
            )

    def reset(self, seed: Any, options: Mapping[str, Any] | None) -> list[int]:
        """Reset all the envs, or those in the options' `reset_mask`, and return their indices."""
        seeds, mask = self._seeds_from(seed), np.ones(self.size, dtype=bool)
        if options is not None:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask", mask))
        if mask.shape != (self.size,) or mask.dtype != bool or not mask.any():
            raise UsageError(f"reset_mask is {self.size} booleans, of which some are true")
        if not (mask.all() or self.envs.can_step):
            raise UsageError("reset every env first, and after a step or reset raises")
        indices: list[int] = np.flatnonzero(mask).tolist()
        if given := [seeds[index] for index in indices if seeds[index] is not None]:
            self.envs.seeds = np.random.default_rng(given[0])
            if mask.all():
                self._next_tasks = itertools.cycle(self._all_tasks)  # one seed must give one run
        self.envs.set_options(indices, options)
        self.envs.reset(self._resets_for(indices, seeds))
        return indices

    def step(self, actions: Any) -> list[Transition]:
        """Step, and return the transitions. `envs.latest` has those after a same-step autoreset."""
        envs, ended = self.envs, self._ended()  # none in same-step mode
        if not envs.can_step:
            raise UsageError("call reset before the first step, and after a step or reset raises")
        if ended and self.mode is AutoresetMode.DISABLED:
            raise UsageError(f"env {ended[0]} has ended; reset it, with a reset_mask in `options`")
        if len(actions := envs.split(actions)) != self.size:
            raise UsageError(f"there are {self.size} envs and {len(actions)} actions")
        envs.step(actions, self._resets_for(ended))
        transitions = list(envs.latest)
        if self.mode is AutoresetMode.SAME_STEP and (ended := self._ended()):
            envs.reset(self._resets_for(ended))
        return transitions

    def _ended(self) -> list[int]:
        latest = enumerate(self.envs.latest)
        return [index for index, each in latest if each.terminated or each.truncated]

    def _seeds_from(self, seed: Any) -> list[int | None]:
        if np.ndim(seed) == 0:
            return [None if seed is None else int(seed) + i for i in range(self.size)]
        if len(seed) != self.size:
            raise UsageError(f"there are {self.size} envs and {len(seed)} seeds")
        return [None if each is None else int(each) for each in seed]

    def _resets_for(self, indices: list[int], seeds: Sequence[int | None] = ()) -> dict[int, Any]:
        resets = {}
        for index in indices:
            if (task := next(self._next_tasks, None)) is None:
                raise UsageError("there are no tasks; give at least one")
            resets[index] = self.envs.reset_for(index, seeds[index] if seeds else None, task)
        return resets
