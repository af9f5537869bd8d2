"""verifiers plays the game of `evaluation`. The arguments are the URL, episodes and concurrency.

The env has the form of its own TextArena env. Its built-in harnesses start a Python process for
every turn, so this one calls the model in process, as `Harness.launch` allows. It writes its usual
traces. The dashboard, the logs and the upload are off, and the runtime is local.
"""

import asyncio
import json
import sys
from functools import cache
from statistics import fmean

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig
from verifiers.v1.dialects.chat import message_to_wire

from .evaluation_game import RULES, Game

__all__ = ["Chat", "GameEnv", "Games"]


@cache
def client() -> aiohttp.ClientSession:
    return aiohttp.ClientSession()


class Chat(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}, *map(message_to_wire, prompt)]
        async with client().post(
            f"{endpoint}/chat/completions",
            json={"model": ctx.model, "messages": messages},
            headers={"Authorization": f"Bearer {secret}"},
            raise_for_status=True,
        ) as response:
            await response.read()
        return vf.ProgramResult(0, "", "")


class Seed(vf.TaskData):
    seed: int


class GameTask(vf.Task[Seed, vf.State, vf.TaskConfig]):
    pass


class GamesConfig(vf.TasksetConfig):
    episodes: int = 1


class Games(vf.Taskset[GameTask, GamesConfig]):
    def load(self):
        for seed in range(self.config.episodes):
            yield GameTask(Seed(seed=seed, prompt=None, system_prompt=RULES), self.config.task)


class GameEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class GameEnv(vf.Env[GameEnvConfig]):
    async def run(self, task, agents):
        game, total, done = Game(), 0.0, False
        observation = game.reset(task.data.seed)
        async with agents.player.interaction(task) as interaction:
            while not done:
                segment = await interaction.turn(observation["text"])
                observation, reward, done = game.step(json.loads(segment.last_reply))
                total += reward
        interaction.trace.record_reward("total", total, 1.0)


async def main(url: str, episodes: int, at_once: int) -> None:
    # verifiers finds the taskset, the env and the harness by the name of their module.
    sys.modules["game"] = sys.modules[__name__]
    config = EvalConfig(
        env={"taskset": {"id": "game", "episodes": episodes}},
        model="stand-in",
        client={"type": "eval", "base_url": url, "api_key_var": "NO_KEY"},
        max_concurrent=at_once,
        rich=None,
        push=False,
    )
    async with client():
        played = await run_eval(config)
    print(json.dumps({"mean_reward": fmean(each.traces[0].reward for each in played)}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
