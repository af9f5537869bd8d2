"""The groups that a feeder has started: which to start, wait for, take and put back."""

import math

from ..episodes.group import Group
from ..episodes.pausing import Gate
from ..options import FeederOptions
from .durations import Durations
from .mixer import Mixer
from .source import Pending, Source

_MAX_SPARES = 4  # groups that may start beyond the window when all those in it are long


class Window:
    """Plays as many groups as a trainer can take before they are `max_staleness` versions old.

    An ordinary group that is about to be too old is waited for. A long one is too if the options
    say to wait. Otherwise it becomes *late*: it gives up its place and plays on. Late groups hold
    sessions, and no group starts without a free one, so the pool's size bounds their number.

    Late groups end at uneven times, and a take that is one short would wait for a whole episode.
    So the finished ones are a *reserve*, which fills the places that the next late ones give up.
    """

    def __init__(self, mixer: Mixer, gate: Gate, options: FeederOptions) -> None:
        self._mixer, self._gate, self._options = mixer, gate, options
        self._max_staleness, self._oversample = options.max_staleness, options.oversample
        self.durations = Durations()
        self.batch = 0
        """The count of the latest take."""
        self.is_taking = False
        self._late_per_take = 0.0  # a moving average
        self._extra = 0  # places that are added to build up the reserve
        self._pending: list[Pending] = []  # in play or finished, oldest first
        self._queued: set[Pending] = set()  # with members that wait for a session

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
        urgent = [each for each in finished if each.is_late and not self._is_reserve(each)]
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
            old = [each for each in self._pending if self.age(each) >= self._max_staleness]
            passed_over = sum(not (each.is_late or each.group) for each in old)
            for pending in old:
                pending.is_late = True
            self._late_per_take += (passed_over - self._late_per_take) / 4
            # Keep as many in reserve as that count varies by. With masks they would be wasted.
            wanted = 0 if self._options.masks else round(math.sqrt(self._late_per_take))
            self._extra = max(wanted - sum(bool(each.group) for each in old), 0)
        self.refill()

    def put_back_too_old(self) -> int:
        """Cut the groups that a new version has made too old, and return how many there were."""
        since, count = self._long_since(), 0
        for pending in self.live():
            if self.age(pending) <= self._max_staleness or pending.is_late:
                continue
            if not (self._options.waits or pending.group) and (
                pending.put_back or pending.began <= since
            ):
                pending.is_late = True
                continue
            self._mixer.requeue(pending, put_back=True)
            pending.source.meter.counts["groups/put_back"] += 1
            self._pending.remove(pending)
            count += 1
        return count

    def refill(self) -> None:
        """Start no more than the trainer can use before it is too old, plus the oversample."""
        self._pending = self.live()
        usable = self.batch * (self._max_staleness + self.is_taking) + self._extra
        counted = self._counted()
        room = usable + (self._oversample if self.is_taking else 0) - len(counted)
        if self.is_taking and -_MAX_SPARES < room <= 0 and self._has_only_long_left():
            room, usable = 1, len(counted) + 1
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
            if self._free_sessions(pending.source) < 0:
                self._queued.add(pending)

    def on_session_free(self) -> None:
        """Start a group that had no room. One is timed from when its last member has a session."""
        for pending in list(self._queued):
            pending.began = self.durations.now()
            if self._free_sessions(pending.source) >= 0:
                self._queued.remove(pending)
        if (blocked := self._mixer.blocked_by) and self._has_room(blocked):
            self.refill()
            self._mixer.changed.set()

    def is_held_by_late_groups(self, source: Source) -> bool:
        """Return whether late groups hold all the sessions of an env's pool."""
        in_play = (pending for each in self._sharing(source) for pending in each.in_play)
        return self._free_sessions(source) <= 0 and all(each.is_late for each in in_play)

    def _sharing(self, source: Source) -> list[Source]:
        return [each for each in self._mixer.sources if each.pool is source.pool]

    def _free_sessions(self, source: Source) -> int:
        return source.pool.size - sum(each.scheduler.playing for each in self._sharing(source))

    def _has_room(self, source: Source) -> bool:
        # An env that hangs must leave some of a shared pool to the others.
        is_greedy = (
            len(self._sharing(source)) > 1
            and source.scheduler.playing >= 0.75 * source.pool.size
            and any(each.is_late for each in source.in_play)
        )
        return self._free_sessions(source) > 0 and not is_greedy

    def _on_group_end(self, pending: Pending) -> None:
        self.durations.add(self.durations.now() - pending.began)
        pending.age_at_end = self.age(pending)
        if pending.group is None:
            self.refill()

    def _counted(self) -> list[Pending]:
        """Return the groups that hold a place in the window."""
        return list(filter(self._holds_a_place, self.live()))

    def _holds_a_place(self, pending: Pending) -> bool:
        if not pending.group:
            return not (pending.is_late or pending.source.lagging)
        # Taking a place again leaves room for it in the next take, so that none is kept for ever.
        return not (self._is_reserve(pending) and self.age(pending) < 1.5 * pending.age_at_end)

    def _is_reserve(self, pending: Pending) -> bool:
        """Return whether a finished group is so late that it may as well wait for a short take.

        With masks none may, since it would lose its last turns too.
        """
        return not self._options.masks and pending.age_at_end > self._max_staleness + 1

    def _long_since(self) -> float:
        """Return the time by which an unfinished group must have begun to count as long."""
        if self._options.waits:
            return -math.inf
        now = self.durations.now()
        first = min((each.began for each in self._pending if not each.group), default=now)
        return now - self.durations.long_after(now - first)

    def _ordinary(self) -> list[Pending]:
        """Return the groups that must be taken within `max_staleness`."""
        since = self._long_since()
        in_time = (each for each in self._counted() if not each.is_late)
        return [each for each in in_time if each.group or each.began > since]

    def _has_only_long_left(self) -> bool:
        """Return whether the take cannot be filled until a long group ends."""
        finished = sum(bool(each.group) for each in self._pending)
        return finished < self.batch and all(each.group for each in self._ordinary())

    def _due(self) -> list[Pending]:
        """Return the groups that this take must include, since they cannot wait for later ones."""
        owed = [pending for pending in self._ordinary() if pending.put_back or not self._oversample]
        due: dict[Pending, None] = {}
        for age in sorted({self.age(pending) for pending in owed}, reverse=True):
            old = [pending for pending in owed if self.age(pending) >= age]
            excess = len(old) - (self.batch + self._extra) * (self._max_staleness - age)
            for pending in sorted(old, key=lambda pending: pending.group is None):
                if len(due) < excess:
                    due[pending] = None
        return list(due)
