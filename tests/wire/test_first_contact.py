"""A bare URL plays in every job, and what was learned can be stated back."""

import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from fastapi import FastAPI, Response, WebSocket, WebSocketDisconnect
from pydantic import BaseModel

import rollout
from rollout import AuthFailed, Endpoint, Pool
from rollout.gateway.server import serve
from rollout.pool.env_settings import EnvSettings
from rollout_envs.listening import listen
from tests.support import by_hand as servers
from tests.support.by_hand import HARD, RIGHT, ByHand, Game, Move, by_hand, doubts, run, serving
from tests.wire.test_promise import stock_app


async def played(target, action=RIGHT, **options):
    """One episode's replies, and its wire."""
    async with Pool(target, size=1, **options) as pool, pool.session() as env:
        replies = [await env.reset(**HARD), *[await env.step(action) for _ in range(3)]]
        return replies, env.channel.lease.wire


def without_ids(replies):
    for each in replies:
        each.observation.pop("env_id", None), each.metadata.pop("env_id", None)
    return replies


@pytest.mark.parametrize(
    "shape",
    [
        *servers.covering(
            action=servers.ACTIONS[:3],
            reset=servers.RESETS[1:],
            session=servers.SESSIONS[:3],
            reply=servers.REPLIES,
        )[::2],
        {"action": "query", "bare_reset": True, "prefix": "/api", "state": False},
    ],
    ids=str,
)
async def test_the_learned_wire_stated_back_plays_the_same(shape):
    async with by_hand(**shape) as server:
        replies, wire = await played(server.url)
        stated = dict(wire)
        again, same = await played(server.url, transport=stated.pop("transport"), wire=stated)
    assert [each.reward for each in replies[1:]] == [10] * 3
    assert (without_ids(again), same) == (without_ids(replies), wire)


async def test_the_wire_has_the_keys_of_the_flag():
    async with by_hand(action="bare", session="body", reply="parts", bare_reset=True) as server:
        _, wire = await played(server.url)
    assert wire == {
        "transport": "http",
        "action": "bare",
        "session": "env_id",
        "reset_observation": ".",
        "observation": "observation",
        "reward": "reward.value",
        "done": "done",
        "counter": "observation.step",
    }


async def test_replicas_that_put_the_reward_in_different_places_are_not_mixed():
    async with (
        by_hand() as plain,
        by_hand(reply="parts") as parts,
        Pool([plain.url, parts.url], size=2) as pool,
        pool.sessions(2) as envs,
    ):
        await pool.gather_resets(envs, [HARD] * 2)
        assert (await envs[0].step(RIGHT)).reward == 10
        with pytest.raises(rollout.ProtocolError, match="reward"):
            await envs[1].step(RIGHT)


async def test_a_hosted_app_has_a_wire_too():
    app = "tests.support.by_hand:bare_app"
    replies, wire = await played(rollout.Local(app))
    assert {"transport": "http", "action": "bare", "reward": "reward"}.items() <= wire.items()
    stated = dict(wire)
    again = await played(rollout.Local(app), transport=stated.pop("transport"), wire=stated)
    assert again == (replies, wire)


async def test_openenvs_own_server_is_played_over_its_socket_and_has_no_wire():
    async with serving(stock_app(one_env=False)) as url:
        replies, wire = await played(url)
    assert ([each.reward for each in replies[1:]], wire) == ([10] * 3, {})


def refusing(app, *kinds):
    """The app behind a check of a token, for these kinds of request."""

    async def guarded(scope, receive, send):
        if scope["type"] not in kinds or (b"authorization", b"Bearer open") in scope["headers"]:
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await Response(status_code=403)(scope, receive, send)

    return guarded


@pytest.mark.parametrize(
    ("app", "kinds"),
    [
        (lambda: stock_app(one_env=False), ["websocket"]),
        (lambda: stock_app(one_env=False), ["websocket", "http"]),
        (servers.socket_app, ["websocket"]),
        (lambda: ByHand().app(), ["websocket", "http"]),
    ],
)
async def test_a_real_403_is_reported_and_stock_http_is_not_used(app, kinds):
    async with serving(refusing(app(), *kinds)) as url:
        with pytest.raises(AuthFailed, match="HTTP 403; check the token"):
            await played(url)
        assert (await run(Endpoint(url, token="open"))).mean_reward == 30


async def test_stock_http_that_hides_its_description_is_not_used_either():
    app = stock_app(one_env=False)
    app.router.routes = [each for each in app.routes if each.path not in ("/ws", "/openapi.json")]
    async with serving(app) as url:
        cell = await run(url, max_steps=1)
    assert cell.mean_reward is None and "HTTP 403" in cell.stopped


