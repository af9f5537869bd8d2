"""A process that plays one episode of a session, on the sockets that the master hands it.

It keeps its last request and reply, so a client that lost the reply gets it again, and the step
runs once.
"""

import json
import os
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rollout_transports import hosting
from rollout_transports.errors import LinkLost
from rollout_transports.messages import encode

from . import control, files, memory, parcels, tracebacks
from .acceptor import http_reply
from .connection import PINGS, Connection
from .disk import DiskFull
from .forking import fork_clone
from .outside import acts
from .preparation import Start
from .replies import Answers, parse, write, write_error
from .resets import Resets
from .status import ENDING
from .worker import Handover, Worker

FAILED = 1
"""The exit code of a session that ends with nothing to tell its client."""

_LEAST_PATIENCE = 0.5
_TO_CLAIM = 30  # seconds for a client to come for its clone, or for a reply over HTTP
_LONGEST_WAIT = 10**6  # seconds, which a poll can still count in milliseconds


class _Cloned(Exception):
    """Takes a new clone out of its parent's request."""


class Session:
    """`resident` is how much memory the process had before it prepared its env."""

    def __init__(self, worker: Worker, line: socket.socket, start: Start, resident: int) -> None:
        assert start.env is not None
        self._worker, self._line, self._start, self._resident = worker, line, start, resident
        self._board, self._loop, self._env = start.board, start.loop, start.env
        self._answers = Answers(start.env, start.imported)
        self._resets = Resets(worker, start.board)
        self._connection: Connection | None = None
        self._link_number = worker.link_number
        self._handed: deque[control.Message] = deque()
        self._outlives = worker.by_rpc or (worker.kept and worker.handover is not None)
        self._grace = start.imported.settings.grace
        self._patience = max(self._grace / PINGS, _LEAST_PATIENCE)
        self._answered = worker.handover.answered if worker.handover else 0
        self._last = b"", b""
        self._resent = self._is_reused = False

    def run(self, link: socket.socket) -> None:
        """`link` is a WebSocket, or else is waiting to hear over HTTP that it has a session."""
        creation, handover = self._worker.request, self._worker.handover
        self._board.note_cost(memory.cost(self._resident))
        self._board.turns[self._worker.seat] += 1
        control.send(self._line, ready=True)
        if creation:
            self._answer_over_http(link, creation.body or b"")
        else:
            self._connect(link, handover.unread if handover else b"")
        self._serve()
        self._board.turns[self._worker.seat] = ENDING
        for close in self._env.close, self._loop.close:
            with suppress(Exception):  # as a stock server does
                close()

    def _serve(self) -> None:
        while self._connection or (self._outlives and self._await_socket(self._time_to_return())):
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

    def _time_to_return(self) -> float:
        """A session that was made over HTTP lasts until it is closed, as on a stock server."""
        return _LONGEST_WAIT if self._worker.by_rpc else self._grace

    def _converse(self) -> bool:
        """Whether this process is done with the session, and has not just lost its socket."""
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
        if worker.only_rpc:
            return write(self._answers.to_rpc(message, worker.name))
        if message is None:
            return write_error("INVALID_JSON", "send one JSON object per frame, at most 200 deep")
        if (kind := message.get("type")) == "step":
            self._resets.has_played = True
            return self._answers.to_frame(kind, message.get("data"), request, worker.name)
        if kind == "close":
            return None
        if type(data := message.get("data", {})) is dict and kind == "reset":
            reply = self._reset(request, message, data)
        elif kind == "fork":
            reply = self._fork(by_replay=data == {"by": "replay"})
        else:
            reply = self._answers.to_frame(kind, data, request, worker.name)
        self._choose_how_to_wait()
        return reply

    def _reset(self, request: bytes, message: dict[str, Any], data: dict[str, Any]) -> bytes | None:
        """Play it, or else hand the session over to a process that starts where it must."""
        worker, resets = self._worker, self._resets
        resets.has_played |= self._answers.has_called_tools
        try:
            reset = resets.read(request, message, data)
        except ValueError as error:
            return write_error("VALIDATION_ERROR", str(error))
        if not resets.may_play(reset):
            assert self._connection is not None
            handover = Handover(
                reset=reset,
                unread=self._connection.unread_from(request),
                answered=self._answered,
                link_number=self._link_number,
            )
            with parcels.pack(handover) as parcel:
                control.send(self._line, [parcel.fileno()], hands_over=True)
            return None
        if resets.has_played:
            self._is_reused = True
            self._start.imported.disk.mark_start()
        resets.note_played(reset)
        generators = self._start.imported.generators
        generators.before_reset(self._start.seed_of(reset, data))
        reply = self._answers.to_frame("reset", data, request, worker.name)
        self._outlives = worker.kept or worker.by_rpc
        if not self._is_reused:
            generators.after_reset(reset.deal)
            self._board.note_cost(memory.cost(self._resident))
        return reply

    def _connect(self, link: socket.socket, unread: bytes = b"") -> None:
        writing = partial(self._board.writing, self._worker.seat, wait=True)
        self._connection = Connection(link, self._patience, writing, unread)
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
        replies, self._link_number = handed["replies"], handed["number"]
        self._resent = replies == self._answered - 1
        return replies in (None, self._answered, self._answered - 1)

    def _answer_over_http(self, link: socket.socket, body: bytes) -> None:
        self._board.turns[self._worker.seat] += 1
        try:
            reply = http_reply(200, write(self._answers.to_rpc(parse(body), self._worker.name)))
        except Exception as error:
            reply = http_reply(500, encode({"detail": tracebacks.report(error)}))
        self._board.turns[self._worker.seat] += 1
        with link, suppress(OSError):
            link.settimeout(_TO_CLAIM)
            link.sendall(reply)

    def _fork(self, *, by_replay: bool) -> bytes:
        """Clone this process, or else tell the client what it needs to replay the episode."""
        assert self._connection is not None
        handed = [each for message in self._handed for each in message["descriptors"]]
        ours = [self._connection.socket.fileno(), self._line.fileno(), *handed]
        if not ((held := self._start.obstacle(ours)) or by_replay):
            return self._clone()
        imported, risk = self._start.imported, None
        # A twin with the same random names would meet its parent on the outside.
        if held == "a socket" or acts().connected:
            risk = "act on the outside again"
        elif self._answers.has_called_tools:
            risk = "call its tools again"
        elif self._resets.has_earlier:
            risk = "lack what the session's earlier resets set up"
        entropy = None if risk or self._is_reused else imported.generators.entropy()
        if entropy is None:
            risk = risk or "draw other random numbers"
        told = {"refused": held, "risk": risk, "entropy": entropy}
        told["seeds"] = entropy and imported.generators.seeds_digest()
        # A file's name need not be Unicode, which `write` would refuse.
        frame = {"type": "fork", "data": told | {"files": files.digests(imported.disk)}}
        return json.dumps(frame).encode()

    def _clone(self) -> bytes:
        """Fork this process. The clone waits for a socket, under the name that is returned."""
        imported = self._start.imported
        control.send(self._line, clone=True)
        while not (grant := self._hear_master()):
            pass
        if not grant["descriptors"]:
            return write_error(hosting.FORK_FULL, "the host has no room for a clone")
        line, is_clone = control.as_socket(grant["descriptors"][0]), False
        try:
            with imported.generators.cloning():
                is_clone = fork_clone(line, imported.disk)
        except OSError:
            return write_error(hosting.FORK_FULL, "the system has no room for a process")
        except DiskFull as error:
            return write_error(hosting.DISK_FULL, f"cannot fork: {error.message}")
        finally:
            if not is_clone:
                line.close()
        if not is_clone:
            return write({"type": "fork", "data": {"session": grant["name"]}})
        assert self._connection is not None
        for theirs in self._connection.socket, self._line:
            theirs.close()
        while self._handed:
            os.close(self._handed.pop()["descriptors"][0])
        self._loop.in_clone()
        self._worker = replace(self._worker, seat=grant["seat"], name=grant["name"], by_rpc=False)
        self._line = line
        self._connection, self._answered, self._outlives = None, 0, False
        if not self._await_socket(_TO_CLAIM):
            os._exit(FAILED)
        self._outlives = self._worker.kept
        raise _Cloned
