"""Over HTTP too, an episode is one that a single env produced, or else it is lost."""

from contextlib import suppress

import anyio
import pytest
from fastapi import FastAPI, HTTPException, WebSocket, WebSocketDisconnect

import rollout
from rollout import EpisodeLost, Pool, PoolTimeout, StepTimeout, Timeouts
from rollout.testing import FaultRelay
from tests.support.by_hand import (
    HARD,
    LEFT,
    RIGHT,
    ByHand,
    Game,
    Move,
    by_hand,
    doubts,
    run,
    serving,
)
from tests.support.processes import until


def over_http(url, size=1, **options):
    return Pool(url, size=size, transport="http", **options)


async def moves_after(env, *actions):
    return [await env.step(action) for action in actions][-1].observation["moves"]


async def right(episode):
    await anyio.sleep(0)
    return RIGHT


async def test_one_env_plays_one_episode_at_a_time_and_the_run_says_why():
    async with by_hand() as server:
        result = await rollout.run(server.url, right, transport="http", reset=HARD, episodes=20)
        async with over_http(server.url, 2) as pool:
            with pytest.raises(PoolTimeout, match="allows 1"):
                await pool.sessions(2).__aenter__()
    assert (result.cells[0].mean_reward, result.stats.lost) == (30, 0)
    assert "keeps one env for all its callers" in result.notes[0]


@pytest.mark.parametrize("session", ["body", "query", "header", "path", "proposed"])
async def test_named_sessions_play_side_by_side(session):
    async with (
        by_hand(session=session) as server,
        over_http(server.url, 8) as pool,
        pool.sessions(8) as envs,
    ):
        await pool.gather_resets(envs, [HARD, {}] * 4)
        for _ in range(3):
            results = await pool.gather_steps(envs, [RIGHT] * 8)
    assert [(each.reward, each.done) for each in results] == [(10, True), (1, True)] * 4


async def test_an_id_that_the_server_may_ignore_is_not_trusted_unless_stated():
    async with by_hand(session="optional", state=False) as server:
        result = await rollout.run(server.url, right, transport="http", reset=HARD, episodes=8)
        assert server.most_at_once == 1 and "--wire session=env_id" in result.notes[0]
        assert (await run(server.url, episodes=32, wire={"session": "env_id"})).mean_reward == 30
        assert server.most_at_once > 1


@pytest.mark.parametrize("names", [["default"], ["a", "b", "c"]])
async def test_ids_that_repeat_are_no_sessions(names):
    async with by_hand(session="body", counts=False) as server:
        resets = iter(range(10**6))
        server.new_id = lambda: names[next(resets) % len(names)]
        cell = await run(server.url, episodes=24, concurrency=8)
    assert (cell.mean_reward, cell.outcomes) == (30, {"done": 24})


async def test_two_envs_of_a_sweep_take_turns_at_one_address():
    async with by_hand(counts=False, state=False) as server:
        envs = {
            task: {"url": url, "transport": "http", "reset": {"task": task}}
            for task, url in [
                ("easy", server.url),
                ("hard", server.url.replace("127.0.0.1", "localhost")),
            ]
        }
        sweep = {"envs": envs, "policies": {"right": {"policy": right}}, "episodes": 10}
        assert [cell.mean_reward for cell in (await rollout.sweep(sweep)).cells] == [3, 30]


async def test_several_ranks_on_one_env_are_a_doubt(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    async with by_hand() as server:
        assert "several ranks" in doubts(await run(server.url))["shared_state"]
        assert not doubts(await run(rollout.Endpoint(server.url, max_sessions=1)))


@pytest.mark.parametrize("session", ["global", "body"])
@pytest.mark.parametrize("fault", ["before", "after"])
async def test_a_cut_step_is_played_again_only_after_a_reset(session, fault):
    async with by_hand(session=session, state=False) as server, FaultRelay(server.url) as relay:
        async with over_http(relay.url) as pool, pool.session() as env:
            await env.reset(**HARD)
            await env.step(LEFT)
            relay.plan(fault)
            assert await moves_after(env, RIGHT, LEFT) == ["left", "right", "left"]
            assert pool.stats().replays == 1
        async with over_http(relay.url, resume="off") as pool, pool.session() as env:
            await env.reset()
            await env.step(LEFT)
            relay.plan(fault)
            with pytest.raises(EpisodeLost):
                await env.step(RIGHT)


@pytest.mark.parametrize("how", ["cancel", "timeout", "cut"])
async def test_an_abandoned_step_does_not_land_in_the_next_episode(how):
    arrived, landed = anyio.Event(), anyio.Event()

    async def slow_once(move):
        if not arrived.is_set():
            arrived.set()
            await anyio.sleep(0.8)
            landed.set()

    async def cut():
        await arrived.wait()
        relay.cut()

    async with by_hand(state=False, counts=False) as server, FaultRelay(server.url) as relay:
        server.before_step = slow_once
        timeouts = Timeouts(step=0.4 if how == "timeout" else 30)
        async with over_http(relay.url, timeouts=timeouts, resume="off") as pool:
            async with pool.session() as env, anyio.create_task_group() as tasks:
                await env.reset()
                if how == "cancel":
                    tasks.start_soon(env.step, LEFT)
                    await arrived.wait()
                    tasks.cancel_scope.cancel()
                else:
                    tasks.start_soon(cut if how == "cut" else arrived.wait)
                    with pytest.raises((StepTimeout, EpisodeLost)):
                        await env.step(LEFT)
            async with pool.session() as env:
                await env.reset()
                assert landed.is_set()
                assert await moves_after(env, RIGHT) == ["right"]


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    "shape",
    [{"counts": False}, {"state": False}, {"session": "body", "state": False, "counts": False}],
    ids=["by the state", "by the replies", "by the id"],
)
async def test_a_restart_between_steps_is_seen(shape, steps):
    async with by_hand(**shape) as server, over_http(server.url) as pool, pool.session() as env:
        await env.reset(**HARD)
        await moves_after(env, *[LEFT] * steps)
        server.restart()
        result = await env.step(RIGHT)
    assert (result.reward, result.observation["moves"]) == (10, ["left"] * steps + ["right"])


