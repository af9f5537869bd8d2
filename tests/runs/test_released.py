"""Directories that a released version wrote must report and resume."""

import json
import shutil
import statistics
from functools import partial

import pytest

import rollout
from rollout import UsageError
from rollout.store.format import Cell, Row
from rollout.store.migration import migrate_cell, outdated_rules
from rollout.store.reader import read_manifest, read_rows
from rollout.store.rows import to_episode, to_row
from tests.support import released, world_envs
from tests.support.chat_server import chat_server
from tests.support.processes import ROOT
from tests.support.run_folders import varied_run
from tests.support.runs import rows, stored

RELEASED = ROOT / "tests/fixtures/released"
EVERY_FIELD = ROOT / "tests/fixtures/every_field"


@pytest.mark.parametrize("name", sorted(released.runs().keys() - {"unseeded"}))
async def test_it_reports_and_resumes(name, tmp_path):
    old = shutil.copytree(RELEASED / name, tmp_path / "old")
    before, arguments = stored(old), released.runs()[name]
    assert rollout.report(old).cells[0].scored == 2

    result = await rollout.run(episodes=3, max_steps=2, out=old, **arguments)
    assert (result.ok, result.stats.resets, result.cells[0].resumed) == (True, 1, 2)
    assert stored(old).startswith(before)
    await rollout.run(episodes=3, max_steps=2, out=tmp_path / "new", **arguments)
    assert rows(old) == rows(tmp_path / "new")


@pytest.mark.parametrize(
    ("name", "scored", "reason"),
    [("unseeded", 4, "no common seed"), ("hosted", 2, "episodes shared files and processes")],
)
async def test_a_run_under_older_rules_reports_but_never_resumes(name, scored, reason, tmp_path):
    old = shutil.copytree(RELEASED / name, tmp_path / "old")
    before = read_manifest(old), stored(old)
    hosted = {"env": "local:tests.support.world_envs:Novelty", "policy": world_envs.submit}
    arguments = hosted if name == "hosted" else released.runs()[name] | {"max_steps": 2}
    for accept_changes in (False, True):
        with pytest.raises(rollout.UsageError, match=f"{reason}.*choose another directory"):
            await rollout.run(episodes=3, out=old, accept_changes=accept_changes, **arguments)
    assert (read_manifest(old), stored(old)) == before
    assert rollout.report(old).cells[0].scored == scored


async def test_more_samples_of_tasks_that_were_played_with_no_seed_get_none(tmp_path):
    play = partial(rollout.run, tasks=[{"n": 0}], max_steps=2, out=tmp_path)
    await play()
    for samples in (2, 3):
        with pytest.warns(UserWarning, match="different problems"):
            await play(samples=samples)
    assert [row["task"] for row in rows(tmp_path)] == [{"n": 0}] * 3


async def test_a_hosted_run_does_not_resume_with_reused_processes(tmp_path):
    env = "local:tests.support.world_envs:Novelty"
    await rollout.run(env, world_envs.submit, episodes=1, out=tmp_path)
    with pytest.raises(rollout.UsageError, match="reuse was unset and is now true"):
        await rollout.run(env, world_envs.submit, episodes=2, out=tmp_path, reuse=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rollout_envs.embedded.guess:best", "rollout_envs.builtin.guess:best"),
        ("rollout_envs.math:Math.score", "rollout_envs.adapters.math:Math.score"),
        ("rollout_envs.adapters.math:Math.score", "rollout_envs.adapters.math:Math.score"),
        ("mine.rollout_envs.math:score", "mine.rollout_envs.math:score"),
    ],
)
def test_the_names_of_moved_modules_are_migrated(old, new):
    settings = {"policy": old, "metrics": {"m": {"function": old}}}
    migrate_cell(cell := Cell(id="run", env="e", policy="p", episodes=1, settings=settings))
    assert cell.settings == {"policy": new, "metrics": {"m": {"function": new}}}


async def test_a_directory_with_no_digests_takes_them_and_is_then_held_to_them(tmp_path):
    old = shutil.copytree(RELEASED / "batched", tmp_path / "old")
    await rollout.run(policy=rollout.batched(released.halve_all), episodes=2, max_steps=2, out=old)
    with pytest.raises(rollout.UsageError, match=r"halve in released\.py"):
        await rollout.run(policy=rollout.batched(list), episodes=3, max_steps=2, out=old)


