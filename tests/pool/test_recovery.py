"""Dropped links, against the real openenv server."""

import anyio
import pytest
from structlog.testing import capture_logs

from rollout import (
    Adapter,
    ConnectFailed,
    EnvError,
    EpisodeLost,
    Pool,
    RetryPolicy,
    StepResult,
    StepTimeout,
    Timeouts,
    UsageError,
)
from rollout.testing import FaultRelay
from tests.support.history import advance, collect_all, is_genuine, origin, seeds, transcripts
from tests.support.processes import until

CUTS = pytest.mark.parametrize("fault", ["before", "after", "idle"])


async def play_in_lockstep(pool):
    """200 episodes of 10 steps, each as its results up to the first error."""
    episodes = []
    for first in range(0, 200, 50):
        async with pool.sessions(50) as envs:
            firsts = await pool.gather_resets(envs, [{"seed": first + i} for i in range(50)])
            batch = [[result] for result in firsts]
            for turn in range(10):
                results = await pool.gather_steps(envs, [{"add": turn}] * 50)
                for episode, result in zip(batch, results, strict=True):
                    if isinstance(episode[-1], StepResult):
                        episode.append(result)
                    else:
                        assert isinstance(result, UsageError)
        episodes += batch
    return episodes


@pytest.fixture(scope="module")
def undisturbed_batches(openenv_url):
    async def play():
        async with Pool(openenv_url, size=50) as pool:
            return await play_in_lockstep(pool)

    return anyio.run(play)


@pytest.fixture(scope="module")
def undisturbed_episodes(openenv_url):
    async def play():
        async with Pool(openenv_url, size=32) as pool:
            return await collect_all(pool, seeds(200))

    return anyio.run(play)


@CUTS
async def test_seeded_batches_equal_the_undisturbed_run(openenv_url, undisturbed_batches, fault):
    relay = FaultRelay(openenv_url, rate=0.02, faults=[fault])
    async with relay, Pool(relay.url, size=50) as pool:
        assert await play_in_lockstep(pool) == undisturbed_batches
    assert all(episode[-1].done for episode in undisturbed_batches)
    assert (pool.stats().steps, pool.stats().lost) == (2000, 0)
    assert pool.stats().replays >= 20


@CUTS
async def test_seeded_collection_equals_the_undisturbed_run(
    openenv_url, undisturbed_episodes, fault
):
    relay = FaultRelay(openenv_url, rate=0.02, faults=[fault])
    async with relay, Pool(relay.url, size=32) as pool:
        episodes = await collect_all(pool, seeds(200))
    assert transcripts(episodes) == transcripts(undisturbed_episodes)
    assert [(each.outcome, each.attempts) for each in episodes] == [("done", 1)] * 200
    assert relay.injected[fault] >= 20


@CUTS
async def test_unseeded_batches_are_right_or_lost(openenv_url, fault):
    relay = FaultRelay(f"{openenv_url}/unseeded", rate=0.02, faults=[fault])
    async with relay, Pool(relay.url, size=50) as pool:
        episodes = await play_in_lockstep(pool)
    losses = [episode.pop() for episode in episodes if isinstance(episode[-1], EpisodeLost)]
    for first, *steps in episodes:
        chain = first.observation["chain"]
        for turn, step in enumerate(steps):
            assert step.observation["chain"] == (chain := advance(chain, turn))
    assert 10 <= len(losses) == pool.stats().lost == sum(len(each) < 11 for each in episodes)
    assert {(loss.step, loss.field) for loss in losses} == {(0, "chain")}


@CUTS
async def test_unseeded_collection_restarts_what_was_damaged(openenv_url, fault):
    relay = FaultRelay(f"{openenv_url}/unseeded", rate=0.02, faults=[fault])
    async with relay, Pool(relay.url, size=32) as pool:
        episodes = await collect_all(pool, seeds(200), restarts=20)
    assert [(each.outcome, len(each.steps)) for each in episodes] == [("done", 10)] * 200
    assert all(is_genuine(each, seeded=False) for each in episodes)
    assert sum(each.attempts - 1 for each in episodes) == pool.stats().lost >= 10


