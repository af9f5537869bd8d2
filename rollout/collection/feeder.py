"""Groups for a trainer that learns while the next ones are being played."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..agents.policy import ModelPolicy
from ..episodes.backend import Cluster
from ..episodes.batching import Batched
from ..episodes.doubts import Doubt
from ..episodes.episode import Policy
from ..episodes.group import Group
from ..episodes.pausing import Gate
from ..episodes.policy import EnvInfo, as_async, opened, require_policy
from ..episodes.runner import Player
from ..options import FeederOptions, GroupOptions, PlayOptions, TaskOptions, accepts, require_counts
from ..pool.pool import Pool
from ..tasks.task_set import TaskSource
from . import checkpoint
from .mix import Mix
from .mixer import Mixer
from .source import Pending, Source


class Feeder:
    """Plays groups ahead of a trainer, within a bound on their age. Open it with `async with`.

    A group is as old as the version of the weights that it started under. One that is about to be
    too old is waited for, so slow tasks count as much as quick ones.

    Args:
        pool, policy, tasks: As for `collect`.
        ray: A `RayCluster`. Its actors hold the sessions, and the policy stays with its weights.
        **options: Those of `collect`, and three more. `max_staleness` is the most versions old that
            a group may be when it is taken. With `oversample`, that many more groups are played,
            and stragglers are put back in the queue, to be waited for the next time. `version` is
            the number of the first weights.

    Raises:
        UsageError: An argument is bad.
    """

    @accepts(FeederOptions, GroupOptions, TaskOptions, PlayOptions)
    def __init__(
        self,
        pool: Pool | Mix,
        policy: Policy,
        tasks: TaskSource | None = None,
        *,
        ray: Cluster | None = None,
        **options: Any,
    ) -> None:
        require_policy(policy)
        ahead = FeederOptions.take(options)
        self._mixer = Mixer(pool, tasks, ray, options, needs_steps=True)
        self.put_back = 0
        """How many groups were cut, or grew too old, and went back in the queue."""
        self._policy, self._gate = policy, Gate(ahead.version)
        self._mixer.cancel = self._gate.cancel
        self._max_staleness, self._oversample = ahead.max_staleness, ahead.oversample
        self._opened: AsyncExitStack | None = None
        self._pending: list[Pending] = []  # in play or finished, oldest first
        self._recorded: int | None = None  # by the checkpoint that was loaded
        self._batch = 0  # the count of the latest take
        self._taking = False

    @property
    def version(self) -> int:
        """The number of the weights that the policy plays with now."""
        return self._gate.version

    @property
    def doubts(self) -> list[Doubt]:
        """The reasons so far to distrust its rewards. Each was also one warning."""
        return self._mixer.doubts

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            players = [await self._player(each, stack) for each in self._mixer.sources]
            await stack.enter_async_context(self._mixer.opened(players))
            self._opened, self._mixer.error = stack.pop_all(), None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._mixer.fail(UsageError("the feeder is closed; make a new one"))
        if self._opened is not None:
            await self._opened.aclose()

    async def take(self, count: int) -> list[Group]:
        """Return the next `count` finished groups, or all that are left. Others go on playing.

        Raises what the iterator of `collect` does, and `UsageError` while paused.
        """
        require_counts(count=count)
        if self._taking:
            raise UsageError("another take is waiting; call it from one place at a time")
        if not self._gate.is_open:
            raise UsageError("the feeder is paused, so no group can finish; resume it first")
        if self._opened is None:
            raise UsageError("the feeder is not open; enter it first")
        if not (self._batch or self._mixer.error):
            self._rewind_record()
        self._batch, self._taking = count, True
        try:
            while (chosen := self._choose(count)) is None:
                unfinished = {pending.source for pending in self._awaited() if not pending.group}
                await self._mixer.wait(unfinished if self._gate.is_open else ())
        finally:
            self._taking = False
        for pending in chosen:
            self._mixer.count_and_record(pending)
            pending.source.meter.average("groups/staleness", self._age(pending))
        self._pending = [pending for pending in self._pending if pending not in chosen]
        self._refill()
        return list(chosen.values())

    def metrics(self) -> dict[str, float]:
        """Return a flat dict for a logger, on the groups taken or dropped since the last call."""
        counts = self._mixer.metrics(["groups/put_back"])
        return counts | {"groups/queued": float(len(self._mixer.requeued))}

    async def pause(self) -> None:
        """Wait until the policy is idle. Episodes keep their sessions, and wait for their turn.

        Raises `RolloutError` if a call that has timed out is still running after a minute.
        """
        await self._gate.close()

    def resume(self, *, version: int | None = None) -> None:
        """Go on under `version`, by default the next one. An earlier one is a `UsageError`."""
        if version is not None and version < self.version:
            raise UsageError(f"version is {version}, but {self.version} was reached; count upwards")
        self._gate.version = self.version + 1 if version is None else version
        for pending in [each for each in self._live() if self._age(each) > self._max_staleness]:
            self._mixer.requeue(pending, put_back=True)
            pending.source.meter.counts["groups/put_back"] += 1
            self._pending.remove(pending)
            self.put_back += 1
        self._gate.open()
        self._refill()
        self._mixer.changed.set()

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Pause for a weight update. It resumes under the next version, unless the block raises."""
        updated = False
        try:
            await self.pause()
            yield
            updated = True
        finally:
            self.resume(version=self.version + updated)

    def state_dict(self) -> dict[str, Any]:
        """Return the feeder's place as plain JSON. Groups that were taken count as trained on."""
        recorded = self._mixer.record.groups if self._batch else self._recorded
        owed = [*self._live(), *self._mixer.requeued]
        return checkpoint.save(self._mixer, owed, self.version, self.put_back, recorded)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, in a feeder that has the same tasks from their start.

        The tasks that were in play, or finished and not taken, come first. Raises `UsageError`
        after the first `take`, or for anything but such a state.
        """
        if self._batch or any(each.tasks.drawn for each in self._mixer.sources):
            raise UsageError("the feeder has begun; load its state once, before the first take")
        saved = checkpoint.load(self._mixer, state)
        self._gate.version, self.put_back = saved.version, saved.put_back
        self._recorded = saved.recorded

    async def _player(self, source: Source, stack: AsyncExitStack) -> Player:
        pool, rules = source.pool, source.rules
        opening = opened(self._policy, EnvInfo(pool.adapter, pool.schema, pool))
        policy = await stack.enter_async_context(opening)
        gated = self._gate.before(
            as_async(policy, rules.policy_timeout),  # within the gate, so a pause is not counted
            pool.context,
            is_ours=isinstance(policy, ModelPolicy | Batched),
        )
        return Player(gated, rules.replace(policy_timeout=None), is_stateful=True)

    def _rewind_record(self) -> None:
        """Set aside what was recorded after the point that training goes on from."""
        record, recorded = self._mixer.record, self._recorded
        if recorded is None:
            record.set_aside(lambda row: (row.policy_version or 0) >= self.version)
        else:
            record.set_aside(lambda row: row.task_index >= recorded)
            record.groups = recorded

    def _age(self, pending: Pending) -> int:
        assert pending.version is not None
        return self.version - pending.version

    def _live(self) -> list[Pending]:
        """Return the pending groups, less those dropped, or cut because their env stopped."""
        return [each for each in self._pending if each.group or each in each.source.in_play]

    def _awaited(self) -> list[Pending]:
        """Return the groups that a take may wait for: all but the unfinished of a lagging env."""
        return [pending for pending in self._live() if pending.group or not pending.source.lagging]

    def _choose(self, count: int) -> dict[Pending, Group] | None:
        """Return the groups for a take, or `None` if it must wait for more."""
        self._refill()
        if self._mixer.error is not None:
            raise self._mixer.error
        finished = [pending for pending in self._pending if pending.group]
        picks = list(dict.fromkeys([*self._due(count), *finished]))[:count]
        chosen = {pending: pending.group for pending in picks if pending.group}
        last = self._gate.is_open and len(chosen) == len(self._pending)
        if last and not chosen and (error := self._mixer.last_error):
            raise error
        return chosen if len(chosen) == count or last else None

    def _due(self, count: int) -> list[Pending]:
        """Return the groups that this take must include, since they cannot wait for later ones."""
        owed = [pending for pending in self._awaited() if pending.put_back or not self._oversample]
        due: dict[Pending, None] = {}
        for age in sorted({self._age(pending) for pending in owed}, reverse=True):
            old = [pending for pending in owed if self._age(pending) >= age]
            excess = len(old) - count * (self._max_staleness - age)
            for pending in sorted(old, key=lambda pending: pending.group is None):
                if len(due) < excess:
                    due[pending] = None
        return list(due)

    def _refill(self) -> None:
        """Start no more than the trainer can use before it is too old, plus the oversample."""
        self._pending = self._live()
        usable = self._batch * (self._max_staleness + self._taking)
        awaited = self._awaited()
        room = usable + (self._oversample if self._taking else 0) - len(awaited)
        # A second try is never part of the oversample, or it could be cut again.
        second_tries = usable - sum(pending.put_back for pending in awaited)
        while self._gate.is_open and room > 0:
            if (pending := self._mixer.draw(retries=second_tries > 0)) is None:
                return
            if not pending.source.lagging:
                room, second_tries = room - 1, second_tries - pending.put_back
            pending.version = self.version
            self._pending.append(pending)
            for _ in pending.jobs:
                self._mixer.start(pending, self._replace_if_dropped)

    def _replace_if_dropped(self, pending: Pending) -> None:
        if pending.group is None:
            self._refill()
