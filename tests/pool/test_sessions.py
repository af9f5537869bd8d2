"""What a session sends, returns and refuses."""

import asyncio

import pytest
from pydantic import BaseModel

from rollout import (
    Adapter,
    EnvError,
    EpisodeLost,
    InvalidAction,
    Pool,
    ProtocolError,
    RetryPolicy,
    StepTimeout,
    Timeouts,
    UsageError,
)
from rollout_envs.adapters.codesensei import CodeSenseiDialect
from rollout_transports.dialects import Dialect
from rollout_transports.messages import encode
from tests.support.processes import until
from tests.support.scripted import observation, scripted


@pytest.fixture
async def server():
    async with scripted() as server:
        yield server


@pytest.fixture
async def pool(server):
    async with Pool(server.url, size=3) as pool:
        yield pool


async def test_values_round_trip_through_the_real_server(openenv_url):
    echo = {"big": 10**30, "text": "naïve 漢字 🎲 \x00", "nested": [[-(10**40)], None, 0.1]}
    async with Pool(openenv_url, size=1) as pool, pool.session() as env:
        first = await env.reset(seed=1, length=2)
        assert (first.reward, first.done, first.metadata) == (None, False, {})
        assert (await env.step({"echo": echo})).observation["echo"] == echo
        with pytest.raises(EnvError, match=r"VALIDATION_ERROR.*typo") as caught:
            await env.step({"typo": 1})
        assert caught.value.details["errors"][0]["loc"] == ["typo"]
        assert (await env.step({})).done
        assert (await env.state())["step_count"] == 2


@pytest.mark.parametrize(
    ("sent", "read"), [(True, 1.0), (3, 3.0), (0, 0.0), (None, None), (float("nan"), None)]
)
async def test_a_reward_is_a_float_or_none(pool, sent, read):
    async with pool.session() as env:
        await env.reset()
        reward = (await env.step({"reply": observation(reward=sent)})).reward
    assert (reward, type(reward)) == (read, type(read))


def looped():
    action = {}
    action["self"] = action
    return action


@pytest.mark.parametrize(
    "action",
    [{"a": object()}, {"a": {1}}, {"a": b"x"}, {"a": float("nan")}, looped(), "text", None, [1]],
    ids=lambda action: "",
)
async def test_an_action_that_is_not_json_fails_alone_and_unsent(server, pool, action):
    async with pool.sessions(2) as envs:
        await pool.gather_resets(envs)
        error, result = await pool.gather_steps(envs, [action, {"n": 1}])
        assert isinstance(error, InvalidAction)
        assert server.steps == [result.observation] == [{"n": 1}]
        assert (await envs[0].step({"n": 2})).observation == {"n": 2}


async def test_misuse_is_refused_with_nothing_sent(server, pool):
    async with pool.sessions(2) as envs:
        env = envs[0]
        with pytest.raises(UsageError, match="reset first"):
            await env.step({})
        await pool.gather_resets(envs)
        with pytest.raises(ValueError, match="2 sessions and 1 steps"):
            await pool.gather_steps(envs, [{}])
        with pytest.raises(ValueError, match="twice"):
            await pool.gather_steps([env, env], [{}, {}])
        last = {"reply": observation(done=True)}
        first, second = await asyncio.gather(env.step(last), env.step({}), return_exceptions=True)
        assert first.done
        assert "busy" in str(second)
        with pytest.raises(UsageError, match="is done"):
            await env.step({})
    with pytest.raises(UsageError, match="given back"):
        await env.reset()
    assert server.steps == [last]
    assert await pool.gather_steps([], []) == []


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Pool("builtin:guess", size=0), "size is 0"),
        (lambda: Pool([], size=1), "no endpoint"),
        (lambda: Pool("builtin:chess", size=1), "one of: guess"),
        (lambda: Pool("builtin:guess", size=1, resume="again"), "'attach', 'replay' or 'off'"),
        (lambda: Pool("builtin:guess", size=1, adapter="nope"), "one of:"),
        (lambda: Timeouts(step=0), "step is 0; use seconds, more than 0"),
        (lambda: RetryPolicy(tries=3), "tries"),
        (lambda: Adapter(volatile="timestamp"), "set of field paths"),
    ],
)
def test_bad_settings_name_the_cause(make, words):
    with pytest.raises(UsageError, match=words):
        make()


