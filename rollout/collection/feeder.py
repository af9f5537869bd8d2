"""Groups for a trainer that learns while the next ones are being played."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from os import PathLike
from typing import Any, Self

from rollout_transports.errors import UsageError

from ..agents.policy import ModelPolicy
from ..episodes.backend import Cluster
from ..episodes.batching import Batched
from ..episodes.doubts import Doubt
from ..episodes.episode import Episode, Policy
from ..episodes.group import Group
from ..episodes.pausing import Gate
from ..episodes.policy import EnvInfo, as_async, opened, require_policy
from ..episodes.rules import MAX_FAILURE_RATE, RESTARTS
from ..episodes.runner import Player
from ..episodes.scoring import SCORE_TIMEOUT, Score
from ..pool.arguments import require_counts
from ..pool.pool import Pool
from . import checkpoint
from .mix import Mix
from .source import GroupOptions, Order, Source
from .sources import Sources


class Feeder:
    """Plays ahead of the trainer, but never hands it a group over `max_staleness` versions old.

    A group is as old as the version that it started under. One that is about to be too old is
    waited for, so slow tasks count as much as quick ones. With `oversample`, that many more groups
    are played, and stragglers are instead cut and put back in the queue, to be waited for the next
    time. `version` is the first version. The other arguments are those of `collect`, and a bad one
    raises `UsageError`. With `ray`, the sessions are in the actors and the policy stays here, where
    its weights are. Open it with `async with`.
    """

    def __init__(
        self,
        pool: Pool | Mix,
        policy: Policy,
        tasks: Iterable[Mapping[str, Any]] | None = None,
        *,
        group_size: int = 1,
        max_staleness: int = 1,
        oversample: int = 0,
        version: int = 0,
        max_steps: int | None = None,
        restarts: int = RESTARTS,
        penalty: float | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
        drop_uniform: bool = False,
        policy_timeout: float | None = None,
        score: Score | None = None,
        metrics: Mapping[str, Score] | None = None,
        missing_reward: float | None = None,
        score_timeout: float = SCORE_TIMEOUT,
        forfeit_reward: float | None = None,
        meta: Iterable[str] = (),
        same_start: bool = False,
        ray: Cluster | None = None,
        out: str | PathLike[str] | None = None,
        keep: float = 1.0,
        on_episode: Callable[[Episode], object] | None = None,
    ) -> None:
        require_policy(policy)
        for name, count in {"max_staleness": max_staleness, "oversample": oversample}.items():
            if not isinstance(count, int) or count < 0:
                raise UsageError(f"{name} is {count!r}; use a whole number, 0 or more")
        self._sources = Sources(pool, tasks, GroupOptions.among(locals()), needs_steps=True)
        self.put_back = 0
        """How many groups were cut, or grew too old, and went back in the queue."""
        self._policy, self._gate = policy, Gate(version)
        self._sources.cancel = self._gate.cancel
        self._max_staleness, self._oversample = max_staleness, oversample
        self._opened: AsyncExitStack | None = None
        self._orders: list[Order] = []  # in play or finished, oldest first
        self._recorded: int | None = None  # by the checkpoint that was loaded
        self._batch = 0
        self._taking = False

    @property
    def version(self) -> int:
        """The number of the weights that the policy plays with now."""
        return self._gate.version

    @property
    def doubts(self) -> list[Doubt]:
        """The reasons so far to distrust its rewards. Each was also one warning."""
        return self._sources.doubts

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            players = [await self._player(each, stack) for each in self._sources.all]
            await stack.enter_async_context(self._sources.opened(players))
            self._opened, self._sources.error = stack.pop_all(), None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._sources.fail(UsageError("the feeder is closed; make a new one"))
        if self._opened is not None:
            await self._opened.aclose()

    async def take(self, count: int) -> list[Group]:
        """The next `count` finished groups, or what is left of the tasks. Others go on playing.

        Raises what the iterator of `collect` does, and `UsageError` while paused.
        """
        require_counts(count=count)
        if self._taking:
            raise UsageError("another take is waiting; call it from one place at a time")
        if not self._gate.is_open:
            raise UsageError("the feeder is paused, so no group can finish; resume it first")
        if self._opened is None:
            raise UsageError("the feeder is not open; enter it first")
        if not (self._batch or self._sources.error):
            self._rewind_record()
        self._batch, self._taking = count, True
        try:
            while (chosen := self._choose(count)) is None:
                unfinished = {order.source for order in self._counted() if not order.group}
                await self._sources.wait(unfinished if self._gate.is_open else ())
        finally:
            self._taking = False
        for order in chosen:
            self._sources.hand_over(order)
            order.source.meter.average("groups/staleness", self._age(order))
        self._orders = [order for order in self._orders if order not in chosen]
        self._refill()
        return list(chosen.values())

    def metrics(self) -> dict[str, float]:
        """A flat dict for a logger, about the groups taken or dropped since the last call."""
        counts = self._sources.metrics(["groups/put_back"])
        return counts | {"groups/queued": float(len(self._sources.again))}

    async def pause(self) -> None:
        """Returns when the policy is idle. Episodes keep their sessions, and wait at their turn.

        Raises `RolloutError` if a call that has timed out is still running after a minute.
        """
        await self._gate.close()

    def resume(self, *, version: int | None = None) -> None:
        """Go on under `version`, by default the next one. An earlier one is a `UsageError`."""
        if version is not None and version < self.version:
            raise UsageError(f"version is {version}, but {self.version} was reached; count upwards")
        self._gate.version = self.version + 1 if version is None else version
        for order in [each for each in self._alive() if self._age(each) > self._max_staleness]:
            self._sources.cut(order, put_back=True)
            order.source.meter.counts["groups/put_back"] += 1
            self._orders.remove(order)
            self.put_back += 1
        self._gate.open()
        self._refill()
        self._sources.changed.set()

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
        """Where it stands, as plain JSON. The groups that were taken count as trained on."""
        recorded = self._sources.record.groups if self._batch else self._recorded
        owed = [*self._alive(), *self._sources.again]
        return checkpoint.save(self._sources, owed, self.version, self.put_back, recorded)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, in a feeder that has the same tasks from their start.

        The tasks that were in play, or finished and not taken, come first. Raises `UsageError`
        after the first `take`, or for anything but such a state.
        """
        if self._batch or any(each.tasks.drawn for each in self._sources.all):
            raise UsageError("the feeder has begun; load its state once, before the first take")
        saved = checkpoint.load(self._sources, state)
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
        return Player(gated, replace(rules, policy_timeout=None), stays_here=True)

    def _rewind_record(self) -> None:
        record, recorded = self._sources.record, self._recorded
        if recorded is None:
            record.set_aside(lambda row: (row.policy_version or 0) >= self.version)
        else:
            record.set_aside(lambda row: row.task_index >= recorded)
            record.groups = recorded

    def _age(self, order: Order) -> int:
        assert order.version is not None
        return self.version - order.version

    def _alive(self) -> list[Order]:
        """Its orders, less those that were dropped, or cut when their env stopped."""
        return [each for each in self._orders if each.group or each in each.source.in_play]

    def _counted(self) -> list[Order]:
        """Those that a take may wait for."""
        return [order for order in self._alive() if order.group or not order.source.behind]

    def _choose(self, count: int) -> dict[Order, Group] | None:
        self._refill()
        if self._sources.error is not None:
            raise self._sources.error
        finished = [order for order in self._orders if order.group]
        picks = list(dict.fromkeys([*self._due(count), *finished]))[:count]
        chosen = {order: order.group for order in picks if order.group}
        last = self._gate.is_open and len(chosen) == len(self._orders)
        if last and not chosen and (error := self._sources.last_error):
            raise error
        return chosen if len(chosen) == count or last else None

    def _due(self, count: int) -> list[Order]:
        """What this take must include, since the later ones could not fit it all in time."""
        owed = [order for order in self._counted() if order.put_back or not self._oversample]
        due: dict[Order, None] = {}
        for age in sorted({self._age(order) for order in owed}, reverse=True):
            old = [order for order in owed if self._age(order) >= age]
            excess = len(old) - count * (self._max_staleness - age)
            for order in sorted(old, key=lambda order: order.group is None):
                if len(due) < excess:
                    due[order] = None
        return list(due)

    def _refill(self) -> None:
        """Start no more than the trainer can use before it is too old, plus the oversample."""
        self._orders = self._alive()
        usable = self._batch * (self._max_staleness + self._taking)
        counted = self._counted()
        room = usable + (self._oversample if self._taking else 0) - len(counted)
        # A second try is never part of the oversample, or it could be cut again.
        second_tries = usable - sum(order.put_back for order in counted)
        while self._gate.is_open and room > 0:
            if (order := self._sources.draw(retries=second_tries > 0)) is None:
                return
            if not order.source.behind:
                room, second_tries = room - 1, second_tries - order.put_back
            order.version = self.version
            self._orders.append(order)
            for _ in order.jobs:
                self._sources.start(order, self._replace_if_dropped)

    def _replace_if_dropped(self, order: Order) -> None:
        if order.group is None:
            self._refill()
