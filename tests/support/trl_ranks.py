"""One rank of a two-rank run in which a group spans both. It writes down what it saw."""

import asyncio
import json
import sys
from pathlib import Path

from rollout import Tree, UsageError
from rollout.trainers.trl import Rollouts
from tests.support.cue import ADAPTER
from tests.support.side_calls import ask, user
from tests.support.trl_rigs import (
    chat_tokenizer,
    make_trainer,
    right_word,
    scripted,
    trained_tokens,
)

SETTINGS = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 4}

url, out = sys.argv[1], Path(sys.argv[2])
calls = []


def trainer_for(env, rewards, **settings):
    hooks = {"rollout_func": env, "reward_funcs": rewards, "tokenizer": chat_tokenizer()}
    return make_trainer(out, env.dataset([{}] * 4), settings=SETTINGS | settings, **hooks)


def generate(prompts, trainer):
    """The second rank crashes its envs at once, and so has no more turns to generate."""
    calls.append(len(prompts))
    crashes = trainer.accelerator.process_index == 1
    return scripted(lambda text: "crash" if crashes else right_word(text))(prompts, trainer)


def flat_bonus(completions, **kwargs):
    return [5.0] * len(completions)


with Rollouts(url, adapter=ADAPTER, instructions="", generate=generate, episode_tokens=500) as env:
    trainer = trainer_for(env, [env.reward, flat_bonus])
    trainer.train()

[batch] = trainer.batches
seen = {
    "calls": len(calls),
    "seeds": [row["episode"].task["seed"] for row in batch["rows"]],
    "advantages": batch["advantages"].tolist(),
    "reward": trainer.logged("reward"),
}


def quitting(prompts, trainer):
    quits = trainer.accelerator.process_index == 1
    return scripted(lambda text: "no action" if quits else '{"word": "sky"}')(prompts, trainer)


def costly(episode):
    return -len(episode.steps) * (3 + episode.sample) / 3


with Rollouts(url, generate=quitting, score=costly, episode_tokens=500) as env:
    trainer = trainer_for(env, env.reward, scale_rewards="none")
    trainer.train()

seen["with_costs"] = trainer.batches[0]["advantages"].tolist()


async def agent(context):
    """The first rank's make a side call, and the second rank's call no model."""
    if trainer.accelerator.process_index == 0:
        await asyncio.gather(*(ask(context, [user("red")], max_tokens=n) for n in (1, 2)))


with Rollouts(url, adapter=ADAPTER, harness=agent, generate=scripted(lambda _: "sky")) as env:
    trainer = trainer_for(env, env.reward)
    trainer.train()

seen["harness_tokens"] = trainer.batches[0]["num_items_in_batch"].item()

seen["refused"] = []
for option in ({"tree": Tree([1])}, {"credit": "states"}, {"group_score": list}):
    with Rollouts(url, adapter=ADAPTER, **option) as env:
        try:
            trainer_for(env, env.reward).train()
        except UsageError as error:
            seen["refused"].append(str(error).split(" needs whole groups on each rank")[0])


def place(episode):
    return 10 * episode.task_index * episode.sample + episode.sample


options = {"tree": Tree([2]), "score": place, "generate": scripted(right_word)}
with Rollouts("builtin:cue", instructions="", episode_tokens=500, **options) as env:
    trainer = trainer_for(env, env.reward, num_generations=2, scale_rewards="batch")
    trainer.train()

seen["tree"] = sorted({advantage for _, advantage in trained_tokens(trainer)})
seen["tree_tokens"] = len(trained_tokens(trainer)), trainer.losses[0]["num_items_in_batch"].item()
(out / f"rank{trainer.accelerator.process_index}.json").write_text(json.dumps(seen))
