"""Whatever plays task i, an env that counts its resets deals it the i-th problem."""

import itertools

import pytest

import rollout
from tests.support import runs
from tests.support.world_envs import submit
from tests.support.worlds import drawn

COUNTER, GENERATOR = (f"local:tests.support.world_envs:{e}" for e in ("ClassCounter", "Generator"))


def by_task(groups):
    return {group.episodes[0].task_index: group.rewards for group in groups}


@pytest.mark.parametrize("same_start", [False, True])
async def test_each_collect_on_a_pool_begins_at_the_first_problem(same_start):
    async with rollout.Pool(GENERATOR, size=4) as pool:
        for _ in range(2):
            options = {"group_size": 2, "same_start": same_start}
            async with rollout.collect(pool, submit, [{}] * 5, **options) as groups:
                found = by_task([group async for group in groups])
            assert found == {at: [problem] * 2 for at, problem in enumerate(drawn(5))}


async def test_a_feeder_goes_on_through_epochs_and_a_checkpoint_and_is_replayed(tmp_path):
    groups, state = [], None
    for _ in range(2):
        tasks = itertools.cycle([{"seed": 1}, {"seed": 2}])
        async with (
            rollout.Pool(GENERATOR, size=4) as pool,
            rollout.Feeder(pool, submit, tasks, group_size=2, out=tmp_path, keep=0.7) as feeder,
        ):
            if state:
                feeder.load_state_dict(state)
            for _ in range(3):
                groups += await feeder.take(2)
                async with feeder.updating():
                    pass
            state = feeder.state_dict()
    found, problems = by_task(groups), drawn(20)
    assert len(found) == 12
    assert found == {at: [problems[at]] * 2 for at in found}
    replayed = runs.rollout("replay", tmp_path, GENERATOR)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


async def test_the_cells_of_a_sweep_get_the_same_problems_and_are_replayed(tmp_path):
    policy = '"tests.support.world_envs:submit"'
    (file := tmp_path / "sweep.toml").write_text(
        f'[envs.counter]\nurl = "{COUNTER}"\nepisodes = 6\nconcurrency = 4\n'
        f"[policies.one]\npolicy = {policy}\n[policies.two]\npolicy = {policy}\n"
    )
    result = await rollout.sweep(file, out=(out := tmp_path / "out"))
    assert [cell.doubts for cell in result.cells] == [[], []]
    assert [row["reward"] for row in runs.rows(out)] == [*range(6)] * 2
    replayed = runs.rollout("replay", out, COUNTER)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
