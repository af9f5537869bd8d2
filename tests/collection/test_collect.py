import asyncio
import itertools
import threading

import anyio
import pytest

import rollout
from rollout import Decision, EndEpisode, Pool, Timeouts, TooManyFailures, UsageError
from rollout.testing import FaultRelay
from tests.support.history import collect_all, policy, seeds
from tests.support.processes import until


@pytest.fixture
async def pool(openenv_url):
    async with Pool(openenv_url, size=4) as pool:
        yield pool


def after_one_step(action):
    async def policy(episode):
        if episode.steps and isinstance(action, BaseException):
            raise action
        return action if episode.steps else {"add": 1}

    return policy


async def test_groups_hold_their_tasks_episodes(pool):
    async with rollout.collect(pool, policy, seeds(5, length=3), group_size=3) as groups:
        groups = [group async for group in groups]
    assert sorted(group.task["seed"] for group in groups) == list(range(5))
    for group in groups:
        assert [(each.task, each.sample) for each in group.episodes] == [
            (group.task, i) for i in range(3)
        ]
        for each in group.episodes:
            assert [step.done for step in each.steps] == [False, False, True]
            assert each.reward == sum(step.reward for step in each.steps)
            assert each.observation is each.steps[-1].observation


@pytest.mark.parametrize(
    ("second", "outcome", "penalised"),
    [
        ({"fail": "boom"}, "env_error", True),
        ({"sleep": 3}, "timeout", True),
        (KeyError("bug"), "policy_error", False),
    ],
)
async def test_a_failure_has_no_reward_and_is_not_resampled(
    openenv_url, second, outcome, penalised
):
    async with Pool(openenv_url, size=2, timeouts=Timeouts(step=2)) as pool:
        runs = (collect_all(pool, seeds(1), after_one_step(second), penalty=p) for p in (None, -5))
        [plain], [with_penalty] = await asyncio.gather(*runs)
    assert (plain.outcome, plain.reward, plain.attempts, len(plain.steps)) == (outcome, None, 1, 1)
    assert plain.error is not None
    assert with_penalty.reward == (-5 if penalised else None)


async def test_an_action_that_cannot_be_sent_is_a_forfeit(pool):
    [episode] = await collect_all(pool, seeds(1), after_one_step({"add": object()}))
    assert (episode.outcome, episode.reward) == ("truncated", episode.steps[0].reward)


async def test_truncation_keeps_the_reward(pool):
    [capped] = await collect_all(pool, seeds(1), after_one_step({}), max_steps=1)
    ending = after_one_step(EndEpisode("gave up", Decision(None), reward=-0.5))
    [ended] = await collect_all(pool, seeds(1), ending)
    assert (capped.outcome, capped.reward) == ("truncated", capped.steps[0].reward)
    assert (ended.outcome, ended.reward) == ("truncated", capped.reward - 0.5)
    assert ended.last_decision == Decision(None)


async def test_an_env_that_gives_no_reward_scores_none():
    async with Pool("builtin:wait", size=1) as pool:
        [episode] = await collect_all(pool, [{"steps": 2}], lambda episode: {})
    assert (episode.outcome, episode.reward) == ("done", None)


async def test_a_loss_past_the_budget_has_no_reward_even_with_a_penalty(openenv_url):
    async def doomed(episode):
        relay.plan("after")
        return {}

    async with FaultRelay(openenv_url) as relay, Pool(relay.url, size=1, resume="off") as pool:
        [episode] = await collect_all(pool, seeds(1), doomed, restarts=2, penalty=-1)
    assert (episode.outcome, episode.reward, episode.attempts) == ("lost", None, 3)


async def test_a_run_that_keeps_failing_stops_and_says_why(pool):
    endless = ({"seed": seed} for seed in itertools.count())
    with pytest.raises(TooManyFailures, match=r"50 env_error.*out of memory"):
        await collect_all(pool, endless, after_one_step({"fail": "out of memory"}))
    assert pool.stats().leased == 0


async def test_tasks_are_read_lazily_and_a_slow_reader_holds_the_collector_back(pool):
    drawn = itertools.count()
    tasks = ({"seed": next(drawn), "length": 1} for _ in itertools.count())
    async with rollout.collect(pool, policy, tasks) as groups:
        await anext(groups)
        await until(lambda: pool.stats().steps == 5)
        await anyio.wait_all_tasks_blocked()
        assert (next(drawn), pool.stats().leased) == (5, 0)


async def test_a_slow_episode_holds_nobody_up_and_leaving_stops_it(pool):
    async def first_is_stuck(episode):
        return {"sleep": 30 if episode.task["seed"] == 0 else 0}

    async with rollout.collect(pool, first_is_stuck, seeds(20, length=1)) as groups:
        arrived = {(await anext(groups)).task["seed"] for _ in range(19)}
    assert (arrived, pool.stats().leased) == (set(range(1, 20)), 0)


async def test_a_plain_policy_runs_off_the_loop_for_every_session_at_once():
    everyone = threading.Barrier(50)

    def blocking(episode):
        everyone.wait(60)
        return {}

    async with Pool("builtin:wait", size=50) as pool:
        episodes = await collect_all(pool, [{"steps": 1}] * 50, blocking)
    assert {each.outcome for each in episodes} == {"done"}


async def test_steps_keep_the_decision_and_the_action_as_it_was_sent(pool):
    action = {"echo": []}

    async def reuses_its_dict(episode):
        action["echo"].append(len(episode.steps))
        return Decision(action, policy_version=len(episode.steps))

    [episode] = await collect_all(pool, seeds(1, length=2), reuses_its_dict)
    assert [step.action for step in episode.steps] == [{"echo": [0]}, {"echo": [0, 1]}]
    assert [step.decision.policy_version for step in episode.steps] == [0, 1]


async def test_an_error_in_the_tasks_comes_after_what_was_started(pool):
    def tasks():
        yield from seeds(2)
        raise OSError("the task file is gone")

    async with rollout.collect(pool, policy, tasks()) as groups:
        assert {(await anext(groups)).task["seed"] for _ in range(2)} == {0, 1}
        with pytest.raises(OSError, match="task file"):
            await anext(groups)


@pytest.mark.parametrize("tasks", [{"seed": 1}, 5, [1, 2]])
async def test_tasks_that_are_not_reset_arguments_are_refused(pool, tasks):
    with pytest.raises(UsageError, match="seed"):
        await collect_all(pool, tasks)


@pytest.mark.parametrize(
    ("action", "outcome"),
    [({"typo": 1}, "truncated"), ("text", "truncated"), ({"fail": "boom"}, "env_error")],
)
async def test_a_decision_can_put_a_price_on_being_refused(pool, action, outcome):
    decision = Decision(action, reward_if_refused=-2)
    [episode] = await collect_all(pool, seeds(1), lambda episode: decision)
    assert (episode.outcome, episode.reward) == (outcome, -2 if outcome == "truncated" else None)


async def test_two_readers_share_the_groups_and_both_finish(pool):
    async def read():
        return [group.task["seed"] async for group in groups]

    async with rollout.collect(pool, policy, seeds(6, length=1)) as groups:
        one, other = await asyncio.gather(read(), read())
    assert sorted(one + other) == list(range(6))