@pytest.fixture
async def relay(openenv_url):
    async with FaultRelay(openenv_url) as relay:
        yield relay


async def chain_after(env, *adds):
    for add in adds:
        result = await env.step({"add": add})
    return result.observation["chain"]


@pytest.mark.parametrize("code", [None, 1000, 1001, 1011, 1012, 1013, 4000])
async def test_any_kind_of_drop_is_recovered(relay, code):
    relay.close_code = code
    async with Pool(relay.url, size=1) as pool, pool.session() as env:
        relay.plan("after", None, None, None, "after")
        await env.reset(seed=1)
        with capture_logs() as events:
            assert await chain_after(env, 2, 3) == advance(advance(origin(1), 2), 3)
    assert (pool.stats().reconnects, pool.stats().replays) == (2, 1)
    assert [(each["event"], each["endpoint"], each["session"]) for each in events] == [
        ("link_lost", relay.url, 1),
        ("replayed", relay.url, 1),
    ]


async def test_keepalive_finds_a_blackhole(relay):
    timeouts = Timeouts(keepalive=1)
    async with Pool(relay.url, size=1, timeouts=timeouts) as pool, pool.session() as env:
        await env.reset(seed=1)
        relay.blackhole()
        assert await chain_after(env, 2) == advance(origin(1), 2)
        replays = pool.stats().replays
        await env.step({"sleep": 2.5})  # slow, but it answers pings
    assert pool.stats().replays == replays >= 1


async def test_without_keepalive_a_blackhole_is_a_timeout(relay):
    timeouts = Timeouts(keepalive=None, step=2)
    async with Pool(relay.url, size=1, timeouts=timeouts) as pool, pool.session() as env:
        await env.reset(seed=1)
        relay.plan("blackhole")
        with pytest.raises(StepTimeout, match="2 s"):
            await env.step({})


async def test_a_step_that_raised_is_replayed_too(relay):
    async with Pool(relay.url, size=1) as pool, pool.session() as env:
        await env.reset(seed=1)
        for action in ({"add": 5, "fail": "boom"}, {"unknown": 1}):
            with pytest.raises(EnvError):
                await env.step(action)
        relay.plan("before")
        assert await chain_after(env, 2) == advance(advance(origin(1), 5), 2)


@pytest.mark.parametrize("text", ["connection closed", "received 1011 (internal error)", ""])
async def test_an_env_error_is_never_taken_for_a_drop(relay, text):
    async with Pool(relay.url, size=1) as pool, pool.session() as env:
        await env.reset(seed=1)
        with pytest.raises(EnvError) as caught:
            await env.step({"add": 1, "fail": text})
        assert (await env.step({})).observation["total"] == 1
    assert (caught.value.code, caught.value.details["message"]) == ("EXECUTION_ERROR", text)
    assert pool.stats().reconnects == 0


async def test_an_action_that_the_server_hangs_up_over_is_sent_once(relay):
    async with Pool(relay.url, size=1) as pool, pool.session() as env:
        await env.reset(seed=1)
        before = relay.requests
        with pytest.raises(EnvError) as caught:
            await env.step({"poison": True})
        with pytest.raises(UsageError, match="reset"):
            await env.step({})
        assert (caught.value.code, relay.requests) == ("SESSION_ERROR", before + 1)
        assert (await env.reset(seed=2)).observation["chain"] == origin(2)


async def test_an_action_that_ends_the_session_is_not_retried_without_end(openenv_url):
    async def fatal(episode):
        return {"end": "session"}

    async with Pool(openenv_url, size=1) as pool:
        [episode] = await collect_all(pool, seeds(1), fatal, penalty=-1)
    assert (episode.outcome, episode.reward, episode.attempts) == ("lost", None, 1)
    assert "each of the 5 times" in str(episode.error)


