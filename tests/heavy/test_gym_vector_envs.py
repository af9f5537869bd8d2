"""The vector envs play Gymnasium envs as `SyncVectorEnv` does, whatever happens to a neighbour."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rollout import Local, Timeouts, UsageError
from rollout.trainers.gym import PoolVectorEnv
from rollout.trainers.sb3 import PoolVecEnv
from rollout_envs import gym_frames
from rollout_transports.resources import cores
from tests.support import gym_envs
from tests.support.hosts import is_running
from tests.support.processes import ROOT, wait_until

MODULE = "gym:tests.support.gym_envs:"
WALK = f"{MODULE}Walk-v0"
ENVS = 2 * cores() + 1  # so each pack has several
ZEROS = np.zeros(ENVS, int)


class Copied(gymnasium.ObservationWrapper):
    """Without it, `SyncVectorEnv`'s `final_obs` would be changed by the reset that follows."""

    observation = staticmethod(deepcopy)


def in_process(make, mode=AutoresetMode.NEXT_STEP):
    make = partial(gymnasium.make, make) if isinstance(make, str) else make
    return SyncVectorEnv([lambda: Copied(make())] * ENVS, autoreset_mode=mode)


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), f"{ours}\n{theirs}"


def assert_same_steps(ours, theirs, steps, but=()):
    """Step both, and compare all but some envs."""
    kept = [index for index in range(ENVS) if index not in but]
    for _ in range(steps):
        got, right = ours.step(ZEROS)[:4], theirs.step(ZEROS)[:4]
        assert_same([each[kept] for each in got], [each[kept] for each in right])


def kill(processes):
    for each in set(processes):
        with suppress(ProcessLookupError):  # it has ended with another
            os.kill(each, signal.SIGKILL)


@pytest.mark.parametrize(
    ("target", "make", "mode"),
    [
        *[(f"{MODULE}Echo-v0", "Echo-v0", mode) for mode in AutoresetMode],
        ("gym:CartPole-v1", "CartPole-v1", AutoresetMode.NEXT_STEP),
        (WALK, "Walk-v0", AutoresetMode.SAME_STEP),
        (Local(gym_envs.wrapped_pendulum), gym_envs.wrapped_pendulum, AutoresetMode.DISABLED),
    ],
)
def test_everything_equals_sync_vector_env(target, make, mode):
    theirs, endings = in_process(make, mode), 0
    with PoolVectorEnv(target, num_envs=ENVS, autoreset_mode=mode) as ours:

        def reset(**arguments):
            assert_same(ours.reset(**deepcopy(arguments)), theirs.reset(**arguments))

        assert ours.observation_space == theirs.observation_space
        assert (ours.action_space, ours.metadata) == (theirs.action_space, theirs.metadata)
        reset(seed=3, options={"seed": "an option"})
        theirs.action_space.seed(0)
        for step in range(60):
            actions = theirs.action_space.sample()
            actions = actions % 2 if target == WALK else actions
            assert_same(ours.step(actions), right := theirs.step(actions))
            endings += (ended := right[2] | right[3]).sum()
            if mode is AutoresetMode.DISABLED and ended.any():
                reset(options={"reset_mask": ended})
            if step == 40:
                reset(seed=[None, *range(1, ENVS)], options={"reset_mask": np.arange(ENVS) < 2})
            if step == 50:
                reset()
    assert endings >= ENVS


@pytest.mark.parametrize("dtype", [bool, np.uint8, ">i4", np.float64])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2, 4)])
def test_an_array_travels_as_its_own_bytes(dtype, shape):
    batch = np.arange(np.prod(shape)).astype(dtype).reshape(shape[::-1]).T
    assert gym_frames.dump_value(batch).endswith(batch.tobytes())
    assert_same(gym_frames.load_value(gym_frames.dump_value(batch)), batch)
    assert_same([gym_frames.load_value(each) for each in gym_frames.dump_rows(batch)], list(batch))


