"""Sync openenv envs as people write them, for the stock server and for the host."""

import time

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Add(Action):
    add: int = 0
    work: float = 0
    """Seconds of CPU to spend in Python."""


class Total(Observation):
    total: int


class OneSlot(Environment):
    total = 0

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.total = 0
        return Total(total=0)

    def step(self, action, timeout_s=None, **kwargs):
        if action.work:
            until = time.thread_time() + action.work
            while time.thread_time() < until:
                sum(range(500))
        self.total += action.add
        return Total(total=self.total, reward=1.0)

    @property
    def state(self):
        return State()


class Counter(OneSlot):
    SUPPORTS_CONCURRENT_SESSIONS = True


def make_app():
    return create_fastapi_app(Counter, Add, Total, max_concurrent_envs=1024)


def make_one_slot():
    return create_fastapi_app(OneSlot, Add, Total)


app, one_slot = make_app(), make_one_slot()
