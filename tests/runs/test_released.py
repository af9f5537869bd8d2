"""Directories that a released version wrote must report and resume."""

import shutil
import warnings

import pytest

import rollout
from rollout.runs.reader import read_rows
from rollout.runs.rows import to_episode, to_row
from tests.support import released
from tests.support.processes import ROOT
from tests.support.run_folders import varied_run
from tests.support.runs import rows, stored

RELEASED = ROOT / "tests/fixtures/released"
WARNINGS = {"batched": "only the policy's class", "wrapper": "only the policy's class"}
WARNINGS["unseeded"] = "different problems"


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


async def test_a_resume_writes_down_what_a_wrapper_holds_and_then_holds_it_to_that(tmp_path):
    old = shutil.copytree(RELEASED / "batched", tmp_path / "old")
    with pytest.warns(UserWarning, match="released:halve_all"):
        await rollout.run(
            policy=rollout.batched(released.halve_all), episodes=2, max_steps=2, out=old
        )
    with pytest.raises(rollout.UsageError, match="wraps was"):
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