@pytest.mark.parametrize("described", [False, True])
async def test_a_cut_at_first_contact_does_not_lead_to_stock_http(described):
    app, cuts = stock_app(one_env=False), [1]
    if not described:
        app.router.routes = [each for each in app.routes if each.path != "/openapi.json"]

    async def cutting(scope, receive, send):
        if scope["type"] == "websocket" and cuts and cuts.pop():
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.close", "code": 1012})
        else:
            await app(scope, receive, send)

    async with serving(cutting) as url:
        replies, wire = await played(url)
    assert (replies[-1].reward, wire, cuts) == (10, {}, [])


@pytest.mark.parametrize("way", ["greets", "complains", "hangs up"])
async def test_routes_are_preferred_to_a_socket_of_the_servers_own(way):
    app = ByHand().app()

    @app.websocket("/ws")
    async def converse(socket: WebSocket):
        await socket.accept()
        with suppress(WebSocketDisconnect):
            if way == "greets":
                await socket.send_json({"type": "reset", "observation": {}})
            while await socket.receive_json() and way != "hangs up":
                await socket.send_json({"type": "error", "detail": "unknown message"})

    async with serving(app) as url:
        cell = await run(url, concurrency=4)
    assert (cell.mean_reward, cell.outcomes) == (30, {"done": 4})


async def test_a_server_with_no_framework_and_only_the_two_routes_is_found():
    games = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            given = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.path == "/reset":
                games.append(Game(given["task"]))
            reward, done = games[-1].step(given["move"]) if self.path == "/step" else (None, False)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps([games[-1].observe(), reward, done] if reward else {"x": 0}).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert "--wire action=bare" in (await run(url)).stopped
            assert (await run(url, wire={"action": "bare"})).mean_reward == 30
        finally:
            server.shutdown()


async def test_an_error_in_info_that_speaks_of_a_reset_is_data():
    app, tickets = FastAPI(), []

    @app.post("/reset")
    def reset(ticket: int):
        tickets.append(ticket)
        return {"observation": {"ticket": ticket}}

    @app.post("/step")
    def step(action: Move):
        info = {"error": "you must reset the user's password"} if tickets[-1] % 2 else {}
        return {"observation": {}, "reward": float(not info), "done": True, "info": info}

    async with serving(app) as url:
        cell = await run(url, reset={}, episodes=None, tasks=[{"ticket": n} for n in range(10)])
    assert (cell.mean_reward, cell.outcomes, doubts(cell)) == (0.5, {"done": 10}, {})


class TaskMove(BaseModel):
    action: Move
    task_id: str = "easy"


@pytest.mark.parametrize("where", ["body", "query"])
@pytest.mark.parametrize("echoes", [False, True])
async def test_a_task_that_each_step_takes_is_sent_or_the_run_stops(where, echoes):
    app, games = FastAPI(), {"easy": Game()}

    @app.post("/reset")
    def reset(task: str = "easy"):
        games[task] = Game(task)
        return {"observation": {}} | ({"task_id": task} if echoes else {})

    def step(action: Move, task_id: str = "easy"):
        reward, done = games[task_id].step(action.move)
        return {"observation": {}, "reward": reward, "done": done}

    def step_in_body(body: TaskMove):
        return step(body.action, body.task_id)

    app.post("/step")(step if where == "query" else step_in_body)
    async with serving(app) as url:
        cell = await run(url)
    if echoes:
        assert (cell.mean_reward, doubts(cell)) == (30, {})
    else:
        assert cell.mean_reward is None and "the step takes task_id" in cell.stopped


async def test_a_stated_counter_shows_a_restart(monkeypatch):
    monkeypatch.setattr(Game, "observe", lambda game: {"moves": game.moves, "n": len(game.moves)})
    async with (
        by_hand(state=False) as server,
        Pool(server.url, size=1, wire={"counter": "observation.n"}) as pool,
        pool.session() as env,
    ):
        await env.reset(**HARD)
        await env.step(RIGHT), await env.step(RIGHT)
        server.restart()
        assert (await env.step(RIGHT)).reward == 10


async def test_a_server_that_declares_no_action_has_no_schema_for_it():
    async with by_hand(action="raw_bare") as server, Pool(server.url, size=1) as pool:
        assert await pool.schema() is None


async def test_a_load_test_finds_the_transport():
    async with by_hand(session="body") as server:
        result = await rollout.load(server.url, action=RIGHT, sessions=2, burst=True)
    assert [(each.transport, each.succeeded) for each in result.levels] == [("http", 2)]


async def test_the_gateway_finds_the_transport():
    listener = listen("127.0.0.1", 0)
    with listener.socket:
        async with by_hand() as server, serve(EnvSettings.of(server.url), listener, yield_after=1):
            assert (await run(listener.url)).mean_reward == 30
