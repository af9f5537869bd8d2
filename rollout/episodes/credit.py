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
from .episode import Episode, Name, Step, add_counts, shared_steps
from .game import known_pay
from .rules import ended_it, is_left_out, training_reward, training_rewards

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
    Under `Players`, each step is credited from the scores of the player who made it.
    """
    if players := next((list(each.seats) for each in group if each.game), []):
        for player in players:
            _credit_player(group, player, by, volatile)
        rewards = [None if is_left_out(each) else 0.0 for each in group]
    else:
        rewards = training_rewards(group) if rewards is None else rewards
        for episode, found in zip(group, _advantages(group, rewards, by, volatile), strict=True):
            *own, episode.last_advantage = found
            for step, advantage in zip(episode.steps, own, strict=True):
                step.advantage = advantage
    leaves = list(zip(group, _tree_of(group, rewards)[1], strict=True))
    # A leaf that was lost with its worker does not say where it forked from, so its steps may be
    # trained in another leaf already.
    taken = {each for episode, end in leaves if episode.first is None for each in end.path()}
    for episode, end in leaves:
        fresh = [each for each in end.path() if each not in taken]
        episode.trained_from = fresh[-1].start if fresh else 0
        taken.update(() if end.value is None else fresh)


def _credit_player(
    group: Sequence[Episode], player: Name, by: Literal["states"] | None, volatile: Collection[str]
) -> None:
    rewards = training_rewards(group, player)
    found = _advantages(group, rewards, by, volatile)
    for episode, reward, (*own, last) in zip(group, rewards, found, strict=True):
        if reward is not None and reward != training_reward(episode, player):
            episode.rewards_in_group[player] = reward
        for step, advantage in zip(episode.steps, own, strict=True):
            if step.player == player:
                step.advantage = advantage
        is_first = episode.game and episode.game.trained[0] == player
        if ended_it(episode, player) if episode.last_decision else is_first:
            episode.last_advantage = last


def _advantages(
    group: Sequence[Episode],
    rewards: Rewards,
    by: Literal["states"] | None,
    volatile: Collection[str],
) -> Iterator[list[float | None]]:
    return _by_states(group, rewards, volatile) if by else _by_forks(group, rewards)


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
            # At the root they are not: they are played only after another has ended early.
            is_weighted = (any if stretch is root else all)(weights)
            stretch.value = statistics.fmean(values, weights if is_weighted else None)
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
    paid = dict.fromkeys(episode.seats if episode.game else [""], 0.0)
    for reply in (episode.first, *episode.steps):
        seen = to_json_value(reply and reply.observation, attributes=True)
        if isinstance(seen, dict):
            seen = without(seen, [*volatile, "metadata"])
        if episode.game and isinstance(reply, Step):
            add_counts(paid, known_pay(episode, reply))
        elif reply and not episode.game and isinstance(reply.reward, int | float):
            paid[""] += reply.reward
        yield hash(json.dumps(seen, sort_keys=True)), *(round(each, 9) for each in paid.values())


def _difference(value: float, mean: float) -> float:
    """Subtract, but give 0 for what is only rounding, which scaling would make large."""
    return 0.0 if math.isclose(value, mean, rel_tol=1e-12, abs_tol=1e-12) else value - mean