async def test_a_pool_must_be_open():
    with pytest.raises(UsageError, match="async with"):
        await Pool("builtin:guess", size=1).session().__aenter__()


async def test_the_callers_exception_comes_out_as_it_is(server):
    with pytest.raises(KeyError):
        async with Pool(server.url, size=1) as pool, pool.session():
            raise KeyError
    assert server.received[-1] == {"type": "close"}


async def test_closing_the_pool_ends_calls_and_waits_in_other_tasks():
    async def hold():
        async with pool.session() as env:
            await env.reset()
            await env.step({"wait_seconds": 600})

    async with Pool("builtin:wait", size=1) as pool:
        holders = asyncio.gather(hold(), hold(), return_exceptions=True)
        await until(lambda: pool.stats().resets == 1)
        assert repr(pool) == "<Pool builtin:wait: 1 of 1 leased, 1 open, 1 waiting>"
    assert [type(error) for error in await holders] == [UsageError, UsageError]


class Count(BaseModel):
    n: int = 0


class Counting(Adapter):
    action_model = observation_model = Count

    def fault(self, observation):
        return "the disk is full" if observation.n < 0 else None


async def test_an_adapter_types_observations_and_reports_faults(server):
    async with Pool(server.url, size=1, adapter=Counting) as pool, pool.session() as env:
        await env.reset()
        assert (await env.step(Count(n=2))).observation == Count(n=2)
        with pytest.raises(InvalidAction, match="n: Input should be"):
            await env.step({"n": "many"})
        with pytest.raises(EpisodeLost, match="disk is full"):
            await env.step({"n": -1})
        with pytest.raises(ProtocolError, match="does not fit Counting"):
            await env.reset(n="many")


async def test_an_adapters_step_timeout_yields_to_the_users():
    class Hasty(Adapter):
        step_timeout = 1

    async def step(**options):
        async with (
            Pool("builtin:wait", size=1, adapter=Hasty, **options) as pool,
            pool.session() as env,
        ):
            await env.reset()
            return await env.step({"wait_seconds": 1.5})

    default, given = await asyncio.gather(
        step(), step(timeouts=Timeouts(step=120)), return_exceptions=True
    )
    assert isinstance(default, StepTimeout)
    assert given.observation["step_count"] == 1


async def test_a_batch_is_whole_under_a_task_factory_that_starts_tasks_at_once(server):
    # Python 3.11 has no such factory, and there this checks the plain case.
    asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))
    async with Pool(server.url, size=2, resume="off") as pool, pool.sessions(2) as envs:
        await pool.gather_resets(envs)
        envs[1].channel.lease.slot.link.abort()
        first, second = await pool.gather_steps(envs, [{"n": 1}, {}])
    asyncio.get_running_loop().set_task_factory(None)
    assert (first.observation, type(second)) == ({"n": 1}, EpisodeLost)


async def test_a_loop_over_refused_calls_can_be_cancelled(pool):
    async with pool.sessions(1) as envs:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                while True:
                    await pool.gather_steps(envs, [{}])


@pytest.mark.parametrize("dialect", [Dialect(), CodeSenseiDialect()], ids=["standard", "flat"])
def test_a_lone_surrogate_in_an_action_is_sent_escaped(dialect):
    assert rb'"\ud83d"' in dialect.frame("step", encode({"proposed_fix": "\ud83d"}))


async def test_stats_are_a_frozen_snapshot(openenv_url):
    async with Pool(openenv_url, size=1) as pool, pool.session() as env:
        before = pool.stats()
        await env.reset(seed=1)
        assert (before.resets, pool.stats().resets) == (0, 1)
        assert len({before, pool.stats(), pool.stats()}) == 2
        with pytest.raises(AttributeError):
            before.resets = 0
