import itertools
import json

import numpy as np
import pytest

from rollout import Feeder, Mix, Pool, UsageError, collect, report, run
from rollout.store.reader import read_rows
from rollout_envs.builtin.cue import ANSWERS
from tests.support import runs


def seeds(count=None):
    return ({"seed": seed} for seed in itertools.islice(itertools.count(), count))


@pytest.fixture
async def pool():
    async with Pool("builtin:cue", size=16) as pool:
        yield pool


def learner(pool, out, **options):
    """Wrong throughout until version 3, and right from then on."""

    async def policy(episode):
        return {"word": ANSWERS[episode.observation["cue"]] if feeder.version >= 3 else "no"}

    tasks = None if isinstance(pool, Mix) else seeds()
    feeder = Feeder(pool, policy, tasks, group_size=2, max_staleness=0, out=out, **options)
    return feeder


async def train(feeder, steps):
    for _ in range(steps):
        await feeder.take(4)
        feeder.resume()


async def test_a_report_draws_the_curve_of_each_env(pool, tmp_path):
    seen = []
    mix = Mix({"one": (pool, seeds(), 3), "two": (pool, seeds(), 1)})
    async with learner(mix, tmp_path, on_episode=seen.append) as feeder:
        await train(feeder, 5)
        assert feeder.metrics()["episodes/reward"] == pytest.approx(0.4)
        assert "episodes/reward" not in feeder.metrics()
    assert len(seen) == 40
    curves = {each.env: each for each in report(tmp_path).curves}
    for name, episodes in ("one", 6), ("two", 2):
        points = [(p.first, p.episodes, round(p.mean, 9)) for p in curves[name].points]
        assert points == [(version, episodes, version >= 3) for version in range(5)]
    shown = runs.rollout("report", tmp_path)
    assert "one, as it trained" in shown.stdout
    assert "Reward by policy version" in (tmp_path / "report.html").read_text()


async def test_a_resume_sets_aside_what_came_after_its_checkpoint(pool, tmp_path):
    async with learner(pool, tmp_path) as feeder:
        await train(feeder, 2)
        state = json.loads(json.dumps(feeder.state_dict()))
        await train(feeder, 2)
    with (tmp_path / "episodes.jsonl").open("a") as file:
        file.write('{"cell":"trai')
    async with learner(pool, tmp_path) as feeder:
        feeder.load_state_dict(state)
        with pytest.warns(UserWarning, match="held 16 episode"):
            await train(feeder, 3)
    rows = list(read_rows(tmp_path))
    assert sorted(row.task["seed"] for row in rows) == sorted([*range(20)] * 2)
    assert [row.policy_version for row in rows] == [v for v in range(5) for _ in range(8)]
    assert len((tmp_path / "retried.jsonl").read_text().splitlines()) == 16

    async with learner(pool, tmp_path) as feeder:
        with pytest.warns(UserWarning, match="held 40 episode"):
            await train(feeder, 1)
    assert len(list(read_rows(tmp_path))) == 8


async def test_dropped_groups_count_in_the_figures_and_the_record(pool, tmp_path):
    def score(episode):  # three tasks in four are won by all
        return float(episode.task["seed"] % 4 > 0 or episode.sample == 0)

    options = {"group_size": 4, "drop_uniform": True, "score": score, "out": tmp_path}
    async with collect(pool, lambda _: {"word": "sky"}, seeds(40), **options) as groups:
        visible = [reward async for group in groups for reward in group.rewards]
        figures = groups.metrics()
    assert sum(visible) / len(visible) == 0.25
    assert figures["episodes/reward"] == report(tmp_path).cells[0].mean == 0.8125
    assert (figures["groups/taken"], figures["groups/dropped"]) == (10, 30)


async def test_collects_add_to_one_record_and_keep_whole_groups(pool, tmp_path):
    for _ in range(10):
        job = collect(
            pool, lambda _: {"word": "sky"}, seeds(20), group_size=2, out=tmp_path, keep=0.5
        )
        async with job as groups:
            assert len([group async for group in groups]) == 20
    rows = [(row.task_index, row.sample) for row in read_rows(tmp_path)]
    assert 120 < len(rows) < 280
    assert rows == [(group, sample) for group in range(len(rows) // 2) for sample in (0, 1)]
    assert report(tmp_path).curves[0].over == "group"


async def test_a_run_and_a_record_never_share_a_directory(pool, tmp_path):
    await run("builtin:guess", episodes=1, out=tmp_path / "run")
    with pytest.raises(UsageError, match="holds a run"):
        async with learner(pool, tmp_path / "run"):
            pass
    async with learner(pool, tmp_path / "train") as feeder:
        await train(feeder, 1)
        with pytest.raises(UsageError, match="another run is writing"):
            async with learner(pool, tmp_path / "train"):
                pass
    with pytest.raises(UsageError, match="holds a training job"):
        await run("builtin:guess", episodes=1, out=tmp_path / "train")


async def test_bad_observers_are_named_and_their_errors_come_out(pool, tmp_path):
    async def waits(episode):
        pass

    for options, why in [({"on_episode": waits}, "plain function"), ({"keep": 0}, "keep is 0")]:
        with pytest.raises(UsageError, match=why):
            learner(pool, tmp_path, **options)
    async with learner(pool, None, on_episode=lambda episode: 1 / 0) as feeder:
        with pytest.raises(ZeroDivisionError):
            await feeder.take(1)


async def test_objects_in_a_task_are_stored_and_come_back_whole_after_a_resume(pool, tmp_path):
    def tasks():
        for n in range(8):
            yield {"seed": np.int64(n), "names": {"a", "b"}, "lines": iter("xy")}

    def score(episode):
        return float(episode.meta["names"] == {"a", "b"} and next(episode.meta["lines"]) == "x")

    state, rewards = None, []
    for _ in range(2):
        options = {"meta": ["names", "lines"], "score": score, "out": tmp_path}
        async with Feeder(pool, lambda _: {"word": "sky"}, tasks(), **options) as feeder:
            if state:
                feeder.load_state_dict(state)
            rewards += [group.rewards[0] for group in await feeder.take(4)]
            state = json.loads(json.dumps(feeder.state_dict(), allow_nan=False))
    assert rewards == [1.0] * 8
    assert sorted(row.task["seed"] for row in read_rows(tmp_path)) == list(range(8))


async def test_a_checkpoint_that_is_resumed_twice_into_a_new_record_doubles_nothing(pool, tmp_path):
    async with learner(pool, tmp_path / "old") as feeder:
        await train(feeder, 2)
        state = feeder.state_dict()
    for _ in range(2):
        async with learner(pool, tmp_path / "new") as feeder:
            feeder.load_state_dict(state)
            await train(feeder, 1)
    assert len(list(read_rows(tmp_path / "new"))) == 8


async def test_another_scorer_gets_a_curve_of_its_own(pool, tmp_path):
    one, other = (lambda episode: 1.0), (lambda episode: 0.0)
    for score in one, other, one:
        async with collect(
            pool, lambda _: {"word": "sky"}, seeds(2), score=score, out=tmp_path
        ) as job:
            assert len([group async for group in job]) == 2
    found = [(row.cell, row.reward) for row in read_rows(tmp_path)]
    assert found == [("training", 1)] * 2 + [("training (rule 2)", 0)] * 2 + [("training", 1)] * 2
    assert len(report(tmp_path).curves) == 2
