"""Several envs as one stream of groups."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from types import MappingProxyType
from typing import Any

from rollout_transports.errors import UsageError

from ..options import PlayOptions, TaskOptions, split_keywords
from ..pool.pool import Pool
from ..pool.sync import SyncPool
from .task_stream import require_source


@dataclass(frozen=True)
class Member:
    """One env of a mix. `options` are those `PlayOptions` in which it differs from the job."""

    pool: Any
    tasks: TaskOptions
    options: Mapping[str, Any] = field(default_factory=dict)


class Mix:
    """Envs that `collect` or a feeder draws groups from by weight, in place of a pool and tasks.

    Args:
        envs: `(pool, tasks, weight)` by name, with the tasks as for `collect`. A fourth item is a
            dict of that env's own options of tasks and play, such as `{"score": "last"}`.
        max_wait: Seconds that the others wait for a slow env, before they take its turns and a
            doubt says so. With `None` they always wait.

    Raises:
        UsageError: An argument is bad.
    """

    def __init__(
        self, envs: Mapping[str, tuple[Any, ...]], *, max_wait: float | None = 10.0
    ) -> None:
        if not (isinstance(envs, Mapping) and envs):
            raise UsageError("a mix is a dict of envs; write Mix({'name': (pool, tasks, weight)})")
        if max_wait is not None and not (isinstance(max_wait, Real) and float(max_wait) > 0):
            raise UsageError(f"max_wait is {max_wait!r}; use seconds, more than 0, or None")
        self.members = {name: _member(name, given) for name, given in envs.items()}
        self.max_wait = max_wait or math.inf
        self._weights = dict.fromkeys(envs, 0.0)
        self.set_weights({name: given[2] for name, given in envs.items()})

    @property
    def weights(self) -> Mapping[str, float]:
        """Each env's weight. Change them with `set_weights`."""
        return MappingProxyType(dict(self._weights))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Change the weights for the groups that start from now on. Unnamed envs keep theirs.

        Raises `UsageError` for an unknown name, a negative weight, or if all would be 0.
        """
        for name, weight in weights.items():
            if name not in self._weights:
                raise UsageError(f"the mix has no env {name!r}; use {', '.join(self._weights)}")
            if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise UsageError(f"the weight of {name} is {weight!r}; use a number, 0 or more")
        changed = self._weights | {name: float(weight) for name, weight in weights.items()}
        if not any(changed.values()):
            raise UsageError("every weight would be 0; give at least one env more")
        self._weights.update(changed)

    def __repr__(self) -> str:
        return f"Mix({self._weights})"


def _member(name: object, given: Any) -> Member:
    if not (isinstance(name, str) and name.strip()):
        raise UsageError(f"an env of a mix is named with text, not {name!r}")
    match given:
        case (Pool() | SyncPool() as pool, tasks, _):
            options: Mapping[str, Any] = {}
        case (Pool() | SyncPool() as pool, tasks, _, Mapping() as options):
            pass
        case _:
            raise UsageError(f"give the env {name} as (pool, tasks, weight)")
    if "tasks" in options:
        raise UsageError(f"the tasks of {name} are its second item; leave them out of its options")
    chosen, play = split_keywords({**options, "tasks": tasks}, TaskOptions, PlayOptions)
    require_source(chosen)
    return Member(pool, chosen, play.given())


def on_other_pools(mix: Mix, pools: Mapping[str, Pool]) -> Mix:
    """Return a view of the mix that plays on other pools, and shares its weights."""
    view = copy.copy(mix)
    view.members = {name: replace(each, pool=pools[name]) for name, each in mix.members.items()}
    return view
