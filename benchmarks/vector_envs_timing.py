"""Times a vector env. As a program it times EnvPool's CartPole, so it does not import rollout."""

import time

import numpy as np

ENVS, SECONDS = 64, 1.5


def random_actions(choices: int, steps: int) -> np.ndarray:
    return np.random.default_rng(0).integers(choices, size=(steps, ENVS))


def steps_a_second(envs, choices: int) -> float:
    actions = random_actions(choices, 1_000)
    envs.reset()
    for action in actions[:20]:
        envs.step(action)
    batches, began = 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < SECONDS:
        envs.step(actions[batches % len(actions)])
        batches += 1
    return batches * ENVS / spent


if __name__ == "__main__":
    import envpool

    print(steps_a_second(envpool.make_gymnasium("CartPole-v1", num_envs=ENVS), 2))
