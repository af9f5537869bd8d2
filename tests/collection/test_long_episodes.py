"""Long episodes go on across weight updates, and the trainer does not wait for them."""

import asyncio
import itertools
import json
import random
import selectors
from statistics import fmean
from types import SimpleNamespace

import pytest

from rollout import (
    Decision,
    EndEpisode,
    Feeder,
    Mix,
    Pool,
    SyncFeeder,
    SyncPool,
    UsageError,
    flatten,
)
from rollout.collection import durations
from rollout.store.reader import read_rows
from tests.support.processes import until

pytestmark = pytest.mark.filterwarnings("ignore:unrewarded", "ignore:identical_tasks")


def numbered(count=None, steps=1):
    return ({"n": n, "steps": steps} for n in itertools.islice(itertools.count(), count))


def numbers(groups):
    return sorted(group.task["n"] for group in groups)


class SkipsAhead(selectors.DefaultSelector):
    """Gives a loop a clock that moves only while `is_idle`, so the machine's speed is no matter."""

    now, is_idle = 0.0, bool

    def select(self, timeout=None):
        if timeout and self.is_idle():
            self.now, timeout = self.now + timeout, 0
        return super().select(timeout)


def not_yet_taken(state):
    env = state["envs"][""] if state else {"owed": [], "drawn": 0}
    return {each["index"] for each in env["owed"]} | set(range(env["drawn"], 10_000))


@pytest.fixture
def simulate(monkeypatch):
    """Trains in simulated time on tasks that take `seconds(draw)`, with updates of `update`."""

    async def train(clock, seconds, update, takes, count, size, state, options):
        draw, asleep, taken = random.Random(1), set(), []

        async def policy(episode):
            asleep.add(id(episode))
            await asyncio.sleep(episode.task["seconds"])
            asleep.remove(id(episode))
            return {}

        tasks = (task | {"seconds": seconds(draw)} for task in numbered())
        async with (
            Pool("builtin:wait", size=size) as pool,
            Feeder(pool, policy, tasks, **options) as feeder,
        ):
            if state:
                feeder.load_state_dict(state)
            scheduler = feeder._mixer.sources[0].scheduler
            clock.is_idle = lambda: len(asleep) >= min(scheduler.playing, size)
            for _ in range(takes):
                for group in await feeder.take(count):
                    first = min(each.steps[0].decision.policy_version for each in group.episodes)
                    age = feeder.version - first
                    taken.append(SimpleNamespace(**group.task, age=age, at=clock.now))
                await asyncio.sleep(update)
                feeder.resume()
            clock.is_idle = bool
            saved = json.loads(json.dumps(feeder.state_dict()))
            before, after = (not_yet_taken(each) for each in (state, saved))
            assert sorted(each.n for each in taken) == sorted(before - after)
            return taken, feeder.metrics(), saved

    def simulate(seconds, *, update=1, takes, count=8, size=64, state=None, **options):
        loop = asyncio.SelectorEventLoop(clock := SkipsAhead())
        loop.time = lambda: clock.now
        monkeypatch.setattr(durations, "monotonic", loop.time)
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(train(clock, seconds, update, takes, count, size, state, options))

    return simulate


def even(draw):
    return draw.uniform(0.7, 1.3)


def lognormal(draw):
    return draw.lognormvariate(0, 0.5)


def one_in_eight(draw, spread=even):
    return spread(draw) * (10 if draw.random() < 1 / 8 else 1)


@pytest.mark.parametrize(
    ("count", "update", "spread"), [(8, 1, even), (4, 1 / 2, lognormal), (1, 1 / 10, even)]
)
def test_by_default_the_trainer_hardly_waits_and_long_tasks_keep_their_share(
    simulate, count, update, spread
):
    kinds, shorts = [], []

    def seconds(draw):
        if not kinds:
            kinds.extend(draw.sample([10] * 2 + [1] * 14, 16))
        shorts.append(spread(draw))
        return shorts[-1] * kinds.pop()

    taken, figures, _ = simulate(seconds, update=update, takes=int(150 / update), count=count)
    ages = [each.age for each in taken if each.seconds == shorts[each.n]]
    assert figures["trainer/waiting"] < 0.1
    assert 1 - len(ages) / len(taken) == pytest.approx(1 / 8, abs=0.02)
    assert (figures["groups/put_back"], figures["tokens/masked"]) == (0, 0)
    assert figures["groups/late"] == sum(each.age > 1 for each in taken)
    assert fmean(ages) < 1.3 / update + 1.5  # most of which passed while they played


