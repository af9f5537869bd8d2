"""A worker's process: one env, and the sockets that the master hands it, one after another.

It keeps its last request and reply, so a client that lost the reply gets it again, and the step
runs once.
"""

import os
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rollout_transports import hosting
from rollout_transports.errors import AuthFailed, LinkLost, RolloutError, describe
from rollout_transports.messages import encode

from ..frames import SERVER_ERROR, rpc_error
from . import control, memory, sharing, tracebacks
from .answers import Answers, parse, write, write_error
from .asgi import Caller
from .board import ENDING, Board
from .connection import PINGS, Connection, text_frame
from .door import http_reply
from .event_loop import LazyLoop
from .importing import Imported
from .workers import Worker

FAILED = 1
"""The exit code of a session that ends with nothing to tell its client."""

_LEAST_PATIENCE = 0.5
_TO_CLAIM = 30  # seconds for a client to come for its clone, or for a reply over HTTP


class _Cloned(Exception):
    """Takes a new clone out of its parent's request."""


def describe_env(worker: Worker, board: Board, imported: Imported, caller: Caller | None) -> None:
    """The whole life of a worker that is to answer one HTTP request."""
    assert worker.link and worker.request
    loop, source = LazyLoop(), imported.source()
    try:
        response = source.answer(worker.request, loop, caller)
        reply = http_reply(response.status, response.body, response.headers)
    except Exception as error:
        reply = http_reply(500, encode({"detail": _report(error)}))
    with suppress(OSError):
        worker.link.sendall(reply)
        board.turns[worker.seat] += 1
    loop.close()


def _report(error: Exception) -> str:
    if isinstance(error, RolloutError):
        return error.message
    tracebacks.show(error)
    return describe(error)[:2000]


