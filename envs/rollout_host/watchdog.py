"""Watches the workers that are running the env's code, and so cannot read their own sockets."""

import select
import signal
import socket
from contextlib import suppress

from rollout_transports import hosting

from .connection import close_frame, data_frame, pong_for
from .process_tree import Stopwatch
from .replies import dump_error
from .status import BUILDING, CLOSING, SharedStatus
from .worker import BusyPeriod, Worker

_ABANDONED_TIMEOUT = 1  # seconds that a step may go on once nobody can receive its reply
_BUILD_TIMEOUT, _CLOSE_TIMEOUT = 120, 10
_PEEK_BYTES = 2**16
_DISCONNECTED = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)
_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Watchdog:
    """Answers busy workers' pings and times their steps. A kept session waits `grace` seconds."""

    def __init__(self, status: SharedStatus, grace: float) -> None:
        self._status, self._grace = status, grace

    def is_overdue(self, worker: Worker, elapsed: float) -> bool:
        """Answer a busy worker's pings. Return whether it has taken too long or lost its client."""
        activity, busy = self._status.activity[worker.slot], worker.busy
        if activity % 2 == 0 == busy.activity % 2:
            return False  # most workers, most of the time
        if activity != busy.activity:
            if worker.reset is None or activity % 2 == 0:
                worker.busy = BusyPeriod(activity)
                return False
            # It may be catching up on resets, so go on watching the socket. Each request gets its
            # own time, and what was seen there may have been read since.
            busy.activity, busy.stopwatch, busy.peeked_bytes = activity, None, 0
        busy.disconnected_for = 0 if self._answer_pings(worker) else busy.disconnected_for + elapsed
        busy.stopwatch = busy.stopwatch or Stopwatch()
        if worker.pid and busy.stopwatch.is_past(_time_limit(worker), worker.pid, elapsed):
            worker.timed_out_at = None if activity == CLOSING else activity
            return True
        was_reset = activity != BUILDING or worker.reset is not None
        may_reconnect = worker.over_http or (worker.is_kept and was_reset)
        limit = self._grace if may_reconnect else _ABANDONED_TIMEOUT
        return activity != CLOSING and busy.disconnected_for > limit

    def is_in_env_code(self, worker: Worker) -> bool:
        """Return whether the worker is building, resetting or stepping its env."""
        activity = self._status.activity[worker.slot]
        return activity % 2 == 1 and activity != CLOSING

    def explain_exit(self, worker: Worker, code: int | None) -> bytes:
        """Return the frames that tell a client that its request crashed the env or timed out.

        They are empty if the request is not to blame, as after a kill from outside.
        """
        activity = self._status.activity[worker.slot]
        if activity == worker.timed_out_at:
            kind = hosting.STEP_KILLED
            why = f"no reply within {_time_limit(worker):g} s, so the env's process was killed"
        elif self.is_in_env_code(worker) and code is not None and code not in _KILLED_FROM_OUTSIDE:
            how = f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"
            kind, why = hosting.CRASHED, f"the env's process {how}"
        else:
            return b""
        blamed = {hosting.BLAMED: self._status.packed_session[worker.slot]} if worker.pack else {}
        error = dump_error("FACTORY_ERROR" if activity == BUILDING else kind, why, **blamed)
        return data_frame(error) + close_frame(1011)

    def send(self, worker: Worker, frame: bytes) -> None:
        """Write a frame to a worker's WebSocket, unless the worker is in the middle of a reply."""
        if worker.link is not None and worker.request is None:
            with suppress(OSError), self._status.write_lock(worker.slot, wait=False):
                worker.link.send(frame, socket.MSG_DONTWAIT)

    def _answer_pings(self, worker: Worker) -> bool:
        """Answer the newest unread ping, and return whether the client is still connected."""
        if worker.link is None:
            return False
        poll = select.poll()
        poll.register(worker.link, select.POLLIN | _DISCONNECTED)
        events = sum(each for _, each in poll.poll(0))
        if events == select.POLLIN and worker.request is None:
            with suppress(OSError):
                unread = worker.link.recv(_PEEK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                if len(unread) != worker.busy.peeked_bytes or len(unread) == _PEEK_BYTES:
                    worker.busy.peeked_bytes = len(unread)
                    self.send(worker, pong_for(unread))
        return not events & _DISCONNECTED


def _time_limit(worker: Worker) -> float:
    limits = {BUILDING: max(worker.step_timeout, _BUILD_TIMEOUT), CLOSING: _CLOSE_TIMEOUT}
    return limits.get(worker.busy.activity, worker.step_timeout)
