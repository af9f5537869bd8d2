"""Inspect plays the game of `evaluation`. The arguments are the URL, episodes and concurrency.

It writes its usual log. The display, the live log and the control server are off, to save CPU.
"""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver

from .evaluation_game import RULES, Game


@solver
def play():
    async def solve(state, generate):
        game, total, done = Game(), 0.0, False
        observation = game.reset(state.metadata["seed"])
        while not done:
            state.messages.append(ChatMessageUser(content=observation["text"]))
            state = await generate(state)
            observation, reward, done = game.step(json.loads(state.output.completion))
            total += reward
        state.store.set("total", total)
        return state

    return solve


@scorer(metrics=[mean()])
def total_reward():
    async def score(state, target):
        return Score(value=state.store.get("total"))

    return score


if __name__ == "__main__":
    url, episodes, at_once = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    samples = [
        Sample([ChatMessageSystem(content=RULES)], metadata={"seed": seed})
        for seed in range(episodes)
    ]
    [log] = eval(
        Task(samples, solver=play(), scorer=total_reward()),
        model="openai-api/local/stand-in",
        model_base_url=url,
        model_args={"api_key": "none", "stream": False},
        max_connections=at_once,
        max_samples=at_once,
        display="none",
        score_display=False,
        log_realtime=False,
        log_header_only=True,
        ctl_server=False,
    )
    assert log.status == "success", log.error
    print(json.dumps({"mean_reward": log.results.scores[0].metrics["mean"].value}))
