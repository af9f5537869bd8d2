"""The history env for openenv-core 0.1, whose types are dataclasses and whose reset has no seed."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from openenv_core.env_server import Action, Environment, Observation, State, create_fastapi_app

from tests.support.history import advance, origin


@dataclass(kw_only=True)
class HistoryAction(Action):
    add: int = 0
    sleep: float = 0
    fail: str | None = None
    echo: Any = None


@dataclass(kw_only=True)
class HistoryObservation(Observation):
    chain: str
    total: int
    turn: int
    echo: Any = None


class HistoryEnv(Environment):
    def __init__(self):
        super().__init__()
        self.episode, self.chain, self.total, self.turn = None, "never reset", 0, 0

    def reset(self):
        self.episode = uuid.uuid4().hex
        self.chain, self.total, self.turn = origin(self.episode), 0, 0
        return self._observe(None, None)

    def step(self, action):
        time.sleep(action.sleep)
        self.chain = advance(self.chain, action.add)
        self.total += action.add
        if action.fail is not None:
            raise RuntimeError(action.fail)
        self.turn += 1
        return self._observe(action.echo, float(int(self.chain[0], 16)))

    def _observe(self, echo, reward):
        return HistoryObservation(
            chain=self.chain,
            total=self.total,
            turn=self.turn,
            echo=echo,
            reward=reward,
            done=self.turn >= 10,
        )

    @property
    def state(self):
        return State(episode_id=self.episode, step_count=self.turn)


def app():
    return create_fastapi_app(HistoryEnv(), HistoryAction, HistoryObservation)
