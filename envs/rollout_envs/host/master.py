"""The host's own process: imports the env, and sends each request to a worker.

It has one thread and no event loop, since it forks.
"""

import faulthandler
import gc
import math
import os
import selectors
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl

from websockets.utils import accept_key

from rollout_transports import hosting
from rollout_transports.wire.routes import Request

from ..frames import BAD_PARAMS, CLOSE, CREATE, rpc_error, rpc_result
from ..listening import Listener
from . import control
from .answers import parse, write_error
from .asgi import Caller
from .door import Door, http_reply
from .importing import Imported
from .session import Session, describe_env
from .settings import HostSettings
from .workers import Worker, Workers

_TICK, _LONGEST_TICK = 0.05, 0.5
_TO_STOP = 3  # seconds for the envs to close
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)


def serve(
    settings: HostSettings, listener: Listener, on_ready: Callable[[], None] = lambda: None
) -> None:
    """Returns on SIGINT or SIGTERM. Raises `UsageError` if the env cannot be hosted."""
    with listener.socket:
        master = _Master(Imported(settings), listener)
        gc.freeze()  # or each worker's first collection would copy every page
        master.run(on_ready)


class _Master:
    def __init__(self, imported: Imported, listener: Listener) -> None:
        self._settings, self._imported = imported.settings, imported
        self._selector = selectors.PollSelector()  # workers would share an epoll
        self._door = Door(listener, self._selector, self._admit)
        self._workers = Workers(self._settings, self._selector, self._door, self._work)
        self._stopping = False
        self._next_tick = 0.0

    def run(self, on_ready: Callable[[], None]) -> None:
        self._bell = bell, ringer = control.new_line()
        ringer.setblocking(False)
        self._selector.register(bell, selectors.EVENT_READ, partial(bell.recv, 4096))
        signal.set_wakeup_fd(ringer.fileno(), warn_on_full_buffer=False)
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._note_signal)
        try:
            on_ready()
            while not self._stopping:
                self._take_turn()
            self._door.close()
            self._workers.wind_down()
            deadline = time.monotonic() + _TO_STOP
            while self._workers.by_name and time.monotonic() < deadline:
                self._take_turn()
        finally:
            self._workers.close()

    def _note_signal(self, number: int, frame: object) -> None:
        self._stopping |= number != signal.SIGCHLD

    def _take_turn(self) -> None:
        forked, waiting = self._workers.fork_next(), self._selector.get_map()
        for key, _ in self._selector.select(0 if forked else self._next_tick - time.monotonic()):
            if waiting.get(key.fd) is key:  # an earlier one may have ended it
                key.data()
        self._workers.reap()
        if (now := time.monotonic()) >= self._next_tick:
            # No more than this, so that a host which was stopped for a while condemns nobody.
            self._workers.tick(min(now - self._next_tick + _TICK, _LONGEST_TICK))
            self._next_tick = now + _TICK
            self._door.expire()

    def _admit(self, link: socket.socket, request: Request) -> None:
        headers, workers = request.headers or {}, self._workers
        if request.path == "/health":
            self._door.answer(link, 200, {"status": "healthy"})
        elif "sec-websocket-key" in headers:
            self._upgrade(link, request)
        elif (request.method, request.path) == ("DELETE", "/ws"):
            if worker := self._named(headers.get(hosting.SESSION)):
                workers.dismiss(worker)
            self._door.answer(link, 200, {})
        elif not ((request.method, request.path) == ("POST", "/mcp") and self._call(link, request)):
            workers.add(Worker(link=link, request=request, is_session=False))

    def _named(self, name: object) -> Worker | None:
        """A session that may be had by its name. A clone has yet to get its first socket."""
        worker = self._workers.by_name.get(name) if isinstance(name, str) else None
        may_be_had = worker and (worker.kept or worker.by_rpc or worker.link is None)
        return worker if worker and may_be_had and worker.line else None

    def _upgrade(self, link: socket.socket, request: Request) -> None:
        headers, workers = request.headers or {}, self._workers
        name = headers.get(hosting.SESSION) or dict(parse_qsl(request.query)).get("session_id")
        try:
            replies = int(headers[hosting.REPLIES][:20]) if hosting.REPLIES in headers else None
            asked = float(headers.get(hosting.STEP_TIMEOUT, "inf"))
        except ValueError:
            return self._door.refuse(link, 400, "a header of the handshake is not a number")
        if request.path not in ("/ws", "/mcp"):
            return self._door.refuse(link, 404, "the WebSocket is at /ws")
        worker, verdict = self._named(name), workers.verdicts.get(name or "")
        if hosting.SESSION in headers and not (worker or verdict):
            return self._door.refuse(link, hosting.GONE, "the session has ended")
        timeout = min(self._settings.step_timeout or math.inf, asked if asked > 0 else math.inf)
        new = Worker(
            link=link, handshake=request, kept=hosting.KEEP in headers, step_timeout=timeout
        )
        told = {"sec-websocket-accept": accept_key(headers["sec-websocket-key"])}
        told[hosting.HOST] = str(workers.most)
        if (worker or new).kept:
            told[hosting.KEEP] = f"{self._settings.grace:g}"
            told[hosting.SESSION] = (worker or new).name
        with suppress(OSError):
            link.send(http_reply(101, b"", told), socket.MSG_DONTWAIT)
        if worker:
            workers.hand_over(worker, link, replies)
        elif verdict:  # it is the answer to the request that is about to be resent
            self._door.expect(link, lambda _: self._door.hang_up(link, verdict[0]), verdict[1])
        elif name:
            self._door.refuse_socket(link, write_error("SESSION_ERROR", "Unknown session_id"))
        else:
            workers.add(new)

    def _call(self, link: socket.socket, request: Request) -> bool:
        """Answer JSON-RPC about a session, as openenv's MCP client sends. Says if it was."""
        call = parse(request.body or b"") or {}
        params = call.get("params")
        name = params.get("session_id") if isinstance(params, dict) else None
        if not isinstance(call.get("id"), int | str | None):
            self._door.answer(link, 200, rpc_error({}, BAD_PARAMS, "the id is not a string"))
        elif call.get("method") == CREATE:
            timeout = self._settings.step_timeout or math.inf
            self._workers.add(Worker(link=link, request=request, by_rpc=True, step_timeout=timeout))
        elif name is None:
            return False
        elif not ((worker := self._named(name)) and worker.by_rpc and worker.line):
            self._door.answer(link, 200, rpc_error(call, BAD_PARAMS, "Unknown session_id"))
        elif call.get("method") == CLOSE:
            self._workers.dismiss(worker)
            self._door.answer(link, 200, rpc_result(call, {"session_id": name, "closed": True}))
        else:
            with link, suppress(OSError), tempfile.TemporaryFile() as body:
                body.write(request.body or b"")
                body.seek(0)
                control.send(worker.line, [link.fileno(), body.fileno()], rpc=True)
        return True

    def _work(self, worker: Worker, line: socket.socket) -> None:
        """In the new process."""
        assert worker.link is not None
        signal.set_wakeup_fd(-1)
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for each in (self._door, *self._bell):
            each.close()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)  # the master's stdout is for its address
        faulthandler.enable(2)
        with suppress(AttributeError, OSError):  # so that a request never preempts its client
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._imported.in_worker()
        try:
            address = worker.link.getpeername()[:2]
        except OSError:  # the client has left
            return
        first, board = worker.request or worker.handshake, self._workers.board
        caller = Caller(first, address) if first and not self._settings.private else None
        if worker.is_session:
            Session(worker, line, board, self._imported, caller).run(worker.link)
        else:
            describe_env(worker, board, self._imported, caller)
