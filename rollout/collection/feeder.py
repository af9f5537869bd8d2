"""Groups for a trainer that learns while the next ones are being played."""

import inspect
import math
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from numbers import Real
from typing import Any, Self

import anyio

from rollout_transports.errors import UsageError

from ..agents.players import Players
from ..agents.policy import ModelPolicy
from ..agents.training_rows import trained_views
from ..agents.turn import mark_stale
from ..episodes.backend import Cluster
from ..episodes.batching import Batched
from ..episodes.doubts import Doubt
from ..episodes.episode import Decision, Episode, Policy, Turn
from ..episodes.group import Group
from ..episodes.pausing import Gate
from ..episodes.policy import EnvInfo, as_async, on_thread, opened, require_policy
from ..episodes.rules import is_left_out
from ..episodes.runner import Player
from ..options import FeederOptions, GroupOptions, PlayOptions, TaskOptions, accepts, require_counts
from ..pool.pool import Pool
from ..tasks.task_set import TaskSource
from . import checkpoint
from .durations import WaitingShare
from .mix import Mix
from .mixer import Mixer
from .source import Pending, Source
from .window import Window

_COUNTS = ("groups/put_back", "groups/late", "tokens/count", "tokens/masked")


class Feeder:
    """Plays groups ahead of a trainer. Open it with `async with`.

    A group is as old as the version of the weights that it started under. An ordinary one that is
    about to be too old is waited for. By default a long one plays on across updates and is taken
    later, so slow tasks count as much as quick ones. While there are long ones, the feeder plays
    as far ahead as it takes to keep the trainer busy, so the others may be older too.

    Args:
        pool, policy, tasks: As for `collect`.
        ray: A `RayCluster`. Its actors hold the sessions, and the policy stays with its weights.
        **options: Those of `collect`, and four more. `max_staleness` is the most versions old that
            a group may be when it is taken. `stale_turns` says what becomes of a long group that
            would be older: `"keep"` its old turns, `"mask"` them, or `"wait"` for it, which is the
            default if `max_staleness` or `oversample` is given. With `oversample`, that many more
            groups are played, and stragglers are put back in the queue, to be waited for the next
            time. `version` is the number of the first weights.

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
        self._options = FeederOptions.take(options)
        self._mixer = Mixer(pool, tasks, ray, options, needs_steps=True)
        self.put_back = 0
        """How many groups were cut, or grew too old, and went back in the queue."""
        self._policy, self._gate = policy, Gate(self._options.version)
        self._mixer.cancel = self._gate.cancel
        self._window = Window(self._mixer, self._gate, self._options)
        self._waiting = WaitingShare()
        self._opened: AsyncExitStack | None = None
        self._recorded: int | None = None  # by the checkpoint that was loaded
        self._has_warned = False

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
            await stack.enter_async_context(
                self._mixer.opened(self._policy, players, self._window.on_session_free)
            )
            self._opened, self._mixer.error = stack.pop_all(), None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._mixer.fail(UsageError("the feeder is closed; make a new one"))
        if self._opened is not None:
            await self._opened.aclose()

    async def take(self, count: int, *, timeout: float | None = None) -> list[Group]:
        """Return the next `count` finished groups, or all that are left. Others go on playing.

        A take that times out or is cancelled takes nothing, so a later one gets its groups.

        Raises:
            TimeoutError: The groups were not ready within `timeout` seconds.
            UsageError: The feeder is paused. It also raises what the iterator of `collect` does.
        """
        require_counts(count=count)
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise UsageError(f"timeout is {timeout!r}; use seconds, 0 or more, or None")
        window = self._window
        if window.is_taking:
            raise UsageError("another take is waiting; call it from one place at a time")
        if not self._gate.is_open:
            raise UsageError("the feeder is paused, so no group can finish; resume it first")
        if self._opened is None:
            raise UsageError("the feeder is not open; enter it first")
        if not (window.batch or self._mixer.error):
            self._rewind_record()
        window.batch, window.is_taking, chosen = count, True, None
        try:
            with self._waiting, anyio.move_on_after(timeout):
                chosen = await self._wait_for_groups()
        finally:
            window.is_taking = False
        if chosen is None:
            playing = sum(not each.group for each in window.live())
            raise TimeoutError(
                f"{count:,} group(s) were not ready within {timeout:g} s, and {playing:,} are "
                "still in play; nothing is lost, so take again to go on waiting"
            )
        for pending in chosen:
            self._hand_over(pending)
        window.remove(chosen)
        return list(chosen.values())

    def metrics(self) -> dict[str, float]:
        """Return a flat dict for a logger, on the groups taken or dropped since the last call."""
        return self._mixer.metrics(_COUNTS) | {
            "groups/queued": float(len(self._mixer.requeued)),
            "trainer/waiting": self._waiting.read(),
        }

    async def pause(self, *, abort: Callable[[], object] | None = None) -> None:
        """Wait until the policy is idle. Episodes keep their sessions, and wait for their turn.

        Args:
            abort: A function, plain or async, that makes the model's server abort the replies
                that it is writing. Their turns go on after the pause. It is called again, ever
                less often, for as long as a call is in the model.

        Raises:
            RolloutError: A call that has timed out is still running after a minute.
        """
        if not (abort is None or callable(abort)):
            raise UsageError(f"abort is a function with no arguments, not {type(abort).__name__}")
        self._window.durations.pause()
        with self._waiting:
            await self._gate.close(abort and partial(_call, abort))

    def resume(self, *, version: int | None = None) -> None:
        """Go on under `version`, by default the next one. An earlier one is a `UsageError`."""
        if version is not None and version < self.version:
            raise UsageError(f"version is {version}, but {self.version} was reached; count upwards")
        self._gate.version = self.version + 1 if version is None else version
        self._window.durations.resume()
        self.put_back += self._window.put_back_too_old()
        self._gate.open()
        self._window.refill()
        self._mixer.changed.set()

    @asynccontextmanager
    async def updating(self, *, abort: Callable[[], object] | None = None) -> AsyncIterator[None]:
        """`pause` for a weight update. Unless the block raises, resume under the next version."""
        updated = False
        try:
            await self.pause(abort=abort)
            yield
            updated = True
        finally:
            self.resume(version=self.version + updated)

    def state_dict(self) -> dict[str, Any]:
        """Return the feeder's place as plain JSON. Groups that were taken count as trained on."""
        recorded = self._mixer.record.groups if self._window.batch else self._recorded
        return checkpoint.save(self._mixer, self._window, self.version, self.put_back, recorded)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, in a feeder that has the same tasks from their start.

        The tasks that were in play, or finished and not taken, come first. Raises `UsageError`
        after the first `take`, or for anything but such a state.
        """
        if self._window.batch or any(each.tasks.drawn for each in self._mixer.sources):
            raise UsageError("the feeder has begun; load its state once, before the first take")
        saved = checkpoint.load(self._mixer, self._window, state)
        self._gate.version, self.put_back = saved.version, saved.put_back
        self._recorded = saved.recorded

    async def _player(self, source: Source, stack: AsyncExitStack) -> Player:
        pool, rules = source.pool, source.rules
        opening = opened(self._policy, EnvInfo(pool.adapter, pool.schema, pool))
        policy = await stack.enter_async_context(opening)

        def gate(policy: Policy) -> Policy:
            return self._gate.before(
                as_async(policy, rules.policy_timeout),  # within the gate, so no pause is counted
                pool.context,
                is_ours=isinstance(policy, ModelPolicy | Batched),
            )

        gated = policy.map(gate) if isinstance(policy, Players) else gate(policy)
        return Player(gated, rules.replace(policy_timeout=None), is_stateful=True)

    def _rewind_record(self) -> None:
        """Set aside what was recorded after the point that training goes on from."""
        record, recorded = self._mixer.record, self._recorded
        if recorded is None:
            record.set_aside(lambda row: (row.policy_version or 0) >= self.version)
        else:
            record.set_aside(lambda row: row.task_index >= recorded)
            record.groups = recorded

    async def _wait_for_groups(self) -> dict[Pending, Group]:
        window = self._window
        while (chosen := window.choose()) is None:
            self._warn_if_pool_is_held()
            seconds = window.seconds_until_long() if self._gate.is_open else math.inf
            with anyio.move_on_after(seconds):
                await self._mixer.wait(window.awaited_sources())
        return chosen

    def _warn_if_pool_is_held(self) -> None:
        source = self._mixer.blocked_by
        if source and not self._has_warned and self._window.is_held_by_long_groups(source):
            self._has_warned = True
            warnings.warn(
                f"long episodes hold all {source.pool.size:,} sessions, so the trainer waits for "
                "them; raise the pool's size, or set max_steps if they might never end",
                stacklevel=4,
            )

    def _hand_over(self, pending: Pending) -> None:
        """Mask the stale turns of a group that is taken, and count and store it."""
        meter, oldest = pending.source.meter, self.version - self._options.max_staleness
        masks = self._options.masks
        for episode in pending.episodes:
            if masks:
                mark_stale(episode, oldest)
            trained = [] if is_left_out(episode) else trained_views(episode)
            for turn in (each for view in trained for each in _turns_or_decisions(view)):
                if turn.policy_version is None:
                    continue
                tokens = 0 if turn.completion_ids is None else len(turn.completion_ids)
                meter.counts["tokens/count"] += tokens
                if masks and turn.policy_version < oldest:
                    meter.counts["tokens/masked"] += tokens
                else:
                    meter.average("turns/staleness", self.version - turn.policy_version)
        self._mixer.count_and_record(pending)
        meter.average("groups/staleness", self._window.age(pending))
        meter.counts["groups/late"] += self._window.age(pending) > self._options.max_staleness


async def _call(function: Callable[[], object]) -> None:
    if inspect.isawaitable(result := await on_thread(function)):
        await result


def _turns_or_decisions(episode: Episode) -> Iterable[Turn | Decision]:
    """Return those that are trained on in this episode, and not in another leaf of its tree."""
    if episode.turns:
        return [each for each in episode.turns if each.step >= episode.trained_from]
    steps = episode.steps[episode.trained_from :]
    return filter(None, [*(step.decision for step in steps), episode.last_decision])
