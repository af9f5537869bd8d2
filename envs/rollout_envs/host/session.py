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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from rollout_transports import hosting
from rollout_transports.errors import AuthFailed, LinkLost, RolloutError, describe
from rollout_transports.messages import encode
from rollout_transports.wire.routes import Request

from ..frames import SERVER_ERROR, rpc_error
from . import control, memory, sharing
from .answers import Answers, parse, write, write_error
from .board import ENDING, Board
from .caller import Caller
from .connection import PINGS, Connection, text_frame
from .disk import Disk
from .door import http_reply
from .event_loop import LazyLoop
from .seeding import Generators
from .source import Source

FAILED = 1
"""The exit code of a session that ends with nothing to tell its client."""

_LEAST_PATIENCE = 0.5
_TO_CLAIM = 30  # seconds for a client to come for its clone, or for a reply over HTTP


@dataclass(frozen=True, kw_only=True)
class Seat:
    """What a worker is given by the master."""

    number: int
    name: str
    line: socket.socket
    board: Board
    generators: Generators
    disk: Disk
    source: Callable[[], Source]
    caller: Caller
    grace: float
    kept: bool = False
    """Whether the session outlives its socket, once it has been reset."""
    by_rpc: bool = False
    """Whether it was created over HTTP, so that calls reach it that way too."""
    bare_rpc: bool = False
    """Whether its socket is `/mcp`, whose frames are JSON-RPC alone."""


class _Cloned(Exception):
    """Takes a new clone out of its parent's request."""


def describe_env(seat: Seat, link: socket.socket, request: Request) -> None:
    """The whole life of a worker that is to answer one HTTP request."""
    loop, source = LazyLoop(), seat.source()
    if source.plays_at(request.path):
        why = "this host keeps an env for each WebSocket; leave out --transport http"
        reply = http_reply(426, encode({"detail": why}))
    else:
        try:
            response = source.answer(request, loop, seat.board.show, seat.caller)
            reply = http_reply(response.status, response.body, response.headers)
        except Exception as error:
            reply = http_reply(500, encode({"detail": _report(seat, error)}))
    with suppress(OSError):
        link.sendall(reply)
        seat.board.turns[seat.number] += 1
    loop.close()


def _report(seat: Seat, error: Exception) -> str:
    if isinstance(error, RolloutError):
        return error.message
    seat.board.show(error)
    return describe(error)[:2000]