@pytest.mark.parametrize(
    ("target", "options", "processes"),
    [(WALK, {}, cores()), (WALK, {"pack": False}, ENVS), (Local(WALK, pack=False), {}, ENVS)],
)
def test_an_id_is_packed_unless_that_is_refused(target, options, processes):
    with PoolVectorEnv(target, num_envs=ENVS, **options) as envs:
        assert len(set(envs.get_attr("process"))) == processes


def test_a_fault_truncates_one_env_and_changes_no_other():
    theirs = in_process("Walk-v0")
    faults = {"SEGFAULT": "env_error", "EXIT": "env_error", "HANG": "timeout", "RAISE": "env_error"}
    with PoolVectorEnv(WALK, num_envs=ENVS, timeouts=Timeouts(step=3)) as ours:
        for envs in ours, theirs:
            envs.set_attr("outcome", 0.5)  # the env's own key must not hide ours
        for fault, outcome in faults.items():
            for envs in ours, theirs:
                envs.reset(seed=0)
            assert_same_steps(ours, theirs, 5)  # into an episode that had no seed
            last = theirs.call("place")[0].copy()
            seen, rewards, terminated, truncated, info = ours.step(
                [getattr(gym_envs, fault), *ZEROS[1:]]
            )
            assert_same(seen, np.array([last, *theirs.step(ZEROS)[0][1:]]))
            assert (rewards[0], terminated[0], truncated.tolist()) == (0, False, [1, *ZEROS[1:]])
            assert info["outcome"].tolist() == [outcome] + [0.5] * (ENVS - 1)
            assert ours.action_masks().shape == (ENVS, 6)  # even before its autoreset
            assert_same_steps(ours, theirs, 6, but=[0])
            assert all(ours.get_attr("outcome"))


def test_an_autoreset_beside_a_crash_goes_on_from_its_own_draws():
    theirs, only_first = in_process("Walk-v0"), np.arange(ENVS) == 0
    with PoolVectorEnv(WALK, num_envs=ENVS) as ours:
        for envs in ours, theirs:
            envs.reset(seed=0)
            for _ in range(3):
                envs.step(ZEROS)
            envs.reset(options={"reset_mask": only_first})
        seen = ours.step(only_first * gym_envs.EXIT)[0]
        assert_same(seen[1:], theirs.step(ZEROS)[0][1:])
        assert_same_steps(ours, theirs, 5, but=[0])


def test_killing_the_packs_or_the_host_changes_nothing():
    theirs = in_process("Walk-v0")
    with PoolVectorEnv(WALK, num_envs=ENVS) as ours:
        for envs in ours, theirs:
            envs.reset(seed=0)
        for step in range(5):  # at every point of an episode, and between two
            for envs in ours, theirs:
                envs.set_attr("pay", float(step))
            kill(ours.get_attr("process"))
            assert_same_steps(ours, theirs, 1)
        parents = psutil.Process(ours.get_attr("process")[0]).parents()
        parents = parents[: parents.index(psutil.Process())]
        host = [each.pid for each in parents if "rollout_host" in each.cmdline()]
        assert host
        kill(host)
        assert_same_steps(ours, theirs, 5)
        assert ours.stats().lost == 0


def test_an_episode_that_is_lost_during_a_call_is_truncated_at_its_next_step():
    with PoolVectorEnv(f"{MODULE}Unrepeatable-v0", num_envs=2) as envs:
        first = envs.reset(seed=0)[0]
        kill(envs.get_attr("process"))
        assert envs.action_masks().shape == (2, 6)
        seen, _, _, truncated, info = envs.step([0, 0])
        assert_same(seen, first)
        assert truncated.all() and info["outcome"].tolist() == ["lost", "lost"]
        assert not envs.step([0, 0])[3].any()