def test_training_goes_on_at_its_pace_after_a_checkpoint(simulate):
    options = {"update": 1 / 4, "count": 2}
    _, _, state = simulate(one_in_eight, takes=160, **options)
    taken, figures, _ = simulate(one_in_eight, takes=120, state=state, **options)
    assert taken[0].at < 2
    assert figures["trainer/waiting"] < 0.15
    taken, _, _ = simulate(one_in_eight, takes=20, state=state, max_staleness=1, **options)
    assert max(each.age for each in taken) == 1


def test_groups_are_fresh_again_once_the_long_tasks_are_over(simulate):
    drawn = itertools.count()
    taken, _, state = simulate(
        lambda draw: one_in_eight(draw) if next(drawn) < 100 else even(draw),
        update=1 / 4,
        takes=100,
        count=4,
    )
    assert max(each.age for each in taken if each.seconds < 2) > 2
    assert max(each.age for each in taken[-40:]) == 1
    assert "window" not in state


def test_a_slow_start_makes_no_group_older(simulate):
    drawn = itertools.count()
    taken, _, _ = simulate(lambda draw: even(draw) + 30 * (next(drawn) < 16), update=0.1, takes=20)
    assert max(each.age for each in taken) == 1


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"max_staleness": 1}, 1),
        ({"stale_turns": "wait"}, 1),
        ({"oversample": 1}, 1),
        ({"max_staleness": 0, "stale_turns": "keep"}, 0),
    ],
)
def test_a_bound_that_was_asked_for_holds(simulate, options, bound):
    taken, figures, _ = simulate(one_in_eight, takes=10, **options)
    assert max(each.age for each in taken) == bound
    assert figures["trainer/waiting"] > 0.5


@pytest.mark.parametrize(("update", "size"), [(0.01, 64), (1, 64), (0.3, 5)])
def test_tasks_of_like_length_stay_within_one_version(simulate, update, size):
    taken, figures, _ = simulate(
        lambda draw: draw.uniform(0.6, 1.4), update=update, takes=15, size=size, group_size=2
    )
    assert max(each.age for each in taken) <= 1
    assert figures["groups/put_back"] == 0


async def step(feeder, count):
    groups = await feeder.take(count)
    async with feeder.updating():
        return groups


def until_released(held):
    """A policy under which the tasks in `held` go on, with a token for each step."""

    async def play(episode):
        if episode.steps and episode.task["n"] not in held:
            raise EndEpisode
        prompt = [1] * (2 * len(episode.steps) + 1)
        wait = 0.01 * (episode.task["n"] in held)
        return Decision({"wait_seconds": wait}, prompt_ids=prompt, completion_ids=[1])

    return play


@pytest.mark.parametrize("way", ["keep", "mask"])
async def test_a_long_episode_goes_on_across_updates(way, tmp_path):
    held, taken, ended = {0}, [], []
    options = {"stale_turns": way, "out": tmp_path, "on_episode": ended.append}
    async with (
        Pool("builtin:wait", size=16) as pool,
        Feeder(pool, until_released(held), numbered(steps=None), **options) as feeder,
    ):
        for _ in range(4):
            taken += await step(feeder, 2)
        state = json.loads(json.dumps(feeder.state_dict()))
        assert state["envs"][""]["owed"][0]["index"] == 0
        held.clear()
        await until(lambda: any(each.task["n"] == 0 for each in ended))
        while 0 not in numbers(groups := await feeder.take(2)):
            taken += groups
            feeder.resume()
        now, figures = feeder.version, feeder.metrics()
    [episode] = next(group.episodes for group in groups if group.task["n"] == 0)
    versions = [each.decision.policy_version for each in episode.steps]
    assert (versions[0], episode.attempts, feeder.put_back) == (0, 1, 0)
    assert now == 4 if way == "mask" else now <= 5
    is_stale = [way == "mask" and version < now - 1 for version in versions]
    assert [each.decision.info.get("stale", False) for each in episode.steps] == is_stale
    assert flatten(episode).mask[::2] == [int(not each) for each in is_stale]
    steps = [it for group in taken + groups for each in group.episodes for it in each.steps]
    assert figures["tokens/count"] == len(steps)
    assert figures["tokens/masked"] == sum("stale" in each.decision.info for each in steps)
    assert figures["turns/staleness"] <= 1 or way == "keep"
    [row] = [row for row in read_rows(tmp_path) if row.task["n"] == 0]
    assert row.policy_version == 0


