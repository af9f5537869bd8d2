"""The master's choice of where each new process is forked from, and in what order.

A template is a process that holds an env and is only forked. The base has just built it. A dealer
has also run a number of resets, for an env that counts them.
"""

import heapq
import itertools
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from .status import Board
from .worker import Arguments, Duty, Reset, Worker, lasting

_MOST_DEALERS, _MOST_SERIES = 16, 64
_MOST_DEALS = 1_000_000  # then the count starts again, since each deal's arguments are kept
_TRIES = 2  # to make a template, since the first may have had to download or unpack something
_WAIT_FOR_EARLIER = 0.1  # seconds for a reset that was sent earlier, and is still on its way


@dataclass(eq=False)
class Template:
    pid: int
    line: socket.socket
    resets: int = 0
    """How many a dealer has run."""
    series: str | None = None
    client: object = None
    """Whose they were, if the app builds another env for each client."""


class Templates:
    """With `shares`, one env that has been built may be forked for many episodes."""

    def __init__(self, board: Board, *, shares: bool) -> None:
        self.base: Template | None = None
        self.busy: Worker | None = None
        """The one that has a duty. The others wait, since it may make their template."""
        self._board = board
        self._tries = {Duty.BUILD: _TRIES * shares, Duty.DEAL: _TRIES * shares}
        self._may_import = shares
        self._dealers: list[Template] = []  # the last used is last
        self._dealt: dict[str | None, list[Arguments]] = {}  # likewise
        self._deals = itertools.count()
        self._waiting: list[tuple[int, int, float, Worker]] = []
        self._arrivals = itertools.count()

    def add(self, worker: Worker) -> None:
        """Queue it for a process. Deals go in order, since a dealer cannot go back."""
        if self.busy is worker:
            self.busy = None
        reset = worker.handover and worker.handover.reset
        if reset and not reset.earlier:
            reset.deal = (next(self._deals) if reset.deal is None else reset.deal) % _MOST_DEALS
        deal = reset.deal if reset and reset.deal is not None else -1
        heapq.heappush(self._waiting, (deal, next(self._arrivals), time.monotonic(), worker))

    def remove(self, worker: Worker) -> None:
        if self.busy is worker:
            self.busy = None
        elif any(each[-1] is worker for each in self._waiting):
            self._waiting = sorted(each for each in self._waiting if each[-1] is not worker)

    def take(self) -> tuple[Worker, Template | None] | None:
        """Return the next, with its duty filled in, and its template or `None` for the master."""
        if self.busy or not self._waiting:
            return None
        deal, _, since, worker = self._waiting[0]
        reset = worker.handover and worker.handover.reset
        counts = self._board.counts(reset.kind) if reset else False
        has_gap = reset and counts and deal > len(self._dealt.get(reset.series, ()))
        if has_gap and time.monotonic() < since + _WAIT_FOR_EARLIER:
            return None
        heapq.heappop(self._waiting)
        template, worker.duty, worker.unplayed = self.base, None, None
        if self.base is None and self._tries[Duty.BUILD]:
            worker.duty, worker.is_last_try = Duty.BUILD, self._tries[Duty.BUILD] == 1
        elif counts is None and self._may_import:
            worker.duty, self._may_import = Duty.IMPORT, False
        elif counts is None:
            worker.duty = Duty.TRIAL
        elif reset and counts and not reset.earlier:
            template = self._deal(worker, reset, deal) or self.base
        self.busy = worker if worker.duty else None
        return worker, template

    def note_ready(self, worker: Worker) -> None:
        """Its process has done its duty, and plays the episode itself."""
        if worker.duty and self._tries.get(worker.duty):
            self._tries[worker.duty] -= 1
        worker.duty = worker.unplayed = worker.handover = None
        self.busy = None if self.busy is worker else self.busy

    def note_stayed(self, worker: Worker, template: Template) -> None:
        """Its process has become this template, so it needs another."""
        if worker.duty is not Duty.DEAL:
            self.base = template
        else:
            assert worker.handover is not None
            reset = worker.handover.reset
            template.resets, template.series = reset.deal or 0, reset.series
            self._dealers.append(template)
            if len(self._dealers) > _MOST_DEALERS:
                self._retire(self._dealers[0])
        self.add(worker)

    def forget(self, template: Template) -> None:
        self.base = None if self.base is template else self.base
        self._dealers = [each for each in self._dealers if each is not template]

    def may_try_again(self, worker: Worker) -> bool:
        """Say whether it died in another task's reset, whose arguments are then not used again."""
        if not (worker.unplayed and worker.handover):
            return False
        reset = worker.handover.reset
        assert reset.deal is not None
        count = len(worker.unplayed)
        self._so_far(reset)[reset.deal - count : reset.deal] = [reset.arguments] * count
        return any(each != reset.arguments for each in worker.unplayed)

    def _retire(self, dealer: Template) -> None:
        self._dealers.remove(dealer)
        with suppress(OSError):
            dealer.line.shutdown(socket.SHUT_WR)

    def _so_far(self, reset: Reset) -> list[Arguments]:
        """Return the arguments of each deal of its series, at least up to its own."""
        dealt = self._dealt[reset.series] = self._dealt.pop(reset.series, [])
        if len(self._dealt) > _MOST_SERIES:
            del self._dealt[next(iter(self._dealt))]
        # A deal that nobody has asked for, as in a resumed run, is given these arguments.
        dealt += [reset.arguments] * ((reset.deal or 0) + 1 - len(dealt))
        return dealt

    def _deal(self, worker: Worker, reset: Reset, deal: int) -> Template | None:
        dealt = self._so_far(reset)
        ours = [each for each in self._dealers if each.series == reset.series]
        if lasting(dealt[deal]) != lasting(reset.arguments):  # it came late, after a guess
            dealt[deal] = reset.arguments
            for each in [each for each in ours if each.resets > deal]:
                self._retire(each)
        behind = [e for e in ours if e.resets <= deal and e.client in (None, worker.client)]
        dealer = max(behind, key=lambda each: each.resets, default=None)
        worker.unplayed = dealt[dealer.resets if dealer else 0 : deal]
        if dealer:
            self._dealers.remove(dealer)
        if dealer and not worker.unplayed:
            self._dealers.append(dealer)
        elif dealer or self._tries[Duty.DEAL]:
            worker.duty = Duty.DEAL
        return dealer
