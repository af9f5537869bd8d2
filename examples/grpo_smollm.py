"""Teach SmolLM2-135M the colour game with TRL, on a CPU: python examples/grpo_smollm.py"""

import argparse

from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from rollout.trainers.trl import Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--held-out", type=int, default=48, help="tasks")
parser.add_argument("--out", default="runs/smollm")
args = parser.parse_args()

# So small a model says no valid word by itself, so its one token a turn is held to the four.
words = AutoTokenizer.from_pretrained(MODEL)([" cherry", " grass", " lemon", " sky"]).input_ids
config = GRPOConfig(
    args.out,
    max_steps=args.steps,
    seed=args.seed,
    learning_rate=3e-5,
    temperature=2.0,  # so that it tries every word
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    num_generations=8,
    num_generations_eval=1,
    max_completion_length=48,  # the whole episode
    generation_kwargs={"sequence_bias": [[each, 60.0] for each in words]},
    model_init_kwargs={"dtype": "float32"},
    activation_checkpointing=False,
    use_cpu=True,
    bf16=False,
    save_strategy="no",
    report_to="none",
    logging_steps=1,
)

with Rollouts("builtin:cue", max_tokens=1, out=args.out) as env:
    trainer = GRPOTrainer(
        MODEL,
        env.reward,
        config,
        train_dataset=env.dataset(first_seed=args.held_out, episodes=1000 - args.held_out),
        eval_dataset=env.dataset(episodes=args.held_out),
        rollout_func=env,
    )
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
print(f"held-out mean reward: {before:.2f} before, {after:.2f} after")
