"""FastAPI servers as people write them by hand, in any mix of the common shapes.

One game: three steps, and each `right` pays 10 on the task `hard` and 1 on the default one.
"""

import asyncio
import inspect
import itertools
import socket
import uuid
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import uvicorn
from fastapi import (
    Body,
    FastAPI,
    Header,
    HTTPException,
    Path,
    Query,
    Request,
    Response,
    WebSocket,
    WebSocketDisconnect,
)
from pydantic import BaseModel, create_model

import rollout
from tests.support.processes import until

RIGHT, LEFT, HARD = {"move": "right"}, {"move": "left"}, {"task": "hard"}
ACTIONS = ("bare", "required", "wrapped", "dict", "query", "integer")
RESETS = ("body", "query", "path")
SESSIONS = ("global", "body", "query", "header", "path", "proposed", "task")
REPLIES = ("standard", "inside", "flat", "parts", "tuple", "gym", "result")


@dataclass(frozen=True)
class Shape:
    action: str = "wrapped"
    reset: str = "body"
    session: str = "global"
    reply: str = "standard"
    bare_reset: bool = False
    health: bool = True
    state: bool = True
    schema: bool = False
    openapi: bool = True
    counts: bool = True
    prefix: str = ""

    def play(self, move):
        return {"action": int(move == "right")} if self.action == "integer" else {"move": move}


class Game:
    def __init__(self, task="easy", counts=True):
        self.task, self.counts, self.moves, self.id = task, counts, [], uuid.uuid4().hex

    def observe(self):
        seen = {"task": self.task, "moves": list(self.moves)}
        return {**seen, "step": len(self.moves)} if self.counts else seen

    def step(self, move):
        self.moves.append(move)
        return (10 if self.task == "hard" else 1) * (move == "right"), len(self.moves) >= 3


class Move(BaseModel):
    move: str = "left"


def reply_in(form, observation, reward, done):
    info = {"score": len(observation["moves"]) * 10}
    whole = {"observation": observation, "reward": reward, "done": done, "info": info}
    return {
        "standard": whole,
        "inside": {"observation": {**observation, "reward": reward, "done": done}, "info": info},
        "flat": {**observation, "reward": reward, "done": done, "info": info},
        "parts": whole | {"reward": {"value": reward, "penalty": 0.5, "parts": {"move": reward}}},
        "tuple": list(whole.values()),
        "gym": {"state": observation, "reward": reward, "info": info}
        | {"terminated": done, "truncated": False},
        "result": {"result": whole},
        "unpaid": {"observation": observation, "done": done, "info": info},
        "rivals": whole | {"reward": {"value": reward, "score": info["score"] + 1}},
        "both": whole | {"reward": 0.0, "observation": {**observation, "reward": reward}},
    }[form]


@dataclass
class ByHand:
    shape: Shape = field(default_factory=Shape)
    games: dict = field(default_factory=dict)
    paths: list = field(default_factory=list)
    closed: list = field(default_factory=list)
    url: str = ""
    before_step: Any = None
    """Awaited with the move, before it is played."""
    new_id: Any = lambda: uuid.uuid4().hex
    most_at_once: int = 0

    def restart(self):
        """As a new process would be: a global env is built on import, and needs no reset."""
        self.games = {None: Game(counts=self.shape.counts)}

    def app(self):
        shape, app = self.shape, FastAPI(openapi_url="/openapi.json" * self.shape.openapi or None)
        self.restart()
        reset_path = "/reset/{task}" if shape.reset == "path" else "/reset"
        step_path = "/step/{env_id}" if shape.session == "path" else "/step"
        app.post(shape.prefix + reset_path)(_taking(self._reset, self._reset_parameters()))
        app.post(shape.prefix + step_path)(_taking(self._step, self._step_parameters()))
        if shape.health:
            app.get("/health")(lambda: {"status": "ok"})
        if shape.schema:
            app.get("/schema")(lambda: {"action": Move.model_json_schema(), "state": {}})
        whose = {} if shape.session in ("global", "cookie") else {self._id_name: str}
        if shape.state:
            app.get(f"{shape.prefix}/state")(_taking(self._state, whose))
        app.get("/grade")(_taking(self._grade, whose))
        if whose:
            app.post("/close")(_taking(self._close, whose))
        return app

    @property
    def _id_name(self):
        return {"proposed": "session_id", "task": "task"}.get(self.shape.session, "env_id")

    def _reset_parameters(self):
        fields = {"task": (str, "easy")} if self.shape.reset == "body" else {}
        if self.shape.session == "proposed":
            fields["session_id"] = (str, "default")
        body = {"body": (create_model("Reset", **fields) | None, None)} if fields else {}
        where = {"query": {"task": (str, "easy")}, "path": {"task": Annotated[str, Path()]}}
        return body | where.get(self.shape.reset, {})

    def _step_parameters(self):
        fields = {
            "bare": {"move": (str, "left")},
            "required": {"move": (str, ...)},
            "wrapped": {"action": (Move, ...)},
            "dict": {"action": (dict, {})},
            "integer": {"action": (int, ...)},
        }.get(self.shape.action, {})
        others = {
            "query": {"env_id": Annotated[str, Query()]},
            "header": {"x_env_id": Annotated[str, Header()]},
            "path": {"env_id": Annotated[str, Path()]},
            "task": {"task": (str, "easy")},
        }.get(self.shape.session, {})
        fields |= {
            "body": {"env_id": (str, ...)},
            "optional": {"env_id": (str | None, None)},
            "proposed": {"session_id": (str, "default")},
        }.get(self.shape.session, {})
        if self.shape.action == "query":
            others["move"] = (str, "left")
        if fields:
            others["body"] = Annotated[create_model("Step", **fields), Body()]
        return others

    async def _reset(self, given, response):
        if self.shape.reset == "raw_query":
            given = dict(given["request"].query_params)
        game, session = Game(given.get("task", "easy"), self.shape.counts), self.shape.session
        name = {"global": None, "task": game.task, "proposed": given.get("session_id")}.get(
            session, self.new_id()
        )
        self.games[name] = game
        if session == "cookie":
            response.set_cookie("sid", name)
        named = (
            {"env_id": name} if session in ("body", "query", "header", "path", "optional") else {}
        )
        if self.shape.bare_reset:
            return game.observe() | named
        return {"observation": game.observe(), "reward": None, "done": False} | named

    async def _step(self, given, response):
        action = self.shape.action
        if action in ("wrapped", "dict", "raw_wrapped"):
            move = given.get("action", {}).get("move", "left")
        else:
            move = ["left", "right"][given["action"]] if action == "integer" else given.get("move")
        if self.before_step:
            await self.before_step(move)
        playing = sum(0 < len(each.moves) < 3 for each in self.games.values())
        self.most_at_once = max(self.most_at_once, playing)
        game = self._game(given)
        reward, done = game.step(move or "left")
        return reply_in(self.shape.reply, game.observe(), reward, done)

    async def _state(self, given, response):
        game = self._game(given)
        return {"episode_id": game.id, "step_count": len(game.moves)}

    async def _grade(self, given, response):
        return {"score": self._game(given).moves.count("right")}

    async def _close(self, given, response):
        self.closed.append(given[self._id_name])

    def _game(self, given):
        name = given.get(self._id_name) or given.get("x_env_id")
        name = {"global": None, "cookie": given["request"].cookies.get("sid")}.get(
            self.shape.session, name
        )
        if name not in self.games:
            raise HTTPException(404, "no such session")
        return self.games[name]

    @asynccontextmanager
    async def running(self):
        app = self.app()

        async def noting(scope, receive, send):
            self.paths.append(scope["path"])
            await app(scope, receive, send)

        async with serving(noting) as url:
            self.url = url + self.shape.prefix
            yield self


