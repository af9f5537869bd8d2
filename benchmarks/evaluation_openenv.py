"""The game of `evaluation` as an openenv `Environment`, whose import makes each fork dearer."""

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

from .evaluation_game import Game


class Move(Action):
    move: int


class Scene(Observation):
    text: str


class Env(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.game = Game()
        return Scene(**self.game.reset(seed or 0))

    def step(self, action, timeout_s=None, **kwargs):
        observation, reward, done = self.game.step({"move": action.move})
        return Scene(**observation, reward=reward, done=done)

    @property
    def state(self):
        return State()


app = create_fastapi_app(Env, Move, Scene, max_concurrent_envs=1024)