@pytest.mark.parametrize("state", [False, True])
async def test_a_refusal_from_a_restarted_server_is_not_the_actions(state):
    async with (
        by_hand(state=state, counts=False) as server,
        over_http(server.url) as pool,
        pool.session() as env,
    ):
        for _ in range(2):
            await env.reset(**HARD)
            await env.step(LEFT)
            server.games.clear()
            assert await moves_after(env, RIGHT) == ["left", "right"]


@pytest.mark.parametrize("shown", ["task", "step"])
async def test_a_refusal_from_an_env_that_has_emptied_its_state_is_not_the_actions(shown):
    app, game = FastAPI(), {"task": None, "step": 0}
    app.post("/reset")(lambda: game.update(task="walk", step=0) or {"observation": {"at": 0}})
    app.get("/state")(lambda: {shown: game[shown]})

    @app.post("/step")
    def step(move: Move):
        if game["task"] is None or move.model_dump(exclude_unset=True) == LEFT:
            raise HTTPException(400, "no")
        game["step"] += 1
        return {"observation": {"at": game["step"]}, "reward": 1, "done": False}

    async with serving(app) as url, over_http(url) as pool, pool.session() as env:
        await env.reset()
        await env.step(RIGHT)
        game.update(task=None, step=0)
        assert (await env.step(RIGHT)).observation == {"at": 2}
        with pytest.raises(rollout.EnvError):
            await env.step(LEFT)


@pytest.mark.parametrize("state", [False, True])
async def test_a_refusal_that_speaks_of_a_reset_is_the_actions(state):
    async def refuse(move):
        raise HTTPException(400, "You must reset the password first.")

    async with (
        by_hand(state=state) as server,
        over_http(server.url) as pool,
        pool.session() as env,
    ):
        server.before_step = refuse
        await env.reset()
        with pytest.raises(rollout.EnvError, match="password"):
            await env.step(RIGHT)


def forgetful_app(*, clears):
    app, games = FastAPI(), []
    app.post("/reset")(lambda: games.append(Game(counts=False)) or games[-1].observe())
    app.get("/state")(lambda: games[-1].observe() if games else {"error": "no episode"})

    @app.post("/step")
    def step(action: Move):
        reward, done = games[-1].step(action.move) if games else (0, True)
        if done and clears:
            games.clear()
        return {"observation": {}, "reward": reward, "done": done}

    return app, games


async def test_an_env_that_clears_its_state_at_the_end_loses_nothing():
    async with serving(forgetful_app(clears=True)[0]) as url:
        cell = await run(url, reset={})
    assert (cell.mean_reward, cell.outcomes, doubts(cell)) == (3, {"done": 4}, {})


async def test_a_restart_that_is_answered_with_a_200_is_seen_by_the_state():
    app, games = forgetful_app(clears=False)
    async with serving(app) as url, over_http(url) as pool, pool.session() as env:
        for steps in (3, 1):
            await env.reset()
            for _ in range(steps):
                await env.step(LEFT)
        games.clear()
        result = await env.step(RIGHT)
    assert (result.reward, result.done, games[-1].moves) == (1, False, ["left", "right"])


@pytest.mark.parametrize("counts", [[1, 1, 2], [2, 4, 6], [1, 0, 1], [3, 2, 1]])
async def test_an_envs_own_way_of_counting_loses_nothing(counts, monkeypatch):
    def observe(game):
        return {"moves": game.moves, "step": [0, *counts][len(game.moves)]}

    monkeypatch.setattr(Game, "observe", observe)
    async with by_hand(state=False) as server:
        wire = {"watch": "off"} if counts == [3, 2, 1] else None
        cell = await run(server.url, wire=wire)
    assert (cell.mean_reward, cell.outcomes) == (30, {"done": 4})


