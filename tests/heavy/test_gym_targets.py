"""`gym:ID` is a target like any other local env."""

import sys

import gymnasium
import numpy as np
import pytest

from rollout import Pool, SyncPool, UsageError, collect
from tests.support.hosts import hosting
from tests.support.runs import rollout, rows

REGISTERS = """
import gymnasium
open("imported", "w").close()
gymnasium.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps={})
"""


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("env_id", "action"), [("FrozenLake-v1", 1), ("Blackjack-v1", 1), ("Pendulum-v1", [0.5])]
)
async def test_collected_episodes_are_those_of_gymnasium(env_id, action):
    async with (
        Pool(f"gym:{env_id}", size=1) as pool,
        collect(pool, lambda _: {"action": action}, [{"seed": 1}], group_size=1) as groups,
    ):
        [[episode]] = [group.episodes async for group in groups]
    env = gymnasium.make(env_id)
    env.reset(seed=1)
    for step in episode.steps:
        seen, reward, terminated, truncated, _ = env.step(
            np.array(action, env.action_space.dtype)[()]
        )
        assert step.observation == {"observation": np.array(seen).tolist()}
        assert (step.reward, step.done) == (reward, terminated or truncated)
    assert terminated or truncated


def test_a_run_resumes_until_its_registration_changes_and_is_never_imported_from_its_record(
    tmp_path,
):
    def run(episodes):
        flags = "--policy", "random", "--out", "out", "--episodes", episodes
        return rollout("run", "gym:short:Short-v0", *flags, cwd=tmp_path)

    (tmp_path / "short.py").write_text(REGISTERS.format(3))
    assert (run(1).returncode, run(2).returncode) == (0, 0)
    assert [row["outcome"] for row in rows(tmp_path / "out")] == ["truncated"] * 2
    (tmp_path / "short.py").write_text(REGISTERS.format(30))
    assert "its code has changed (env: its registration)" in run(3).stderr
    (tmp_path / "imported").unlink()
    assert "a stored command is never run" in rollout("replay", "out", cwd=tmp_path).stderr
    assert rollout("report", "out", cwd=tmp_path).returncode == 0
    assert not (tmp_path / "imported").exists()


def test_serve_keeps_the_registered_time_limit(tmp_path):
    (tmp_path / "short.py").write_text(REGISTERS.format(2))
    with (
        hosting("gym:short:Short-v0", cwd=tmp_path) as host,
        SyncPool(host.url, size=1) as pool,
        pool.session() as session,
    ):
        session.reset(seed=0)
        assert [session.step({"action": 0}).truncated for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("gym:", "names no env"),
        ("gym:Nope-v0", "write gym:MODULE:Nope-v0"),
        ("gym:CartPole", "Write gym:CartPole-v1"),
        ("gym:CartPole-v9", "Write gym:CartPole-v1"),
        ("gym:no_such_module:Nope-v0", "cannot import no_such_module"),
    ],
)
def test_a_wrong_id_is_refused_with_a_fix(target, message):
    with pytest.raises(UsageError, match=message):
        Pool(target, size=1)


def test_the_random_policy_keeps_within_a_box(tmp_path):
    flags = "--policy", "random", "--episodes", 2, "--max-steps", 5, "--out", tmp_path / "out"
    assert rollout("run", "gym:Pendulum-v1", *flags, cwd=tmp_path).returncode == 0
    actions = [step["action"]["action"] for row in rows(tmp_path / "out") for step in row["steps"]]
    assert len(actions) == 10 and all(len(it) == 1 and -2 <= it[0] <= 2 for it in actions)


def test_a_registration_that_is_too_large_to_send_is_refused(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Big-v0", "a:B", kwargs={"map": bytes(10**5)})
    monkeypatch.setitem(gymnasium.registry, "Big-v0", spec)
    with pytest.raises(UsageError, match="over 90,000 bytes; make the env in a function"):
        Pool("gym:Big-v0", size=1)


def test_a_missing_gymnasium_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(UsageError, match="pip install gymnasium"):
        Pool("gym:CartPole-v1", size=1)


def test_a_missing_extra_is_one_line(tmp_path):
    (tmp_path / "Box2D.py").write_text("raise ImportError")  # in case it is installed
    [line] = rollout("serve", "gym:LunarLander-v3", "--port", 0, cwd=tmp_path).stderr.splitlines()
    assert "gymnasium[box2d]" in line
