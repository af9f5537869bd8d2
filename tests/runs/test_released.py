"""Directories that a released version wrote must report and resume."""

import shutil
import statistics
import warnings
from functools import partial

import pytest

import rollout
from rollout.store.format import Cell, Row
from rollout.store.reader import read_manifest, read_rows
from rollout.store.rows import to_episode, to_row
from tests.support import released, world_envs
from tests.support.processes import ROOT
from tests.support.run_folders import varied_run
from tests.support.runs import rows, stored

RELEASED = ROOT / "tests/fixtures/released"
EVERY_FIELD = ROOT / "tests/fixtures/every_field"
WARNINGS = {"unseeded": "different problems"}


@pytest.mark.parametrize("name", released.runs())
async def test_it_reports_and_resumes(name, tmp_path):
    old = shutil.copytree(RELEASED / name, tmp_path / "old")
    before, arguments = stored(old), released.runs()[name]
    samples = arguments.get("samples", 1)
    assert rollout.report(old).cells[0].scored == 2 * samples

    with warnings.catch_warnings(record=True, action="always") as caught:
        result = await rollout.run(episodes=3, max_steps=2, out=old, **arguments)
    said = [str(each.message) for each in caught if "resuming" in str(each.message)]
    assert [WARNINGS[name] in each for each in said] == [True] * (name in WARNINGS)
    assert (result.ok, result.stats.resets, result.cells[0].resumed) == (True, samples, 2 * samples)
    assert stored(old).startswith(before)
    if name == "unseeded":
        assert [row["task"] for row in rows(old)] == [{"n": n} for n in (0, 0, 1, 1, 2, 2)]
    else:
        await rollout.run(episodes=3, max_steps=2, out=tmp_path / "new", **arguments)
        assert rows(old) == rows(tmp_path / "new")


async def test_a_directory_with_no_digests_takes_them_and_is_then_held_to_them(tmp_path):
    old = shutil.copytree(RELEASED / "batched", tmp_path / "old")
    await rollout.run(policy=rollout.batched(released.halve_all), episodes=2, max_steps=2, out=old)
    with pytest.raises(rollout.UsageError, match=r"halve in released\.py"):
        await rollout.run(policy=rollout.batched(list), episodes=3, max_steps=2, out=old)


async def test_a_hosted_run_whose_episodes_shared_a_disk_is_resumed_only_if_asked(tmp_path):
    old = shutil.copytree(RELEASED / "hosted", tmp_path / "old")
    env = "local:tests.support.world_envs:Novelty"
    resume = partial(rollout.run, env, world_envs.submit, episodes=3, out=old)
    assert rollout.report(old).cells[0].scored == 2
    with pytest.raises(rollout.UsageError, match="hosted episodes shared files and processes"):
        await resume()
    assert (await resume(accept_changes=True)).cells[0].resumed == 2
    with pytest.raises(rollout.UsageError, match="reuse was unset and is now true"):
        await resume(reuse=True)
    assert (await resume()).cells[0].resumed == 3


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
        ("scores", 0, {"ignored_argument"}),
        ("shared", None, {"shared_state"}),
        ("training", None, set()),
    ],
)
def test_each_is_read_whole(name, mean, doubts):
    [cell] = rollout.report(folder := EVERY_FIELD / name).cells
    stored_rewards = [row["reward"] for row in rows(folder)]
    assert cell.mean == pytest.approx(statistics.mean(stored_rewards) if mean is None else mean)
    assert doubts <= {each.kind for each in cell.doubts}
    for row in read_rows(folder):
        again = to_row(row.cell, episode := to_episode(row), episode)
        of_training = {"policy_version": row.policy_version, "deal": row.deal}
        assert again.model_copy(update=of_training) == row