async def test_a_state_that_makes_up_its_id_loses_nothing(monkeypatch):
    ids = iter(range(10**6))
    monkeypatch.setattr(Game, "id", property(lambda _: next(ids), lambda *_: None), raising=False)
    async with by_hand() as server:
        assert (await run(server.url)).outcomes == {"done": 4}


@pytest.mark.parametrize("state", [False, True])
async def test_a_404_about_the_action_is_not_a_lost_session(state):
    async def refuse(move):
        raise HTTPException(404, "environment variable DB_URL not found")

    async with by_hand(session="body", state=state) as server:
        server.before_step = refuse
        cell = await run(server.url, penalty=-1)
    assert (cell.outcomes, cell.mean_reward) == ({"env_error": 4}, -1)


async def test_a_restart_before_the_last_step_is_seen_by_the_id_alone(monkeypatch):
    async def only_the_id(server, given, response):
        return {"episode_id": server.games[None].id}

    monkeypatch.setattr(ByHand, "_state", only_the_id)
    async with (
        by_hand(counts=False) as server,
        over_http(server.url) as pool,
        pool.session() as env,
    ):
        await env.reset(**HARD)
        await moves_after(env, LEFT, LEFT)
        server.restart()
        server.games[None].moves = ["left"] * 2
        assert (await env.step(RIGHT)).reward == 10


async def test_a_server_that_only_resembles_the_stock_one_plays_one_at_a_time():
    async with by_hand(schema=True, openapi=False) as server:
        options = {"tasks": [HARD, {}] * 8, "episodes": None, "reset": {}, "max_steps": 1}
        options["transport"] = "http"
        assert "--wire action=bare" in (await run(server.url, **options)).stopped
        cell = await run(server.url, wire={"action": "wrapped"}, **options)
    assert cell.mean_reward == 5.5


def stock_app(*, one_env, mode=None):
    from fastapi import FastAPI
    from openenv.core.env_server import Action, Environment, Observation, State
    from openenv.core.env_server.http_server import HTTPEnvServer

    class Move(Action):
        move: str = "left"

    class Seen(Observation):
        moves: list[str]

    class Env(Environment):
        game = Game()

        def reset(self, task="easy", **others):
            self.game = Game(task)
            return Seen(moves=[])

        def step(self, action, **others):
            reward, done = self.game.step(action.move)
            return Seen(moves=self.game.moves, reward=reward, done=done)

        @property
        def state(self):
            return State(episode_id=self.game.id, step_count=len(self.game.moves))

    def build():
        env = Env()
        env.game = Game()
        return env

    app, one = FastAPI(), build()
    server = HTTPEnvServer((lambda: one) if one_env else build, Move, Seen)
    server.register_routes(app, **({"mode": mode} if mode else {}))
    return app


async def test_a_stock_server_whose_factory_returns_one_env_is_found_out():
    async with serving(stock_app(one_env=True)) as url:
        cell = await run(url, episodes=8)
    assert (cell.mean_reward, cell.outcomes) == (30, {"done": 8})
    assert "ignored_argument" not in doubts(cell)


async def test_a_task_that_a_stateless_step_never_sees_is_a_doubt():
    async with serving(stock_app(one_env=False)) as url:
        cell = await run(url, transport="http", max_steps=1)
    assert "never reaches the step" in doubts(cell)["ignored_argument"]


async def test_production_mode_says_to_use_websocket():
    async with serving(stock_app(one_env=False, mode="production")) as url:
        assert "use WebSocket" in (await run(url, transport="http")).stopped
        assert (await run(url)).mean_reward == 30


async def test_closing_the_pool_ends_the_wait_for_an_abandoned_step():
    async with by_hand() as server:
        server.before_step = lambda move: anyio.sleep_forever()
        async with over_http(server.url) as pool, pool.session() as env:
            await env.reset()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(env.step, LEFT)
                await until(lambda: "/step" in server.paths)
                tasks.cancel_scope.cancel()
        assert pool.stats().open == 0


@pytest.mark.parametrize("wire", [None, {"action": "bare"}])
async def test_a_greeting_never_shifts_the_replies(wire):
    app = FastAPI()

    @app.websocket("/ws")
    async def converse(socket: WebSocket):
        await socket.accept()
        owed = {"type": "reset", "observation": {}}  # the greeting, crossing the first request
        with suppress(WebSocketDisconnect):
            async for frame in socket.iter_json():
                await socket.send_json(owed)
                owed = {"type": frame["type"], "observation": {}, "reward": 1, "done": False}

    async with serving(app) as url:
        cell = await run(url, transport="ws", wire=wire)
    assert "--transport http" in cell.stopped
