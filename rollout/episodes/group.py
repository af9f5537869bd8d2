"""Groups of episodes of one task, their advantages, and the seed that they share."""

import copy
import random
import statistics
import warnings
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollout_transports.errors import UsageError

from .credit import baseline
from .episode import Episode
from .rules import has_failed, is_left_out, trained_in, training_rewards
from .views import only_trained, require_player

_seeds = random.Random()  # not the global generator, which trainers seed


@dataclass(slots=True)
class Group:
    """The `episodes` of one `task`, in the order of their `sample`."""

    task: dict[str, Any]
    episodes: list[Episode]

    @property
    def complete(self) -> bool:
        """False if a member was lost, or failed without a penalty to score it."""
        return not any(map(has_failed, self.episodes))

    @property
    def rewards(self) -> list[float | None]:
        """Each member's reward, or `None` where it has none."""
        return [episode.reward for episode in self.episodes]

    @property
    def mean(self) -> float | None:
        """The mean reward of the scored members, each by its `weight`, or `None` if none counts."""
        scored = [each for each in self.episodes if each.weight and _has_reward(each)]
        if not scored:  # in a tree, members with no weight may still have a score
            scores = [e.reward or 0.0 if _has_reward(e) else None for e in self.episodes]
            return baseline(self.episodes, scores)
        return statistics.fmean([e.reward or 0.0 for e in scored], [e.weight for e in scored])

    @property
    def uniform(self) -> bool:
        """Whether all scored members have the same reward, so that the group teaches nothing.

        Under `Players`, that must hold for each trained player.
        """
        players = trained_in(self.episodes) or (None,)
        return all(_is_uniform(training_rewards(self.episodes, each)) for each in players)

    def advantages(
        self, *, scale: bool = True, player: str | int | None = None
    ) -> list[float | None]:
        """Return each reward minus the mean, divided by the standard deviation if `scale`.

        A member that failed is left out of both, and its own advantage is `None`. A member that
        finished without a reward counts as 0. Each step has an `advantage` of its own too.

        Under `Players` the rewards and the mean are those of one `player`. Raises `UsageError` if
        there is no such player, or if several are trained and none is named.
        """
        name = None
        if played := next((each for each in self.episodes if each.steps or each.game), None):
            is_named = player is not None
            name = (
                require_player(played, player) if is_named else only_trained(played, "advantages")
            )
        rewards = training_rewards(self.episodes, name)
        if _is_uniform(rewards):
            return [None if reward is None else 0.0 for reward in rewards]
        scored = [reward for reward in rewards if reward is not None]
        mean = baseline(self.episodes, rewards) or 0.0
        spread = statistics.stdev(scored) + 1e-4 if scale else 1  # 1e-4 damps rounding noise
        return [None if reward is None else (reward - mean) / spread for reward in rewards]


def _is_uniform(rewards: list[float | None]) -> bool:
    return len(set(rewards) - {None}) < 2


def _has_reward(episode: Episode) -> bool:
    return not (has_failed(episode) or is_left_out(episode))


def drawn_tasks(
    tasks: Iterable[Mapping[str, Any]], group_size: int
) -> Iterator[tuple[int, dict[str, Any], Mapping[str, Any]]]:
    """Yield each task's index, a copy of it, and its group's reset arguments, with a seed."""
    for index, task in enumerate(tasks):
        if not isinstance(task, Mapping):
            kind = type(task).__name__
            raise UsageError(f"task {index} is a {kind}; give a dict such as {{'seed': 1}}")
        given = copy_task(task)  # a generator may fill in the same dict again
        seedless = group_size > 1 and "seed" not in given
        yield index, given, {**given, "seed": _seeds.getrandbits(31)} if seedless else given


def with_seed(task: Mapping[str, Any], *key: object) -> dict[str, Any]:
    """Return the task with a seed if it has none. Every process derives the same from `key`."""
    return {"seed": seed_from(*key), **task}


def seed_from(*key: object) -> int:
    return zlib.crc32(repr(key).encode()) >> 1


def copy_task(task: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the task's containers, which a policy may change. Other objects are shared."""
    return {key: _copy(value) for key, value in task.items()}


def _copy(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_copy, value))
    if not isinstance(value, dict | list | set | deque):
        return value
    copied: Any = copy.copy(value)
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            copied[key] = _copy(item)
    return copied


class UniformFilter:
    """Decides which groups `drop_uniform` drops, and warns if it drops many in a row."""

    _WARN_AFTER = 100

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.in_a_row = 0

    def drops(self, group: Group) -> bool:
        self.in_a_row = self.in_a_row + 1 if self._enabled and group.uniform else 0
        if self.in_a_row == self._WARN_AFTER:
            warnings.warn(
                f"drop_uniform has dropped {self._WARN_AFTER} groups in a row (the latest scored "
                f"{group.rewards}); the tasks may be too easy or too hard for this policy",
                stacklevel=2,
            )
        return self.in_a_row > 0
