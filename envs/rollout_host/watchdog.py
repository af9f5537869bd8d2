"""Watches a worker that is inside the env's code, and so reads nothing from its socket."""

import select
import signal
import socket
from contextlib import suppress

from rollout_transports import hosting

from .connection import close_frame, pong_for, text_frame
from .replies import write_error
from .status import BUILDING, ENDING, Board
from .stopwatch import Stopwatch
from .worker import Worker

_ABANDONED = 1  # seconds that a step may go on once nobody can get its reply
_TO_BUILD, _TO_CLOSE = 120, 10
_PEEK = 2**16
_HUNG_UP = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Watchdog:
    """`grace` is how long a kept session waits for its client."""

    def __init__(self, board: Board, grace: float) -> None:
        self._board, self._grace = board, grace

    def begin(self, worker: Worker, turn: int) -> None:
        """Start the clocks of a new turn."""
        worker.turn, worker.stopwatch, worker.unheard_for, worker.peeked = turn, None, 0, 0

    def is_overdue(self, worker: Worker, elapsed: float) -> bool:
        """Answer its pings, and say whether it has taken too long or its client has gone."""
        if (turn := self._board.turns[worker.seat]) != worker.turn:
            if worker.handover is None or turn % 2 == 0:
                self.begin(worker, turn)
                return False
            worker.turn, worker.stopwatch = turn, None  # it runs earlier resets, and reads nothing
        if not turn % 2:
            return False
        worker.unheard_for = 0 if self._answer_pings(worker) else worker.unheard_for + elapsed
        was_reset = turn != BUILDING or worker.handover is not None
        patience = self._grace if worker.by_rpc or (worker.kept and was_reset) else _ABANDONED
        worker.stopwatch = stopwatch = worker.stopwatch or Stopwatch()
        if worker.pid and stopwatch.is_past(_limit(worker), worker.pid, elapsed):
            worker.timed_out = None if turn == ENDING else turn
            return True
        return turn != ENDING and worker.unheard_for > patience

    def is_in_the_env(self, worker: Worker) -> bool:
        """Say whether the env's code was running, so that the way its process ended matters."""
        turn = self._board.turns[worker.seat]
        return bool(turn % 2) and turn != ENDING

    def verdict(self, worker: Worker, code: int | None) -> bytes:
        """What to tell a client whose request ended its session. A kill from outside is a loss."""
        turn = self._board.turns[worker.seat]
        if turn == worker.timed_out:
            kind = hosting.STEP_KILLED
            why = f"no reply within {_limit(worker):g} s, so the env's process was killed"
        elif self.is_in_the_env(worker) and code is not None and code not in _FROM_OUTSIDE:
            how = f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"
            kind, why = hosting.CRASHED, f"the env's process {how}"
        else:
            return b""
        error = write_error("FACTORY_ERROR" if turn == BUILDING else kind, why)
        return text_frame(error) + close_frame(1011)

    def send(self, worker: Worker, frame: bytes) -> None:
        """Write to its WebSocket, unless it is in the middle of a reply."""
        if worker.link is not None and worker.request is None:
            with suppress(OSError), self._board.writing(worker.seat, wait=False):
                worker.link.send(frame, socket.MSG_DONTWAIT)

    def _answer_pings(self, worker: Worker) -> bool:
        """Says whether the client is still there."""
        if worker.link is None:
            return False
        poll = select.poll()
        poll.register(worker.link, select.POLLIN | _HUNG_UP)
        events = sum(each for _, each in poll.poll(0))
        if events == select.POLLIN and worker.request is None:
            with suppress(OSError):
                unread = worker.link.recv(_PEEK, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                if len(unread) != worker.peeked or len(unread) == _PEEK:
                    worker.peeked = len(unread)
                    self.send(worker, pong_for(unread))
        return not events & _HUNG_UP


def _limit(worker: Worker) -> float:
    limits = {BUILDING: max(worker.step_timeout, _TO_BUILD), ENDING: _TO_CLOSE}
    return limits.get(worker.turn, worker.step_timeout)
