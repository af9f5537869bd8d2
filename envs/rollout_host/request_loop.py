"""Answers one client's requests, on the sockets that the master passes to this process.

The last request and reply are kept, so a client that lost the reply gets it again, and the step
runs only once.
"""

import os
import select
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from functools import partial

from rollout_transports.errors import LinkLost

from . import control
from .connection import MAX_UNANSWERED_PINGS, Connection
from .preparation import EnvProcess
from .status import CLOSING

_MIN_PING_INTERVAL = 0.5
_LONGEST_WAIT = 10**6  # seconds, which `poll` can still count in milliseconds


class BecameClone(Exception):
    """Raised in a new clone, to leave the fork request that its parent answers."""


class RequestLoop(ABC):
    """Reads each request and sends its reply, and waits for a client that has lost its socket."""

    def __init__(self, process: EnvProcess) -> None:
        self._process = process
        self._worker = worker = process.worker
        self._loop, self._imported = process.loop, process.imported
        self._activity = process.status.activity
        self._connection: Connection | None = None
        self._link_version = worker.link_version
        self._new_links: deque[control.Message] = deque()
        self._outlives_link = worker.over_http or (worker.is_kept and worker.reset is not None)
        self._grace = process.imported.settings.grace
        self._ping_interval = max(self._grace / MAX_UNANSWERED_PINGS, _MIN_PING_INTERVAL)
        self._replies_sent = worker.reset.replies_sent if worker.reset else 0
        self._last_request = self._last_reply = b""
        self._expects_resend = False

    def run(self) -> None:
        """Serve until the session ends or needs a new process, and then close the env."""
        self._activity[self._worker.slot] += 1
        control.send(self._process.channel, ready=True)
        self._begin()
        while self._connection or self._await_reconnect():
            try:
                if self._serve_connection():
                    break
            except BecameClone:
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
        for close in self._close, self._loop.close:
            with suppress(Exception):  # as a stock server does
                close()

    def _begin(self) -> None:
        """Start to use the socket that this process was given."""
        reset = self._worker.reset
        self._connect(self._process.link, reset.unread if reset else b"")

    @abstractmethod
    def _answer(self, request: bytes) -> bytes | None:
        """Return the reply to a request, or `None` if this process is done with the session."""

    @abstractmethod
    def _close(self) -> None: ...

    def _serve_connection(self) -> bool:
        """Answer requests. Return true if this process is done, and false if the socket is lost."""
        connection, activity, slot = self._connection, self._activity, self._worker.slot
        assert connection is not None
        messages = connection.messages()
        request, send = next(messages), messages.send
        while request is not None:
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
            request = send(self._last_reply)
        return False

    def _connect(self, link: socket.socket, unread: bytes = b"") -> None:
        write_lock = partial(self._process.status.write_lock, self._worker.slot, wait=True)
        is_binary = self._worker.pack is not None
        self._connection = Connection(link, self._ping_interval, write_lock, unread, is_binary)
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
        """Keep a new socket from the master for later, and return any other message.

        Raises `EOFError` if the master has ended the session.
        """
        if (message := control.receive(self._process.channel)) is None:
            raise EOFError
        if "replies" not in message:
            return message
        self._new_links.append(message)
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
