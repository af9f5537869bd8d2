"""Brings a new process to the start of an episode: its own files, its env, and earlier resets."""

import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from . import construction, counting, lazy_imports, sharing
from .event_loop import LazyLoop
from .importing import Imported
from .instance import Instance
from .outside import acts
from .status import BUILDING, Board
from .worker import Arguments, Duty, Reset, Worker

_SLOW_CONSTRUCTOR = 0.5  # seconds


class Start:
    """It is made in a fork of the master. The forks of a template inherit it, with its env."""

    def __init__(self, imported: Imported, board: Board) -> None:
        self.imported, self.board = imported, board
        self.loop = LazyLoop()
        self.env: Instance | None = None
        self._holdings = sharing.Holdings.now()
        self._seen = construction.Seen()

    def import_ahead(self, worker: Worker, reset: Reset, ours: Collection[int]) -> bool:
        """Import what the reset would, and say whether this process may stay as a template."""
        self.loop.before_clone()
        imports = lazy_imports.find(partial(self._start_trial, worker, reset), reset.arguments)
        if imports is None:
            return False
        self.board.turns[worker.seat] = BUILDING
        self.imported.generators.begin()
        with self.imported.generators.noting_new_ones():
            return lazy_imports.repeat(imports) and not self.obstacle(ours)

    def try_out(self, worker: Worker, reset: Reset) -> None:
        """Put on the board whether the env counts such resets, if a trial can tell."""
        self.loop.before_clone()
        start = partial(self._start_trial, worker, reset)
        generators, progress = self.imported.generators, partial(self._note_progress, worker)
        counts = counting.counts_resets(start, reset.arguments, generators, progress)
        self.board.turns[worker.seat] = BUILDING
        if counts is not None:
            self.board.note_counts(reset.kind, counts)

    def prepare(self, worker: Worker, ours: Collection[int]) -> bool:
        """Say whether this process is to stay as a template. Raises if the env cannot be built.

        `ours` are the host's descriptors.
        """
        reset = worker.handover and worker.handover.reset
        draws = self.board.constructor_draws
        may_deal = worker.duty is Duty.DEAL
        if reset and may_deal and draws and self.env is None:
            start = partial(self._start_trial, worker, reset)
            may_deal = not counting.keeps_draws(start, reset.arguments, self.imported.generators)
        seed = reset.arguments.get("seed") if reset and draws else None
        began = time.monotonic()
        self._begin(worker, seed, reset.entropy if reset else None)
        if worker.duty is Duty.BUILD:
            if not (why := self._seen.each_episode or self._what_it_left(ours)):
                return True
            if worker.is_last_try and (seconds := time.monotonic() - began) > _SLOW_CONSTRUCTOR:
                print(
                    f"The env's constructor {why}, so it runs for each episode, and it takes "
                    f"{seconds:.1f} s. Move the slow part to the import, or use --reuse.",
                    file=sys.stderr,
                )
        elif reset:
            self._run_unplayed(worker, reset)
            # A random name may be that of something remote, which all the forks would share.
            is_named_outside = self._seen.each_episode and acts().connected
            if may_deal and not (self._seen.is_its_own or is_named_outside or self.obstacle(ours)):
                return True
        self.imported.disk.mark_start()
        return False

    def seed_of(self, reset: Reset, arguments: Arguments, offset: int = 0) -> object:
        """Return the generators' seed for this reset, or for the one at `offset` from it.

        A deal is run twice, for its episode and for those after it. So it needs a seed to draw
        alike in both, or an env that takes its problems from a shrinking list would repeat them.
        """
        is_dealt = reset.deal is not None and not reset.earlier and self.board.counts(reset.kind)
        if (seed := arguments.get("seed")) is None and is_dealt:
            return self.imported.salt, reset.series, (reset.deal or 0) + offset
        return seed

    def obstacle(self, ours: Collection[int]) -> str | None:
        """Name what the env has that a fork cannot have a copy of, or else make ready to fork."""
        self.loop.before_clone()
        held = self._holdings.blocks_clones([*ours, *self.loop.descriptors()])
        return held or self.imported.disk.obstacle()

    def _start_trial(self, worker: Worker, reset: Reset, seed: int | None = None) -> Instance:
        self.loop.in_clone()
        self.imported.disk.add_layer(shares=False)
        self.board.turns[worker.seat] = BUILDING
        env = self._begin(worker, seed, None)
        self._run_unplayed(replace(worker, unplayed=None), reset)
        return env

    def _what_it_left(self, ours: Collection[int]) -> str | None:
        return (held := self.obstacle(ours)) and f"leaves {held}"

    def _begin(self, worker: Worker, seed: object, entropy: str | None) -> Instance:
        generators, caller = self.imported.generators, worker.is_session and worker.caller
        generators.begin(seed, entropy)
        if self.env is not None:
            generators.scatter()
            if caller:
                self.env.admit(caller, check=worker.handover is None)  # once for each session
            return self.env
        source = self.imported.source()
        with construction.watch(generators, self.imported.disk.may_write) as self._seen:
            self.env = source.build(self.loop, caller or None)
        if self._seen.drew:
            self.board.note_constructor_draws()
        return self.env

    def _run_unplayed(self, worker: Worker, reset: Reset) -> None:
        """Run the resets that must come before this one, whose episodes are not played here."""
        assert self.env is not None
        resets = worker.unplayed or reset.earlier
        for back, arguments in enumerate(resets, -len(resets)):
            self._note_progress(worker)
            self.imported.generators.before_reset(self.seed_of(reset, arguments, back))
            with suppress(Exception):  # its own episode reports it
                self.env.reset(arguments)

    def _note_progress(self, worker: Worker) -> None:
        """Give the next reset a step's time of its own."""
        self.board.turns[worker.seat] += 2
