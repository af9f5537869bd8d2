"""Tunes each method of the `trees` benchmark: `python -m benchmarks.tree_tuning [CASE [METHOD]]`.

It plays in a simulation with no sockets, which is much faster. `trees` checks that the
simulation spends exactly the tokens that `collect` does.
"""

import asyncio
import math
import random
import sys
from bisect import bisect
from dataclasses import replace
from functools import cache
from itertools import pairwise

from rollout import Episode, Group, Step
from rollout.episodes.credit import give_credit
from rollout_envs.builtin.doors import RIGHT_DOOR, ROOMS, signs_for
from rollout_transports.messages import StepResult

from . import tree_protocol as protocol
from .tree_learner import SIGNS, Setting, draws, spread_of, train


def doors(task):
    """Return the first state, and the rule that gives the next or else the reward.

    A state is the number of the model's window.
    """
    signs = signs_for(task)

    def move(state, door):
        room = state // 12
        if door != RIGHT_DOOR[signs[room]]:
            return None, 0.0
        return (None, 1.0) if room + 1 == ROOMS else (window(room + 1), 0.0)

    def window(room):
        return room * 12 + SIGNS.index(signs[room])

    return window(0), move


def catch(task):
    def move(state, action):
        row, paddle = state // 25 + 1, min(max(state % 5 + action - 1, 0), 4)
        if row == 9:
            return None, 1.0 if paddle == task % 5 else -1.0
        return row * 25 + task % 5 * 5 + paddle, 0.0

    return task % 5 * 5 + 2, move


class Simulation:
    def __init__(self, name):
        self.name, self.rules = name, {"doors": doors, "catch": catch}[name]
        self.held_out = [self.rules(task) for task in protocol.HELD_OUT]

    async def play(self, model, setting, seed, tasks):
        generated, tokens = 0, []
        for task in tasks:
            leaves = list(self.leaves(model, setting, seed, task))
            generated += sum(len(path) - (fork[1] if fork else 0) for path, _, fork, _ in leaves)
            if len({reward for _, reward, _, _ in leaves}) > 1:
                tokens += self.credit(leaves, setting)
        return generated, tokens

    def leaves(self, model, setting, seed, task):
        """Yield each leaf's path, reward, fork and weight, shared out as `leaves.py` does."""
        (start, move), edges, size = self.rules(task), model.edges, setting.group_size
        at, width = forks_of(setting, self.name), setting.width or 1
        branches, most = {}, width ** len(at)

        def add_roots(low, high, is_planned):
            for first in range(low, high, most):
                count = min(most, high - first)
                branches[first] = count, [], start, None, float(count * is_planned)

        add_roots(0, size, True)
        for sample, numbers in enumerate(draws(seed, task, size)):
            count, path, state, fork, weight = branches[sample]
            path, shared = list(path), len(path)
            while state is not None:
                if count > 1 and (step := len(path)) in at and step > shared:
                    ways, later = min(width, count), len(at) - 1 - at.index(step)
                    own = max(-(-count // ways), min(1 + later * (width - 1), count - ways + 1))
                    cuts = [own + (count - own) * each // (ways - 1) for each in range(ways)]
                    each = weight / count
                    for a, b in pairwise(cuts):
                        branches[sample + a] = b - a, path[:], state, (sample, step), each * (b - a)
                    count, weight = own, weight - each * (count - own)
                path.append((state, action := bisect(edges[state], numbers[len(path)])))
                state, reward = move(state, action)
            if count > 1:
                add_roots(sample + 1, sample + count, False)
            yield path, reward, fork, weight

    def credit(self, leaves, setting):
        group = Group({}, [])
        for sample, (path, reward, fork, weight) in enumerate(leaves):
            seen = [state for state, _ in path] + [None]
            steps = [Step(None, each, 0.0, False) for each in seen[1:]]
            episode = Episode({}, 0, sample, 1, StepResult(seen[0]), steps, "done", reward)
            episode.branched_from, episode.weight = fork, weight
            group.episodes.append(episode)
        if setting.method == "grpo":
            advantages = group.advantages(scale=setting.scale)
            for (path, *_), advantage in zip(leaves, advantages, strict=True):
                yield from ((*each, advantage) for each in path)
            return
        give_credit(group.episodes, "states" if setting.method == "states" else None)
        spread = spread_of(group, setting)
        for (path, *_), episode in zip(leaves, group.episodes, strict=True):
            for step in range(episode.trained_from, len(path)):
                yield *path[step], episode.steps[step].advantage / spread

    async def wins(self, model, seed, may_lose):
        for (state, move), numbers in zip(self.held_out, held_out_draws(seed), strict=True):
            for number in numbers:
                state, reward = move(state, bisect(model.edges[state], number))
                if state is None:
                    break
            if (may_lose := may_lose - (reward < 1)) < 0:
                return False
        return True


@cache
def forks_of(setting, name):
    return tree.at if (tree := setting.tree(name)) else ()


@cache
def held_out_draws(seed):
    return [draws(seed, task, 1)[0] for task in protocol.HELD_OUT]


async def tune(name, method):
    knobs = protocol.KNOBS | (protocol.TREE_KNOBS if method == "tree" else {})
    player, chance, tried = Simulation(name), random.Random(0), {}

    async def total(setting, seeds, limit):
        """Return the tokens over all the seeds, or infinity once they pass `limit`."""
        spent = 0
        for seed in seeds:
            spent += (await train(player, name, setting, seed, limit - spent)).tokens
            if spent >= limit:
                return math.inf
        return spent

    def moved(setting):
        key = chance.choice(list(knobs))
        at = knobs[key].index(getattr(setting, key))
        near = [each for i, each in enumerate(knobs[key]) if abs(i - at) == 1]
        return replace(setting, **{key: chance.choice(near)})

    repeats = 0
    while len(tried) < protocol.TRIES:
        if len(tried) < protocol.TRIES / 2:
            setting = Setting(method, **{key: chance.choice(each) for key, each in knobs.items()})
        else:
            # Once all that are near the best have been tried, it goes on to the next best.
            setting = moved(sorted(tried, key=tried.get)[repeats // 2000])
            setting = moved(setting) if chance.random() < 0.5 else setting
        repeats = repeats + 1 if setting in tried else 0
        if not repeats:
            limit = sorted([*tried.values(), *[math.inf] * protocol.FINALISTS])[
                protocol.FINALISTS - 1
            ]
            tried[setting] = await total(setting, protocol.TUNING_SEEDS, limit)
            print(name, setting, tried[setting], file=sys.stderr, flush=True)
    best, fewest = None, math.inf
    for setting in sorted(tried, key=tried.get)[: protocol.FINALISTS]:
        spent = tried[setting] + await total(setting, protocol.FINAL_SEEDS, fewest - tried[setting])
        if spent < fewest:
            best, fewest = setting, spent
    mean = fewest / (len(protocol.TUNING_SEEDS) + len(protocol.FINAL_SEEDS))
    print(f"{name}: {best}, with a mean of {mean:,.0f} tokens", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:2] or protocol.CASES:
        for method in sys.argv[2:3] or protocol.METHODS:
            asyncio.run(tune(name, method))
