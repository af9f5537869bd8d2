"""The host's main process, which imports the env and routes each request to a worker.

It has one thread and no event loop, because it forks.
"""

import gc
import math
import selectors
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from rollout_envs import frames
from rollout_envs.listening import Listener
from rollout_transports import hosting
from rollout_transports.wire.routes import Request

from . import control, huge_pages, process_tree
from .acceptor import Acceptor
from .asgi import Caller
from .cleanup import CleanupProcess
from .connection import close_frame, data_frame, http_error, json_reply, upgrade_reply
from .disks import open_disk
from .importing import ImportedEnv
from .replies import dump_error, parse
from .settings import HostSettings
from .status import SharedStatus
from .supervisor import SLOTS, Supervisor
from .worker import Worker

_TICK, _LONGEST_TICK = 0.05, 0.5  # seconds
_SHUTDOWN_TIMEOUT = 3  # seconds for the envs to close
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)


def serve(
    settings: HostSettings, listener: Listener, on_ready: Callable[[str], None] = lambda disk: None
) -> None:
    """Host an env on the listener's socket until SIGINT, SIGTERM or SIGHUP.

    `on_ready` is called with the kind of disk that episodes get, once clients can connect.
    Raises `UsageError` if the env cannot be hosted.
    """
    status = SharedStatus(SLOTS)  # before the disk, which would give each fork its own
    with listener.socket:
        disk = open_disk(settings)
        with closing(CleanupProcess(disk.scratch)) as cleaner:
            process_tree.adopt()
            master = _Master(ImportedEnv(settings, disk, status), cleaner, listener)
            gc.freeze()  # or each worker's first collection would copy every page
            huge_pages.collapse()
            master.run(partial(on_ready, disk.kind))


