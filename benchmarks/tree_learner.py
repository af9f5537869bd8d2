"""The model and the training loop that every method of the `trees` benchmark shares."""

import itertools
import math
import random
import statistics
from dataclasses import dataclass

import numpy as np

from rollout import Tree

from .tree_protocol import CASES, HELD_OUT, SCORE_EVERY

SIGNS, ACTIONS, HIDDEN = "ABCDEFGHIJKL", 3, 64
FIELDS = {
    "doors": {"room": range(10), "sign": SIGNS},
    "catch": {"row": range(9), "column": range(5), "paddle": range(5)},
}


@dataclass(frozen=True)
class Setting:
    method: str
    rate: float
    group_size: int
    groups: int
    scale: bool
    first: int | None = None
    every: int | None = None
    width: int | None = None

    def tree(self, name):
        if self.method == "tree":
            return Tree(range(self.first, CASES[name].steps, self.every), self.width)
        return Tree() if self.method == "default tree" else None


class Model:
    """A language model with one hidden layer, which reads the tokens of the last observation.

    An observation has one token for each field, and a turn is one token: the action.
    """

    def __init__(self, name, seed):
        ids = itertools.count(ACTIONS)
        self.ids = {key: {v: next(ids) for v in values} for key, values in FIELDS[name].items()}
        windows = list(itertools.product(*(each.values() for each in self.ids.values())))
        self.number = {window: number for number, window in enumerate(windows)}
        self.inputs = np.eye(next(ids))[windows].sum(1)
        embedding = np.random.default_rng(seed).normal(size=(self.inputs.shape[1], HIDDEN))
        self.weights = [embedding / math.sqrt(len(self.ids)), np.zeros((HIDDEN, ACTIONS))]
        self.moments = [[0, 0] for _ in self.weights]
        self.updates = 0
        self.forward()

    def forward(self):
        """Compute the reply to every window at once, since there are few."""
        self.hidden = np.tanh(self.inputs @ self.weights[0])
        logits = self.hidden @ self.weights[1]
        odds = np.exp(logits - logits.max(1, keepdims=True))
        self.chances = odds / odds.sum(1, keepdims=True)
        self.edges = self.chances.cumsum(1)[:, :-1].tolist()

    def encode(self, observation):
        return [ids[observation[key]] for key, ids in self.ids.items()]

    def window(self, tokens):
        return self.number[tuple(tokens[-len(self.ids) :])]

    def learn(self, tokens, rate):
        """Take a step of Adam on the mean of advantage times logprob.

        Each of `tokens` is its window, its id and its advantage. They are all on-policy, so GRPO's
        ratio is 1 and nothing is clipped.
        """
        windows, ids, advantages = zip(*tokens, strict=True)
        np.add.at(pull := np.zeros_like(self.chances), (windows, ids), advantages)
        pull = (pull - pull.sum(1, keepdims=True) * self.chances) / len(tokens)
        back = pull @ self.weights[1].T * (1 - self.hidden**2)
        self.updates += 1
        gradients = self.inputs.T @ back, self.hidden.T @ pull
        for weights, moments, gradient in zip(self.weights, self.moments, gradients, strict=True):
            moments[:] = 0.9 * moments[0] + 0.1 * gradient, 0.999 * moments[1] + 0.001 * gradient**2
            mean, square = (
                m / (1 - b**self.updates) for m, b in zip(moments, (0.9, 0.999), strict=True)
            )
            weights += rate * mean / (np.sqrt(square) + 1e-8)
        self.forward()


def draws(seed, task, episodes):
    """Return the random number for each episode and step, so that timing changes no result."""
    return np.random.default_rng([seed, task]).random((episodes, 10)).tolist()


def spread_of(group, setting):
    """Return what a step's advantage is divided by, as `Group.advantages` does for an episode's."""
    return statistics.stdev(group.rewards) + 1e-4 if setting.scale else 1


@dataclass(frozen=True)
class Result:
    tokens: int
    is_reached: bool
    until_first_update: int | None


async def train(player, name, setting, seed, cap=math.inf):
    """Train until the held-out score is reached, or the tokens pass the cap.

    `player.play` returns the number of tokens that it generated, and those to train on.
    `player.wins` returns whether at most so many of the tasks are lost.
    """
    case, model = CASES[name], Model(name, seed)
    cap, may_lose = min(cap, case.token_cap), round((1 - case.target) * len(HELD_OUT))
    tasks = random.Random(seed)
    spent, scored_at, first = 0, 0, None
    while True:
        batch = [tasks.randrange(HELD_OUT.start) for _ in range(setting.groups)]
        generated, tokens = await player.play(model, setting, seed, batch)
        if (spent := spent + generated) > cap:
            return Result(cap, False, first)
        if tokens:
            model.learn(tokens, setting.rate)
            first = first or spent
            if spent >= scored_at * SCORE_EVERY:
                scored_at = spent
                if await player.wins(model, seed, may_lose):
                    return Result(spent, True, first)
