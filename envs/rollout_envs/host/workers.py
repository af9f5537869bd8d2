"""The master's workers: it forks them, watches those that are busy, and says why one ended."""

import ctypes
import math
import os
import secrets
import select
import selectors
import signal
import socket
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from rollout_transports import hosting
from rollout_transports.errors import UsageError
from rollout_transports.open_files import reserve_files
from rollout_transports.wire.routes import Request

from ..frames import SERVER_ERROR, rpc_error
from . import control, janitor, memory
from .answers import parse, write_error
from .board import BUILDING, ENDING, Board
from .connection import close_frame, pong_for, text_frame
from .door import Door
from .settings import MOST_SESSIONS, HostSettings
from .stopwatch import Stopwatch

_MOST_DESCRIBING = 32
_ABANDONED = 1  # seconds that a step may go on once nobody can get its reply
_TO_BUILD, _TO_CLOSE = 120, 10
_PEEK = 2**16
_HUNG_UP = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_SET_CHILD_SUBREAPER = 36


@dataclass(eq=False, kw_only=True)
class Worker:
    link: socket.socket | None = None
    """The master's copy of its WebSocket, or of the socket that waits for its one reply."""
    request: Request | None = None
    """What it was made for, if that is not a WebSocket."""
    handshake: Request | None = field(default=None, repr=False)
    is_session: bool = True
    kept: bool = False
    """Whether the session outlives its socket, once it has been reset."""
    by_rpc: bool = False
    """Whether it was created over HTTP, so that calls reach it that way too."""
    step_timeout: float = math.inf
    name: str = field(default_factory=lambda: secrets.token_urlsafe(24), repr=False)
    latest_clone: str = field(default="", repr=False)
    seat: int = 0
    pid: int | None = None
    line: socket.socket | None = None
    turn: int = 0
    """Its count on the board at the last tick. The three below are of that turn."""
    stopwatch: Stopwatch | None = None
    unheard_for: float = 0
    peeked: int = 0
    timed_out: int | None = None


