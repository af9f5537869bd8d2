"""The master's workers: it gives each a process for every episode, and says why one ended."""

import os
import signal
import socket
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from selectors import EVENT_READ, BaseSelector
from typing import NoReturn

from rollout_envs.frames import SERVER_ERROR, rpc_error
from rollout_transports.errors import UsageError
from rollout_transports.open_files import reserve_files
from rollout_transports.resources import cores

from . import control, memory, orphans, parcels
from .acceptor import Door
from .connection import close_frame
from .forking import flush_output, fork_child
from .importing import Imported
from .janitor import Janitor
from .replies import parse, write_error
from .settings import MOST_SESSIONS
from .status import BUILDING, ENDING, Board
from .templates import Template, Templates
from .watchdog import Watchdog
from .worker import Duty, Worker

_MOST_DESCRIBING = 32
SEATS = MOST_SESSIONS + _MOST_DESCRIBING
_MOST_UNBORN = 8
_TO_REPORT = 2  # seconds for an exit code, which outside Linux may never come


class Workers:
    """`work` is a worker's life in a fork of the master, and is given its end of the line."""

    def __init__(
        self,
        imported: Imported,
        board: Board,
        janitor: Janitor,
        selector: BaseSelector,
        door: Door,
        work: Callable[[Worker, socket.socket], None],
    ) -> None:
        self._settings = settings = imported.settings
        self.most = _most_sessions(min(settings.max_sessions or MOST_SESSIONS, MOST_SESSIONS))
        self.by_name: dict[str, Worker] = {}
        self.verdicts: dict[str, tuple[bytes, float]] = {}
        """Why a kept session ended, and for how much longer its client may come to ask."""
        self._imported, self._board, self._janitor = imported, board, janitor
        self._selector, self._door, self._work = selector, door, work
        self._watchdog = Watchdog(board, settings.grace)
        self._templates = Templates(board, shares=not settings.import_each)
        self._sessions, self._cores = 0, cores()
        self._seats = list(reversed(range(self.most + _MOST_DESCRIBING)))
        self._by_pid: dict[int, Worker] = {}
        self._staying: dict[int, Template] = {}
        self._requests: deque[Worker] = deque()  # those that need no env, and so never wait
        self._unborn: set[Worker] = set()  # those whose process has yet to tell its id
        self._building: set[Worker] = set()
        self._between: set[Worker] = set()  # those that have had a process, and await the next
        self._exits: list[tuple[int, int]] = []
        self._unreported: dict[Worker, float] = {}
        self._may_have_strays = False

    def add(self, worker: Worker) -> None:
        """It will be given a process, or else its client is told that there is no room."""
        describing = len(self.by_name) - self._sessions
        if not (self._sessions < self.most if worker.is_counted else describing < _MOST_DESCRIBING):
            return self._turn_away(worker)
        self._seat(worker, BUILDING)
        if worker.is_session or self._imported.builds_to_answer:
            self._templates.add(worker)
        else:
            self._requests.append(worker)

    def fork_next(self) -> bool:
        """One at a time, so that a burst of sessions starves no ping. Says if it did anything."""
        # Imports side by side would all finish late, and an env of unknown size could fill memory.
        careful = self._settings.import_each or not self._board.session_cost
        if len(self._unborn) >= _MOST_UNBORN or (careful and len(self._building) > self._cores):
            return False
        if self._requests:
            worker, template = self._requests.popleft(), self._templates.base
        elif chosen := self._templates.take():
            worker, template = chosen
        else:
            return False
        if worker.handover and worker.handover.link_number != worker.link_number:
            worker.handover.unread = b""  # the client will send it again on its new socket
        is_new = worker.is_counted and worker.handover is None
        try:
            if is_new and not self._has_memory():
                raise MemoryError
            self._order(worker, template) if template else self._fork(worker)
            self._building.add(worker)
        except (OSError, MemoryError):
            self._end_unborn(worker)
        return True

    def hand_over(self, worker: Worker, link: socket.socket, replies: int | None) -> None:
        """The session's new WebSocket. Shutting the old one wakes the worker if it is reading."""
        if worker.link is not None:
            with worker.link, suppress(OSError):
                worker.link.shutdown(socket.SHUT_RDWR)
        worker.link, worker.peeked, worker.unheard_for = link, 0, 0
        worker.link_number += 1
        if worker.line:
            sent = control.send(
                worker.line, [link.fileno()], replies=replies, number=worker.link_number
            )
            if not sent:
                self._drain(worker)  # it may have left, and its next process gets this socket
                if worker.line and not worker.has_left:
                    self.dismiss(worker)

    def dismiss(self, worker: Worker) -> None:
        """Have it close its env and exit. If it is in a step, `tick` will kill it."""
        worker.kept = worker.by_rpc = False
        for each, how in (worker.line, socket.SHUT_WR), (worker.link, socket.SHUT_RDWR):
            if each is not None:
                with suppress(OSError):
                    each.shutdown(how)

    def tick(self, elapsed: float) -> None:
        for worker, left in list(self._unreported.items()):
            self._unreported[worker] = left - elapsed
            if left < elapsed:
                self._note_exit(worker, None)
        for worker in list(self.by_name.values()):
            if self._watchdog.is_overdue(worker, elapsed):
                orphans.kill_tree(worker.pid) if worker.pid else self._end(worker, b"")
        self.verdicts = {n: (why, t - elapsed) for n, (why, t) in self.verdicts.items() if t > 0}
        if self._may_have_strays and not self._unborn:
            self._may_have_strays = False
            for pid in {*orphans.children()} - {*self._by_pid, *self._staying, self._janitor.pid}:
                orphans.kill_tree(pid)

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._exits.append((ended[0], os.waitstatus_to_exitcode(ended[1])))
        while self._exits:
            pid, code = self._exits.pop()
            self._may_have_strays |= code != 0
            if worker := self._by_pid.get(pid):
                self._drain(worker)
            if worker := self._by_pid.get(pid):
                self._note_exit(worker, code)

    def wind_down(self) -> None:
        for worker in list(self.by_name.values()):
            self._watchdog.send(worker, close_frame(1001))
            self.dismiss(worker) if worker.line else self._end(worker, b"")

    @property
    def _running(self) -> int:
        """The sessions that have a process, or are between two."""
        return sum(each.is_counted for each in {*self._by_pid.values(), *self._between})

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
            self._door.refuse(worker.link, 503, "the host has no room for this request; try again")

    def _seat(self, worker: Worker, turn: int) -> None:
        worker.seat = self._seats.pop()
        self._board.turns[worker.seat] = turn
        self.by_name[worker.name] = worker
        self._sessions += worker.is_counted

    def _has_memory(self) -> bool:
        """The first session is always let in, or nothing could ever run."""
        needed = self._board.session_cost * (len(self._building | self._between) + 1)
        return memory.spare() > needed or not (self._unborn or self._running)

    def _fork(self, worker: Worker) -> None:
        with self._open_line(worker) as line:
            if fork_child(line):
                self._become(worker, line)

    def _order(self, worker: Worker, template: Template) -> None:
        """Have a template fork for the worker, or serve it itself if it has resets to run."""
        assert worker.link is not None
        with parcels.pack(worker.portable()) as parcel:
            given = [parcel.fileno(), worker.link.fileno()]
            if template is not self._templates.base and worker.duty is Duty.DEAL:
                del self._staying[template.pid]
                worker.line = template.line
                self._selector.modify(worker.line, EVENT_READ, partial(self._hear, worker))
                self._note_born(worker, template.pid)
                control.send(template.line, given, order=True)
            else:
                with self._open_line(worker) as line:
                    control.send(template.line, [*given, line.fileno()], order=True)

    def _open_line(self, worker: Worker) -> socket.socket:
        worker.line, line = control.new_line()
        self._selector.register(worker.line, EVENT_READ, partial(self._hear, worker))
        self._unborn.add(worker)
        return line

    def _become(self, worker: Worker, line: socket.socket) -> NoReturn:
        try:
            self._janitor.leave()
            theirs = [each for w in self.by_name.values() for each in (w.line, w.link)]
            for each in (*theirs, *(template.line for template in self._staying.values())):
                if each is not None and each is not worker.link:
                    each.close()
            self._work(worker, line)
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                _exit(1)  # while the error holds its line open, or the master would kill it first
        _exit(0)

    def _hear(self, worker: Worker) -> None:
        assert worker.line is not None
        if (message := control.receive(worker.line)) is not None:
            self._act_on(worker, message)
        elif worker.pid is None:
            self._end_unborn(worker)
        elif worker.has_left or not self._watchdog.is_in_the_env(worker):
            self._note_exit(worker, None)
        else:
            orphans.kill_tree(worker.pid)  # the env may have closed the line, and be running still
            self._close_line(worker)
            self._unreported[worker] = _TO_REPORT

    def _drain(self, worker: Worker) -> None:
        while worker.line and (message := control.receive(worker.line)):
            self._act_on(worker, message)

    def _act_on(self, worker: Worker, message: control.Message) -> None:
        assert worker.line is not None
        if "pid" in message:
            self._note_born(worker, message["pid"])
        elif "ready" in message:
            self._building.discard(worker)
            self._between.discard(worker)
            self._templates.note_ready(worker)
            if worker.by_rpc and worker.request and worker.link:  # the process answers it
                worker.link.close()
                worker.link = worker.request = None
        elif "hands_over" in message:
            worker.has_left = True
            for parcel in message["descriptors"]:
                worker.handover = parcels.unpack(parcel)
        elif "stays" in message:
            self._note_stayed(worker, message["per_client"])
        elif not (self._sessions < self.most and self._has_memory() and self._grant_clone(worker)):
            control.send(worker.line)

    def _note_born(self, worker: Worker, pid: int) -> None:
        worker.pid, self._by_pid[pid] = pid, worker
        self._unborn.discard(worker)
        self._janitor.watch(pid)

    def _note_stayed(self, worker: Worker, per_client: bool) -> None:
        pid, line = worker.pid, worker.line
        assert pid is not None and line is not None
        del self._by_pid[pid]
        worker.pid = worker.line = None
        self._await_process(worker)
        template = self._staying[pid] = Template(pid, line)
        template.client = worker.client if per_client else None
        self._templates.note_stayed(worker, template)
        self._selector.modify(line, EVENT_READ, partial(self._hear_template, template))

    def _hear_template(self, template: Template) -> None:
        if message := control.receive(template.line):
            self._exits.append((message["ended"], message["code"]))
            return
        self._selector.unregister(template.line)
        template.line.close()
        self._templates.forget(self._staying.pop(template.pid))
        self._free(template.pid)

    def _grant_clone(self, parent: Worker) -> bool:
        assert parent.line is not None
        clone = Worker(
            caller=parent.caller,
            kept=parent.kept,
            reuse=parent.reuse,
            step_timeout=parent.step_timeout,
        )
        parent.latest_clone = clone.name
        with suppress(OSError), self._open_line(clone) as line:
            self._seat(clone, BUILDING + 1)
            return control.send(parent.line, [line.fileno()], seat=clone.seat, name=clone.name)
        return False

    def _note_exit(self, worker: Worker, code: int | None) -> None:
        """Its process has ended. `code` is the exit code, if that was waited for and told."""
        verdict = self._watchdog.verdict(worker, code) if worker.request is None else b""
        is_orderly = self._board.turns[worker.seat] == ENDING
        if worker.has_left or (verdict and self._templates.may_try_again(worker)):
            self._part_with_process(worker)
            self._await_process(worker)
            return self._templates.add(worker)
        if verdict and worker.kept:
            self.verdicts[worker.name] = verdict, self._settings.grace
        self._end(worker, verdict or close_frame(1000) * (is_orderly and worker.request is None))

    def _await_process(self, worker: Worker) -> None:
        self._board.turns[worker.seat] = BUILDING
        self._watchdog.begin(worker, BUILDING)
        self._building.discard(worker)
        if worker.handover:
            self._between.add(worker)
        worker.has_left, worker.timed_out = False, None

    def _end_unborn(self, worker: Worker) -> None:
        if worker.link is None or worker.handover:
            return self._end(worker, b"")
        self._forget(worker)
        self._turn_away(worker)

    def _end(self, worker: Worker, last: bytes) -> None:
        self._forget(worker)
        if (clone := self.by_name.get(worker.latest_clone)) and clone.link is None:
            self.dismiss(clone)  # nobody may have learnt its name
        if worker.link is not None:
            self._door.hang_up(worker.link, last)

    def _forget(self, worker: Worker) -> None:
        del self.by_name[worker.name]
        self._sessions -= worker.is_counted
        self._seats.append(worker.seat)
        self._building.discard(worker)
        self._between.discard(worker)
        self._templates.remove(worker)
        if worker in self._requests:
            self._requests.remove(worker)
        self._part_with_process(worker)

    def _part_with_process(self, worker: Worker) -> None:
        self._close_line(worker)
        self._unborn.discard(worker)
        self._unreported.pop(worker, None)
        if (pid := worker.pid) is not None:
            del self._by_pid[pid]
            worker.pid = None
            self._free(pid)

    def _close_line(self, worker: Worker) -> None:
        if worker.line is not None:
            self._selector.unregister(worker.line)
            worker.line.close()
            worker.line = None

    def _free(self, pid: int) -> None:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        self._janitor.forget(pid)
        self._imported.disk.release(pid)


def _exit(code: int) -> NoReturn:
    try:
        orphans.kill_children()
        flush_output()
    finally:
        os._exit(code)


def _most_sessions(wanted: int) -> int:
    """Each takes two descriptors here, and may have a third on its way in or out."""
    while wanted > 1:
        with suppress(UsageError):
            reserve_files(3 * wanted + _MOST_DESCRIBING)
            break
        wanted = wanted * 3 // 4
    return wanted
