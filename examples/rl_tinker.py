"""RL on Tinker's service against an env that is already being served. It needs TINKER_API_KEY.

python examples/rl_tinker.py http://127.0.0.1:8000
"""

import argparse
import asyncio

from tinker_cookbook.rl import train
from tinker_cookbook.rl.rollout_strategy import MinViableGroup

from rollout.trainers.tinker import Rollouts

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("endpoints", nargs="+", help="URLs or Spaces that serve the same env")
parser.add_argument("--adapter")
parser.add_argument("--model", default="Qwen/Qwen3-8B")
parser.add_argument("--tasks", type=int, default=2000, help="seeds 0 to this")
parser.add_argument("--batch", type=int, default=32, help="tasks per update")
parser.add_argument("--max-steps", type=int, default=8, help="turns per episode")
parser.add_argument("--out", default="tinker-out")
args = parser.parse_args()

with Rollouts(
    args.endpoints,
    tokenizer=args.model,
    chat_template_kwargs={"enable_thinking": False},
    adapter=args.adapter,
    max_steps=args.max_steps,
    out=f"{args.out}/episodes",
) as env:
    dataset = env.dataset(
        episodes=args.tasks,
        test_tasks=[{"seed": args.tasks + seed} for seed in range(args.batch)],
        batch_size=args.batch,
        group_size=8,
    )
    config = train.Config(
        model_name=args.model,
        recipe_name="rollout",
        dataset_builder=dataset,
        rollout_error_tolerance=MinViableGroup(),  # needed before cookbook 0.8
        learning_rate=2e-5,
        max_tokens=256,  # of one turn
        log_path=args.out,
    )
    asyncio.run(train.main(config))