def test_a_row_turns_back_into_the_episode_that_would_be_stored_as_it(tmp_path):
    found = [row for folder in RELEASED.iterdir() for row in read_rows(folder)]
    assert found
    for row in found:
        episode = to_episode(row)
        assert to_row(row.cell, episode, episode) == row

    for row in read_rows(varied_run(tmp_path, tasks=10)):
        episode = to_episode(row)
        again = to_row(row.cell, episode, episode)
        assert (again.outcome, again.reward, again.error) == (row.outcome, row.reward, row.error)
        assert again.steps == row.steps
        assert bool(episode.last_decision) == bool(row.last_decision)


def test_the_fixtures_hold_every_stored_field():
    folders = [*EVERY_FIELD.iterdir(), ROOT / "tests/fixtures/format1"]
    cells = [cell for each in folders for cell in read_manifest(each).cells]
    for kind, found in (Cell, cells), (Row, [row for each in folders for row in read_rows(each)]):
        given = {name for each in found for name in each.model_dump(exclude_defaults=True)}
        assert kind.model_fields.keys() - given <= {"attempts"}


@pytest.mark.parametrize(
    ("name", "mean", "doubts"),
    [
        ("chat", 1, set()),
        ("dealt", 1, set()),
        ("files", 1, set()),
        ("game", 0, set()),
        ("harness", None, set()),
        ("not_finite", 1, set()),
        ("priced", 1, set()),
        ("resumable", 1, set()),
        ("scores", 0, {"ignored_argument"}),
        ("second_try", 1, set()),
        ("shared", None, {"shared_state"}),
        ("training", None, set()),
        ("tree", 0.5, set()),
    ],
)
def test_each_is_read_whole(name, mean, doubts):
    [cell] = rollout.report(folder := EVERY_FIELD / name).cells
    stored_rewards = [row["reward"] for row in rows(folder)]
    assert cell.mean == pytest.approx(statistics.mean(stored_rewards) if mean is None else mean)
    assert doubts <= {each.kind for each in cell.doubts}
    for row in read_rows(folder):
        again = to_row(row.cell, episode := to_episode(row), episode)
        of_the_job = row.model_dump(include={"policy_version", "deal", "resumable"})
        assert again.model_copy(update=of_the_job) == row


def test_a_released_model_run_with_second_tries_had_another_prompt():
    [cell] = read_manifest(EVERY_FIELD / "chat").cells
    planned = Cell(id="run", env="e", policy="p", episodes=1, prompt_version=2)
    assert "second try" in outdated_rules(cell, planned, needs_seeds=False)
    del cell.settings["args"]["reprompts"]
    assert outdated_rules(cell, planned, needs_seeds=False) is None


async def test_second_tries_resume_only_under_the_same_wording(tmp_path):
    async with chat_server(lambda body: "no action") as server:
        policy = {"model": "m", "base_url": server.url, "reprompts": 1}
        for _ in range(2):
            await rollout.run(policy=policy, episodes=1, out=tmp_path)
        [_, second_try] = server.bodies
        assert second_try["messages"][-1]["content"].startswith("Your last reply could not be")
        manifest = json.loads((tmp_path / "run.json").read_text())
        del manifest["cells"][0]["prompt_version"]
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        with pytest.raises(UsageError, match="second try in other words"):
            await rollout.run(policy=policy, episodes=1, out=tmp_path)


def test_released_runs_that_different_lambdas_scored_get_no_verdict(tmp_path):
    for name in "ab":
        path = shutil.copytree(RELEASED / "default", tmp_path / name) / "run.json"
        manifest = json.loads(path.read_text())
        manifest["cells"][0]["settings"]["score"] = {"function": "__main__:<lambda>", "code": name}
        path.write_text(json.dumps(manifest))
    [pair] = rollout.report(tmp_path / "a", tmp_path / "b").comparisons
    assert "different rules" in pair.withheld


async def test_a_released_run_resumes_only_with_the_lambda_that_scored_it(tmp_path):
    old = shutil.copytree(RELEASED / "default", tmp_path / "old")
    manifest = json.loads((old / "run.json").read_text())
    same, other = (lambda episode: episode.reward or 2), (lambda episode: episode.reward or 3)
    name = f"{same.__module__}:{same.__qualname__}"
    manifest["cells"][0]["settings"]["score"] = {"function": name, "code": "crc 48b5"}
    (old / "run.json").write_text(json.dumps(manifest))
    resume = partial(rollout.run, episodes=3, max_steps=2, out=old)
    with pytest.raises(UsageError, match=r"gives the reward has changed.*accept_changes"):
        await resume(score=other)
    assert (await resume(score=same)).cells[0].resumed == 2
