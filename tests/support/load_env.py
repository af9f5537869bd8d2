"""A real OpenEnv server whose observations name the worker, to be run with several."""

import os

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class WaitAction(Action):
    wait_seconds: float = 0


class Whereabouts(Observation):
    pid: int = os.getpid()
    host_url: str = "one-host"


class WorkerEnv(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Whereabouts()

    def step(self, action, timeout_s=None, **kwargs):
        return Whereabouts()

    @property
    def state(self):
        return State()


def app(slots=512):
    served = create_fastapi_app(WorkerEnv, WaitAction, Whereabouts, max_concurrent_envs=slots)
    served.get("/pid")(lambda: os.getpid())
    return served


def eight_slots():
    return app(8)
