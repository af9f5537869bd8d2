"""A stock server's `session_timeout` closes an idle env, and says nothing."""

import anyio
import pytest
from fastapi import FastAPI, WebSocket

from rollout import Pool, run
from rollout.testing import FaultRelay
from tests.support.by_hand import serving
from tests.support.processes import Server, until


@pytest.mark.slow
async def test_a_turn_longer_than_the_servers_timeout_keeps_its_env(tmp_path):
    async def policy(episode):
        await anyio.sleep(9 * (len(episode.steps) == 1))
        return {"touch": str(tmp_path / "steps")}

    with Server("tests.support.score_envs:reaping") as server:
        result = await run(server.url, policy, episodes=4, max_steps=5, resume="off")
    assert (result.cells[0].mean_reward, result.cells[0].outcomes) == (3, {"done": 4})
    assert ((tmp_path / "steps").read_text(), result.stats.lost) == ("x" * 12, 0)


@pytest.mark.slow
async def test_a_socket_that_waits_in_the_pool_keeps_its_env():
    with Server("tests.support.score_envs:reaping") as server:
        async with Pool(server.url, size=1) as pool:
            async with pool.session() as env:
                await env.reset()
            await anyio.sleep(9)
            async with pool.session() as env:
                assert (await env.reset()).observation["closed"] is False


async def test_a_step_just_behind_a_nudge_gets_its_own_reply(openenv_url):
    async with FaultRelay(openenv_url) as relay, Pool(relay.url, size=1) as pool:
        async with pool.session() as env:
            await env.reset(seed=1)
            link = env.channel.lease.slot.link
            nudge, steps = link.send_keep_awake, []

            def nudge_and_step(frame):
                nudge(frame)
                link.send("step", b'{"add": 2}', lambda reply, raw: steps.append(reply))

            link.send_keep_awake = nudge_and_step
            await until(lambda: steps)
            link.send_keep_awake = nudge
        assert steps[0].observation["total"] == 2
        assert relay.requests == 2 + len(steps)  # a nudge is no request, and meets no fault


async def test_another_server_is_never_nudged():
    app, frames, asked = FastAPI(), [], []

    @app.post("/mcp")
    async def mcp():
        asked.append(True)
        return {"jsonrpc": "2.0", "result": {}}

    @app.websocket("/ws")
    async def converse(socket: WebSocket):
        await socket.accept()
        async for frame in socket.iter_json():
            frames.append(frame["type"])
            data = {"observation": {}, "reward": None, "done": False}
            kind = "state" if frame["type"] == "state" else "observation"
            await socket.send_json({"type": kind, "data": data})

    async with serving(app) as url, Pool(url, size=1) as pool, pool.session() as env:
        await env.reset()
        await until(lambda: asked)
        await anyio.sleep(0.8)  # in which a stock server is nudged
        await env.step({})
        assert (frames, asked) == (["state", "reset", "step"], [True])
