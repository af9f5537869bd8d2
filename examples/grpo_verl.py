"""GRPO with verl against an env that is already being served. It needs a GPU, and vLLM.

ENV_URL=http://127.0.0.1:8000 python examples/grpo_verl.py trainer.n_gpus_per_node=8

Each argument overrides one of verl's settings.
"""

import os
import sys
from pathlib import Path

from verl.trainer.main_ppo import main

from rollout.trainers.verl import RolloutManager, Rollouts

OUT = Path("grpo-out").resolve()


class Manager(RolloutManager):
    env = Rollouts(os.environ["ENV_URL"], max_steps=8, out=OUT / "episodes")


def settings():
    """Write the datasets, and return verl's settings."""
    OUT.mkdir(exist_ok=True)
    for name, seeds in {"train": range(2000), "test": range(2000, 2064)}.items():
        Manager.env.dataset({"seed": seed} for seed in seeds).to_parquet(OUT / f"{name}.parquet")
    return [
        "+actor_rollout_ref.rollout.agent.agent_loop_manager_class=grpo_verl.Manager",
        "algorithm.adv_estimator=grpo",
        f"data.train_files='{OUT}/train.parquet'",
        f"data.val_files='{OUT}/test.parquet'",
        "data.train_batch_size=32",
        "data.max_prompt_length=1024",  # with the instructions and the first observation
        "data.max_response_length=4096",  # the rest of the episode, with the env's text
        "actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct",
        "actor_rollout_ref.actor.ppo_mini_batch_size=32",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.n=8",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2",
        "trainer.n_gpus_per_node=1",
        "trainer.total_epochs=1",
        "trainer.test_freq=20",
        "trainer.save_freq=50",
        "trainer.logger=[console]",
        f"trainer.default_local_dir='{OUT}/checkpoints'",
    ]


if __name__ == "__main__":
    # verl imports the manager by name, in another process.
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    sys.argv[1:1] = settings()
    main()
