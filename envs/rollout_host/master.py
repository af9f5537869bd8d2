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
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from websockets.utils import accept_key

from rollout_envs.frames import BAD_PARAMS, CLOSE, CREATE, rpc_error, rpc_result
from rollout_envs.listening import Listener
from rollout_transports import hosting
from rollout_transports.wire.routes import Request

from . import control, orphans
from .acceptor import Door, http_reply
from .asgi import Caller
from .disks import open_disk
from .importing import Imported
from .janitor import Janitor
from .parcels import nameless_file
from .preparation import Start
from .replies import parse, write_error
from .settings import HostSettings
from .status import Board
from .supervisor import SEATS, Workers
from .worker import Worker
from .worker_process import Order, live

_TICK, _LONGEST_TICK = 0.05, 0.5
_TO_STOP = 3  # seconds for the envs to close
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)


def serve(
    settings: HostSettings, listener: Listener, on_ready: Callable[[str], None] = lambda disk: None
) -> None:
    """Returns on SIGINT or SIGTERM. Raises `UsageError` if the env cannot be hosted."""
    board = Board(SEATS)
    with listener.socket:
        disk = open_disk(settings)
        with closing(Janitor(disk.scratch)) as janitor:
            orphans.adopt()
            master = _Master(Imported(settings, disk), board, janitor, listener)
            gc.freeze()  # or each worker's first collection would copy every page
            master.run(partial(on_ready, disk.kind))


class _Master:
    def __init__(
        self, imported: Imported, board: Board, janitor: Janitor, listener: Listener
    ) -> None:
        self._settings, self._imported, self._board = imported.settings, imported, board
        self._selector = selectors.PollSelector()  # workers would share an epoll
        self._door = door = Door(listener, self._selector, self._admit)
        self._workers = Workers(imported, board, janitor, self._selector, door, self._work)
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
        on_ready()
        while not self._stopping:
            self._take_turn()
        self._door.close()
        self._workers.wind_down()
        deadline = time.monotonic() + _TO_STOP
        while self._workers.by_name and time.monotonic() < deadline:
            self._take_turn()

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
            control.close_acknowledged()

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
            workers.add(self._worker(link, request, request=request, is_session=False))

    def _worker(self, link: socket.socket, first: Request, **fields: Any) -> Worker:
        """`first` is its client's first request."""
        address = ("", 0)
        with suppress(OSError):  # the client has left
            address = link.getpeername()[:2]
        caller = None if self._settings.private else Caller(first, address)
        reuse = self._settings.reuse or hosting.REUSE in (first.headers or {})
        return Worker(link=link, caller=caller, reuse=reuse, **fields)

    def _named(self, name: object) -> Worker | None:
        """A session that may be had by its name. A clone has yet to get its first socket."""
        worker = self._workers.by_name.get(name) if isinstance(name, str) else None
        may_be_had = worker and (worker.kept or worker.by_rpc or worker.link is None)
        return worker if worker and may_be_had and (worker.line or worker.handover) else None

    def _upgrade(self, link: socket.socket, request: Request) -> None:
        headers, workers = request.headers or {}, self._workers
        name = headers.get(hosting.SESSION) or dict(parse_qsl(request.query)).get("session_id")
        try:
            replies = int(headers[hosting.REPLIES][:20]) if hosting.REPLIES in headers else None
            asked = float(headers.get(hosting.STEP_TIMEOUT, "inf"))
        except ValueError:
            return self._door.refuse(link, 400, "a header of the handshake is not a number")
        if request.path not in ("/ws", "/mcp"):
            return workers.add(self._worker(link, request, request=request, is_session=False))
        worker, verdict = self._named(name), workers.verdicts.get(name or "")
        if hosting.SESSION in headers and not (worker or verdict):
            return self._door.refuse(link, hosting.GONE, "the session has ended")
        timeout = min(self._settings.step_timeout or math.inf, asked if asked > 0 else math.inf)
        kept, only_rpc = hosting.KEEP in headers, request.path == "/mcp"
        new = self._worker(link, request, kept=kept, only_rpc=only_rpc, step_timeout=timeout)
        told = {"sec-websocket-accept": accept_key(headers["sec-websocket-key"])}
        told |= {hosting.HOST: str(workers.most), hosting.DISK: self._imported.disk.kind}
        if (worker or new).reuse:
            told[hosting.REUSE] = "1"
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
            new = self._worker(link, request, request=request, by_rpc=True, step_timeout=timeout)
            self._workers.add(new)
        elif name is None:
            return False
        elif not ((worker := self._named(name)) and worker.by_rpc and worker.line):
            self._door.answer(link, 200, rpc_error(call, BAD_PARAMS, "Unknown session_id"))
        elif call.get("method") == CLOSE:
            self._workers.dismiss(worker)
            self._door.answer(link, 200, rpc_result(call, {"session_id": name, "closed": True}))
        else:
            with link, suppress(OSError), nameless_file() as body:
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
        live(Order(worker, worker.link, line), Start(self._imported, self._board))
