"""Gives each step of a group its advantage: from the group's tree, or from its equal states."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rollout_transports.json_values import to_json_value

from ..pool.journal import without
from .episode import Episode, shared_steps
from .rules import training_rewards

Rewards = Sequence[float | None]


@dataclass(eq=False)
class _Stretch:
    """The steps from `start` up to the next fork, which all the leaves below them share."""

    start: int
    parent: "_Stretch | None"
    children: "list[_Stretch]" = field(default_factory=list)
    value: float | None = None
    """The mean score of the leaves below it, or `None` if none of them has one."""
    weight: float = 0.0

    def path(self) -> Iterator["_Stretch"]:
        """Yield this stretch and those before it, without the group's root."""
        stretch = self
        while stretch.parent:
            yield stretch
            stretch = stretch.parent


def give_credit(
    group: Sequence[Episode],
    by: Literal["states"] | None = None,
    volatile: Collection[str] = (),
    rewards: Rewards | None = None,
) -> None:
    """Set each step's `advantage`, and which leaf each shared step is trained on in.

    `volatile` names the fields that do not make two states different. `rewards` are the leaves'
    scores, by default their own. A shared step goes to the first scored leaf in the group's order.
    """
    rewards = training_rewards(group) if rewards is None else rewards
    found = _by_states(group, rewards, volatile) if by else _by_forks(group, rewards)
    for episode, advantages in zip(group, found, strict=True):
        *own, episode.last_advantage = advantages
        for step, advantage in zip(episode.steps, own, strict=True):
            step.advantage = advantage
    taken: set[_Stretch] = set()
    for episode, end in zip(group, _tree_of(group, rewards)[1], strict=True):
        fresh = [each for each in end.path() if each not in taken]
        episode.trained_from = fresh[-1].start
        taken.update(() if end.value is None else fresh)


def baseline(group: Sequence[Episode], rewards: Rewards) -> float | None:
    """Return the value of the group's start, against which its first steps are measured."""
    return _tree_of(group, rewards)[0].value


def _tree_of(group: Sequence[Episode], rewards: Rewards) -> tuple[_Stretch, list[_Stretch]]:
    """Return the group's root and each leaf's last stretch, with the values filled in."""
    forks: defaultdict[int, set[int]] = defaultdict(set)
    for sample, step in filter(None, (each.branched_from for each in group)):
        forks[sample].add(step)
    stretches, ends = [root := _Stretch(0, None)], [root] * len(group)
    before_fork: dict[tuple[int, int] | None, _Stretch] = {}
    # A branch forks only after the step that it began at, so this order has parents first.
    for index in sorted(range(len(group)), key=lambda at: (group[at].branched_from or (0, -1))[1]):
        episode = group[index]
        stretch = before_fork.get(episode.branched_from, root)
        for start in (shared_steps(episode), *sorted(forks[episode.sample])):
            if stretch is not root and stretch is ends[index]:
                before_fork[episode.sample, start] = stretch
            stretch.children.append(stretch := _Stretch(start, stretch))
            stretches.append(stretch)
            ends[index] = stretch
        stretch.value, stretch.weight = rewards[index], episode.weight
    for stretch in reversed(stretches):
        if scored := [each for each in stretch.children if each.value is not None]:
            # Leaves with no weight in a mean are still fair samples of the fork that they are at.
            weights = [each.weight for each in scored]
            values = [each.value or 0.0 for each in scored]
            stretch.value = statistics.fmean(values, weights if all(weights) else None)
        stretch.weight += sum(each.weight for each in stretch.children)
    return root, ends


def _by_forks(group: Sequence[Episode], rewards: Rewards) -> Iterator[list[float | None]]:
    """Yield each episode's advantages: one for each step, and one for a last turn with no step."""
    for episode, end in zip(group, _tree_of(group, rewards)[1], strict=True):
        advantages: list[float | None] = [None] * (stop := len(episode.steps) + 1)
        for each in () if end.value is None else end.path():
            assert each.value is not None and each.parent and each.parent.value is not None
            advantage = _difference(each.value, each.parent.value)
            advantages[each.start : stop], stop = [advantage] * (stop - each.start), each.start
        yield advantages


def _by_states(
    group: Sequence[Episode], rewards: Rewards, volatile: Collection[str]
) -> Iterator[list[float | None]]:
    """Do as `_by_forks`, taking each state that several episodes reached for a fork.

    A step has its own episode's score, less the mean of those episodes. Scores are not pooled by
    action, so two states that only look equal add noise, and no bias.
    """
    states = [list(_states_of(each, volatile)) for each in group]
    reached: defaultdict[Hashable, list[float]] = defaultdict(list)
    for own, reward in zip(states, rewards, strict=True):
        for state in () if reward is None else set(own):
            reached[state].append(reward or 0.0)
    values = {key: statistics.fmean(each) for key, each in reached.items() if len(each) > 1}
    start = baseline(group, rewards) or 0.0
    for own, reward in zip(states, rewards, strict=True):
        value, advantages = start, list[float | None]()
        for state in own:
            value = values.get(state, value)
            advantages.append(None if reward is None else _difference(reward, value))
        yield advantages


def _states_of(episode: Episode, volatile: Collection[str]) -> Iterator[Hashable]:
    """Yield the state before each turn: the observation, and what had been paid by then."""
    paid = 0.0
    for reply in (episode.first, *episode.steps):
        seen = to_json_value(reply and reply.observation, attributes=True)
        if isinstance(seen, dict):
            seen = without(seen, [*volatile, "metadata"])
        if reply and isinstance(reply.reward, int | float):
            paid += reply.reward
        yield hash(json.dumps(seen, sort_keys=True)), round(paid, 9)


def _difference(value: float, mean: float) -> float:
    """Subtract, but give 0 for what is only rounding, which scaling would make large."""
    return 0.0 if math.isclose(value, mean, rel_tol=1e-12, abs_tol=1e-12) else value - mean
