"""One GRPO optimizer step over 8 envs that take 0.5 s for the reset and for each of 3 turns.

The trainer, the model's update and the openenv server are real. The model's text is scripted, so
that every way plays the same episodes.
"""

import asyncio
import os
import sys
import tempfile
from contextlib import ExitStack
from statistics import median
from time import perf_counter

from openenv.core.generic_client import GenericEnvClient
from transformers import TrainerCallback

from rollout.trainers.trl import Rollouts, ToolEnvs
from tests.support import trl_rigs
from tests.support.cue import ADAPTER, APP
from tests.support.history import seeds
from tests.support.processes import Server

from .table import at_most, show

FLOOR = 2.0
SETTINGS = {"per_device_train_batch_size": 8, "max_completion_length": 600}


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, *args, **kwargs):
        self.started = perf_counter()

    def on_step_end(self, *args, **kwargs):
        self.steps.append(perf_counter() - self.started)


def stock_factories(url, stack):
    """What one writes with openenv's own client."""

    class SyncTools:
        def __init__(self):
            self._client = stack.enter_context(GenericEnvClient(base_url=url).sync())

        def reset(self, **row):
            self._reward = 0.0
            return self._client.reset(seed=0).observation["cue"]

        def get_reward(self):
            return self._reward

        def act(self, word: str) -> str:
            """Answer the colour.

            Args:
                word: The answer.
            """
            result = self._client.step({"word": word})
            self._reward += result.reward
            return result.observation["cue"]

    class AsyncTools(SyncTools):
        async def act(self, word: str) -> str:
            return await asyncio.to_thread(super().act, word)

    AsyncTools.act.__doc__ = SyncTools.act.__doc__
    return SyncTools, AsyncTools


def seconds_per_step(script, repeats, **hooks):
    with tempfile.TemporaryDirectory() as out:
        trainer = trl_rigs.make_trainer(
            out,
            Rollouts.dataset(seeds(8)),
            tokenizer=trl_rigs.chat_tokenizer(),
            script=script,
            settings={**SETTINGS, "max_steps": repeats + 1},
            **hooks,
        )
        trainer.add_callback(stopwatch := Stopwatch())
        trainer.train()
    assert min(trainer.logged("reward")) > 0.99, "the episodes were not played to the end"
    return median(stopwatch.steps[1:])  # the first also connects and warms torch up


def main():
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    repeats = 1 if "--quick" in sys.argv else 2
    with Server(APP) as server, ExitStack() as stack:
        url = f"{server.url}/slow"
        env = stack.enter_context(Rollouts(url, adapter=ADAPTER))
        fast = seconds_per_step(
            trl_rigs.right_word, repeats, rollout_func=env, reward_funcs=env.reward
        )
        rows = [["`Rollouts`", f"{fast:.2f}", f"{fast / FLOOR:.2f}x", at_most(fast / FLOOR, 1.25)]]
        with tempfile.TemporaryDirectory() as out, Rollouts(url, adapter=ADAPTER, out=out) as env:
            took = seconds_per_step(
                trl_rigs.right_word, repeats, rollout_func=env, reward_funcs=env.reward
            )
        added = f"{at_most(took / fast, 1.05)} of the line above"
        rows.append(["`Rollouts` with `out=`", f"{took:.2f}", f"{took / FLOOR:.2f}x", added])
        sync_tools, async_tools = stock_factories(url, stack)
        factories = {
            "`ToolEnvs`": stack.enter_context(ToolEnvs(url, adapter=ADAPTER)),
            "stock `environment_factory`, async tools": async_tools,
            "stock `environment_factory`, sync tools": sync_tools,
        }
        for name, factory in factories.items():
            took = seconds_per_step(
                trl_rigs.three_right_calls, repeats, environment_factory=factory
            )
            rows.append([name, f"{took:.2f}", f"{took / FLOOR:.2f}x", ""])
    show("One optimizer step", ["hook", "seconds", f"over the {FLOOR} s floor", "target"], rows)


if __name__ == "__main__":
    main()
