"""The rest of what Gymnasium, stable-baselines3 and MaskablePPO expect of a vector env."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import is_masking_supported

from rollout import Adapter, UsageError
from rollout.trainers.gym import PoolVectorEnv
from rollout.trainers.sb3 import PoolVecEnv

CORRIDOR = "local:tests.support.corridor:Corridor"
torch.set_num_threads(1)


class Bare(Adapter):
    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(4)

    def to_array(self, observation):
        return observation["at"]

    def from_array(self, action):
        return {"action": int(action)}


class Walking(Bare):
    def action_mask(self, observation):
        return [move in observation["legal"] for move in range(4)]

    def was_truncated(self, result):
        return result.metadata["late"]


def of_each(info, key):
    return [each.get(key) for each in info["metadata"]]


def test_seeds_as_a_list_and_a_reset_of_some():
    with PoolVectorEnv(CORRIDOR, num_envs=3, adapter=Bare) as envs:
        some = {"reset_mask": np.array([False, True, False])}
        with pytest.raises(UsageError, match="every env first"):
            envs.reset(options=some)
        assert of_each(envs.reset(seed=[7, 1, np.int64(4)])[1], "seed") == [7, 1, 4]
        envs.step([1, 1, 1])
        seen, info = envs.reset(seed=10, options=some | {"length": 5})
        assert (seen.tolist(), of_each(info, "seed")) == ([1, 0, 1], [None, 11, None])
        assert of_each(info, "length") == [None, 5, None]
        for bad in {"seed": [1]}, {"options": {"reset_mask": np.array([1, 0, 0])}}:
            with pytest.raises(UsageError):
                envs.reset(**bad)


def test_metadata_is_in_info_and_an_adapter_may_call_an_ending_truncated():
    with PoolVectorEnv(CORRIDOR, num_envs=2, adapter=Walking, task={"limit": 3}) as envs:
        envs.reset()
        for _ in range(3):
            _, _, terminated, truncated, info = envs.step([0, 1])
    assert (terminated.tolist(), truncated.tolist()) == ([False, True], [True, False])
    assert (of_each(info, "note"), list(info["outcome"])) == (["stayed", 1], ["truncated", "done"])


def test_set_attr_changes_the_task_of_later_episodes():
    with PoolVecEnv(CORRIDOR, num_envs=2, adapter=Bare, task={"length": 1}) as envs:
        envs.seed(np.int64(3))
        envs.reset()
        envs.set_attr("task", {"length": 2}, indices=1)
        assert envs.get_attr("task") == [{"length": 1}, {"length": 2}]
        steps = [envs.step(np.array([1, 1])) for _ in range(2)]
        assert [dones.tolist() for _, _, dones, _ in steps] == [[True, True], [True, False]]
        assert steps[0][3][0]["metadata"] == {"late": False, "note": 1}
        assert not is_masking_supported(envs)
        with pytest.raises(UsageError, match="remote"):
            envs.set_attr("gravity", 9.8)


def test_maskable_ppo_learns_and_makes_no_illegal_move():
    outcomes = []

    def note(names, _):
        outcomes.extend(each["outcome"] for each in names["infos"] if "outcome" in each)
        return True

    with PoolVecEnv(CORRIDOR, num_envs=8, adapter=Walking) as envs:
        model = MaskablePPO(
            "MlpPolicy", envs, n_steps=32, batch_size=128, learning_rate=1e-3, seed=0
        )
        model.learn(3000, note)
    assert set(outcomes) == {"done", "truncated"}
    assert outcomes[:50].count("done") < 30 and outcomes[-50:].count("done") > 45
