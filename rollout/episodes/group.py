"""The episodes of one task, and what makes them comparable."""

import random
import statistics
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from rollout_transports.messages import StepResult

from ..pool.journal import Digests, differences, digests
from .episode import Episode

_seeds = random.Random()  # not the global generator, which trainers seed


@dataclass(slots=True)
class Group:
    task: dict[str, Any]
    episodes: list[Episode]

    @property
    def complete(self) -> bool:
        """False if a member was lost, or failed without a penalty to score it."""
        return not any(map(has_failed, self.episodes))

    @property
    def rewards(self) -> list[float | None]:
        return [episode.reward for episode in self.episodes]

    @property
    def uniform(self) -> bool:
        """Whether no two scored members differ, so that the group teaches nothing."""
        return len(set(self.rewards) - {None}) < 2

    def advantages(self, *, scale: bool = True) -> list[float | None]:
        """Each reward less the mean, over the standard deviation if `scale`.

        An unscored member is in neither, and its own advantage is `None`.
        """
        rewards = self.rewards
        if self.uniform:
            return [None if reward is None else 0.0 for reward in rewards]
        scored = [reward for reward in rewards if reward is not None]
        mean = statistics.fmean(scored)
        spread = statistics.stdev(scored) + 1e-4 if scale else 1  # rounding noise stays small
        return [None if reward is None else (reward - mean) / spread for reward in rewards]


def has_failed(episode: Episode) -> bool:
    return episode.outcome not in (None, "done", "truncated") and episode.reward is None


def shared_task(task: Mapping[str, Any], group_size: int) -> Mapping[str, Any]:
    """The reset arguments for every member: the task, with a seed if a group needs one."""
    if group_size == 1 or not isinstance(task, Mapping) or "seed" in task:
        return task
    return {**task, "seed": _seeds.getrandbits(31)}


class StartCheck:
    """Warns, once, when members of a group were not given the same problem."""

    def __init__(self, volatile: Collection[str]) -> None:
        self._volatile = volatile
        self._warned = False

    def compare(self, members: Sequence[Episode]) -> None:
        if self._warned or len(members) < 2:
            return
        starts = [self._digests(each.first) for each in members if each.first is not None]
        fields = [field for start in starts[1:] for field in differences(starts[0], start)]
        if fields:
            self._warned = True
            warnings.warn(
                f"members of one group started from different observations (in {fields[0][:200]!r})"
                ", so their advantages compare different problems; make the env's reset honour "
                "its seed, or declare the field volatile if it is only a clock or an id",
                stacklevel=2,
            )

    def _digests(self, first: StepResult) -> Digests:
        fields = to_jsonable_python(first.observation, bytes_mode="hex", fallback=_plain)
        named = fields if isinstance(fields, dict) else {"observation": fields}
        return digests(StepResult(named), self._volatile)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None)


class Assembler:
    """Puts episodes that end in any order back into groups, by `task_index`."""

    def __init__(self, size: int, volatile: Collection[str]) -> None:
        self._size = size
        self._starts = StartCheck(volatile)
        self._partial: defaultdict[int, list[Episode]] = defaultdict(list)

    def add(self, episode: Episode) -> list[Episode] | None:
        """All the members, if this was the last."""
        members = self._partial[episode.task_index]
        members.append(episode)
        if len(members) < self._size:
            return None
        del self._partial[episode.task_index]
        self._starts.compare(members)
        return sorted(members, key=lambda each: each.sample)


class UniformFilter:
    """Picks out groups to drop, and speaks up when that is all of them."""

    _PATIENCE = 100

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._in_a_row = 0

    def drops(self, group: Group) -> bool:
        self._in_a_row = self._in_a_row + 1 if self._enabled and group.uniform else 0
        if self._in_a_row == self._PATIENCE:
            warnings.warn(
                f"drop_uniform has dropped {self._PATIENCE} groups in a row (the latest scored "
                f"{group.rewards}); the tasks may be too easy or too hard for this policy",
                stacklevel=2,
            )
        return self._in_a_row > 0
