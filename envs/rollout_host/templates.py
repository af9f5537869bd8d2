"""Chooses which process each new one is forked from, and in what order they start.

A template is a process that holds an env and is only ever forked. The base template has just built
the env. A checkpoint is a template that has also run some resets, for an env that counts them.
"""

import heapq
import itertools
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from rollout_envs.frames import lasting_arguments

from .status import SharedStatus
from .worker import Arguments, Reset, Setup, Worker

_MAX_CHECKPOINTS, _MAX_SERIES = 16, 64
_MAX_RESETS = 1_000_000  # then the numbers start again, since each reset's arguments are kept
_TRIES = 2  # to make a template, since the first may have had to download or unpack something
_GAP_TIMEOUT = 0.1  # seconds to wait for a reset with a lower number that may be on its way


@dataclass(eq=False)
class Template:
    pid: int
    channel: socket.socket
    resets_run: int = 0
    series: str | None = None
    client_identity: object = None
    """The only client that may use this checkpoint, if the app builds an env for each client."""


class Templates:
    """The templates, and the queue of workers that wait for a process.

    Unless `enabled`, no template is made and every process is a fork of the master.
    """

    def __init__(self, status: SharedStatus, *, enabled: bool) -> None:
        self.base: Template | None = None
        self._status = status
        self._in_setup: Worker | None = None  # the others wait, since it may make their template
        tries = _TRIES if enabled else 0
        self._tries_left = {Setup.BUILD_ENV: tries, Setup.MAKE_CHECKPOINT: tries}
        self._may_import = enabled
        self._checkpoints: list[Template] = []  # the least recently used comes first
        self._histories: dict[str | None, list[Arguments]] = {}  # by series, in the same order
        self._numbers, self._arrivals = itertools.count(), itertools.count()
        self._queue: list[tuple[int, int, float, Worker]] = []

    def enqueue(self, worker: Worker) -> None:
        """Queue a worker by its reset's number, since a checkpoint can only move forward."""
        if self._in_setup is worker:
            self._in_setup = None
        if (reset := worker.reset) and not reset.prerequisites:
            number = next(self._numbers) if reset.number is None else reset.number
            reset.number = number % _MAX_RESETS
        number = reset.number if reset and reset.number is not None else -1
        heapq.heappush(self._queue, (number, next(self._arrivals), time.monotonic(), worker))

    def cancel(self, worker: Worker) -> None:
        if self._in_setup is worker:
            self._in_setup = None
        elif any(each[-1] is worker for each in self._queue):
            self._queue = sorted(each for each in self._queue if each[-1] is not worker)

    def dequeue(self) -> tuple[Worker, Template | None] | None:
        """Return the next worker, with its `setup` set, and its template (`None` is the master)."""
        if self._in_setup or not self._queue:
            return None
        number, _, queued_at, worker = self._queue[0]
        reset = worker.reset
        counts = self._status.counts_resets(reset.signature) if reset else False
        has_gap = reset and counts and number > len(self._histories.get(reset.series, ()))
        if has_gap and time.monotonic() < queued_at + _GAP_TIMEOUT:
            return None
        heapq.heappop(self._queue)
        template, worker.setup, worker.catch_up = self.base, None, None
        if self.base is None and (tries := self._tries_left[Setup.BUILD_ENV]):
            worker.setup, worker.is_last_try = Setup.BUILD_ENV, tries == 1
        elif counts is None and self._may_import:
            worker.setup, self._may_import = Setup.IMPORT_PACKAGES, False
        elif counts is None:
            worker.setup = Setup.DETECT_COUNTING
        elif reset and counts and not reset.prerequisites:
            template = self._choose_checkpoint(worker, reset, number) or self.base
        self._in_setup = worker if worker.setup else None
        return worker, template

    def on_ready(self, worker: Worker) -> None:
        """Record that a worker's process plays its episode, and so did not become a template."""
        if worker.setup and self._tries_left.get(worker.setup):
            self._tries_left[worker.setup] -= 1
        worker.setup = worker.catch_up = worker.reset = None
        if self._in_setup is worker:
            self._in_setup = None

    def add(self, template: Template, maker: Worker) -> None:
        """Add the template that the process of the worker `maker` has become."""
        if maker.setup is not Setup.MAKE_CHECKPOINT:
            self.base = template
            return
        assert maker.reset is not None
        template.resets_run, template.series = maker.reset.number or 0, maker.reset.series
        self._checkpoints.append(template)
        if len(self._checkpoints) > _MAX_CHECKPOINTS:
            self._retire(self._checkpoints[0])

    def remove(self, template: Template) -> None:
        self.base = None if self.base is template else self.base
        self._checkpoints = [each for each in self._checkpoints if each is not template]

    def retry_catch_up(self, worker: Worker) -> bool:
        """Return whether a process may have died in another task's reset, and deserves a retry.

        The resets that it was catching up on get its own arguments from now on.
        """
        if not (worker.catch_up and (reset := worker.reset)):
            return False
        assert reset.number is not None
        count = len(worker.catch_up)
        self._history(reset)[reset.number - count : reset.number] = [reset.arguments] * count
        return any(each != reset.arguments for each in worker.catch_up)

    def _retire(self, checkpoint: Template) -> None:
        self._checkpoints.remove(checkpoint)
        with suppress(OSError):
            checkpoint.channel.shutdown(socket.SHUT_WR)

    def _history(self, reset: Reset) -> list[Arguments]:
        """Return the arguments of each reset in this one's series, at least up to this one."""
        history = self._histories[reset.series] = self._histories.pop(reset.series, [])
        if len(self._histories) > _MAX_SERIES:
            del self._histories[next(iter(self._histories))]
        # A number that nobody has asked for, as in a resumed run, is assumed to have these too.
        history += [reset.arguments] * ((reset.number or 0) + 1 - len(history))
        return history

    def _choose_checkpoint(self, worker: Worker, reset: Reset, number: int) -> Template | None:
        """Return the latest checkpoint before a reset, and set what the worker must catch up on."""
        history = self._history(reset)
        of_series = [each for each in self._checkpoints if each.series == reset.series]
        if lasting_arguments(history[number]) != lasting_arguments(reset.arguments):
            history[number] = reset.arguments  # it came late, and was assumed to have others
            for each in of_series:
                if each.resets_run > number:
                    self._retire(each)
        allowed = None, worker.client_identity
        usable = [e for e in of_series if e.resets_run <= number and e.client_identity in allowed]
        checkpoint = max(usable, key=lambda each: each.resets_run, default=None)
        worker.catch_up = history[checkpoint.resets_run if checkpoint else 0 : number]
        if checkpoint:
            self._checkpoints.remove(checkpoint)
        if checkpoint and not worker.catch_up:
            self._checkpoints.append(checkpoint)
        elif checkpoint or self._tries_left[Setup.MAKE_CHECKPOINT]:
            worker.setup = Setup.MAKE_CHECKPOINT
        return checkpoint
