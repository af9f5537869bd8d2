import itertools
import json
from collections import Counter
from contextlib import AsyncExitStack

import anyio
import pytest

from rollout import (
    ConnectFailed,
    Feeder,
    Mix,
    Pool,
    RetryPolicy,
    SyncFeeder,
    SyncPool,
    TooManyFailures,
    UsageError,
    collect,
)
from rollout.collection import source
from tests.support.processes import free_port, until


def tasks(count=None, **more):
    return ({"n": n, "steps": 1, **more} for n in itertools.islice(itertools.count(), count))


async def quick(episode):
    return {}


def envs_of(groups):
    return Counter(group.episodes[0].env for group in groups)


@pytest.fixture
async def pools():
    async with AsyncExitStack() as stack:
        both = [await stack.enter_async_context(Pool("builtin:wait", size=8)) for _ in "ab"]
        yield both
        await until(lambda: not any(each.stats().leased for each in both))


async def train(feeder, steps, batch=4):
    taken = []
    for _ in range(steps):
        taken += await feeder.take(batch)
        async with feeder.updating():
            pass
    return taken


@pytest.mark.parametrize("staleness", [0, 1])
async def test_a_slower_env_keeps_its_share_and_weights_can_change(pools, staleness):
    async def uneven(episode):
        return {"wait_seconds": 0.02 * (episode.env == "a")}

    mix = Mix({"a": (pools[0], tasks(), 3), "b": (pools[1], tasks(), 1)})
    async with Feeder(mix, uneven, group_size=2, max_staleness=staleness) as feeder:
        assert abs(envs_of(await train(feeder, 10))["a"] - 30) <= 3 * staleness
        figures = feeder.metrics()
        assert (figures["groups/taken"], figures["a/mix/weight"]) == (40, 0.75)
        assert figures["a/mix/share"] == figures["a/episodes/count"] / 80
        assert all(type(value) is float for value in figures.values())
        mix.set_weights({"a": 0})
        await train(feeder, 2)
        assert envs_of(await train(feeder, 3)) == {"b": 12}
        assert "mix" not in [doubt.kind for doubt in feeder.doubts]


async def test_collect_holds_the_weights_and_each_env_has_its_own_options(pools):
    envs = {
        "a": (pools[0], tasks(30, steps=3), 3, {"max_steps": 1, "score": lambda episode: 7}),
        "b": (pools[1], tasks(10, steps=3), 1),
    }
    async with collect(Mix(envs), quick, group_size=2) as groups:
        got = [group async for group in groups]
        assert "mix" not in [doubt.kind for doubt in groups.doubts]
    assert envs_of(got) == {"a": 30, "b": 10}
    seen = {(e.env, len(e.steps), e.reward == 7) for group in got for e in group.episodes}
    assert seen == {("a", 1, True), ("b", 3, False)}


async def test_an_env_whose_tasks_run_out_is_named(pools):
    mix = Mix({"a": (pools[0], tasks(2), 1), "b": (pools[1], tasks(20), 1)})
    with pytest.warns(UserWarning, match="a has lost 1 of its turns.*tasks have run out"):
        async with collect(mix, quick) as groups:
            assert envs_of([group async for group in groups]) == {"a": 2, "b": 20}


@pytest.mark.parametrize("way", ["feeder", "collect"])
async def test_a_hung_env_stalls_no_other_and_is_named(pools, way):
    async def hangs_on_a(episode):
        return {"wait_seconds": 3600 * (episode.env == "a")}

    mix = Mix({"a": (pools[0], tasks(), 1), "b": (pools[1], tasks(), 1)}, max_wait=0.2)
    with pytest.warns(UserWarning, match="a has lost .* gave no group in"):
        if way == "feeder":
            async with Feeder(mix, hangs_on_a, group_size=2) as job:
                got = await train(job, 10)
                assert len(job.state_dict()["envs"]["a"]["owed"]) >= 4
        else:
            async with collect(mix, hangs_on_a, group_size=2) as job:
                got = [await anext(job) for _ in range(40)]
    assert envs_of(got) == {"b": 40}
    assert [doubt.kind for doubt in job.doubts].count("mix") == 1
    figures = job.metrics()
    assert (figures["a/mix/share"], figures["a/mix/behind"], figures["doubts/mix"]) == (0, 1, 1)


async def test_a_dead_env_stops_alone_and_its_error_ends_the_stream(pools):
    url = f"http://127.0.0.1:{free_port()}"
    async with Pool(url, size=4, retry=RetryPolicy(deadline=0.1)) as dead:
        mix = Mix({"dead": (dead, tasks(), 1), "b": (pools[1], tasks(12), 1)})
        with pytest.warns(UserWarning, match="dead has stopped, and the others go on"):
            async with Feeder(mix, quick) as feeder:
                assert envs_of(await train(feeder, 3)) == {"b": 12}
                with pytest.raises(ConnectFailed):
                    await feeder.take(4)


