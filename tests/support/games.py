"""A game for two, which pays in each of the ways that real envs do, and policies for it."""

import random
from typing import Literal

from pydantic import BaseModel

from rollout import Decision, Players

TURN = "observation.turn"


class Take(BaseModel):
    take: Literal[1, 2, 99]


class Nim:
    """Take one or two stones in turn; the last stone wins. Each seat is shown its own secret."""

    def reset(self, seed=0, stones=5, pays="dict", seats=("x", "o")):
        self.stones, self.pays, self.seats, self.mover = stones, pays, seats, 0
        return self._seen()

    def step(self, action: Take):
        if action.take == 99:
            raise RuntimeError("the board is broken")
        self.stones = max(self.stones - action.take, 0)
        mover, self.mover = self.mover, 1 - self.mover
        won = int(not self.stones)
        paid = [won if at == mover else -won for at in range(2)]
        reward = {
            "dict": dict(zip(self.seats, paid, strict=True)),
            "list": paid,
            "winner": {self.seats[mover]: 1} if won else None,
            "mover": won,
            "first": paid[0],
            "next": paid[self.mover],
            "stranger": {self.seats[0]: 1, "z": 2},
        }[self.pays]
        return self._seen(), reward, not self.stones

    def _seen(self):
        seat = self.seats[self.mover]
        return {"turn": seat, "stones": self.stones, "secret": f"for {seat} alone"}


def with_tokens(view, take):
    """A decision whose prompt holds all that the view has, as a model's would."""
    replies = [view.first, *view.steps]
    prompt = [view.first.observation["stones"]]
    for step in replies[1:]:
        prompt += [100 + step.action["take"], step.observation["stones"]]
    return Decision({"take": take}, prompt_ids=prompt, completion_ids=[100 + take])


def one(view):
    return with_tokens(view, 1)


async def any_number(view):
    draw = random.Random(f"{view.task_index} {view.sample} {view.player} {len(view.steps)}")
    return with_tokens(view, draw.choice([1, 2]))


async def perfect(view):
    return with_tokens(view, view.observation["stones"] % 3 or 1)


MATCH = Players({"good": perfect, "poor": one}, turn=TURN, seats=["x", "o"], train="good")