def test_wrappers_calls_and_attributes_work_as_in_process():
    def play(envs):
        envs.set_attr("task", list(range(ENVS)))
        wrapped = NormalizeObservation(RecordEpisodeStatistics(envs))
        results = [wrapped.reset(seed=0), envs.get_attr("task"), envs.render_mode]
        for step in range(8):
            envs.set_attr("pay", step / 2)
            *result, info = wrapped.step(ZEROS)
            results += [result, info.get("episode", {}).get("r"), wrapped.render()]
        with pytest.raises(AttributeError, match="nothing"):
            envs.call("nothing")
        return [*results, envs.call("scaled", 2, plus=1), envs.get_attr("action_masks")]

    with PoolVectorEnv(WALK, num_envs=ENVS) as ours:
        assert_same(play(ours), play(in_process("Walk-v0")))


def test_ppo_learns_the_same_weights_as_in_process():
    def train(envs):
        model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0).learn(256)
        weights = model.policy.parameters_to_vector()
        return weights.tolist(), evaluate_policy(model, envs, 4, return_episode_rewards=True)

    with PoolVecEnv("gym:CartPole-v1", num_envs=4) as ours:
        assert train(ours) == train(make_vec_env(partial(gymnasium.make, "CartPole-v1"), 4))


def test_maskable_ppo_uses_the_envs_masks_and_its_monitor():
    with PoolVecEnv(Local(gym_envs.clipped_after_a_monitor, pack=True), num_envs=2) as envs:
        model = MaskablePPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0).learn(64)
        assert [each["r"] for each in model.ep_info_buffer] == [3] * 20  # a fault would cut one
        assert envs.has_attr("scaled") and not envs.has_attr("nothing")
        envs.set_attr("pay", 3, indices=1)
        assert envs.env_method("scaled", 2) == [2, 6] and envs.get_attr("scaled", 1)[0](3) == 9
        assert envs.render().shape == (4, 2, 3)


def test_files_that_the_envs_write_are_kept(tmp_path):
    with PoolVectorEnv(WALK, num_envs=2) as envs:
        envs.set_attr("keep", (tmp_path / "video.txt").write_text)
        envs.call("keep", "frames")
    assert (tmp_path / "video.txt").read_text() == "frames"


def test_an_env_with_no_spaces_is_refused():
    with pytest.raises(UsageError, match="Bare has no spaces"):
        PoolVectorEnv("local:tests.support.gym_envs:Bare", num_envs=1)


SCRIPT = """
import os, sys, gymnasium, psutil
from rollout.trainers.gym import PoolVectorEnv
from tests.support.gym_envs import HANG, Walk

def double(number):
    return 2 * number

class Mine(Walk):
    def __init__(self, rule):
        super().__init__()
        self.pay = rule(2)

    def step(self, action):
        if action == HANG:
            print("hanging", file=sys.stderr, flush=True)
        return super().step(action)

if __name__ == "__main__":
    gymnasium.register("Mine-v0", Mine, kwargs={"rule": double}, disable_env_checker=True)
    envs = PoolVectorEnv("gym:Mine-v0", num_envs=2)
    envs.reset()
    assert envs.step([0, 0])[1].tolist() == [4, 4]
    print(*(each.pid for each in psutil.Process().children(recursive=True)), flush=True)
    envs.step([int(sys.argv[1]), 0])
"""


@pytest.mark.parametrize("action", [0, gym_envs.HANG], ids=["never closed", "Ctrl-C"])
def test_a_script_plays_its_own_id_and_leaves_no_process(action, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    path = os.pathsep.join([str(ROOT), *sys.path])
    with subprocess.Popen(
        [sys.executable, script, str(action)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            started = list(map(int, process.stdout.readline().split()))
            if action:
                assert any("hanging" in line for line in process.stderr)
                process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert started and process.returncode == (-signal.SIGINT if action else 0), errors
    wait_until(lambda: not any(map(is_running, started)))
