"""Train a tiny model through an agent on the openai SDK: python examples/grpo_harness.py [SEED]"""

import sys
import tempfile

from grpo_tiny import SETTINGS, tiny_model, tiny_tokenizer
from openai import OpenAI
from trl import GRPOConfig, GRPOTrainer

from rollout.trainers.trl import Rollouts

shared = OpenAI(api_key="unused")  # a new client takes tens of milliseconds, and a copy does not


def agent(context):
    client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
    messages = []
    while not context.done:
        messages.append({"role": "user", "content": context.observation["cue"]})
        reply = client.chat.completions.create(model=context.model, messages=messages, max_tokens=1)
        word = reply.choices[0].message.content or ""
        messages.append({"role": "assistant", "content": word})
        context.step({"word": word.strip()})


def main(seed=0):
    tokenizer = tiny_tokenizer()
    held_out = {"per_device_eval_batch_size": 32, "num_generations_eval": 1}
    with Rollouts("builtin:cue", harness=agent) as env, tempfile.TemporaryDirectory() as out:
        trainer = GRPOTrainer(
            model=tiny_model(tokenizer, seed),
            processing_class=tokenizer,
            args=GRPOConfig(out, seed=seed, **SETTINGS | held_out),
            train_dataset=env.dataset(first_seed=128, episodes=1000),
            eval_dataset=env.dataset(episodes=128),
            rollout_func=env,
            reward_funcs=env.reward,
        )
        before = trainer.evaluate()["eval_reward"]
        trainer.train()
        after = trainer.evaluate()["eval_reward"]
    print(f"held-out mean reward: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
