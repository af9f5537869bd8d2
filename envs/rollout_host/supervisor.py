"""Starts a process for each of a worker's episodes, and cleans up when one ends."""

import os
import signal
import socket
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from selectors import EVENT_READ

from rollout_transports.errors import UsageError
from rollout_transports.open_files import reserve_files
from rollout_transports.resources import cores

from . import control, memory, process_tree, worker_process
from .acceptor import Acceptor
from .cleanup import CleanupProcess
from .connection import close_frame
from .forking import exit_process, fork_child
from .importing import ImportedEnv
from .replies import refusal_for
from .settings import MAX_SESSIONS
from .spares import Spares
from .status import BUILDING, CLOSING
from .templates import Template, Templates
from .watchdog import Watchdog
from .worker import BusyPeriod, Setup, Worker

_MAX_REQUESTS = 32  # at once outside any session, such as for the schema
SLOTS = MAX_SESSIONS + _MAX_REQUESTS
_MAX_FORKING = 8
_EXIT_CODE_TIMEOUT = 2  # seconds; outside Linux an exit code may never arrive


class Supervisor:
    """The master's table of workers, templates and their processes.

    `after_fork` is called in each child of the master, before the child does anything else.
    """

    def __init__(
        self,
        imported: ImportedEnv,
        cleaner: CleanupProcess,
        acceptor: Acceptor,
        after_fork: Callable[[], None],
    ) -> None:
        self._settings = settings = imported.settings
        self.max_sessions = _fit_limits(settings.max_sessions or MAX_SESSIONS)
        self.workers: dict[str, Worker] = {}
        """Every worker, by its session id."""
        self.failures: dict[str, tuple[bytes, float]] = {}
        """For each kept session that died, its error frames and the seconds left to fetch them."""
        self._imported, self._status, self._cleaner = imported, imported.status, cleaner
        self._selector, self._acceptor, self._after_fork = acceptor.selector, acceptor, after_fork
        self._watchdog = Watchdog(imported.status, settings.grace)
        self._templates = Templates(imported.status, enabled=not settings.import_each)
        self._sessions, self._cores = 0, cores()
        self._spares = Spares(self._selector, self._clean_up_after)
        self._free_slots = list(reversed(range(self.max_sessions + _MAX_REQUESTS)))
        self._workers_by_pid: dict[int, Worker] = {}
        self._templates_by_pid: dict[int, Template] = {}
        self._requests: deque[Worker] = deque()  # these need no env, so they wait for no template
        self._forking: set[Worker] = set()  # their process has yet to report its pid
        self._building: set[Worker] = set()  # their process has yet to report that it is ready
        self._between_episodes: set[Worker] = set()
        self._exits: list[tuple[int, int]] = []
        self._awaiting_exit_code: dict[Worker, float] = {}
        self._may_have_orphans = False

    def add(self, worker: Worker) -> None:
        """Queue a new worker for a process, or tell its client that there is no room."""
        if worker.counts_as_session:
            is_full = self._sessions >= self.max_sessions
        else:
            is_full = len(self.workers) - self._sessions >= _MAX_REQUESTS
        if is_full:
            return self._refuse(worker)
        self._register(worker, BUILDING)
        if worker.is_session or self._imported.needs_env_for_metadata:
            self._templates.enqueue(worker)
        else:
            self._requests.append(worker)

    def start_next(self) -> bool:
        """Start at most one process, so that a burst delays no ping. Return false if none may."""
        # Parallel imports would all finish late, and envs of unknown size could fill the memory.
        throttled = self._settings.import_each or not self._status.session_bytes.value
        if len(self._forking) >= _MAX_FORKING or (throttled and len(self._building) > self._cores):
            return False
        if self._requests:
            worker, template = self._requests.popleft(), self._templates.base
        elif chosen := self._templates.dequeue():
            worker, template = chosen
        else:
            return False
        if worker.reset and worker.reset.link_version != worker.link_version:
            worker.reset.unread = b""  # the client will send it again on its new socket
        try:
            if worker.counts_as_session and worker.reset is None and not self._has_memory():
                raise MemoryError
            self._start_from(template, worker) if template else self._fork_master(worker)
            self._building.add(worker)
        except (OSError, MemoryError):
            self._on_start_failed(worker)
        return True

    def reattach(self, worker: Worker, link: socket.socket, replies: int | None) -> None:
        """Give a session a new WebSocket, from a client that has received so many `replies`."""
        if worker.link is not None:
            with worker.link, suppress(OSError):
                worker.link.shutdown(socket.SHUT_RDWR)  # wakes the process if it is reading
        worker.link, worker.busy.peeked_bytes, worker.busy.disconnected_for = link, 0, 0
        version = worker.link_version = worker.link_version + 1
        if worker.channel and not control.send(
            worker.channel, [link.fileno()], replies=replies, version=version
        ):
            self._drain(worker)  # if it has handed over, its successor gets this socket
            if worker.channel and not worker.has_handed_over:
                self.stop(worker)

    def stop(self, worker: Worker) -> None:
        """Have a worker close its env and exit. If it is in a step, `tick` will kill it."""
        worker.is_kept = worker.over_http = False
        for each, how in (worker.channel, socket.SHUT_WR), (worker.link, socket.SHUT_RDWR):
            if each is not None:
                with suppress(OSError):
                    each.shutdown(how)

    def stop_all(self) -> None:
        for worker in list(self.workers.values()):
            self._watchdog.send(worker, close_frame(1001))
            self.stop(worker) if worker.channel else self._finish(worker)

    def tick(self, elapsed: float) -> None:
        """Advance every timer by `elapsed` seconds, and kill overdue and orphaned processes."""
        for worker, left in list(self._awaiting_exit_code.items()):
            self._awaiting_exit_code[worker] = left - elapsed
            if left < elapsed:
                self._on_exit(worker, None)
        for worker in list(self.workers.values()):
            if self._watchdog.is_overdue(worker, elapsed):
                process_tree.kill_tree(worker.pid) if worker.pid else self._finish(worker)
        self.failures = {
            key: (error, left - elapsed) for key, (error, left) in self.failures.items() if left > 0
        }
        if self._may_have_orphans and not self._forking:
            self._may_have_orphans = False
            known = {*self._workers_by_pid, *self._templates_by_pid, self._cleaner.pid}
            for pid in set(process_tree.children()) - known:
                process_tree.kill_tree(pid)

    def reap(self) -> None:
        """Handle the exits of the master's children, and those that templates have reported."""
        self._exits += process_tree.reap_children()
        while self._exits:
            pid, code = self._exits.pop()
            self._may_have_orphans |= code != 0
            if worker := self._workers_by_pid.get(pid):
                self._drain(worker)  # which may show that the process had become a template
            if worker := self._workers_by_pid.get(pid):
                self._on_exit(worker, code)

    def _count_running(self) -> int:
        """Count the sessions that have a process, or are between two."""
        running = {*self._workers_by_pid.values(), *self._between_episodes}
        return sum(each.counts_as_session for each in running)

    def _has_memory(self) -> bool:
        """Return whether another session fits. The first always does, or nothing could run."""
        spare, activity = memory.spare(), self._status.activity
        # A process that has just ended may have handed over, which the master has yet to read.
        ending = {each for each in self._workers_by_pid.values() if activity[each.slot] == CLOSING}
        starting = len(self._building | self._between_episodes | ending) + 1
        fits = spare > self._status.session_bytes.value * starting
        return fits or not (self._forking or self._count_running())

    def _refuse(self, worker: Worker) -> None:
        assert worker.link is not None
        active = self.max_sessions if self._sessions >= self.max_sessions else self._count_running()
        counts = {"active_sessions": active, "max_sessions": max(active, 1)}
        what = "another session" if worker.is_session else "this request; try again"
        reply = refusal_for(worker, "CAPACITY_REACHED", f"the host has no room for {what}", counts)
        self._acceptor.finish(worker.link, reply if worker.request else reply + close_frame(1000))

    def _register(self, worker: Worker, activity: int) -> None:
        worker.slot = self._free_slots.pop()
        self._status.activity[worker.slot], self._status.packed_session[worker.slot] = activity, 0
        self.workers[worker.session_id] = worker
        self._sessions += worker.counts_as_session

    def _open_channel(self, worker: Worker) -> socket.socket:
        """Give a worker a control channel, and return the end for its next process."""
        worker.channel, theirs = control.new_channel()
        self._selector.register(worker.channel, EVENT_READ, partial(self._read_channel, worker))
        self._forking.add(worker)
        return theirs

    def _start_from(self, template: Template, worker: Worker) -> None:
        """Give the worker a fork of a template. A checkpoint that must advance serves it itself."""
        assert worker.link is not None
        link, copy = worker.link.fileno(), worker.picklable()
        if template is self._templates.base:
            spare = self._spares.take(template)
            self._take_over(worker, spare.channel, spare.pid)
            if not control.send(spare.channel, [link], copy, assign=True):
                raise OSError("the spare cannot be reached")
            if worker.reset and not worker.setup:  # so more episodes are likely to follow
                self._spares.refill(template, min(self._cores, self._sessions))
        elif worker.setup is Setup.MAKE_CHECKPOINT:
            del self._templates_by_pid[template.pid]
            self._take_over(worker, template.channel, template.pid)
            control.send(template.channel, [link], copy, assign=True)
        else:
            with self._open_channel(worker) as channel:
                control.send(template.channel, [link, channel.fileno()], copy, assign=True)

    def _take_over(self, worker: Worker, channel: socket.socket, pid: int | None) -> None:
        """Make a process that already has a channel the worker's. It may yet report its pid."""
        worker.channel = channel
        self._selector.modify(channel, EVENT_READ, partial(self._read_channel, worker))
        self._forking.add(worker) if pid is None else self._on_started(worker, pid)

    def _fork_master(self, worker: Worker) -> None:
        with self._open_channel(worker) as channel:
            if not fork_child(channel):
                return
            try:
                self._after_fork()
                self._cleaner.detach()
                sockets = [each for w in self.workers.values() for each in (w.channel, w.link)]
                sockets += [each.channel for each in self._spares.waiting]
                for each in (*sockets, *(t.channel for t in self._templates_by_pid.values())):
                    if each is not None and each is not worker.link:
                        each.close()
                worker_process.run(self._imported, worker, channel)
            except BaseException:
                try:
                    traceback.print_exc()
                finally:
                    exit_process(1)  # the master kills the process as soon as its channel closes
            exit_process(0)

    def _read_channel(self, worker: Worker) -> None:
        assert worker.channel is not None
        if (message := control.receive(worker.channel)) is not None:
            self._on_message(worker, message)
        elif worker.pid is None:
            self._on_start_failed(worker)
        elif worker.has_handed_over or not self._watchdog.is_in_env_code(worker):
            self._on_exit(worker, None)
        else:
            process_tree.kill_tree(worker.pid)  # the env may have closed the channel and still run
            self._close_channel(worker)
            self._awaiting_exit_code[worker] = _EXIT_CODE_TIMEOUT

    def _drain(self, worker: Worker) -> None:
        while worker.channel and (message := control.receive(worker.channel)):
            self._on_message(worker, message)

    def _on_message(self, worker: Worker, message: control.Message) -> None:
        assert worker.channel is not None
        if "pid" in message:
            self._on_started(worker, message["pid"])
        elif "ready" in message:
            self._building.discard(worker)
            self._between_episodes.discard(worker)
            self._templates.on_ready(worker)
            if worker.over_http and worker.request and worker.link:  # the process answers it
                worker.link.close()
                worker.link = worker.request = None
        elif "handed_over" in message:
            worker.has_handed_over = True
            worker.reset = message.get("attachment", worker.reset)
        elif "became_template" in message:
            self._on_became_template(worker, message["per_client"])
        elif "wants_clone" in message and not self._grant_clone(worker):
            control.send(worker.channel)  # an answer with no channel in it refuses

    def _on_started(self, worker: Worker, pid: int) -> None:
        worker.pid, self._workers_by_pid[pid] = pid, worker
        self._forking.discard(worker)
        self._cleaner.watch(pid)

    def _on_became_template(self, worker: Worker, per_client: bool) -> None:
        pid, channel = worker.pid, worker.channel
        assert pid is not None and channel is not None
        del self._workers_by_pid[pid]
        worker.pid = worker.channel = None
        template = self._templates_by_pid[pid] = Template(pid, channel)
        template.client_identity = worker.client_identity if per_client else None
        self._templates.add(template, worker)
        self._selector.modify(channel, EVENT_READ, partial(self._read_template, template))
        self._requeue(worker)

    def _read_template(self, template: Template) -> None:
        if message := control.receive(template.channel):
            self._exits.append((message["exited"], message["code"]))
            return
        self._selector.unregister(template.channel)
        template.channel.close()
        self._templates.remove(self._templates_by_pid.pop(template.pid))
        self._clean_up_after(template.pid)

    def _grant_clone(self, parent: Worker) -> bool:
        """Register a clone of a session, and send the parent its channel, if there is room."""
        assert parent.channel is not None
        if self._sessions >= self.max_sessions or not self._has_memory():
            return False
        clone = Worker(
            caller=parent.caller,
            is_kept=parent.is_kept,
            reuse=parent.reuse,
            step_timeout=parent.step_timeout,
        )
        parent.latest_clone_id = clone.session_id
        with suppress(OSError), self._open_channel(clone) as channel:
            self._register(clone, BUILDING + 1)  # built, and idle
            return control.send(
                parent.channel, [channel.fileno()], slot=clone.slot, session_id=clone.session_id
            )
        return False

    def _on_exit(self, worker: Worker, code: int | None) -> None:
        """Give a worker whose process has ended another, or finish it. `code` may be unknown."""
        error = self._watchdog.explain_exit(worker, code) if worker.request is None else b""
        if worker.has_handed_over or (error and self._templates.retry_catch_up(worker)):
            self._release_process(worker)
            return self._requeue(worker)
        if error and worker.is_kept:
            self.failures[worker.session_id] = error, self._settings.grace
        closed_normally = self._status.activity[worker.slot] == CLOSING and worker.request is None
        self._finish(worker, error or (close_frame(1000) if closed_normally else b""))

    def _requeue(self, worker: Worker) -> None:
        self._status.activity[worker.slot] = BUILDING
        worker.busy, worker.timed_out_at, worker.has_handed_over = BusyPeriod(BUILDING), None, False
        self._building.discard(worker)
        if worker.reset:
            self._between_episodes.add(worker)
        self._templates.enqueue(worker)

    def _on_start_failed(self, worker: Worker) -> None:
        if worker.link is None or worker.reset:
            return self._finish(worker)
        self._unregister(worker)
        self._refuse(worker)

    def _finish(self, worker: Worker, last_bytes: bytes = b"") -> None:
        self._unregister(worker)
        if (clone := self.workers.get(worker.latest_clone_id)) and clone.link is None:
            self.stop(clone)  # its id may never have reached the client
        if worker.link is not None:
            self._acceptor.finish(worker.link, last_bytes)

    def _unregister(self, worker: Worker) -> None:
        del self.workers[worker.session_id]
        self._sessions -= worker.counts_as_session
        self._spares.keep(self._templates.base, self._sessions)
        self._free_slots.append(worker.slot)
        self._building.discard(worker)
        self._between_episodes.discard(worker)
        self._templates.cancel(worker)
        if worker in self._requests:
            self._requests.remove(worker)
        self._release_process(worker)

    def _release_process(self, worker: Worker) -> None:
        self._close_channel(worker)
        self._forking.discard(worker)
        self._awaiting_exit_code.pop(worker, None)
        if (pid := worker.pid) is not None:
            del self._workers_by_pid[pid]
            worker.pid = None
            self._clean_up_after(pid)

    def _close_channel(self, worker: Worker) -> None:
        if worker.channel is not None:
            self._selector.unregister(worker.channel)
            worker.channel.close()
            worker.channel = None

    def _clean_up_after(self, pid: int) -> None:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        self._cleaner.forget(pid)
        self._imported.disk.release(pid)


def _fit_limits(sessions: int) -> int:
    """Lower a number of sessions to `MAX_SESSIONS`, and to what the limit on open files allows.

    The master holds two descriptors for each session, and may have a third in transit.
    """
    sessions = min(sessions, MAX_SESSIONS)
    while sessions > 1:
        with suppress(UsageError):
            reserve_files(3 * sessions + _MAX_REQUESTS)
            break
        sessions = sessions * 3 // 4
    return sessions
