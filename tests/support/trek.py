"""Envs for `rollout branch`. `Trek` has true chances, and a policy that errs at random."""

import math
import random

SLIP = 0.3
"""How often `hiker` rests, which is its mistake."""


class Trek:
    """Pays 1 for climbing on two thirds of its moves, unless a shortcut has cut the hidden rope."""

    def reset(self, seed=0, moves=12):
        self.left, self.needed, self.height, self.rope = moves, 2 * moves // 3, 0, True
        return {"height": 0, "left": moves}

    def step(self, action: dict):
        move = action["move"]
        self.height += move != "rest"
        self.rope &= move != "shortcut"
        self.left -= 1
        won = not self.left and self.rope and self.height >= self.needed
        return {"height": self.height, "left": self.left}, float(won), not self.left


def true_chance(episode, step):
    """The chance that `hiker` succeeds after so many of the episode's steps."""
    moves = [each.action["move"] for each in episode.steps[:step]]
    total = episode.first.observation["left"]
    left, needed = total - step, 2 * total // 3 - moves.count("climb")
    ways = (math.comb(left, n) * (1 - SLIP) ** n * SLIP ** (left - n) for n in range(left + 1))
    return ("shortcut" not in moves) * sum(list(ways)[max(needed, 0) :])


async def hiker(episode):
    draw = random.Random(f"{episode.task_index} {episode.sample} {len(episode.steps)}").random()
    return {"move": "rest" if draw < SLIP else "climb"}


def planted_step(episode):
    """The step, counted from 1, at which `reckless` takes the shortcut."""
    return 1 + episode.task_index * 5 % episode.first.observation["left"]


async def reckless(episode):
    if len(episode.steps) + 1 == planted_step(episode):
        return {"move": "shortcut"}
    return await hiker(episode)


class Coin:
    """Its secret shows only in the last reply, and no seed decides it."""

    def reset(self, seed=0):
        self.secret, self.left = random.SystemRandom().random(), 2
        return {}

    def step(self, action: dict):
        self.left -= 1
        return {}, self.secret * (not self.left), not self.left


class Toll:
    """Each of its two steps costs 1."""

    def reset(self, seed=0):
        self.left = 2
        return {}

    def step(self, action: dict):
        self.left -= 1
        return {}, -1.0, not self.left


class Nim:
    """Two players take one or two of seven sticks in turn. Whoever takes the last one wins."""

    def reset(self, seed=0):
        self.sticks, self.to_move = 7, 0
        return {"sticks": 7, "to_move": 0}

    def step(self, action: dict):
        self.sticks, self.to_move = max(self.sticks - action["take"], 0), 1 - self.to_move
        return (
            {"sticks": self.sticks, "to_move": self.to_move},
            float(not self.sticks),
            not self.sticks,
        )


async def perfect(episode):
    return {"take": episode.observation["sticks"] % 3 or 1}


async def timid(episode):
    return {"take": 1}
