"""Real OpenEnv servers on which a number can mislead. An action says what its step is to do."""

import asyncio
import itertools
import os
import random
import time
import uuid
from collections import Counter
from pathlib import Path

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.types import ConcurrencyConfig
from pydantic import ConfigDict, field_validator

APP = "tests.support.score_envs:app"


class Order(Action):
    pay: float | None = None
    done: bool = False
    guess: int = 0
    sleep: float = 0
    fault: str = ""
    touch: str = ""

    @field_validator("guess")
    @classmethod
    def _not_negative(cls, guess):
        if guess < 0:
            raise ValueError("a guess is never negative")
        return guess


class Seen(Observation):
    model_config = ConfigDict(extra="allow")
    turn: int = 0


class Obedient(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    latest = turn = seed = 0
    closed = False

    def reset(self, seed=None, **given):
        self.turn = 0
        self.seed = seed
        return Seen(question=seed, given=given, closed=self.closed)

    def step(self, action, timeout_s=None, **kwargs):
        if action.touch:
            with Path(action.touch).open("a") as file:
                file.write("x")
        if action.fault == "exit":
            os._exit(1)
        if action.fault == "raise":
            raise RuntimeError("the env broke")
        time.sleep(action.sleep)
        self.turn += 1
        Obedient.latest = self.seed
        turn = "many" if action.fault == "observation" else self.turn
        return Seen(turn=turn, reward=action.pay, done=action.done, metadata={"marks": [3, 4]})

    @property
    def state(self):
        return State(total=self.turn * 10)

    def close(self):
        self.closed = True


class Blocking(Obedient):
    """Its steps run on the server's loop, so a fault of one stalls them all."""

    async def step_async(self, action, timeout_s=None, **kwargs):
        if not action.fault:
            await asyncio.sleep(action.sleep)
            action.sleep = 0
        return self.step(action)


class OneQuestion(Obedient):
    """It knows its task as `task_index`, and ignores the seed."""

    def reset(self, task_index=0, **ignored):
        super().reset(task_index)
        return Seen(question=f"What is 2 + {task_index}?")


class Keyless(Obedient):
    def reset(self, **given):
        return Seen(done=True, reward=0, error="set the API key")


class Secret(Obedient):
    """Every episode starts alike. The seed hides a number."""

    def reset(self, seed=None, **given):
        self.turn, self.secret = 0, self.draw(seed)
        return Seen()

    def draw(self, seed):
        return random.Random(seed).randrange(8)

    def step(self, action, timeout_s=None, **kwargs):
        self.turn += 1
        won = action.guess == self.secret
        hint = "higher" if action.guess < self.secret else "lower"
        return Seen(turn=self.turn, hint=hint, reward=float(won), done=won or self.turn == 3)


class Unseeded(Secret):
    draws = itertools.count()

    def draw(self, seed):
        return next(self.draws) % 8


class Fated(Obedient):
    """A task's tries are by turns won in 3 steps and lost in 30. Even seeds win their first.

    No reset is like another, so a cut episode cannot be replayed. Each `run` counts its own tries.
    """

    resets, tries = itertools.count(), Counter()

    def reset(self, seed=0, run="", **given):
        self.turn, self.seed, self.run = 0, seed, run
        return Seen(noise=next(self.resets))

    def step(self, action, timeout_s=None, **kwargs):
        if not self.turn:
            self.wins = (self.seed + self.tries[self.run, self.seed]) % 2 == 0
            self.tries[self.run, self.seed] += 1
        self.turn += 1
        done = self.turn == (3 if self.wins else 30)
        return Seen(turn=self.turn, reward=float(done and self.wins), done=done)


class Three(Obedient):
    """Three steps that pay 1."""

    def step(self, action, timeout_s=None, **kwargs):
        self.turn += 1
        return Seen(turn=self.turn, reward=float(self.turn <= 3), done=self.turn >= 3)


class Unwiped(Three):
    """Its count survives the reset, which does not show it."""

    def reset(self, seed=None, **given):
        return Seen(question=seed)


class Blackjack(Obedient):
    """Its `count` is that of the cards, which moves by any amount for the same action."""

    def reset(self, seed=None, **given):
        self.cards, self.count, self.turn = random.Random(seed), 0, 0
        return Seen(count=0, dealer=self.cards.randrange(1, 11))

    def step(self, action, timeout_s=None, **kwargs):
        self.count += self.cards.randrange(1, 11)
        done = self.count >= 17
        return Seen(count=self.count, reward=float(done and self.count <= 21), done=done)

    @property
    def state(self):
        Blackjack.latest += 1
        return State(total=getattr(self, "count", 0), asked=Blackjack.latest, at=int(time.time()))


LABELS = {
    "none": lambda: None,
    "uuid": lambda: str(uuid.uuid4()),
    "short": lambda: f"ALT-{os.urandom(4).hex()}",
    "number": lambda: int.from_bytes(os.urandom(3)),
    "clock": time.time,
    "seconds": lambda: int(time.time()),
}
PROBLEMS = {
    "four": lambda seed: f"Why is service {seed % 4} down?",
    "own": lambda seed: seed * 7 + 1,
    "any of four": lambda seed: f"Why is service {os.urandom(1)[0] % 4} down?",
    "any text": lambda seed: f"Factor {int.from_bytes(os.urandom(4))}.",
    "any number": lambda seed: int.from_bytes(os.urandom(3)),
}


class Alerts(Obedient):
    """The reset chooses how its problem is dealt, and which kind of label each alert gets."""

    def reset(self, seed=0, problem="four", label="none", level=None):
        self.turn = 0
        alert = {"alert_id": LABELS[label](), "text": PROBLEMS[problem](seed)}
        return Seen(level=level, alerts=[{"source": alert}])


class Counting(Obedient):
    """It shows how often it has been reset."""

    resets = -1

    def reset(self, **given):
        self.resets += 1
        return Seen(served=self.resets)


def served(env, slots=64, **limits):
    config = ConcurrencyConfig(max_concurrent_envs=slots, **limits)
    app = create_fastapi_app(env, Order, Seen, concurrency_config=config)
    app.get("/grade")(lambda: {"result": {"score": Obedient.latest}})
    return app


def app():
    root, only = FastAPI(), Three()
    envs = (Blocking, OneQuestion, Keyless, Secret, Unseeded, Fated, Three, Unwiped)
    for env in (*envs, Blackjack, Alerts, Counting):
        root.mount(f"/{env.__name__.lower()}", served(env))
    root.mount("/shared", served(lambda: only))
    root.mount("/slots2", served(Obedient, 2))
    root.mount("/", served(Obedient))
    return root


class Perishable(Three):
    """Once closed, it pays nothing and never ends."""

    def step(self, action, timeout_s=None, **kwargs):
        seen = super().step(action)
        time.sleep(action.sleep)
        if action.touch:
            with Path(action.touch).open("a") as file:
                file.write("x")
        return Seen(reward=0) if self.closed else seen


def impatient():
    return served(Obedient, session_timeout=1)


def reaping():
    return served(Perishable, session_timeout=3)
