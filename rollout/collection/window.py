"""The groups that a feeder has started: which to start, wait for, take and put back."""

import math

from ..episodes.group import Group
from ..episodes.pausing import Gate
from ..options import FeederOptions
from .durations import Durations
from .mixer import Mixer
from .source import Pending, Source

_WAITING_TARGET = 0.02  # the mean share of a take's groups that it may have to wait for
_EXTRA_PER_LONG_GROUP = 8  # so that a few long groups cannot make all the others much older
_MAX_SPARES = 4  # so that a stalled model, which makes every group long, does not fill the pool


class Window:
    """Plays as many groups as a trainer can take before they are `max_staleness` versions old.

    A group that is about to be too old is waited for, unless it is long and the options let it
    play on. Another then starts in its place, if the pool has a free session.

    Once there are long groups, a take waits for no group in particular. If their turns are kept,
    the window also grows by the groups that each take had to wait for, and slowly shrinks again.
    """

    def __init__(self, mixer: Mixer, gate: Gate, options: FeederOptions) -> None:
        self._mixer, self._gate, self._options = mixer, gate, options
        self._max_staleness, self._oversample = options.max_staleness, options.oversample
        self.durations = Durations()
        self.batch = 0
        """The count of the latest take."""
        self.is_taking = False
        self.extra = 0.0
        """How many groups the window has grown by."""
        self._missing = 0  # the most groups that the current take has been short of
        self._pending: list[Pending] = []  # in play or finished, oldest first

    def restore(self, extra: float, recent: list[tuple[float, int]]) -> None:
        """Go on from a checkpoint, which may have been saved under other options."""
        self.durations.add(recent, window=len(recent))
        self.extra = 0 if self._options.waits or self._options.masks else extra

    def age(self, pending: Pending) -> int:
        assert pending.version is not None
        return self._gate.version - pending.version

    def live(self) -> list[Pending]:
        """Return the pending groups, less those dropped, or cut because their env stopped."""
        return [each for each in self._pending if each.group or each in each.source.in_play]

    def choose(self) -> dict[Pending, Group] | None:
        """Return the groups for a take, or `None` if it must wait for more."""
        self.refill()
        if self._mixer.error is not None:
            raise self._mixer.error
        finished = [pending for pending in self._pending if pending.group]
        self._missing = max(self._missing, self.batch - len(finished))
        # With masks, each version that a late group waits would cost it more of its turns.
        urgent = [pending for pending in finished if pending.may_be_late and self._options.masks]
        picks = list(dict.fromkeys([*urgent, *self._due(), *finished]))[: self.batch]
        chosen = {pending: pending.group for pending in picks if pending.group}
        last = self._gate.is_open and len(chosen) == len(self._pending)
        if last and not chosen and (error := self._mixer.last_error):
            raise error
        return chosen if len(chosen) == self.batch or last else None

    def awaited_sources(self) -> set[Source]:
        """Return the envs that a take is waiting for."""
        if not self._gate.is_open:
            return set()
        unfinished = {pending.source for pending in self._counted() if not pending.group}
        return unfinished | set(filter(None, [self._mixer.blocked_by]))

    def seconds_until_long(self) -> float:
        """Return how soon another group will count as long, unless one ends first."""
        since = self._long_since()
        began = (each.began for each in self._counted() if not each.group and each.began > since)
        return min(began, default=math.inf) - since + 0.001  # not a moment too soon

    def remove(self, taken: dict[Pending, Group]) -> None:
        """Forget the groups of a take, and start others."""
        self._pending = [pending for pending in self._pending if pending not in taken]
        if not self._options.waits:
            long_groups = self.count_long_groups()
            for pending in self._pending:
                if long_groups or self.age(pending) >= self._max_staleness:
                    pending.may_be_late = True
            # Playing further ahead is no use if the pool is full, or if its turns are masked.
            missing = 0 if self._mixer.blocked_by or self._options.masks else self._missing
            wanted = max(self.extra + missing - _WAITING_TARGET * self.batch, 0)
            self.extra = min(wanted, _EXTRA_PER_LONG_GROUP * long_groups)
        self._missing = 0
        self.refill()

    def count_long_groups(self) -> int:
        """Return how many groups, recent or in play, stayed long while the trainer went on.

        A stall makes groups long too, but they all end soon after it, so they are not counted.
        """
        if self._options.waits:
            return 0
        now, limit = self.durations.now(), self.durations.long_after
        in_play = (each for each in self._pending if not (each.group or each.source.lagging))
        groups = [*self.durations.recent, *((now - each.began, self.age(each)) for each in in_play)]
        return sum(seconds > limit and age > self._max_staleness + 1 for seconds, age in groups)

    def put_back_too_old(self) -> int:
        """Cut the groups that a new version has made too old, and return how many there were."""
        since, count = self._long_since(), 0
        for pending in self.live():
            if self.age(pending) <= self._max_staleness or pending.may_be_late:
                continue
            if not (self._options.waits or pending.group) and (
                pending.put_back or pending.began <= since
            ):
                pending.may_be_late = True
                continue
            self._mixer.requeue(pending, put_back=True)
            pending.source.meter.counts["groups/put_back"] += 1
            self._pending.remove(pending)
            count += 1
        return count

    def refill(self) -> None:
        """Start no more than the trainer can use before it is too old, plus the oversample."""
        self._pending = self.live()
        usable = self.batch * (self._max_staleness + self.is_taking) + int(self.extra)
        counted = self._counted()
        room = usable + (self._oversample if self.is_taking else 0) - len(counted)
        if self.is_taking and room <= 0 and (spares := self._spares(counted, usable)):
            room, usable = spares, len(counted) + spares
        # A second try is never part of the oversample, or it could be cut again.
        second_tries = usable - sum(pending.put_back for pending in counted)
        self._mixer.blocked_by = None
        while self._gate.is_open and room > 0:
            if (pending := self._mixer.draw(self._has_room, retries=second_tries > 0)) is None:
                return
            if not pending.source.lagging:
                room, second_tries = room - 1, second_tries - pending.put_back
            pending.version, pending.began = self._gate.version, self.durations.now()
            self._pending.append(pending)
            for _ in pending.jobs:
                self._mixer.start(pending, self._on_group_end)

    def on_session_free(self) -> None:
        """Start a group that had no room."""
        if (blocked := self._mixer.blocked_by) and self._has_room(blocked):
            self.refill()
            self._mixer.changed.set()

    def is_held_by_long_groups(self, source: Source) -> bool:
        """Return whether long groups hold all the sessions of an env's pool."""
        in_play = (pending for each in self._sharing(source) for pending in each.in_play)
        return self._free_sessions(source) <= 0 and all(map(self._is_left_behind, in_play))

    def _sharing(self, source: Source) -> list[Source]:
        return [each for each in self._mixer.sources if each.pool is source.pool]

    def _free_sessions(self, source: Source) -> int:
        return source.pool.size - sum(each.scheduler.playing for each in self._sharing(source))

    def _has_room(self, source: Source) -> bool:
        # An env that hangs must leave some of a shared pool to the others.
        is_greedy = (
            len(self._sharing(source)) > 1
            and source.scheduler.playing >= 0.75 * source.pool.size
            and any(map(self._is_left_behind, source.in_play))
        )
        return self._free_sessions(source) > 0 and not is_greedy

    def _on_group_end(self, pending: Pending) -> None:
        seconds = self.durations.now() - pending.began
        self.durations.add([(seconds, self.age(pending))], window=len(self._pending))
        if pending.group is None:
            self.refill()

    def _long_since(self) -> float:
        """Return the time by which an unfinished group must have begun to count as long."""
        if self._options.waits:
            return -math.inf
        return self.durations.now() - self.durations.long_after

    def _is_left_behind(self, pending: Pending) -> bool:
        """Return whether an unfinished group is long, and the trainer has gone on without it."""
        return pending.may_be_late and pending.began <= self._long_since()

    def _counted(self) -> list[Pending]:
        """Return the groups that count towards the window's size."""
        return [
            each
            for each in self.live()
            if each.group or not (each.source.lagging or self._is_left_behind(each))
        ]

    def _spares(self, counted: list[Pending], usable: int) -> int:
        """Return how many groups to start beyond the window, if all those in play are long."""
        since, in_play = self._long_since(), [each for each in counted if not each.group]
        if len(in_play) >= usable + _MAX_SPARES or any(each.began > since for each in in_play):
            return 0
        return max(self.batch - (len(counted) - len(in_play)), 0)

    def _due(self) -> list[Pending]:
        """Return the groups that this take must include, since they cannot wait for later ones."""
        if self.count_long_groups():
            return []
        since = self._long_since()
        owed = [
            each
            for each in self._counted()
            if not each.may_be_late
            and (each.group or each.began > since)
            and (each.put_back or not self._oversample)
        ]
        due: dict[Pending, None] = {}
        for age in sorted({self.age(pending) for pending in owed}, reverse=True):
            old = [pending for pending in owed if self.age(pending) >= age]
            excess = len(old) - self.batch * (self._max_staleness - age)
            for pending in sorted(old, key=lambda pending: pending.group is None):
                if len(due) < excess:
                    due[pending] = None
        return list(due)