async def test_each_env_has_a_budget_and_one_that_recovers_comes_back_whole(pools, monkeypatch):
    monkeypatch.setattr(source, "_RETRY_AFTER", 0.05)
    broken = {"a"}

    async def policy(episode):
        if episode.env in broken:
            raise ValueError("no")
        return {}

    mix = Mix({"a": (pools[0], tasks(), 1), "b": (pools[1], tasks(), 1)})
    with pytest.warns(UserWarning, match="a has stopped.*50 of the last 50"):
        async with Feeder(mix, policy, group_size=4) as feeder:
            got = await train(feeder, 12)
            broken.clear()
            while envs_of(got[-16:])["a"] < 7 or not got[-1].complete:
                got += await train(feeder, 1)
            owed = [each["index"] for each in feeder.state_dict()["envs"]["a"]["owed"]]
            numbers = sorted([g.task["n"] for g in got if g.episodes[0].env == "a"] + owed)
            assert numbers == list(range(len(numbers)))
            broken.update("ab")
            with pytest.raises(TooManyFailures):
                await train(feeder, 1000)


async def test_a_dropped_group_is_replaced_from_its_own_env(pools):
    def score(episode):
        return episode.sample * (episode.env == "b" or episode.task["n"] % 4 == 0)

    mix = Mix({"a": (pools[0], tasks(), 1), "b": (pools[1], tasks(), 1)})
    async with Feeder(mix, quick, group_size=2, drop_uniform=True, score=score) as feeder:
        assert abs(envs_of(await train(feeder, 10))["a"] - 20) <= 4


def test_sync_pools_mix_and_resume_with_their_weights():
    saved, trained = None, []
    for _ in range(2):
        with SyncPool("builtin:wait", size=4) as a, SyncPool("builtin:wait", size=4) as b:
            mix = Mix({"a": (a, tasks(18), 1), "b": (b, tasks(6), 1)})
            with SyncFeeder(mix, quick, group_size=2) as feeder:
                if saved:
                    feeder.load_state_dict(json.loads(saved))
                else:
                    mix.set_weights({"a": 3})
                for _ in range(3):
                    trained += [(g.episodes[0].env, g.task["n"]) for g in feeder.take(4)]
                saved = json.dumps(feeder.state_dict())
            assert dict(mix.weights) == {"a": 3, "b": 1}
            assert b.stats().steps > 0
    assert sorted(trained) == [("a", n) for n in range(18)] + [("b", n) for n in range(6)]


def test_bad_mixes_are_named():
    pool = Pool("builtin:wait", size=1)
    for envs, why in [
        ({}, "dict of envs"),
        ({"a": (pool, [])}, "as \\(pool, tasks, weight\\)"),
        ({"a": (pool, [], -1)}, "weight of a is -1"),
        ({"a": (pool, [], float("nan"))}, "weight of a"),
        ({"a": (pool, [], 0)}, "every weight would be 0"),
        ({"a": (pool, {"seed": 1}, 1)}, "tasks is an iterable"),
        ({"a": (pool, [], 1, {"size": 1})}, "unknown option size"),
    ]:
        with pytest.raises(UsageError, match=why):
            Mix(envs)
    mix = Mix({"a": (pool, [], 1)})
    with pytest.raises(UsageError, match="no env 'b'"):
        mix.set_weights({"b": 1})
    with pytest.raises(UsageError, match="leave out the tasks"):
        Feeder(mix, quick, [])
    with pytest.raises(UsageError, match="tasks is an iterable"):
        Feeder(pool, quick)
    with pytest.raises(UsageError, match="a mix with the env a"):
        Feeder(pool, quick, []).load_state_dict(Feeder(mix, quick).state_dict())


async def test_one_slow_task_costs_its_env_only_a_few_turns(pools):
    async def slow_once(episode):
        return {"wait_seconds": 0.5 * ((episode.env, episode.task["n"]) == ("a", 5))}

    mix = Mix({"a": (pools[0], tasks(), 1), "b": (pools[1], tasks(), 1)}, max_wait=0.2)
    with pytest.warns(UserWarning, match="a has lost"):
        async with Feeder(mix, slow_once, stale_turns="wait") as feeder:
            got = await train(feeder, 60)
    assert envs_of(got)["a"] > 90
    assert 5 in [group.task["n"] for group in got if group.episodes[0].env == "a"]


async def test_a_hung_env_is_given_up_on_by_a_reader_that_polls(pools):
    async def hangs_on_a(episode):
        return {"wait_seconds": 3600 * (episode.env == "a")}

    mix, got = Mix({"a": (pools[0], tasks(), 1), "b": (pools[1], tasks(), 1)}, max_wait=0.2), []
    with pytest.warns(UserWarning, match="a has lost"):
        async with Feeder(mix, hangs_on_a, max_staleness=0) as feeder:
            for _ in range(200):
                with anyio.move_on_after(0.05):
                    got += await feeder.take(4)
                if got:
                    break
    assert envs_of(got) == {"b": 4}


def test_a_weight_that_was_changed_in_the_program_wins_over_the_saved_one():
    pool = Pool("builtin:wait", size=1)
    mix = Mix({"a": (pool, [], 1), "b": (pool, [], 0)})
    feeder = Feeder(mix, quick)
    mix.set_weights({"b": 5})
    again = Mix({"a": (pool, [], 0), "b": (pool, [], 0), "c": (pool, [], 1)})
    Feeder(again, quick).load_state_dict(feeder.state_dict())
    assert dict(again.weights) == {"a": 0, "b": 5, "c": 1}


async def test_dropped_groups_wait_for_a_reader_too(pools):
    async with collect(pools[0], quick, tasks(), group_size=2, drop_uniform=True):
        await until(lambda: pools[0].stats().steps >= 8 and not pools[0].stats().leased)
        await anyio.wait_all_tasks_blocked()
        assert pools[0].stats().resets < 20
