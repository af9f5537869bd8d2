"""GRPO on a real model against an env that is already being served. It needs a GPU.

python examples/grpo_hosted.py owner/space --adapter kernel --vllm
accelerate launch examples/grpo_hosted.py http://env-1:8000 http://env-2:8000
"""

import argparse

from trl import GRPOConfig, GRPOTrainer

from rollout.trainers.trl import Rollouts

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("endpoints", nargs="+", help="URLs or Spaces that serve the same env")
parser.add_argument("--adapter")
parser.add_argument("--model", default="Qwen/Qwen2.5-1.5B-Instruct")
parser.add_argument("--tasks", type=int, default=2000, help="seeds 0 to this")
parser.add_argument("--batch", type=int, default=64, help="episodes per process and update")
parser.add_argument("--max-steps", type=int, default=8, help="turns per episode")
parser.add_argument("--turn-tokens", type=int, default=256)
parser.add_argument("--vllm", action="store_true", help="generate with vLLM on the same GPUs")
parser.add_argument("--cpu", action="store_true", help="for a dry run with a small model")
parser.add_argument("--out", default="grpo-out")
args = parser.parse_args()

config = GRPOConfig(
    args.out,
    learning_rate=1e-6,
    num_train_epochs=1,
    num_generations=8,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=args.batch // 2,
    max_completion_length=4096,  # the whole episode, with the env's text
    use_vllm=args.vllm,
    vllm_mode="colocate",
    use_cpu=args.cpu,
    bf16=not args.cpu,
    logging_steps=1,
    save_steps=50,
)

with Rollouts(
    args.endpoints, adapter=args.adapter, max_steps=args.max_steps, max_tokens=args.turn_tokens
) as env:
    trainer = GRPOTrainer(
        model=args.model,
        args=config,
        train_dataset=env.dataset(episodes=args.tasks),
        rollout_func=env,
        reward_funcs=env.reward,
    )
    trainer.train()
    trainer.save_model()
