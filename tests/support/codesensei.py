"""A server of CodeSensei's dialect: flat frames on `/ws`, and HTTP with session ids."""

import uuid
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from tests.support.history import advance, origin


class CodeSensei:
    """It never takes the id that a client proposes. `fixes` is every step that it ran."""

    def __init__(self):
        self.sessions = {}
        self.fixes = []
        self.url = ""

    def reset(self):
        session = {"session_id": str(uuid.uuid4()), "attempt": 0, "chain": origin(None)}
        self.sessions[session["session_id"]] = session
        return self._observe(session, "def add(a, b):\n    return a - b")

    def step(self, session, fix):
        self.fixes.append((session["session_id"], session["attempt"], fix))
        session["attempt"] += 1
        session["chain"] = advance(session["chain"], fix)
        return self._observe(session, fix)

    def _observe(self, session, code):
        passed = "a + b" in code
        error = "" if passed else "expected 3, got -1"
        return {
            **session,
            "buggy_code": "def add(a, b):\n    return a - b",
            "current_code": code,
            "error_output": "",
            "test_results": [{"test_name": "test_add", "passed": passed, "error_message": error}],
            "tests_passed": int(passed),
            "tests_total": 1,
            "reward": 2.0 if passed else -0.5 * bool(session["attempt"]),
            "done": passed or session["attempt"] == 6,
            "max_attempts": 6,
            "feedback": "Well done." if passed else "Look at the operator.",
        }

    async def socket(self, request):
        socket, session = web.WebSocketResponse(), None
        with suppress(ConnectionError):
            await socket.prepare(request)
            async for message in socket:
                match message.json():
                    case {"type": "reset"}:
                        reply = self.reset()
                        session = self.sessions[reply["session_id"]]
                    case {"type": "step", "proposed_fix": fix} if session:
                        reply = self.step(session, fix)
                    case {"type": "state"} if session:
                        reply = session
                    case _:
                        reply = {"error": "no session, or no such message"}
                await socket.send_json(reply)
        return socket

    async def http(self, request):
        what = request.match_info["what"]
        if what == "health":
            return web.json_response({"status": "healthy"})
        if what == "reset":
            return web.json_response(self.reset())
        fields = await request.json() if what == "step" else request.query
        if (session := self.sessions.get(fields.get("session_id"))) is None:
            raise web.HTTPNotFound
        reply = self.step(session, fields["proposed_fix"]) if what == "step" else session
        return web.json_response(reply)


@asynccontextmanager
async def codesensei():
    server, app = CodeSensei(), web.Application()
    app.router.add_get("/ws", server.socket)
    app.router.add_post("/{what:reset|step}", server.http)
    app.router.add_get("/{what:state|health}", server.http)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        await runner.cleanup()
