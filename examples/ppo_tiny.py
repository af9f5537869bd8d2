"""PPO on a CPU, with nothing to download: python examples/ppo_tiny.py"""

from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from rollout.trainers.sb3 import PoolVecEnv

with PoolVecEnv("builtin:cue", num_envs=8) as envs:
    model = PPO("MlpPolicy", envs, n_steps=48, batch_size=128, learning_rate=1e-3, seed=0)
    before, _ = evaluate_policy(model, envs, n_eval_episodes=200, deterministic=False)
    model.learn(total_timesteps=6000)
    after, _ = evaluate_policy(model, envs, n_eval_episodes=200, deterministic=False)

print(f"mean reward: {before:.2f} before, {after:.2f} after")
