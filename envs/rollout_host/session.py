"""Plays one episode of a session, on the sockets that the master passes to this process.

The last request and reply are kept, so a client that lost the reply gets it again, and the step
runs only once.
"""

import json
import os
import select
import socket
import sys
import time
import zlib
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

from rollout_envs.frames import INVALID_JSON, lasting_arguments
from rollout_transports import hosting
from rollout_transports.errors import LinkLost

from . import control, memory, tracebacks
from .audit import auditor
from .connection import MAX_UNANSWERED_PINGS, Connection, http_error, http_reply
from .disks import archive
from .disks.base import DiskFull
from .forking import fork_clone
from .preparation import EnvProcess
from .replies import Responder, dump, dump_error, parse
from .status import CLOSING, SIGNATURES
from .worker import Arguments, Reset, Setup

_MIN_PING_INTERVAL = 0.5
_CLAIM_TIMEOUT = 30  # seconds for a client to connect to its clone, or to read an HTTP reply
_LONGEST_WAIT = 10**6  # seconds, which `poll` can still count in milliseconds


class _BecameClone(Exception):
    """Raised in a new clone, to leave the fork request that its parent answers."""


class Session:
    """Answers one client from this process's env.

    `memory_before` is the memory that the process had before it prepared the env.
    """

    def __init__(self, process: EnvProcess, memory_before: int) -> None:
        assert process.env is not None
        self._process = process
        self._worker = worker = process.worker
        self._env, self._loop, self._imported = process.env, process.loop, process.imported
        self._activity, self._memory_before = process.status.activity, memory_before
        self._responder = Responder(process.env, process.imported, worker)
        self._prepared_for = None if worker.setup is Setup.BUILD_ENV else worker.reset
        self._played: Reset | None = None
        self._connection: Connection | None = None
        self._link_version = worker.link_version
        self._new_links: deque[control.Message] = deque()
        self._outlives_link = worker.over_http or (worker.is_kept and worker.reset is not None)
        self._grace = process.imported.settings.grace
        self._ping_interval = max(self._grace / MAX_UNANSWERED_PINGS, _MIN_PING_INTERVAL)
        self._replies_sent = worker.reset.replies_sent if worker.reset else 0
        self._last_request = self._last_reply = b""
        self._expects_resend = self._is_env_used = self._is_reused = False

    def run(self) -> None:
        """Serve until the session ends or needs a new process, and then close the env."""
        link, creation, reset = self._process.link, self._worker.request, self._worker.reset
        self._record_memory()
        self._activity[self._worker.slot] += 1
        control.send(self._process.channel, ready=True)
        if creation:  # the link is that of an HTTP request which creates the session
            self._answer_over_http(link, creation.body or b"")
        else:
            self._connect(link, reset.unread if reset else b"")
        while self._connection or self._await_reconnect():
            try:
                if self._serve_connection():
                    break
            except _BecameClone:
                continue
            except LinkLost as error:
                print(f"A session ended, because {error.message}", file=sys.stderr, flush=True)
                self._activity[self._worker.slot] += 1
                os._exit(1)
            assert self._connection is not None
            self._connection.shut_down()
            self._connection.socket.close()
            self._connection = None
        self._process.set_activity(CLOSING)
        for close in self._env.close, self._loop.close:
            with suppress(Exception):  # as a stock server does
                close()

    def _serve_connection(self) -> bool:
        """Answer requests. Return true if this process is done, and false if the socket is lost."""
        connection, activity, slot = self._connection, self._activity, self._worker.slot
        assert connection is not None
        while (request := connection.receive()) is not None:
            if self._expects_resend:
                self._expects_resend = False
                if request != self._last_request:
                    return True  # it is a close, or the client has lost track
            else:
                activity[slot] += 1
                reply = self._answer(request)
                activity[slot] += 1
                if reply is None:
                    return True
                self._replies_sent += 1
                self._last_request, self._last_reply = request, reply
            connection.send(self._last_reply)
        return False

    def _answer(self, request: bytes) -> bytes | None:
        """Return the reply to a request, or `None` if this process is done with the session."""
        message = parse(request)
        if self._worker.speaks_rpc:
            return dump(self._responder.answer_rpc(message))
        if message is None:
            return dump(INVALID_JSON)
        if (kind := message.get("type")) == "step":
            self._is_env_used = True
            return self._responder.answer(kind, message.get("data"), request)
        if kind == "close":
            return None
        if type(data := message.get("data", {})) is dict and kind == "reset":
            reply = self._reset(request, message, data)
        elif kind == "fork":
            reply = self._fork(by_replay=data == {"by": "replay"})
        else:
            reply = self._responder.answer(kind, data, request)
        self._choose_how_to_wait()
        return reply

    def _reset(self, request: bytes, message: dict[str, Any], data: dict[str, Any]) -> bytes | None:
        """Reset the env, or return `None` after handing the session over to a new process."""
        worker, generators = self._worker, self._imported.generators
        self._is_env_used |= self._responder.has_called_tools
        try:
            reset = self._parse_reset(request, message, data)
        except ValueError as error:
            return dump_error("VALIDATION_ERROR", str(error))
        if not self._may_play(reset):
            assert self._connection is not None
            reset.unread = self._connection.unread_from(request)
            reset.replies_sent, reset.link_version = self._replies_sent, self._link_version
            control.send(self._process.channel, attachment=reset, handed_over=True)
            return None
        if self._is_env_used:
            self._is_reused = True
            self._imported.disk.mark_start()
        self._is_env_used, self._played = True, reset
        generators.before_reset(self._process.seed_for(reset, data))
        reply = self._responder.answer("reset", data, request)
        self._outlives_link = worker.is_kept or worker.over_http
        if not self._is_reused:
            generators.after_reset(reset.number)
            self._record_memory()
        return reply

    def _parse_reset(self, request: bytes, message: dict[str, Any], arguments: Arguments) -> Reset:
        """Parse a reset's frame. Raises `ValueError` if a key that our client adds is invalid."""
        number, series, entropy = map(message.get, (hosting.DEAL, hosting.SERIES, hosting.ENTROPY))
        if not (number is None or (type(number) is int and number >= 0)):
            raise ValueError(f"'{hosting.DEAL}' must be a whole number from 0 up")
        if not (isinstance(series, str | None) and isinstance(entropy, str | None)):
            raise ValueError(f"'{hosting.SERIES}' and '{hosting.ENTROPY}' must be text")
        # Some envs keep a data set from one reset to the next, so a later one may leave it out.
        last, earlier = self._played or self._worker.reset, []
        if last and not (message.get(hosting.ANEW) or self._worker.reuse):
            earlier = [*last.prerequisites, last.arguments] if self._played else last.prerequisites
        needed = [each for each in earlier if lasting_arguments(each).keys() - _names(arguments)]
        names = [_names(each) for each in (*needed, arguments)]
        signature = zlib.crc32(ascii(names).encode()) % SIGNATURES
        if needed and self._process.status.counts_resets(signature):
            needed = earlier
        return Reset(request, arguments, number, series, entropy, needed, signature)

    def _may_play(self, reset: Reset) -> bool:
        """Return whether this process is in the state that the reset's episode must start from."""
        if self._prepared_for and not self._is_env_used:
            return self._prepared_for.request == reset.request
        status, reuse, last = self._process.status, self._worker.reuse, self._played
        counts = status.counts_resets(reset.signature)
        if reset.entropy or reset.prerequisites or counts is None:
            return False
        if counts:
            if not reuse or last is None or last.number is None:
                return False
            return (reset.series, reset.number) == (last.series, last.number + 1)
        must_rebuild = status.constructor_draws.value and reset.arguments.get("seed") is not None
        return reuse or not (self._is_env_used or must_rebuild)

    def _record_memory(self) -> None:
        largest = self._process.status.session_bytes
        largest.value = max(memory.cost(self._memory_before), largest.value)

    def _connect(self, link: socket.socket, unread: bytes = b"") -> None:
        write_lock = partial(self._process.status.write_lock, self._worker.slot, wait=True)
        self._connection = Connection(link, self._ping_interval, write_lock, unread)
        self._choose_how_to_wait()

    def _choose_how_to_wait(self) -> None:
        """Replace the blocking read, which is quickest, if HTTP calls or tasks need time too."""
        if self._connection and (self._worker.over_http or self._loop.may_have_work):
            self._connection.wait = partial(self._wait, self._ping_interval)

    def _wait(self, seconds: float) -> bool:
        """Run the env's tasks and the master's messages. Return false after `seconds` of silence.

        Return true once the socket is readable or, if there is none, a new one has arrived.
        """
        channel, deadline = self._process.channel.fileno(), time.monotonic() + seconds
        sources = [channel, self._connection.socket.fileno()] if self._connection else [channel]
        poll = select.poll()
        for each in sources:
            poll.register(each, select.POLLIN)
        while self._connection or not self._new_links:
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if self._loop.loop:
                self._loop.run_until_readable(sources, left)
            ready = {each for each, _ in poll.poll(0 if self._loop.loop else left * 1000)}
            if ready - {channel}:
                break
            if ready:
                self._read_channel()
                deadline = time.monotonic() + seconds
        return True

    def _read_channel(self) -> control.Message | None:
        """Handle a new socket or an HTTP call from the master, and return any other message.

        Raises `EOFError` if the master has ended the session.
        """
        if (message := control.receive(self._process.channel)) is None:
            raise EOFError
        if "replies" in message:
            self._new_links.append(message)
        elif "rpc" in message:
            link = control.as_socket(message["descriptors"][0])
            self._answer_over_http(link, message["attachment"])
        else:
            return message
        return None

    def _await_reconnect(self) -> bool:
        # As on a stock server, a session that was created over HTTP lasts until it is closed.
        seconds = _LONGEST_WAIT if self._worker.over_http else self._grace
        return self._outlives_link and self._await_link(seconds)

    def _await_link(self, seconds: float) -> bool:
        """Connect to the next socket from the master. Return whether the session can go on."""
        try:
            if not self._wait(seconds):
                return False
        except EOFError:
            return False
        message = self._new_links.popleft()
        self._connect(control.as_socket(message["descriptors"][0]))
        received, self._link_version = message["replies"], message["version"]
        self._expects_resend = received == self._replies_sent - 1
        return self._expects_resend or received in (None, self._replies_sent)

    def _answer_over_http(self, link: socket.socket, body: bytes) -> None:
        self._activity[self._worker.slot] += 1
        try:
            answer = self._responder.answer_rpc(parse(body))
            reply = http_reply(200, dump(answer))
        except Exception as error:
            reply = http_error(500, tracebacks.report(error))
        self._activity[self._worker.slot] += 1
        with link, suppress(OSError):
            link.settimeout(_CLAIM_TIMEOUT)
            link.sendall(reply)

    def _fork(self, *, by_replay: bool) -> bytes | None:
        """Clone this process, or else tell the client what it needs to replay the episode."""
        assert self._connection is not None
        pending = [each for message in self._new_links for each in message["descriptors"]]
        obstacle = self._process.fork_obstacle(self._connection.socket.fileno(), *pending)
        if not (obstacle or by_replay):
            return self._clone()
        generators, risk = self._imported.generators, None  # a risk follows "a replay would"
        # A replay draws the same random names, so it would use its parent's remote resources.
        if obstacle == "a socket" or auditor().connected:
            risk = "act on the outside again"
        elif self._responder.has_called_tools:
            risk = "call its tools again"
        elif self._played and self._played.prerequisites:
            risk = "lack what the session's earlier resets set up"
        entropy = None if risk or self._is_reused else generators.entropy.recording()
        if entropy is None:
            risk = risk or "draw other random numbers"
        data = {"refused": obstacle, "risk": risk, "entropy": entropy}
        data["seeds"] = entropy and str(generators.seeds_checksum)
        frame = {"type": "fork", "data": data | {"files": archive.digests(self._imported.disk)}}
        return json.dumps(frame).encode()  # `dump` refuses a file name that is not Unicode

    def _clone(self) -> bytes | None:
        """Fork this process, and return a reply with the id that connects a client to the clone.

        Returns `None` if the master has ended the session meanwhile.
        """
        control.send(self._process.channel, wants_clone=True)
        try:
            while not (grant := self._read_channel()):
                pass
        except EOFError:
            return None
        if not grant["descriptors"]:
            return dump_error(hosting.FORK_FULL, "the host has no room for a clone")
        channel, is_clone = control.as_socket(grant["descriptors"][0]), False
        try:
            with self._imported.generators.cloning():
                is_clone = fork_clone(channel, self._imported.disk)
        except OSError:
            return dump_error(hosting.FORK_FULL, "the system has no room for a process")
        except DiskFull as error:
            return dump_error(hosting.DISK_FULL, f"cannot fork: {error.message}")
        finally:
            if not is_clone:
                channel.close()
        if not is_clone:
            return dump({"type": "fork", "data": {"session": grant["session_id"]}})
        assert self._connection is not None
        for parents in self._connection.socket, self._process.channel:
            parents.close()
        while self._new_links:
            os.close(self._new_links.pop()["descriptors"][0])
        self._loop.after_fork()
        worker = self._worker
        worker.slot, worker.session_id, worker.over_http = grant["slot"], grant["session_id"], False
        self._process.channel, self._connection, self._replies_sent = channel, None, 0
        if not self._await_link(_CLAIM_TIMEOUT):
            os._exit(1)
        self._outlives_link = self._worker.is_kept
        raise _BecameClone


def _names(arguments: Arguments) -> list[str]:
    return sorted(name for name, value in arguments.items() if value is not None)
