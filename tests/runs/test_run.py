import json
import math
from collections import Counter
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from rollout import Adapter, Decision, Endpoint, UsageError, run
from rollout.store.reader import read_rows
from tests.support import history
from tests.support.chat_server import chat_server, halving
from tests.support.processes import free_port
from tests.support.runs import adding, broken, rows, stored


async def test_with_no_arguments_it_wins_the_embedded_game():
    result = await run()
    [cell] = result.cells
    assert (cell.outcomes, cell.mean_reward, result.ok) == ({"done": 100}, 1.0, True)
    assert result.stats.steps == 586


async def test_each_sample_of_each_task_is_one_genuine_row(openenv_url, tmp_path):
    await run(openenv_url, history.policy, episodes=7, samples=3, first_seed=5, out=tmp_path)
    found = rows(tmp_path)
    assert [(row["task"], row["sample"]) for row in found] == [
        ({"seed": seed}, sample) for seed in range(5, 12) for sample in range(3)
    ]
    for row in found:
        chain, total = history.origin(row["task"]["seed"]), 0
        assert row["first"]["observation"]["chain"] == chain
        for step in row["steps"]:
            chain = history.advance(chain, step["action"]["add"])
            total += int(chain[0], 16)
            assert step["observation"]["chain"] == chain
        assert (row["outcome"], row["reward"], len(row["steps"])) == ("done", total, 10)


async def test_chaos_changes_no_row(openenv_url, tmp_path):
    await run(openenv_url, history.policy, episodes=60, out=tmp_path / "calm")
    result = await run(openenv_url, history.policy, episodes=60, chaos=0.03, out=tmp_path / "cut")
    assert result.stats.replays > 0
    assert rows(tmp_path / "cut") == rows(tmp_path / "calm")


async def test_a_lost_episode_has_no_reward_even_with_a_penalty(openenv_url, tmp_path):
    options = {"episodes": 6, "chaos": 0.4, "resume": "off", "penalty": -1, "out": tmp_path}
    [cell] = (await run(f"{openenv_url}/unseeded", adding, reset={"length": 60}, **options)).cells
    assert {(row["outcome"], row["reward"]) for row in rows(tmp_path)} == {("lost", None)}
    assert (cell.mean_reward, cell.ok) == (None, False)


async def test_a_penalty_scores_a_failed_step_and_its_action_is_kept(openenv_url, tmp_path):
    async def policy(episode):
        return {"fail": "no"}

    await run(openenv_url, policy, episodes=1, penalty=-2, out=tmp_path)
    [row] = rows(tmp_path)
    assert (row["outcome"], row["reward"]) == ("env_error", -2)
    assert row["last_decision"] == {"action": {"fail": "no"}}


async def test_it_works_on_a_one_slot_server(openenv_url):
    result = await run(f"{openenv_url}/slots1", adding, episodes=5, samples=2, max_steps=2)
    assert result.cells[0].outcomes == {"truncated": 10}


async def test_typed_and_odd_values_are_stored_as_strict_json(openenv_url, tmp_path):
    class Seen(BaseModel):
        turn: int

    class Typed(Adapter):
        observation_model = Seen

    @dataclass
    class Note:
        raw: bytes

    ring = []
    ring.append(ring)
    info = {"nan": math.nan, "note": Note(b"\xff"), "ring": ring, "half": "\ud800", "it": object()}
    info["usage"] = {"prompt": 5, "completion": 2}

    def policy(episode):
        return Decision({"add": 10**30}, logprobs=(-0.5,), policy_version=0, info=info)

    await run(openenv_url, policy, adapter=Typed, episodes=1, max_steps=2, out=tmp_path)
    json.loads(stored(tmp_path), parse_constant=pytest.fail)
    [row] = read_rows(tmp_path)
    assert row.first["observation"] == {"turn": 0}
    assert row.steps[1]["action"] == {"add": 10**30}
    assert row.steps[1]["observation"] == {"turn": 2}
    decision = row.steps[1]["decision"]
    assert (decision["logprobs"], decision["policy_version"]) == ([-0.5], 0)
    assert decision["info"]["nan"] == "NaN"
    assert decision["info"]["note"] == {"raw": "_w=="}
    assert (decision["info"]["half"], decision["info"]["it"]) == ("\ud800", "<object>")
    assert row.tokens.model_dump() == {"prompt": 10, "completion": 4}


async def test_a_policy_that_writes_in_its_task_harms_no_other_episode(tmp_path):
    async def policy(episode):
        episode.task["notes"].append("seen")
        return {"guess": len(episode.task["notes"])}

    tasks = [{"seed": 1, "notes": []}]
    await run(policy=policy, tasks=tasks, samples=3, max_steps=1, out=tmp_path)
    assert [(row["task"], row["steps"][0]["action"]) for row in rows(tmp_path)] == [
        (tasks[0], {"guess": 1})
    ] * 3


async def test_the_budget_stops_a_run_that_keeps_failing():
    [cell] = (await run(policy=broken, episodes=5000, concurrency=4)).cells
    assert 50 <= cell.finished < 60
    assert "50 policy_error" in cell.stopped
    assert "runs.py:" in cell.stopped


async def test_an_unreachable_env_stops_the_run_and_scores_nothing():
    [cell] = (await run(f"127.0.0.1:{free_port()}", adding)).cells
    assert "cannot connect" in cell.stopped
    assert cell.outcomes == Counter()


async def test_a_model_plays_and_no_secret_is_stored(openenv_url, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "model-secret")
    async with chat_server(halving) as server:
        model = {"model": "m", "base_url": f"{server.url}?key=query-secret", "temperature": 0.5}
        policy = {**model, "api_key_env": "MODEL_KEY"}
        [cell] = (await run(policy=policy, episodes=3, out=tmp_path / "model")).cells
    assert (cell.policy, cell.mean_reward, server.bodies[0]["temperature"]) == ("m", 1, 0.5)
    for row in rows(tmp_path / "model"):
        assert row["tokens"]["prompt"] == 10 * len(row["steps"])

    env = Endpoint(f"{openenv_url}?key=query-secret", token="env-secret")
    keyed = {"policy": lambda episode, api_key: {}, "args": {"api_key": "args-secret"}}
    assert (await run(env, keyed, episodes=2, chaos=0.1, out=tmp_path / "env")).ok
    assert not [path for path in tmp_path.glob("*/*") if b"-secret" in path.read_bytes()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes"),
        ({"samples": 1.5}, "samples"),
        ({"penalty": math.nan}, "penalty"),
        ({"chaos": 2}, "chaos"),
        ({"max_failure_rate": 7}, "max_failure_rate"),
        ({"resume": "maybe"}, "resume"),
        ({"reset": {"at": {1, 2}}}, "reset cannot be sent"),
        ({"tasks": {"seed": 1}}, "list of reset arguments"),
        ({"tasks": [{}], "split": "test"}, "give one"),
        ({"policy": 3}, "function of the episode"),
        ({"policy": lambda: 3}, "cannot be called with the episode"),
        ({"policy": "no.such:thing"}, "cannot load"),
        ({"policy": {"model": "m"}}, "base URL"),
        ({"policy": {"temperature": 1}}, "name the model"),
    ],
)
async def test_bad_settings_are_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        await run(out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