def _taking(handler, parameters):
    """A route with these parameters, for FastAPI to declare. `handler` gets their values."""

    async def route(request, response, body=None, **others):
        raw = await request.json() if await request.body() else {}
        given = raw if body is None and not parameters else body.model_dump() if body else {}
        return await handler({**given, **others, "request": request}, response)

    listed = {"request": Request, "response": Response, **parameters}
    route.__signature__ = inspect.Signature(
        [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                annotation=kind[0] if isinstance(kind, tuple) else kind,
                default=kind[1] if isinstance(kind, tuple) else inspect.Parameter.empty,
            )
            for name, kind in listed.items()
        ]
    )
    return route


def by_hand(**shape):
    return ByHand(Shape(**shape)).running()


def socket_app(*, label="observation", reply="standard", flat=False, key="data", shared=False):
    """A `/ws` of the author's own. `key` is where it looks for the action; `None` is the top."""
    app, one = FastAPI(), {"game": Game()}

    @app.websocket("/ws")
    async def converse(socket: WebSocket):
        await socket.accept()
        own = one if shared else {"game": Game()}
        with suppress(WebSocketDisconnect):
            while (frame := await socket.receive_json())["type"] != "close":
                if frame["type"] == "reset":
                    given = frame.get("data", {}) if key == "data" else frame
                    own["game"] = Game(given.get("task", "easy"))
                    data = reply_in(reply, own["game"].observe(), None, False)
                elif frame["type"] == "step":
                    given = frame.get(key, {}) if key else frame
                    reward, done = own["game"].step(given.get("move", "left"))
                    data = reply_in(reply, own["game"].observe(), reward, done)
                else:
                    await socket.send_json({"type": "error", "message": "unknown message"})
                    continue
                await socket.send_json({"type": label, **(data if flat else {"data": data})})

    return app


@asynccontextmanager
async def serving(app):
    """uvicorn, on the test's own loop."""
    config = uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=0.1)
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


def covering(**options):
    """Few enough shapes to play, among which every pair of values of two options occurs."""
    every = [dict(zip(options, each, strict=True)) for each in itertools.product(*options.values())]
    pairs = [set(itertools.combinations(each.items(), 2)) for each in every]
    missing, chosen = set().union(*pairs), []
    while missing:
        best = max(range(len(every)), key=lambda index: len(pairs[index] & missing))
        missing -= pairs[best]
        chosen.append(every[best])
    return chosen


async def run(url, action=RIGHT, *, transport=None, reset=HARD, episodes=4, **options):
    """The one cell of a run that repeats `action`, or calls it if it is a policy."""

    async def repeat(episode):
        return action

    policy = action if callable(action) else repeat
    options = {"max_steps": 6, "reset": reset, "episodes": episodes, **options}
    return (await rollout.run(url, policy, transport=transport, **options)).cells[0]


def doubts(cell):
    return {each.kind: each.message for each in cell.doubts if each.kind != "identical_tasks"}


def bare_app():
    return ByHand(
        Shape(action="bare", reset="query", health=False, state=False, counts=False)
    ).app()


def silent_app():
    return ByHand(Shape(action="raw_bare", reset="raw_query", health=False)).app()
