"""A feeder that is stopped at any point and resumed trains on each task once."""

import json
import subprocess
import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import Feeder, Pool, UsageError
from tests.support.processes import ROOT


def tasks(count=24):
    return ({"n": n, "steps": 1 + n % 3, "pair": (n, n)} for n in range(count))


async def uneven(episode):
    return {"wait_seconds": 0.004 * (episode.task["n"] % 5 == 0)}


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3), max_size=4), st.integers(0, 2), st.integers(0, 2))
async def test_no_task_is_skipped_or_repeated(lives, staleness, oversample):
    state, trained, seeds = None, [], {}
    options = {"group_size": 2, "max_staleness": staleness, "oversample": oversample}

    async def policy(episode):
        seeds.setdefault(episode.task_index, set()).add(episode.task["seed"])
        return await uneven(episode)

    async with Pool("builtin:wait", size=16) as pool:
        for takes in [*lives, 9]:
            async with Feeder(pool, policy, tasks(), **options) as feeder:
                if state:
                    with warnings.catch_warnings(action="error"):
                        feeder.load_state_dict(json.loads(state))
                for _ in range(takes):
                    trained += [group.task for group in await feeder.take(3)]
                    async with feeder.updating():
                        pass
                state = json.dumps(feeder.state_dict())
    assert sorted(trained, key=lambda task: task["n"]) == list(tasks())
    assert json.loads(state)["version"] == sum(lives) + 9
    assert {len(each) for each in seeds.values()} == {1}


def test_it_survives_a_kill(tmp_path):
    program = """
import json, os, pathlib, signal, sys, rollout
file = pathlib.Path(sys.argv[1])
saved = json.loads(file.read_text()) if file.exists() else {"trained": []}
tasks = ({"n": n, "steps": 2} for n in range(20))
with rollout.SyncPool("builtin:wait", size=8) as pool:
    with rollout.SyncFeeder(pool, lambda episode: {}, tasks, group_size=2) as feeder:
        if "feeder" in saved:
            feeder.load_state_dict(saved["feeder"])
        while groups := feeder.take(4):
            if len(saved["trained"]) == int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)
            with feeder.updating():
                saved["trained"] += [group.task["n"] for group in groups]
            file.write_text(json.dumps(saved | {"feeder": feeder.state_dict()}))
"""
    command = [sys.executable, "-c", program, tmp_path / "saved"]
    assert [subprocess.run([*command, at], cwd=ROOT).returncode for at in ("8", "-1")] == [-9, 0]
    assert sorted(json.loads((tmp_path / "saved").read_text())["trained"]) == list(range(20))


async def test_a_state_that_the_first_release_saved_still_loads():
    owed = [{"index": 2, "task": {"n": 2}, "seed": 34}, {"index": 3, "task": {"n": 3}, "seed": 20}]
    env = {"drawn": 4, "digest": 2550456597, "owed": owed}
    env |= {"weight": 1.0, "first_weight": 1.0, "credit": 0.0}
    async with (
        Pool("builtin:wait", size=4) as pool,
        Feeder(pool, uneven, ({"n": n} for n in range(6)), group_size=2, max_steps=1) as feeder,
    ):
        with warnings.catch_warnings(action="error"):
            feeder.load_state_dict(
                {"version": 1, "put_back": 0, "recorded": None, "envs": {"": env}}
            )
        seeds = {group.task["n"]: group.episodes[0].task["seed"] for group in await feeder.take(6)}
    assert (feeder.version, sorted(seeds), seeds[2], seeds[3]) == (1, [2, 3, 4, 5], 34, 20)


async def test_a_state_holds_no_secret_of_a_task():
    keyed = [task | {"api_key": "sk-0123456789abcdef"} for task in tasks(4)]
    async with Pool("builtin:wait", size=4) as pool:
        async with Feeder(pool, uneven, keyed) as feeder:
            taken = await feeder.take(2)
            state = feeder.state_dict()
        assert state["envs"][""]["owed"] and "sk-0123" not in json.dumps(state)
        async with Feeder(pool, uneven, keyed) as feeder:
            feeder.load_state_dict(state)
            taken += await feeder.take(4)
    assert sorted((group.task for group in taken), key=lambda task: task["n"]) == keyed


async def test_other_tasks_a_late_load_and_a_strange_state_are_named():
    async with Pool("builtin:wait", size=4) as pool:
        async with Feeder(pool, uneven, tasks()) as feeder:
            await feeder.take(2)
            state = feeder.state_dict()
            with pytest.raises(UsageError, match="before the first take"):
                feeder.load_state_dict(state)
        for others in reversed(list(tasks())), tasks(1):
            with pytest.warns(UserWarning, match="not those of the saved feeder"):
                Feeder(pool, uneven, others).load_state_dict(state)
        for strange in None, {}, state | {"envs": [1]}:
            with pytest.raises(UsageError, match="not a feeder's state"):
                Feeder(pool, uneven, tasks()).load_state_dict(strange)
