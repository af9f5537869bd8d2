"""FastAPI apps for the host, written as their authors write them for a server of their own."""

import asyncio
import random
import sqlite3
import threading

import anyio
from anyio.to_thread import run_sync
from fastapi import FastAPI, Request, Response

threaded = FastAPI()
held = {}


@threaded.post("/reset")
def reset():
    held["db"] = sqlite3.connect(":memory:")  # only the thread that made it may use it
    return {"observation": {}}


@threaded.post("/step")
def step(action: dict):
    if action.get("query"):
        held["db"].execute("select 1")
    anyio.from_thread.check_cancelled()
    anyio.from_thread.run(asyncio.sleep, 0)
    seen = {"draw": anyio.from_thread.run(run_sync, random.random)}
    seen["thread"] = threading.get_native_id()
    return {"observation": seen, "reward": 1, "done": False}


@threaded.get("/state")
async def state():
    """A call that is cancelled is told so, and waited for."""

    def work():
        try:
            while True:
                anyio.from_thread.check_cancelled()
        finally:
            ended.append(True)

    ended = []
    with anyio.move_on_after(0.05):
        await run_sync(work)
    return {"ended": ended}


def has_token(connection):
    return connection.headers.get("authorization") == "Bearer open-sesame"


def guarded(app):
    @app.middleware("http")
    async def check(request, call_next):
        return await call_next(request) if has_token(request) else Response(status_code=401)

    return app


def guarded_by_hand():
    app = FastAPI()

    @app.post("/reset")
    def reset(request: Request):
        return {"observation": {"client": request.client.port}}

    @app.post("/step")
    def step(action: dict):
        return {"observation": {}, "reward": 1, "done": True}

    return guarded(app)