class _Master:
    def __init__(self, imported: ImportedEnv, cleaner: CleanupProcess, listener: Listener) -> None:
        self._settings, self._disk_kind = imported.settings, imported.disk.kind
        self._step_timeout = self._settings.step_timeout or math.inf
        self._acceptor = Acceptor(listener, self._route)
        self._selector = self._acceptor.selector
        self._supervisor = Supervisor(imported, cleaner, self._acceptor, self._after_fork)
        self._wakeup_pair = control.new_channel()
        self._stopping = False
        self._next_tick = 0.0

    def run(self, on_ready: Callable[[], None]) -> None:
        reader, writer = self._wakeup_pair
        writer.setblocking(False)
        self._selector.register(reader, selectors.EVENT_READ, partial(reader.recv, 4096))
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        on_ready()
        while not self._stopping:
            self._run_once()
        self._acceptor.close()
        self._supervisor.stop_all()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT
        while self._supervisor.workers and time.monotonic() < deadline:
            self._run_once()

    def _on_signal(self, number: int, frame: object) -> None:
        self._stopping |= number != signal.SIGCHLD

    def _after_fork(self) -> None:
        """Drop the master's signal handlers and sockets in a new child process."""
        signal.set_wakeup_fd(-1)
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        self._acceptor.detach()
        for each in self._wakeup_pair:
            each.close()

    def _run_once(self) -> None:
        started, registered = self._supervisor.start_next(), self._selector.get_map()
        for key, _ in self._selector.select(0 if started else self._next_tick - time.monotonic()):
            if registered.get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        self._supervisor.reap()
        if (now := time.monotonic()) >= self._next_tick:
            # The cap keeps steps from timing out because the whole host was suspended.
            self._supervisor.tick(min(now - self._next_tick + _TICK, _LONGEST_TICK))
            self._next_tick = now + _TICK
            self._acceptor.close_expired()
            control.close_acknowledged()

    def _route(self, link: socket.socket, request: Request) -> None:
        headers, route = request.headers or {}, (request.method, request.path)
        if request.path == "/health":
            self._acceptor.finish(link, json_reply({"status": "healthy"}))
        elif "sec-websocket-key" in headers:
            self._upgrade(link, request)
        elif route == ("DELETE", "/ws"):
            if worker := self._find_session(headers.get(hosting.SESSION)):
                self._supervisor.stop(worker)
            self._acceptor.finish(link, json_reply({}))
        elif not (route == ("POST", "/mcp") and self._route_rpc(link, request)):
            self._supervisor.add(self._new_worker(link, request, request=request, is_session=False))

    def _new_worker(self, link: socket.socket, first_request: Request, **fields: Any) -> Worker:
        address = ("", 0)
        with suppress(OSError):  # the client has disconnected
            address = link.getpeername()[:2]
        caller = None if self._settings.private else Caller(first_request, address)
        reuse = self._settings.reuse or hosting.REUSE in (first_request.headers or {})
        return Worker(link=link, caller=caller, reuse=reuse, **fields)

    def _find_session(self, session_id: object) -> Worker | None:
        """Return the live session with this id, if a new connection may attach to it."""
        worker = self._supervisor.workers.get(session_id) if isinstance(session_id, str) else None
        if worker is None or not (worker.channel or worker.reset):
            return None
        is_new_clone = worker.link is None
        return worker if worker.is_kept or worker.over_http or is_new_clone else None

    def _upgrade(self, link: socket.socket, request: Request) -> None:
        """Answer a WebSocket handshake, and give the socket to a new or an existing session."""
        headers, supervisor = request.headers or {}, self._supervisor
        finish = partial(self._acceptor.finish, link)
        wanted = headers.get(hosting.SESSION) or dict(parse_qsl(request.query)).get("session_id")
        try:
            replies = int(headers[hosting.REPLIES][:20]) if hosting.REPLIES in headers else None
            timeout = float(headers.get(hosting.STEP_TIMEOUT, "inf"))
        except ValueError:
            return finish(http_error(400, "a header of the handshake is not a number"))
        if request.path not in ("/ws", "/mcp"):
            worker = self._new_worker(link, request, request=request, is_session=False)
            return supervisor.add(worker)
        existing, failure = self._find_session(wanted), supervisor.failures.get(wanted or "")
        if hosting.SESSION in headers and not (existing or failure):
            return finish(http_error(hosting.GONE, "the session has ended"))
        worker = existing or self._new_worker(
            link,
            request,
            is_kept=hosting.KEEP in headers,
            speaks_rpc=request.path == "/mcp",
            pack=headers.get(hosting.PACK) if self._settings.proof else None,
            step_timeout=min(self._step_timeout, timeout if timeout > 0 else math.inf),
        )
        extra = {hosting.HOST: str(supervisor.max_sessions), hosting.DISK: self._disk_kind}
        if worker.reuse:
            extra[hosting.REUSE] = "1"
        if worker.pack:
            extra[hosting.PACK] = self._settings.proof
        if worker.is_kept:
            extra |= {hosting.KEEP: f"{self._settings.grace:g}", hosting.SESSION: worker.session_id}
        with suppress(OSError):
            link.send(upgrade_reply(headers, extra), socket.MSG_DONTWAIT)
        if existing:
            supervisor.reattach(existing, link, replies)
        elif failure:  # the error answers the request that the client is about to send again
            reply, seconds_left = failure
            self._acceptor.watch(link, lambda _: finish(reply), seconds_left)
        elif wanted:
            error = dump_error("SESSION_ERROR", "Unknown session_id")
            finish(data_frame(error) + close_frame(1000))
        else:
            supervisor.add(worker)

    def _route_rpc(self, link: socket.socket, request: Request) -> bool:
        """Handle a JSON-RPC call from openenv's MCP client. Return false if it has no session."""
        call = parse(request.body or b"") or {}
        session_id, finish = frames.session_id_in(call), partial(self._acceptor.finish, link)
        if not isinstance(call.get("id"), int | str | None):
            finish(json_reply(frames.rpc_error({}, frames.BAD_PARAMS, "the id is not a string")))
        elif call.get("method") == frames.CREATE_SESSION:
            fields = {"request": request, "over_http": True, "step_timeout": self._step_timeout}
            self._supervisor.add(self._new_worker(link, request, **fields))
        elif session_id is None:
            return False
        elif not (
            (worker := self._find_session(session_id)) and worker.over_http and worker.channel
        ):
            finish(json_reply(frames.rpc_error(call, frames.BAD_PARAMS, "Unknown session_id")))
        elif call.get("method") == frames.CLOSE_SESSION:
            self._supervisor.stop(worker)
            finish(json_reply(frames.rpc_result(call, {"session_id": session_id, "closed": True})))
        else:
            with link, suppress(OSError):
                control.send(worker.channel, [link.fileno()], request.body, rpc=True)
        return True
