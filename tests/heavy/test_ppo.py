"""Real Gymnasium and stable-baselines3 against a real openenv server."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

from rollout import EnvError, PoolTimeout, TooManyFailures, UsageError
from rollout.testing import FaultRelay
from rollout.trainers.gym import PoolVectorEnv
from rollout.trainers.sb3 import PoolVecEnv
from rollout_envs.builtin.cue import Cue, CueAdapter
from tests.support.cue import APP
from tests.support.history import active
from tests.support.processes import Server, wait_until

pytestmark = pytest.mark.timeout(900)
torch.set_num_threads(1)

RIGHT = np.array([0, 1, 3, 2])  # the word for each cue


class Countdown(CueAdapter):
    observation_space = spaces.Dict(left=spaces.Box(0, 3, (1,)), cue=spaces.Discrete(4))

    def to_array(self, observation):
        return {"left": [observation["turns_left"]], "cue": super().to_array(observation)}

    def from_array(self, action):
        return {"word": "crash"} if action == 9 else super().from_array(action)


class EveryStep(BaseCallback):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def _on_step(self):
        self.act(self)
        return True


@pytest.fixture(scope="module")
def shared_server():
    with Server(APP) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(lambda: active(shared_server.url) == 0)


def assert_ppo_learns(envs, callback=None):
    model = PPO("MlpPolicy", envs, n_steps=48, batch_size=128, learning_rate=1e-3, seed=0)
    before, _ = evaluate_policy(model, envs, 100, deterministic=False)
    model.learn(6000, callback)
    after, _ = evaluate_policy(model, envs, 100, deterministic=False)
    print(f"mean reward {before:.2f} -> {after:.2f}")
    assert before < 0.4
    assert after >= 0.9


def test_ppo_learns(server):
    with PoolVecEnv(server.url, num_envs=8, adapter=CueAdapter) as envs:
        assert_ppo_learns(envs)


@pytest.mark.parametrize("resume", ["replay", "off"])
def test_ppo_learns_through_cuts_and_a_restart(server, resume):
    def restart(callback):
        if callback.n_calls == 100:
            server.stop()
            server.start()

    with FaultRelay(server.url, rate=0.02) as relay:
        with PoolVecEnv(relay.url, num_envs=8, adapter=CueAdapter, resume=resume) as envs:
            assert_ppo_learns(envs, EveryStep(restart))
            stats = envs.stats()
        assert relay.injected.total() > 0.015 * relay.requests
    assert (stats.replays if resume == "replay" else stats.lost) > 50


def test_ppo_bootstraps_from_a_lost_episode_and_does_not_log_it(server):
    with FaultRelay(server.url) as relay:  # noqa: SIM117
        with PoolVecEnv(relay.url, num_envs=1, adapter=CueAdapter, resume="off") as envs:
            model = PPO("MlpPolicy", envs, n_steps=2, batch_size=2, learning_rate=0, seed=0)
            model.learn(2, EveryStep(lambda step: step.n_calls == 1 and relay.plan("after")))
            assert envs.stats().lost == 1
    buffer = model.rollout_buffer
    assert buffer.rewards[1, 0] == pytest.approx(model.gamma * buffer.values.flat[1])
    assert buffer.rewards[1, 0] != 0
    assert not model.ep_info_buffer


def test_next_step_autoreset(server):
    with PoolVectorEnv(server.url, num_envs=3, adapter=Countdown) as inner:
        envs = RecordEpisodeStatistics(inner)
        observations, _ = envs.reset(seed=5)
        for left in (2, 1, 0):
            observations, rewards, terminated, truncated, info = envs.step(
                RIGHT[observations["cue"]]
            )
            assert observations in envs.observation_space
            assert observations["left"].tolist() == [[left]] * 3
            assert terminated.tolist() == [left == 0] * 3
        assert info["episode"]["r"].tolist() == [1] * 3
        assert info["outcome"].tolist() == ["done"] * 3
        observations, rewards, terminated, truncated, info = envs.step([0] * 3)
    assert observations["left"].tolist() == [[3]] * 3
    assert not (rewards.any() or terminated.any() or truncated.any())
    assert inner.stats().steps == 9


def test_same_step_autoreset_and_max_steps(server):
    options = {"autoreset_mode": AutoresetMode.SAME_STEP, "max_steps": 1}
    with PoolVectorEnv(server.url, num_envs=2, adapter=Countdown, **options) as envs:
        observations, _ = envs.reset()
        observations, rewards, terminated, truncated, info = envs.step(RIGHT[observations["cue"]])
    assert observations["left"].tolist() == [[3]] * 2
    assert info["final_obs"][0] in envs.single_observation_space
    assert info["final_obs"][0]["left"] == 2
    assert info["final_info"]["outcome"].tolist() == ["truncated"] * 2
    assert rewards.tolist() == [1 / 3] * 2
    assert truncated.all() and not terminated.any()


def test_a_seed_repeats_the_whole_run():
    def run(seed):
        with PoolVectorEnv("builtin:cue", num_envs=4) as envs:
            return [envs.reset(seed=seed)[0].tolist()] + [
                envs.step([0] * 4)[0].tolist() for _ in range(12)
            ]

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_loss_truncates_at_the_last_real_observation(server, mode):
    options = {"adapter": Countdown, "resume": "off", "autoreset_mode": mode, "penalty": -1}
    with FaultRelay(server.url) as relay, PoolVectorEnv(relay.url, num_envs=2, **options) as envs:
        observations, _ = envs.reset(seed=0)
        observations, *_ = envs.step(RIGHT[observations["cue"]])
        relay.plan("after")
        observations, rewards, terminated, truncated, info = envs.step(RIGHT[observations["cue"]])
        [lost] = np.flatnonzero(info["lost"])
        last = (
            info["final_obs"][lost]["left"] if mode == "same_step" else observations["left"][lost]
        )
        assert (last, rewards[lost], rewards[1 - lost]) == (2, 0, 1 / 3)
        assert truncated.tolist() == info["lost"].tolist()
        assert not terminated.any()
        assert envs.step([0, 0])[0]["left"][lost] == (3 if mode == "next_step" else 2)


@pytest.mark.parametrize(("penalty", "ending"), [(None, (0, False, True)), (-1, (-1, True, False))])
def test_an_env_error_scores_only_with_a_penalty(server, penalty, ending):
    with PoolVectorEnv(server.url, num_envs=1, adapter=Countdown, penalty=penalty) as envs:
        envs.reset()
        _, [reward], [terminated], [truncated], info = envs.step([9])
    assert (reward, terminated, truncated) == ending
    assert (info["outcome"][0], info["lost"][0]) == ("env_error", False)
    assert "the env crashed" in info["error"][0]


def test_constant_failure_stops_with_the_reason(server):
    with PoolVecEnv(server.url, num_envs=10, adapter=Countdown) as envs:
        envs.reset()
        with pytest.raises(TooManyFailures, match="the env crashed"):
            for _ in range(5):
                envs.step([9] * 10)


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_an_autoreset_is_retried_and_if_it_still_fails_step_refuses(monkeypatch, mode):
    faults, reset = [], Cue.reset

    def flaky(self, arguments):
        if faults:
            raise faults.pop()
        return reset(self, arguments)

    def run(failures):
        envs.reset(seed=0)
        faults[:] = [RuntimeError("hiccup")] * failures
        return [[each.tolist() for each in envs.step([0, 0])[:4]] for _ in range(5)]

    monkeypatch.setattr(Cue, "reset", flaky)
    with PoolVectorEnv("builtin:cue", num_envs=2, autoreset_mode=mode) as envs:
        clean = run(0)
        assert run(3) == clean
        assert not faults
        with pytest.raises(EnvError, match="hiccup"):
            run(10)
        with pytest.raises(UsageError, match="call reset"):
            envs.step([0, 0])
        assert run(0) == clean


def test_too_few_slots_fail_at_the_first_reset(server):
    envs = PoolVectorEnv(f"{server.url}/slots3", num_envs=4, adapter=CueAdapter)
    with envs, pytest.raises(PoolTimeout, match="a batch of 4 can never fit"):
        envs.reset()


def test_misuse_is_named():
    with pytest.raises(UsageError, match="has no spaces"):
        PoolVectorEnv("builtin:wait", num_envs=1)
    with pytest.raises(UsageError, match="'next_step', 'same_step' or 'disabled'"):
        PoolVectorEnv("builtin:cue", num_envs=1, autoreset_mode="never")
    with PoolVectorEnv("builtin:cue", num_envs=2) as envs:
        with pytest.raises(UsageError, match="call reset"):
            envs.step([0, 0])
        envs.reset()
        with pytest.raises(UsageError, match="2 envs and 1 actions"):
            envs.step([0])
