"""A replay that stores a training record with new scores."""

import asyncio

import pytest

import rollout
from rollout.store.reader import read_rows
from tests.support import runs


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_groups_stay_whole_and_get_the_advantages_of_their_new_scores(tmp_path):
    async def policy(episode):
        return {"guess": 10 * (1 + episode.sample) + len(episode.steps)}

    async def record(out, **options):
        options |= {"episodes": 4, "group_size": 3, "tree": rollout.Tree([1]), "max_steps": 3}
        async with (
            rollout.Pool("builtin:guess", size=2) as pool,
            rollout.collect(pool, policy, out=out, **options) as groups,
        ):
            assert len([group async for group in groups]) == 4

    old, new = tmp_path / "old", tmp_path / "new"
    asyncio.run(record(old, score=lambda episode: episode.sample))
    done = runs.rollout("replay", old, "builtin:guess", "--score", "sum", "--out", new)
    assert done.returncode == 0, done.stderr
    asyncio.run(rollout.rescore(old, out=tmp_path / "rescored", score="sum"))

    def credit(directory):
        return sorted(
            (row.task_index, row.sample, [step["advantage"] for step in row.steps])
            for row in read_rows(directory)
        )

    assert credit(new) == credit(tmp_path / "rescored") != credit(old)
    assert [row.sample for row in read_rows(new)] == [0, 1, 2] * 4
