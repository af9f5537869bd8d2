"""Apps of other frameworks and with other routes, to be hosted as they are."""

import asyncio
import os
import tempfile
import time
import uuid
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, WebSocket
from pydantic import BaseModel


class Add(BaseModel):
    add: int


def _stepped(game, amount):
    game["total"] += amount
    done = game["total"] >= 3
    return {"observation": dict(game), "reward": game["total"] if done else 0, "done": done}


def flask_app():
    """One env for all its callers."""
    import flask

    app, game = flask.Flask(__name__), {}

    @app.post("/reset")
    def reset():
        game["total"] = (flask.request.get_json() or {}).get("start", 0)
        asyncio.run(asyncio.sleep(0))  # as a handler may, on a thread of its own
        return {"observation": game}

    @app.post("/step")
    def step():
        return _stepped(game, flask.request.get_json()["add"])

    @app.route("/echo/<word>", methods=["GET", "POST"])
    def echo(word):
        return {"word": word, "body": flask.request.get_data(as_text=True), **flask.request.args}

    return app


def plain_wsgi(environ, start_response):
    import json

    body = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])) or "{}")
    if environ["PATH_INFO"] not in ("/reset", "/step"):
        start_response("404 Not Found", [])
        return
    if environ["PATH_INFO"] == "/reset":
        _GAME["total"] = 0
    start_response("200 OK", [("Content-Type", "application/json")])
    yield json.dumps(_stepped(_GAME, body.get("add", 0))).encode()


_GAME = {}


def with_ids(framework, reply_key, step, state):
    """An env for each reset, whose id goes in the paths `step` and `state`, or else in the body."""
    games = {}

    def reset():
        games[name := uuid.uuid4().hex] = {"total": 0}
        return {reply_key: name, "observation": games[name]}

    if framework == "flask":
        import flask

        def flask_step(**path):
            body = flask.request.get_json()
            return _stepped(games[next(iter(path.values()), None) or body[reply_key]], body["add"])

        app, brackets = flask.Flask(__name__), str.maketrans("{}", "<>")
        app.post("/reset")(reset)
        app.post(step.translate(brackets))(flask_step)
        app.get(state.translate(brackets))(lambda **path: games[next(iter(path.values()))])
        return app

    def game(request, name=None):
        if (found := games.get(next(iter(request.path_params.values()), name))) is None:
            raise HTTPException(404, "no such env")
        return found

    class Named(Add):
        env_id: str

    def in_path(action: Add, request: Request):
        return _stepped(game(request), action.add)

    def in_body(action: Named, request: Request):
        return _stepped(game(request, action.env_id), action.add)

    def state_of(request: Request):
        return game(request)

    app = FastAPI()
    app.post("/reset")(reset)
    app.post(step)(in_path if "{" in step else in_body)
    app.get(state)(state_of)
    return app


def with_sockets():
    """Its `/ws` tells who opened it, and `/harness` is a socket of its own."""
    app, visits = FastAPI(), []

    @app.websocket("/ws")
    async def play(socket: WebSocket):
        if (user := socket.headers.get("x-user", "nobody")) == "banned":
            return await socket.close(1008)
        await socket.accept()
        async for _ in socket.iter_json():
            await socket.send_json({"type": "observation", "data": {"observation": {"user": user}}})

    @app.websocket("/harness")
    async def harness(socket: WebSocket):
        if socket.query_params.get("key") != "right":
            return await socket.close(1008)
        await socket.accept(next(iter(socket.scope["subprotocols"]), None))
        with open(Path(tempfile.gettempdir(), "rollout-visits"), "a") as file:
            visits.append(file.write("."))
            await socket.send_json({"in memory": len(visits), "on disk": file.tell()})
        while (message := await socket.receive())["type"] == "websocket.receive":
            if message.get("bytes"):
                await socket.send_bytes(message["bytes"][::-1])
            elif message["text"] == "bye":
                return await socket.close(4001, "asked to")
            else:
                time.sleep(float(message["text"]))
                await socket.send_text("awake")
        if log := os.environ.get("HOSTED_LOG"):
            time.sleep(1.5)  # longer than a step may go on once its client has left
            Path(log).write_text("cleaned up")

    @app.get("/whoami")
    def whoami(request: Request):
        return request.headers["x-user"]

    return app


def with_harness():
    """OpenEnv's own `/harness`, before an agent that numbers what it is told."""
    from openenv.core import harness
    from openenv.core.env_server import Observation, create_fastapi_app

    heard = []

    class Agent(harness.AgenticHarnessAdapter):
        async def is_alive(self, *_, **__):
            return True

        start = stop = inject_tools = is_alive

        async def send_message_streaming(self, message):
            heard.append(message)
            data = {"response": f"{len(heard)}: {message}"}
            yield harness.HarnessEvent(type="turn_complete", data=data)

    def make():
        return harness.HarnessEnvironment(Agent(harness.HarnessConfig(name="a", command=["a"])))

    return create_fastapi_app(make, harness.HarnessAction, Observation, mode="production")


def counting_app():
    """A stock server of an env that deals its problems in order."""
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Problem(Observation):
        problem: int

    class Env(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        dealt, state = -1, State()

        def reset(self, seed=None):
            self.dealt += 1
            return Problem(problem=self.dealt)

        def step(self, action):
            return Problem(problem=self.dealt, done=True)

    return create_fastapi_app(Env, Action, Problem, max_concurrent_envs=8)
