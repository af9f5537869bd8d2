"""The embedded envs and their server."""

import json

import pytest
from websockets.asyncio.client import connect

from rollout import EnvError, Pool, Timeouts
from rollout_envs.builtin.guess import Guess
from rollout_envs.builtin.server import serve
from tests.support.doc_pages import served
from tests.support.history import collect_all, seeds, transcripts


async def test_the_best_policy_always_wins_and_the_random_one_repeats_itself():
    async with Pool("builtin:guess", size=16) as pool:
        best, once, twice = [
            await collect_all(pool, seeds(200), Guess.policies[name])
            for name in ("best", "random", "random")
        ]
    assert {each.reward for each in best} == {1.0}
    assert {each.reward for each in once} == {0.0, 1.0}
    assert transcripts(once) == transcripts(twice)


async def test_the_stock_client_works_against_rollout_serve():
    from tests.support.clients import GenericEnvClient

    with served("guess") as url:
        async with GenericEnvClient(base_url=url) as client:
            result = await client.reset(seed=3)
            while not result.done:
                seen = result.observation
                result = await client.step({"guess": (seen["low"] + seen["high"]) // 2})
            assert result.reward == 1.0
            assert (await client.state())["step_count"] == 7 - result.observation["turns_left"]


async def test_a_full_server_refuses_as_the_real_one_does(openenv_url):
    async def refusal(url):
        async with (
            Pool(url, size=1) as pool,
            pool.session(),
            connect(f"ws{url[4:]}/ws", proxy=None) as late,
        ):
            frame = json.loads(await late.recv())
            await late.wait_closed()
            del frame["data"]["message"]
            return frame, late.close_code

    async with serve(Guess, max_sessions=1) as url:
        assert await refusal(url) == await refusal(f"{openenv_url}/slots1")


async def test_a_bad_action_is_refused_by_the_published_schema():
    async with Pool("builtin:guess", size=1) as pool, pool.session() as env:
        assert (await pool.schema())["action"]["required"] == ["guess"]
        await env.reset(seed=1)
        with pytest.raises(EnvError, match=r"VALIDATION_ERROR.*guess"):
            await env.step({"guess": "seven"})
        assert (await env.step({"guess": 7})).observation["turns_left"] == 6


async def test_the_server_answers_pings_during_a_long_step():
    pool = Pool("builtin:wait", size=1, resume="off", timeouts=Timeouts(keepalive=0.5))
    async with pool, pool.session() as env:
        await env.reset()
        assert (await env.step({"wait_seconds": 1.5})).observation["step_count"] == 1