class Session:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._loop = LazyLoop()
        self._connection: Connection | None = None
        self._handed: deque[control.Message] = deque()
        self._outlives = seat.by_rpc
        self._patience = max(seat.grace / PINGS, _LEAST_PATIENCE)
        self._answered = 0
        self._last = b"", b""
        self._resent = False

    def run(self, link: socket.socket, creation: Request | None) -> None:
        """`link` is a WebSocket, or else is waiting for the answer to the `creation` over HTTP."""
        seat = self._seat
        self._holdings, self._resident = sharing.Holdings.now(), memory.resident()
        try:
            env = seat.source().build(self._loop, seat.board.show, seat.caller)
        except Exception as error:
            return self._fail_to_build(link, creation, error)
        self._answers = Answers(env, seat.generators, seat.disk, seat.board.show)
        seat.board.note_cost(memory.cost(self._resident))
        seat.board.turns[seat.number] += 1
        if creation:
            self._answer_over_http(link, creation.body or b"")
        else:
            self._connect(link)
        self._serve()
        self._seat.board.turns[self._seat.number] = ENDING
        for close in env.close, self._loop.close:
            with suppress(Exception):  # as a stock server does
                close()

    def _serve(self) -> None:
        while self._connection or (self._outlives and self._await_socket(self._seat.grace)):
            try:
                if self._converse():
                    return
            except _Cloned:
                continue
            except LinkLost as error:
                print(f"A session ended, because {error.message}", file=sys.stderr, flush=True)
                self._seat.board.turns[self._seat.number] += 1
                os._exit(FAILED)
            assert self._connection is not None
            self._connection.hang_up()
            self._connection.socket.close()
            self._connection = None

    def _converse(self) -> bool:
        """Whether the client ended the session, and did not just lose its socket."""
        connection, turns, seat = self._connection, self._seat.board.turns, self._seat.number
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
        message, seat = parse(request), self._seat
        if seat.bare_rpc:
            return write(self._answers.to_rpc(message, seat.name))
        if message is None:
            return write_error("INVALID_JSON", "send one JSON object per frame, at most 200 deep")
        if (kind := message.get("type")) == "step":
            return self._answers.to_frame(kind, message.get("data"), seat.name)
        if kind == "close":
            return None
        if kind == "fork":
            return self._clone()
        reply = self._answers.to_frame(kind, message.get("data", {}), seat.name)
        if kind == "reset":
            self._outlives = seat.kept or seat.by_rpc
            if self._resident:
                seat.board.note_cost(memory.cost(self._resident))
                self._resident = 0
        self._choose_how_to_wait()
        return reply

    def _connect(self, link: socket.socket) -> None:
        seat = self._seat
        writing = partial(seat.board.writing, seat.number, wait=True)
        self._connection = Connection(link, self._patience, writing)
        self._choose_how_to_wait()

    def _choose_how_to_wait(self) -> None:
        """A sync env with one way in needs only a blocking read, which is the quickest."""
        if self._connection and (self._seat.by_rpc or self._loop.may_have_work):
            self._connection.wait = partial(self._wait, self._patience)

    def _wait(self, seconds: float) -> bool:
        """Whether there is something to read, or with no socket, one has been handed over."""
        line, until = self._seat.line.fileno(), time.monotonic() + seconds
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
        if (message := control.receive(self._seat.line)) is None:
            raise EOFError
        if "replies" in message.fields:
            self._handed.append(message)
        elif "rpc" in message.fields:
            link, body = message.descriptors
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
        self._connect(control.as_socket(handed.descriptors[0]))
        replies = handed.fields["replies"]
        self._resent = replies == self._answered - 1
        return replies in (None, self._answered, self._answered - 1)

    def _answer_over_http(self, link: socket.socket, body: bytes) -> None:
        turns, seat = self._seat.board.turns, self._seat
        turns[seat.number] += 1
        try:
            reply = http_reply(200, write(self._answers.to_rpc(parse(body), seat.name)))
        except Exception as error:
            reply = http_reply(500, encode({"detail": _report(seat, error)}))
        turns[seat.number] += 1
        with link, suppress(OSError):
            link.settimeout(_TO_CLAIM)
            link.sendall(reply)

    def _fail_to_build(
        self, link: socket.socket, creation: Request | None, cause: Exception
    ) -> None:
        why, refused = _report(self._seat, cause), isinstance(cause, AuthFailed)
        if creation:
            error = rpc_error(parse(creation.body or b"") or {}, SERVER_ERROR, why, factory_name="")
            reply = http_reply(401 if refused else 200, write(error))
        else:
            reply = text_frame(
                write_error(hosting.UNAUTHORIZED if refused else "FACTORY_ERROR", why)
            )
        self._seat.board.turns[self._seat.number] = ENDING
        with suppress(OSError):
            link.sendall(reply)

    def _clone(self) -> bytes:
        """Fork this process. The clone waits for a socket, under the name that is returned."""
        seat, connection = self._seat, self._connection
        assert connection is not None
        self._loop.before_clone()
        handed = [each for message in self._handed for each in message.descriptors]
        ours = [connection.socket.fileno(), seat.line.fileno(), *self._loop.descriptors(), *handed]
        if held := self._holdings.blocks_clones(ours):
            return write_error(
                hosting.FORK_REFUSED, f"the env has {held}, which a clone cannot have a copy of"
            )
        control.send(seat.line, clone=True)
        while not (grant := self._hear_master()):
            pass
        if not grant.descriptors:
            return write_error(hosting.FORK_FULL, "the host has no room for a clone")
        line, positions = control.as_socket(grant.descriptors[0]), sharing.reading_positions()
        with seat.generators.cloning():
            is_clone = _fork_apart(line)
        if is_clone is None:
            return write_error(hosting.FORK_FULL, "the system has no room for a process")
        if not is_clone:
            return write({"type": "fork", "data": {"session": grant.fields["name"]}})
        for theirs in connection.socket, seat.line:
            theirs.close()
        while self._handed:
            os.close(self._handed.pop().descriptors[0])
        sharing.reopen(positions)
        self._loop.in_clone()
        self._seat = replace(seat, line=line, by_rpc=False, **grant.fields)
        self._connection, self._answered, self._outlives = None, 0, False
        if not self._await_socket(_TO_CLAIM):
            os._exit(FAILED)
        self._outlives = seat.kept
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
