"""A server with no state and no count of steps, which answers any step with a 200."""

import pytest
from fastapi import FastAPI
from fastapi.responses import Response

from rollout import Pool
from tests.support.by_hand import LEFT, RIGHT, Move, serving
from tests.support.processes import until


def silent_app():
    app, games = FastAPI(), []
    app.state.status, app.state.looks = None, 0
    app.post("/reset")(lambda: games.append([]) or {"observation": {"moves": []}})

    @app.post("/step")
    def step(action: Move):
        if not games:
            return {"observation": {}, "reward": 0, "done": True, "info": {"error": "no episode"}}
        games[-1].append(action.move)
        return {"observation": {"moves": games[-1]}, "reward": 1, "done": False}

    @app.options("/health")
    def look():
        app.state.looks += 1
        return Response(status_code=app.state.status or 405)

    return app, games


@pytest.mark.parametrize("steps", [0, 2])
async def test_a_restart_during_a_turn_is_replayed(steps):
    app, games = silent_app()
    async with serving(app) as url, Pool(url, size=1) as pool, pool.session() as env:
        await env.reset()
        for _ in range(steps):
            await env.step(LEFT)
        games.clear()
        app.state.status = 502
        await until(lambda: env.channel.lease.slot.link.error)
        result = await env.step(RIGHT)
    assert (result.reward, result.observation["moves"]) == (1, ["left"] * steps + ["right"])


async def test_a_slow_turn_on_a_server_that_stays_up_repeats_nothing():
    app, games = silent_app()
    app.state.status = 429
    async with serving(app) as url, Pool(url, size=1) as pool, pool.session() as env:
        await env.reset()
        await until(lambda: app.state.looks > 1)
        await env.step(RIGHT)
    assert games == [["right"]]