class Workers:
    """`work` is a worker's life in its own process, and is given its end of the control line."""

    def __init__(
        self,
        settings: HostSettings,
        selector: selectors.BaseSelector,
        door: Door,
        work: Callable[[Worker, socket.socket], None],
    ) -> None:
        self.most = _most_sessions(min(settings.max_sessions or MOST_SESSIONS, MOST_SESSIONS))
        self.board = Board(self.most + _MOST_DESCRIBING)
        self.by_name: dict[str, Worker] = {}
        self.verdicts: dict[str, tuple[bytes, float]] = {}
        """Why a kept session ended, and for how much longer its client may come to ask."""
        self._sessions = 0
        self._settings, self._selector, self._door, self._work = settings, selector, door, work
        self._seats = list(reversed(range(self.most + _MOST_DESCRIBING)))
        self._by_pid: dict[int, Worker] = {}
        self._unforked: deque[Worker] = deque()
        self._building: set[Worker] = set()
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        with suppress(AttributeError):  # only on Linux do we learn how a clone ended
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def add(self, worker: Worker) -> None:
        """It will be forked, or else its client is told that there is no room."""
        describing = len(self.by_name) - self._sessions
        if self._sessions < self.most if worker.is_session else describing < _MOST_DESCRIBING:
            self._seat(worker, BUILDING)
            self._unforked.append(worker)
        else:
            self._turn_away(worker)

    def fork_next(self) -> bool:
        """One at a time, so that a burst of sessions starves no ping. Says if it did anything."""
        self._building = {w for w in self._building if self.board.turns[w.seat] == BUILDING}
        # Imports side by side would all finish late, and an env of unknown size could fill memory.
        careful = self._settings.import_each or not self.board.session_cost
        if not self._unforked or (careful and len(self._building) > (os.cpu_count() or 1)):
            return False
        worker = self._unforked.popleft()
        if not ((self._has_memory() or not worker.is_session) and self._fork(worker)):
            self._forget(worker)
            self._turn_away(worker)
        return True

    def hand_over(self, worker: Worker, link: socket.socket, replies: int | None) -> None:
        """The session's new WebSocket. Shutting the old one wakes the worker if it is reading."""
        if worker.link is not None:
            with worker.link, suppress(OSError):
                worker.link.shutdown(socket.SHUT_RDWR)
        worker.link, worker.peeked, worker.unheard_for = link, 0, 0
        if not (worker.line and control.send(worker.line, [link.fileno()], replies=replies)):
            self.dismiss(worker)

    def dismiss(self, worker: Worker) -> None:
        """Have it close its env and exit. If it is in a step, `tick` will kill it."""
        worker.kept = worker.by_rpc = False
        for each, how in (worker.line, socket.SHUT_WR), (worker.link, socket.SHUT_RDWR):
            if each is not None:
                with suppress(OSError):
                    each.shutdown(how)

    def tick(self, elapsed: float) -> None:
        for worker in list(self.by_name.values()):
            if (turn := self.board.turns[worker.seat]) != worker.turn:
                worker.turn, worker.stopwatch, worker.unheard_for, worker.peeked = turn, None, 0, 0
            elif turn % 2:
                self._watch(worker, elapsed)
        self.verdicts = {n: (why, t - elapsed) for n, (why, t) in self.verdicts.items() if t > 0}

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if worker := self._by_pid.get(ended[0]):
                    self._end(worker, os.waitstatus_to_exitcode(ended[1]))

    def wind_down(self) -> None:
        for worker in list(self.by_name.values()):
            self._send(worker, close_frame(1001))
            self.dismiss(worker) if worker.line else self._end(worker, None)

    def close(self) -> None:
        """Kills those that are left."""
        assert self._janitor.stdin is not None
        self._janitor.stdin.close()
        self._janitor.wait()

    @property
    def _running(self) -> int:
        """The sessions that have a process."""
        return sum(each.is_session for each in self._by_pid.values())

    def _turn_away(self, worker: Worker) -> None:
        assert worker.link is not None
        most = self.most if self._sessions >= self.most else self._running
        counts = {"active_sessions": most, "max_sessions": max(most, 1)}
        why = "the host has no room for another session"
        if worker.request is None:
            self._door.refuse_socket(worker.link, write_error("CAPACITY_REACHED", why, **counts))
        elif worker.is_session:
            call = parse(worker.request.body or b"") or {}
            self._door.answer(worker.link, 200, rpc_error(call, SERVER_ERROR, why, **counts))
        else:
            self._door.refuse(worker.link, 503, "too many requests at once; try again")

    def _seat(self, worker: Worker, turn: int) -> None:
        worker.seat = self._seats.pop()
        self.board.turns[worker.seat] = turn
        self.by_name[worker.name] = worker
        self._sessions += worker.is_session

    def _has_memory(self) -> bool:
        """The first session is always let in, or nothing could ever run."""
        needed = self.board.session_cost * (len(self._building) + 1)
        return memory.spare() > needed or not self._running

    def _fork(self, worker: Worker) -> bool:
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            with self._open_line(worker) as line:
                if not (pid := os.fork()):
                    self._become(worker, line)
        except OSError:
            return False
        with suppress(OSError):  # it does so too, and may have ended since
            os.setpgid(pid, pid)
        self._started(worker, pid)
        if worker.is_session:
            self._building.add(worker)
        if worker.by_rpc and worker.link:
            worker.link.close()
            worker.link = worker.request = None
        return True

    def _open_line(self, worker: Worker) -> socket.socket:
        worker.line, line = control.new_line()
        self._selector.register(worker.line, selectors.EVENT_READ, partial(self._hear, worker))
        return line

    def _started(self, worker: Worker, pid: int) -> None:
        worker.pid, self._by_pid[pid] = pid, worker
        self._tell_janitor(pid)

    def _tell_janitor(self, group: int) -> None:
        assert self._janitor.stdin is not None
        with suppress(OSError):
            self._janitor.stdin.write(b"%d\n" % group)

    def _become(self, worker: Worker, line: socket.socket) -> NoReturn:
        code = 1
        try:
            os.setpgid(0, 0)
            self._tell_janitor(os.getpid())  # in case the master is killed this instant
            theirs = [each for w in self.by_name.values() for each in (w.line, w.link)]
            for each in (*theirs, self._janitor.stdin):
                if each is not None and each is not worker.link:
                    each.close()
            self._work(worker, line)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            for stream in sys.stdout, sys.stderr:
                with suppress(Exception):
                    stream.flush()
            os._exit(code)

    def _hear(self, worker: Worker) -> None:
        assert worker.line is not None
        message, code = control.receive(worker.line), None
        if message is None:
            if worker.pid is not None:
                self._kill(worker)
                with suppress(ChildProcessError):
                    code = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
            self._end(worker, code)
        elif "pid" in message:
            self._started(worker, message["pid"])
        elif not (self._sessions < self.most and self._has_memory() and self._grant_clone(worker)):
            control.send(worker.line)

    def _grant_clone(self, parent: Worker) -> bool:
        assert parent.line is not None
        clone = Worker(kept=parent.kept, step_timeout=parent.step_timeout)
        parent.latest_clone = clone.name
        with suppress(OSError), self._open_line(clone) as line:
            self._seat(clone, BUILDING + 1)
            return control.send(parent.line, [line.fileno()], seat=clone.seat, name=clone.name)
        return False

    def _watch(self, worker: Worker, elapsed: float) -> None:
        """It is inside the env's code, and so reads nothing."""
        worker.unheard_for = 0 if self._answer_pings(worker) else worker.unheard_for + elapsed
        may_return = worker.by_rpc or (worker.kept and worker.turn != BUILDING)
        patience = self._settings.grace if may_return else _ABANDONED
        overdue = worker.turn != ENDING and worker.unheard_for > patience
        worker.stopwatch = stopwatch = worker.stopwatch or Stopwatch()
        if worker.pid and stopwatch.is_past(_limit(worker), worker.pid, elapsed):
            overdue, worker.timed_out = True, None if worker.turn == ENDING else worker.turn
        if overdue:
            self._kill(worker) if worker.pid else self._end(worker, None)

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
                    self._send(worker, pong_for(unread))
        return not events & _HUNG_UP

    def _send(self, worker: Worker, frame: bytes) -> None:
        if worker.link is not None and worker.request is None:
            with suppress(OSError), self.board.writing(worker.seat, wait=False):
                worker.link.send(frame, socket.MSG_DONTWAIT)

    def _kill(self, worker: Worker) -> None:
        if worker.pid is not None:
            with suppress(OSError):
                os.killpg(worker.pid, signal.SIGKILL)

    def _end(self, worker: Worker, code: int | None) -> None:
        """`code` is its exit code, if it had a process and we are told."""
        self._kill(worker)  # whatever it has started
        verdict = self._verdict(worker, code) if worker.request is None else b""
        self._forget(worker)
        if (clone := self.by_name.get(worker.latest_clone)) and clone.link is None:
            self.dismiss(clone)  # nobody may have learnt its name
        if verdict and worker.kept:
            self.verdicts[worker.name] = verdict, self._settings.grace
        if worker.link is not None:
            polite = code == 0 and worker.request is None
            self._door.hang_up(worker.link, verdict or close_frame(1000) * polite)

    def _verdict(self, worker: Worker, code: int | None) -> bytes:
        """What to tell a client whose request ended its session. A kill from outside is a loss."""
        turn = self.board.turns[worker.seat]
        if turn == worker.timed_out:
            late = f"no reply within {_limit(worker):g} s, so the env's process was killed"
            error = write_error("FACTORY_ERROR" if turn == BUILDING else hosting.STEP_KILLED, late)
        elif turn % 2 and turn != ENDING and code is not None and code not in _FROM_OUTSIDE:
            how = f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"
            kind = "FACTORY_ERROR" if turn == BUILDING else hosting.CRASHED
            error = write_error(kind, f"the env's process {how}")
        else:
            return b""
        return text_frame(error) + close_frame(1011)

    def _forget(self, worker: Worker) -> None:
        del self.by_name[worker.name]
        self._sessions -= worker.is_session
        self._seats.append(worker.seat)
        self._building.discard(worker)
        if worker.pid is not None:
            del self._by_pid[worker.pid]
            self._tell_janitor(-worker.pid)
        elif worker in self._unforked:
            self._unforked.remove(worker)
        if worker.line is not None:
            self._selector.unregister(worker.line)
            worker.line.close()


def _most_sessions(wanted: int) -> int:
    """Each takes two descriptors here, and may have a third on its way in or out."""
    while wanted > 1:
        with suppress(UsageError):
            reserve_files(3 * wanted + _MOST_DESCRIBING)
            break
        wanted = wanted * 3 // 4
    return wanted


def _limit(worker: Worker) -> float:
    limits = {BUILDING: max(worker.step_timeout, _TO_BUILD), ENDING: _TO_CLOSE}
    return limits.get(worker.turn, worker.step_timeout)
