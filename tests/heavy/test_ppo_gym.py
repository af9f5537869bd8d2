"""A hosted Gymnasium env gives a learner what it gives in process."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from rollout import Adapter, UsageError
from rollout.trainers.gym import PoolVectorEnv
from rollout.trainers.sb3 import PoolVecEnv
from tests.support.gym_envs import short_cart_pole

HOSTED = "local:tests.support.gym_envs:short_cart_pole"
ENVS = 8
ACTIONS = [[1] * (ENVS - 1) + [step % 2] for step in range(9)]


class CartPole(Adapter):
    """It reuses its buffers, as code written for speed does."""

    observation_space = short_cart_pole().observation_space
    action_space = short_cart_pole().action_space

    def __init__(self):
        super().__init__()
        self.seen, self.mask, self.action = np.zeros(4, np.float32), np.zeros(2, bool), {}

    def to_array(self, observation):
        self.seen[:] = observation["observation"]
        return self.seen

    def from_array(self, action):
        self.action["action"] = int(action)
        return self.action

    def action_mask(self, observation):
        self.mask[:] = True, observation["observation"][0] > 0
        return self.mask


def test_gymnasium_gets_the_same_arrays_and_flags():
    direct, endings = SyncVectorEnv([short_cart_pole] * ENVS), set()
    with PoolVectorEnv(HOSTED, num_envs=ENVS, adapter=CartPole) as envs:
        first = envs.reset(seed=0)[0]
        assert envs.action_masks()[:, 1].tolist() == (first[:, 0] > 0).tolist()
        ours = [envs.step(each) for each in ACTIONS]
    assert np.array_equal(first, direct.reset(seed=0)[0])
    playing = np.ones(ENVS, bool)  # later episodes have seeds of their own
    for (seen, rewards, terminated, truncated, _), actions in zip(ours, ACTIONS, strict=True):
        theirs = direct.step(actions)
        expected = theirs[0], theirs[1], theirs[2], theirs[3] & ~theirs[2]
        for got, right in zip((seen, rewards, terminated, truncated), expected, strict=True):
            assert np.array_equal(got[playing], right[playing])
        endings |= set(zip(theirs[2][playing], theirs[3][playing], strict=True))
        playing &= ~(terminated | truncated)
    assert endings >= {(False, True), (True, True)}


def test_stable_baselines_is_told_where_to_bootstrap():
    def endings(envs):
        envs.seed(0)
        envs.reset()
        found = {}
        for actions in ACTIONS:
            _, _, dones, infos = envs.step(np.array(actions))
            for index in np.flatnonzero(dones):
                info = infos[index]
                found[index] = info["TimeLimit.truncated"], info["terminal_observation"].tolist()
        return found

    with PoolVecEnv(HOSTED, num_envs=ENVS, adapter=CartPole) as envs:
        ours = endings(envs)
    assert ours == endings(DummyVecEnv([short_cart_pole] * ENVS))
    assert {truncated for truncated, _ in ours.values()} == {True, False}


def test_an_env_that_counts_its_resets_deals_them_in_order():
    adapter = CartPole()
    adapter.to_array = lambda observation: np.full(4, observation["problem"], np.float32)
    env = "local:tests.support.world_envs:ClassCounter"
    with PoolVectorEnv(env, num_envs=3, adapter=adapter, autoreset_mode="same_step") as envs:
        envs.reset(seed=0)
        assert [each for _ in range(4) for each in envs.step([0] * 3)[1]] == [*range(12)]


def test_a_reset_argument_that_the_env_ignores_is_warned_of():
    envs = PoolVectorEnv(HOSTED, num_envs=1, adapter=CartPole, task={"level": 3})
    with envs, pytest.warns(UserWarning, match="ignored_argument.*'level'"):
        envs.reset()


def test_resets_take_the_tasks_of_a_file_in_turn(tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text('{"seed": 4}\n{"seed": 5}\n{"seed": 6}\n')
    with PoolVectorEnv(HOSTED, num_envs=2, adapter=CartPole, tasks=file) as envs:
        seen = np.concatenate([envs.reset(seed=seed)[0] for seed in (None, None, 0)])
    assert np.array_equal(seen, [short_cart_pole().reset(seed=n)[0] for n in (4, 5, 6, 4, 4, 5)])
    with pytest.raises(UsageError, match="give a list or a file"):
        PoolVectorEnv(HOSTED, num_envs=2, adapter=CartPole, tasks=iter(dict, None))