class Session:
    def __init__(
        self,
        worker: Worker,
        line: socket.socket,
        board: Board,
        imported: Imported,
        caller: Caller | None,
    ) -> None:
        self._worker, self._line, self._board = worker, line, board
        self._imported, self._caller = imported, caller
        self._loop = LazyLoop()
        self._connection: Connection | None = None
        self._handed: deque[control.Message] = deque()
        self._outlives = worker.by_rpc
        self._only_rpc = bool(worker.handshake and worker.handshake.path == "/mcp")
        self._grace = imported.settings.grace
        self._patience = max(self._grace / PINGS, _LEAST_PATIENCE)
        self._answered = 0
        self._last = b"", b""
        self._resent = False

    def run(self, link: socket.socket) -> None:
        """`link` is a WebSocket, or else is waiting to hear over HTTP that it has a session."""
        imported, creation = self._imported, self._worker.request
        self._holdings, self._resident = sharing.Holdings.now(), memory.resident()
        try:
            env = imported.source().build(self._loop, self._caller)
        except Exception as error:
            return self._fail_to_build(link, error)
        self._answers = Answers(env, imported.generators, imported.disk)
        self._board.note_cost(memory.cost(self._resident))
        self._board.turns[self._worker.seat] += 1
        if creation:
            self._answer_over_http(link, creation.body or b"")
        else:
            self._connect(link)
        self._serve()
        self._board.turns[self._worker.seat] = ENDING
        for close in env.close, self._loop.close:
            with suppress(Exception):  # as a stock server does
                close()

    def _serve(self) -> None:
        while self._connection or (self._outlives and self._await_socket(self._grace)):
            try:
                if self._converse():
                    return
            except _Cloned:
                continue
            except LinkLost as error:
                print(f"A session ended, because {error.message}", file=sys.stderr, flush=True)
                self._board.turns[self._worker.seat] += 1
                os._exit(FAILED)
            assert self._connection is not None
            self._connection.hang_up()
            self._connection.socket.close()
            self._connection = None

    def _converse(self) -> bool:
        """Whether the client ended the session, and did not just lose its socket."""
        connection, turns, seat = self._connection, self._board.turns, self._worker.seat
        assert connection is not None
        while (request := connection.receive()) is not None:
            if self._resent:
                self._resent = False
                if request != self._last[0]:
                    return True  # it is a close, or the client is out of step
            else:
                turns[seat] += 1
                reply = self._answer(request)
                turns[seat] += 1
                if reply is None:
                    return True
                self._answered += 1
                self._last = request, reply
            connection.send(self._last[1])
        return False

    def _answer(self, request: bytes) -> bytes | None:
        message, worker = parse(request), self._worker
        if self._only_rpc:
            return write(self._answers.to_rpc(message, worker.name))
        if message is None:
            return write_error("INVALID_JSON", "send one JSON object per frame, at most 200 deep")
        if (kind := message.get("type")) == "step":
            return self._answers.to_frame(kind, message.get("data"), worker.name)
        if kind == "close":
            return None
        if kind == "fork":
            return self._clone()
        reply = self._answers.to_frame(kind, message.get("data", {}), worker.name)
        if kind == "reset":
            self._outlives = worker.kept or worker.by_rpc
            if self._resident:
                self._board.note_cost(memory.cost(self._resident))
                self._resident = 0
        self._choose_how_to_wait()
        return reply

    def _connect(self, link: socket.socket) -> None:
        writing = partial(self._board.writing, self._worker.seat, wait=True)
        self._connection = Connection(link, self._patience, writing)
        self._choose_how_to_wait()

    def _choose_how_to_wait(self) -> None:
        """A sync env with one way in needs only a blocking read, which is the quickest."""
        if self._connection and (self._worker.by_rpc or self._loop.may_have_work):
            self._connection.wait = partial(self._wait, self._patience)

    def _wait(self, seconds: float) -> bool:
        """Whether there is something to read, or with no socket, one has been handed over."""
        line, until = self._line.fileno(), time.monotonic() + seconds
        sources = [line, self._connection.socket.fileno()] if self._connection else [line]
        poll = select.poll()
        for each in sources:
            poll.register(each, select.POLLIN)
        while (self._connection or not self._handed) and (left := until - time.monotonic()) > 0:
            if self._loop.loop:
                self._loop.wait(sources, left)
            ready = {each for each, _ in poll.poll(0 if self._loop.loop else left * 1000)}
            if ready - {line}:
                return True
            if ready:
                self._hear_master()
                until = time.monotonic() + seconds
        return not self._connection and bool(self._handed)

    def _hear_master(self) -> control.Message | None:
        """Returns what is not a socket for us. Raises `EOFError` if the session is to end."""
        if (message := control.receive(self._line)) is None:
            raise EOFError
        if "replies" in message:
            self._handed.append(message)
        elif "rpc" in message:
            link, body = message["descriptors"]
            with open(body, "rb") as file:
                self._answer_over_http(control.as_socket(link), file.read())
        else:
            return message
        return None

    def _await_socket(self, seconds: float) -> bool:
        try:
            if not self._wait(seconds):
                return False
        except EOFError:
            return False
        handed = self._handed.popleft()
        self._connect(control.as_socket(handed["descriptors"][0]))
        replies = handed["replies"]
        self._resent = replies == self._answered - 1
        return replies in (None, self._answered, self._answered - 1)

    def _answer_over_http(self, link: socket.socket, body: bytes) -> None:
        self._board.turns[self._worker.seat] += 1
        try:
            reply = http_reply(200, write(self._answers.to_rpc(parse(body), self._worker.name)))
        except Exception as error:
            reply = http_reply(500, encode({"detail": _report(error)}))
        self._board.turns[self._worker.seat] += 1
        with link, suppress(OSError):
            link.settimeout(_TO_CLAIM)
            link.sendall(reply)

    def _fail_to_build(self, link: socket.socket, cause: Exception) -> None:
        why, refused = _report(cause), isinstance(cause, AuthFailed)
        if creation := self._worker.request:
            error = rpc_error(parse(creation.body or b"") or {}, SERVER_ERROR, why, factory_name="")
            reply = http_reply(401 if refused else 200, write(error))
        else:
            code = hosting.UNAUTHORIZED if refused else "FACTORY_ERROR"
            reply = text_frame(write_error(code, why))
        self._board.turns[self._worker.seat] = ENDING
        with suppress(OSError):
            link.sendall(reply)

    def _clone(self) -> bytes:
        """Fork this process. The clone waits for a socket, under the name that is returned."""
        connection = self._connection
        assert connection is not None
        self._loop.before_clone()
        handed = [each for message in self._handed for each in message["descriptors"]]
        ours = [connection.socket.fileno(), self._line.fileno(), *self._loop.descriptors(), *handed]
        if held := self._holdings.blocks_clones(ours):
            why = f"the env has {held}, which a clone cannot have a copy of"
            return write_error(hosting.FORK_REFUSED, why)
        control.send(self._line, clone=True)
        while not (grant := self._hear_master()):
            pass
        if not grant["descriptors"]:
            return write_error(hosting.FORK_FULL, "the host has no room for a clone")
        line, positions = control.as_socket(grant["descriptors"][0]), sharing.reading_positions()
        with self._imported.generators.cloning():
            is_clone = _fork_apart(line)
        if is_clone is None:
            return write_error(hosting.FORK_FULL, "the system has no room for a process")
        if not is_clone:
            return write({"type": "fork", "data": {"session": grant["name"]}})
        for theirs in connection.socket, self._line:
            theirs.close()
        while self._handed:
            os.close(self._handed.pop()["descriptors"][0])
        sharing.reopen(positions)
        self._loop.in_clone()
        self._worker = replace(self._worker, seat=grant["seat"], name=grant["name"], by_rpc=False)
        self._line = line
        self._connection, self._answered, self._outlives = None, 0, False
        if not self._await_socket(_TO_CLAIM):
            os._exit(FAILED)
        self._outlives = self._worker.kept
        raise _Cloned


def _fork_apart(line: socket.socket) -> bool | None:
    """Whether this is the clone, or `None` if there is none. It is the master's child, not ours."""
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        between = os.fork()
    except OSError:
        line.close()
        return None
    if between:
        line.close()
        return None if os.waitpid(between, 0)[1] else False
    with suppress(OSError):
        if not (clone := os.fork()):
            return True
        os.setpgid(clone, clone)
        control.send(line, pid=clone)
        os._exit(0)
    os._exit(FAILED)
