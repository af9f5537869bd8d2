"""Sync openenv envs as people write them. A step hashes its history, and replies with text."""

import hashlib
import random
import time

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

_letters = random.Random(0)
_WORDS = ["".join(_letters.choices("etaoinshrdlu", k=2 + n % 8)) for n in range(2_000)]
TEXT = " ".join(_letters.choices(_WORDS, k=20_000))


class Add(Action):
    add: int = 0
    size: int = 200
    """The characters of text to reply with."""
    work: float = 0
    """Seconds of CPU to spend in Python."""


class Page(Observation):
    text: str
    digest: str


class OneSlot(Environment):
    digest = ""

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.digest = ""
        return Page(text="", digest="")

    def step(self, action, timeout_s=None, **kwargs):
        if action.work:
            until = time.thread_time() + action.work
            while time.thread_time() < until:
                sum(range(500))
        self.digest = hashlib.sha256(f"{self.digest}{action.add}".encode()).hexdigest()
        start = int(self.digest[:3], 16)
        return Page(text=TEXT[start : start + action.size], digest=self.digest, reward=1.0)

    @property
    def state(self):
        return State()


class Concurrent(OneSlot):
    SUPPORTS_CONCURRENT_SESSIONS = True


def make_app():
    return create_fastapi_app(Concurrent, Add, Page, max_concurrent_envs=2048)


def make_one_slot():
    return create_fastapi_app(OneSlot, Add, Page)


app, one_slot = make_app(), make_one_slot()