@pytest.mark.parametrize("pad", [0, 5000], ids=["kept whole", "kept as digests"])
async def test_a_clock_loses_the_episode_unless_it_is_volatile(openenv_url, pad):
    async def play(**options):
        async with Pool(relay.url, size=1, **options) as pool, pool.session() as env:
            await env.reset(seed=1)
            await env.step({"add": 1, "pad": pad})
            relay.plan("after")
            return await chain_after(env, 2)

    async with FaultRelay(f"{openenv_url}/clock") as relay:
        with pytest.raises(EpisodeLost, match=r"step 0 in 'result\.at'"):
            await play()
        assert await play(adapter=Adapter(volatile={"result.at"})) == advance(
            advance(origin(1), 1), 2
        )


@pytest.mark.parametrize(
    "options", [{"resume": "off"}, {"adapter": Adapter(replayable=False)}], ids=["off", "declared"]
)
async def test_without_replay_a_drop_is_a_loss_and_the_session_can_be_reset(relay, options):
    async with Pool(relay.url, size=1, **options) as pool, pool.session() as env:
        await env.reset(seed=1)
        relay.plan("after")
        with pytest.raises(EpisodeLost, match="replay is off"):
            await env.step({})
        with pytest.raises(UsageError):
            await env.state()
        await env.reset(seed=2)
        assert await chain_after(env, 3) == advance(origin(2), 3)


async def test_changing_an_action_or_a_result_afterwards_does_not_spoil_a_replay(relay):
    async with Pool(relay.url, size=1) as pool, pool.session() as env:
        (await env.reset(seed=1)).observation.clear()
        action = {"add": 1, "pad": 5000}
        (await env.step(action)).observation.clear()
        action["add"] = 99
        relay.plan("before")
        assert await chain_after(env, 2) == advance(advance(origin(1), 1), 2)


async def test_state_after_a_drop_describes_the_same_episode(relay):
    async with Pool(relay.url, size=1) as pool, pool.session() as env:
        await env.reset(seed=1, length=2)
        await chain_after(env, 1, 1)
        relay.cut()
        await until(lambda: pool.stats().open == 0)
        assert (await env.state())["step_count"] == 2


async def test_a_reset_that_is_always_cut_ends_with_the_retry_policy(relay):
    async with (
        Pool(relay.url, size=1, retry=RetryPolicy(attempts=3)) as pool,
        pool.session() as env,
    ):
        relay.plan("before", None, "before", None, "before")
        with pytest.raises(ConnectFailed, match="every try"):
            await env.reset()
    assert relay.injected["before"] == 3


async def test_no_late_reply_answers_a_later_request(openenv_url):
    async with Pool(openenv_url, size=1, timeouts=Timeouts(step=2)) as pool, pool.session() as env:
        await env.reset(seed=1)
        with pytest.raises(StepTimeout):
            await env.step({"add": 100, "sleep": 2.2})
        await env.reset(seed=2)
        with anyio.move_on_after(0.05) as scope:
            await env.step({"add": 100, "sleep": 0.3})
        with pytest.raises(UsageError, match="cancelled"):
            await env.step({})
        assert scope.cancelled_caught
        assert (await env.reset(seed=3)).observation["chain"] == origin(3)
        assert (await env.step({"add": 1, "sleep": 0.5})).observation["total"] == 1


async def test_a_slow_session_does_not_hold_up_the_recovery_of_another(relay):
    async with Pool(relay.url, size=2) as pool, pool.sessions(2) as envs:
        await pool.gather_resets(envs, seeds(2))
        relay.plan("before", "before")
        async with anyio.create_task_group() as group:
            group.start_soon(pool.gather_steps, envs, [{"sleep": 60}, {"add": 1}])
            await until(lambda: pool.stats().steps == 1, timeout=30)
            group.cancel_scope.cancel()


async def test_a_slow_replay_does_not_spend_the_retry_deadline(relay):
    async with (
        Pool(relay.url, size=1, retry=RetryPolicy(deadline=1)) as pool,
        pool.session() as env,
    ):
        await env.reset(seed=1)
        await env.step({"add": 1, "sleep": 1.2})
        relay.plan("before", None, None, None, "before")
        assert await chain_after(env, 2) == advance(advance(origin(1), 1), 2)
    assert pool.stats().replays == 2
