import json
import shutil
from functools import partial

import pytest

from rollout import Timeouts, UsageError, report, run, sweep
from rollout.store.reader import read_manifest, read_rows
from tests.support.processes import ROOT
from tests.support.runs import adding, broken, rows, stored

FORMAT_1 = ROOT / "tests/fixtures/format1"


async def test_the_same_run_again_plays_nothing_and_changes_nothing(tmp_path):
    await run(episodes=10, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = await run(episodes=10, out=tmp_path, concurrency=2, chaos=0.5, resume="off")
    assert (result.stats.resets, result.cells[0].resumed, result.ok) == (0, 10, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_raising_episodes_and_samples_plays_only_what_is_new(tmp_path):
    await run(policy="random", episodes=40, samples=3, out=tmp_path / "whole")
    await run(policy="random", episodes=10, out=tmp_path / "grown")
    before = stored(tmp_path / "grown")
    result = await run(policy="random", episodes=40, samples=3, out=tmp_path / "grown")
    assert result.stats.resets == 110
    assert stored(tmp_path / "grown").startswith(before)
    assert rows(tmp_path / "grown") == rows(tmp_path / "whole")


@pytest.mark.parametrize(
    ("damage", "replayed"),
    [
        (lambda data: data[:-40], 1),
        (lambda data: data[:-40] + b"\0" * 4096, 1),
        (lambda data: data[:-1], 0),
        (lambda data: b"", 6),
    ],
)
async def test_a_torn_last_line_is_played_again_and_a_whole_one_is_not(damage, replayed, tmp_path):
    await run(episodes=7, out=tmp_path / "whole")
    await run(episodes=6, out=tmp_path / "torn")
    (tmp_path / "torn/episodes.jsonl").write_bytes(damage(stored(tmp_path / "torn")))
    assert (await run(episodes=7, out=tmp_path / "torn")).stats.resets == replayed + 1
    assert rows(tmp_path / "torn") == rows(tmp_path / "whole")


async def test_a_damaged_line_is_named_and_deleting_it_mends_the_run(tmp_path):
    await run(episodes=5, out=tmp_path)
    whole, lines = rows(tmp_path), stored(tmp_path).splitlines(keepends=True)
    (tmp_path / "episodes.jsonl").write_bytes(damaged := b"".join([lines[0], b"{\n", *lines[2:]]))
    with pytest.raises(UsageError, match=r"episodes.jsonl line 2 is damaged"):
        await run(episodes=5, out=tmp_path)
    assert stored(tmp_path) == damaged
    (tmp_path / "episodes.jsonl").write_bytes(b"".join([lines[0], *lines[2:]]))
    await run(episodes=5, out=tmp_path)
    assert rows(tmp_path) == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy": "random"}, 'policy was "best" and is now "random"'),
        ({"env": "builtin:wait", "policy": adding}, r'env was \["builtin:guess"\]'),
        ({"max_steps": 3}, "max_steps was 1000 and is now 3"),
        ({"penalty": 0}, "penalty was unset and is now 0"),
        ({"reset": {"hard": True}}, "reset was unset"),
        ({"adapter": "benchmark"}, 'adapter was "Adapter"'),
        ({"first_seed": 1}, "first 4 tasks are not the same"),
        ({"episodes": 3}, "episodes was 4 tasks and is now 3"),
        ({"samples": 1}, "samples was 2 and is now 1"),
    ],
)
async def test_settings_that_change_results_are_refused_by_name(change, message, tmp_path):
    settings = {"episodes": 4, "samples": 2, "out": tmp_path}
    await run(**settings)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UsageError, match=message):
        await run(**settings | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_tasks_may_be_added_only_at_the_end(tmp_path):
    one, two, three = ({"seed": seed} for seed in range(3))
    await run(tasks=[one, two], out=tmp_path)
    with pytest.raises(UsageError, match="not the same"):
        await run(tasks=[one, three, two], out=tmp_path)
    assert (await run(tasks=[one, two, three], out=tmp_path)).stats.resets == 1


async def test_a_new_address_is_accepted_only_when_said_to_be_a_move(openenv_url, tmp_path):
    await run(openenv_url, partial(adding, add=2), episodes=2, out=tmp_path)
    again = partial(run, f"{openenv_url}/slots8", episodes=3, out=tmp_path)
    with pytest.raises(UsageError, match="--moved"):
        await again(partial(adding, add=2))
    with pytest.raises(UsageError, match="args was"):
        await again(partial(adding, add=3), moved=True)
    assert (await again(partial(adding, add=2), moved=True)).stats.resets == 1


async def test_failed_episodes_stay_until_a_retry_is_asked_for(tmp_path):
    failing = {1, 4}

    async def flaky(episode):
        return await broken(episode) if episode.task_index in failing else {"guess": 1}

    play = partial(run, policy=flaky, episodes=6, out=tmp_path, accept_changes=True)
    await play()
    good = [line for line in stored(tmp_path).splitlines(True) if b"policy_error" not in line]
    failing.clear()
    assert (await play()).cells[0].failed == 2
    result = await play(retry_failed=True)
    assert (result.stats.resets, result.cells[0].outcomes) == (2, {"done": 6})
    assert stored(tmp_path).startswith(b"".join(good))
    assert [row["task_index"] for row in rows(tmp_path)] == list(range(6))
    aside = (tmp_path / "retried.jsonl").read_text().splitlines()
    assert {json.loads(line)["task_index"] for line in aside} == {1, 4}


async def test_a_directory_without_rows_binds_nobody(tmp_path):
    await run(episodes=1, out=tmp_path)
    (tmp_path / "episodes.jsonl").write_bytes(b"")
    assert (await run(policy="random", episodes=2, out=tmp_path)).cells[0].finished == 2


async def test_other_peoples_files_are_left_alone(tmp_path):
    (tmp_path / "episodes.jsonl").write_bytes(b"mine")
    with pytest.raises(UsageError, match=r"no run\.json"):
        await run(out=tmp_path)
    with pytest.raises(UsageError, match="is a file"):
        await run(out=tmp_path / "episodes.jsonl")
    assert stored(tmp_path) == b"mine"


def test_format_1_opens():
    manifest, found = read_manifest(FORMAT_1), list(read_rows(FORMAT_1))
    assert [cell.id for cell in manifest.cells] == [
        f"guess/{policy}/max_steps={steps}" for policy in ("best", "random") for steps in (3, 7)
    ]
    assert len(found) == 23  # the last of 24 lines is torn
    scores = {cell.id: cell for cell in report(FORMAT_1).cells}
    assert scores["guess/best/max_steps=7"].mean == 1


async def test_format_1_resumes(tmp_path):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    assert (await sweep(old / "sweep.toml", out=old)).stats.resets == 1
    await sweep(old / "sweep.toml", out=tmp_path / "new")
    assert rows(old) == rows(tmp_path / "new")


def tuned(*placed, **named):
    return {"guess": 50}


@pytest.mark.parametrize(
    "policy",
    [
        lambda text: partial(tuned, tokenizer=text),
        lambda text: partial(tuned, config={"stop_token": text}),
        lambda text: partial(tuned, text),
    ],
)
async def test_what_might_be_a_secret_is_not_stored_but_a_change_is_noticed(policy, tmp_path):
    await run(policy=policy("sk-first"), episodes=1, out=tmp_path)
    assert "sk-first" not in (tmp_path / "run.json").read_text()
    with pytest.raises(UsageError, match="args was"):
        await run(policy=policy("sk-second"), episodes=2, out=tmp_path)


async def test_a_nested_key_is_not_stored_and_may_be_replaced(tmp_path):
    for episodes in (1, 2):
        policy = partial(tuned, config={"api_key": f"sk-{episodes}"})
        assert (await run(policy=policy, episodes=episodes, out=tmp_path)).ok
    assert "sk-" not in (tmp_path / "run.json").read_text()
    plan = {"envs": {"guess": "builtin:guess"}, "policies": {"tuned": tuned}}
    with pytest.raises(UsageError, match="would be shown"):
        await sweep({**plan, "grid": {"args": {"api_key": ["sk-1"]}}})


async def test_with_a_penalty_the_step_timeout_may_not_change(tmp_path):
    await run(episodes=1, penalty=-1, out=tmp_path)
    with pytest.raises(UsageError, match="step_timeout was 120"):
        await run(episodes=2, penalty=-1, timeouts=Timeouts(step=30), out=tmp_path)


async def test_a_short_run_that_mostly_fails_is_not_ok():
    async def fragile(episode):
        return {"guess": 50} if episode.task["seed"] == 0 else await broken(episode)

    assert not (await run(policy=fragile, episodes=10, max_unknown=1)).ok
    assert (await run(policy=fragile, episodes=10, max_unknown=1, max_failure_rate=0.9)).ok


async def test_a_reset_that_makes_every_task_the_same_is_refused():
    with pytest.raises(UsageError, match="all 20 tasks would be the same"):
        await run(episodes=20, reset={"seed": 3})