async def test_episodes_that_never_end_take_no_more_than_the_pool():
    held, tasks, taken = set(range(0, 1000, 2)), numbered(steps=None), []
    async with (
        Pool("builtin:wait", size=4) as pool,
        Feeder(pool, until_released(held), tasks) as feeder,
    ):
        while len(taken) < 3:
            taken += await step(feeder, 1)
        for _ in range(2):
            feeder.resume()
        with pytest.warns(UserWarning, match="long episodes hold all 4 sessions"):
            while not feeder._has_warned:
                with pytest.raises(TimeoutError, match="4 are still in play"):
                    await feeder.take(1, timeout=0.3)
                feeder.resume()
        assert numbers(taken) == [1, 3, 5]
        assert feeder.state_dict()["envs"][""]["drawn"] == 7
        held.clear()
        while not {0, 2, 4, 6} <= set(numbers(taken)):
            taken += await step(feeder, 4)
    assert len(set(numbers(taken))) == len(taken)


async def test_a_take_whose_groups_are_all_long_starts_others():
    async with (
        Pool("builtin:wait", size=16) as pool,
        Feeder(pool, until_released({1, 2, 3}), numbered(steps=None)) as feeder,
    ):
        assert numbers(await step(feeder, 1) + await step(feeder, 1)) == [0, 4]


async def test_a_slow_env_of_a_mix_keeps_its_weight_and_stalls_no_update():
    held = set(range(1000))
    slow = until_released(held)

    async def policy(episode):
        return await slow(episode) if episode.env == "slow" else {}

    async with Pool("builtin:wait", size=32) as pool:
        mix = Mix({"slow": (pool, numbered(steps=None), 1), "quick": (pool, numbered(), 3)})
        async with Feeder(mix, policy) as feeder:
            taken = [group for _ in range(5) for group in await step(feeder, 4)]
            assert {group.episodes[0].env for group in taken} == {"quick"}
            held.clear()
            taken += [group for _ in range(30) for group in await step(feeder, 4)]
            assert "mix" not in [doubt.kind for doubt in feeder.doubts]
    assert sum(group.episodes[0].env == "slow" for group in taken) == pytest.approx(35, abs=4)


async def test_a_hung_env_leaves_some_of_a_shared_pool_to_the_others():
    async def policy(episode):
        return {"wait_seconds": 3600 * (episode.env == "hung")}

    async with Pool("builtin:wait", size=8) as pool:
        mix = Mix({"hung": (pool, numbered(), 1), "quick": (pool, numbered(), 1)}, max_wait=0.2)
        with pytest.warns(UserWarning, match="hung has lost"):
            async with Feeder(mix, policy) as feeder:
                taken = [group for _ in range(20) for group in await step(feeder, 1)]
    assert {group.episodes[0].env for group in taken} == {"quick"}


def test_a_take_that_times_out_loses_nothing():
    held = {1}
    with (
        SyncPool("builtin:wait", size=4) as pool,
        SyncFeeder(pool, until_released(held), numbered(3, steps=None)) as feeder,
    ):
        for timeout in 0, 0.05:
            with pytest.raises(TimeoutError, match=r"3 group.* not ready .* take again"):
                feeder.take(3, timeout=timeout)
        with pytest.raises(UsageError, match="timeout is -1"):
            feeder.take(3, timeout=-1)
        held.clear()
        assert numbers(feeder.take(3, timeout=60)) == [0, 1, 2]
        assert feeder.take(3, timeout=0) == []


def test_oversampling_cannot_be_combined_with_playing_on():
    with pytest.raises(UsageError, match="oversample cuts long groups"):
        Feeder(Pool("builtin:wait", size=1), print, [], oversample=1, stale_turns="mask")
