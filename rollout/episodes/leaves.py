"""Shares out the episodes of a group among the branches of its tree.

The members are numbered as they arrive. Each branch holds a run of those numbers: the first is its
own, and a fork gives some of the rest to new branches. Those that it still holds when it ends start
from the root. So a member only ever waits for earlier ones, and a tree may be wider than its pool.

A `same_start` group is a tree with no forks, whose roots share a reset.
"""

import asyncio
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.messages import StepResult

from ..pool.channel import Channel
from ..pool.origins import Origin
from ..pool.pool import Pool
from ..pool.session import Session
from ..pool.shared_starts import StartGroup
from .episode import Episode, continue_from
from .rules import Rules

_GROUPS_WITHOUT_FORKS = 3  # after which that is worth a warning


@dataclass
class _Branch:
    """Where a member starts, and the `numbers` of the members that are to come from it."""

    numbers: range
    weight: float
    """How many of the group's episodes it stands for in a mean."""
    depth: int = 0
    """How many forks have been asked for on its path."""
    so_far: Episode | None = None
    origin: Origin | None = None


class Trees:
    """The groups that one runner is playing, and what it has learned of their forks."""

    def __init__(self, pool: Pool, rules: Rules) -> None:
        self.pool, self.rules = pool, rules
        at = rules.tree.at if rules.tree else ()
        self.depth: int | None = None if callable(at) else 1 if isinstance(at, str) else len(at)
        """The most forks on one path. For a function, it is the most that it has asked for."""
        self.has_forked = self._has_warned = False
        self.open: set[_Tree] = set()
        self._groups_ended = 0

    @cached_property
    def places(self) -> asyncio.Semaphore | None:
        """A place for each leaf in play, or roots could fill a host and leave no room to clone."""
        most, seeded = self.pool.lender.ceiling, self.pool.context.settings.seeded
        needed = self.rules.tree and most < math.inf and not seeded
        return asyncio.Semaphore(int(most)) if needed else None

    @contextmanager
    def leaf(self, group: StartGroup) -> Iterator["Leaf"]:
        """Join a group for one episode."""
        starts = self.pool.starts
        if not isinstance(tree := starts.groups.get(group), _Tree):
            tree = starts.groups[group] = _Tree(self, group)
        leaf, is_whole = Leaf(self, tree), False
        try:
            yield leaf
            is_whole = True
        finally:
            leaf.end()
            # After a cancellation, the members that have not come yet never will.
            is_given_up = not is_whole and self.rules.tree is not None
            if not tree.present and (tree.arrived == group.count or is_given_up):
                tree.close()
                self._groups_ended += is_whole
        if self.rules.tree and not self.has_forked and self._groups_ended >= _GROUPS_WITHOUT_FORKS:
            self._warn_once(
                f"no episode has forked in {self._groups_ended} groups, so the tree does nothing; "
                "have it fork before the episodes end"
            )

    def close(self) -> None:
        for tree in list(self.open):
            tree.close()

    def leaves_for_a_root(self, most: int, count: int) -> int:
        """Return how many leaves a root gets, of the `most` that remain in a group of `count`."""
        tree = self.rules.tree
        if tree is None or self.depth is None:
            return most if tree else 1
        wanted = int(tree.width ** min(self.depth, count.bit_length()))
        if callable(tree.at) and wanted > count:  # a second root gives the first steps their credit
            wanted = max(count // 2, tree.width)
        return min(wanted, most)

    def note_refusal(self, error: RolloutError) -> None:
        """Go on without a fork that failed, unless it seems that the env can never be forked."""
        if isinstance(error, UsageError) and not self.has_forked:
            raise error
        self._warn_once(f"an episode was not forked, so those leaves start from the root: {error}")

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=1)


class _Tree:
    """One group in play."""

    def __init__(self, trees: Trees, group: StartGroup) -> None:
        self._trees, self._group, self._starts = trees, group, trees.pool.starts
        self.arrived = self.present = 0
        self.is_closed = False
        self.without_place: set[asyncio.Future[_Branch]] = set()
        loop = asyncio.get_running_loop()
        self.branches: list[asyncio.Future[_Branch]]
        self.branches = [loop.create_future() for _ in range(group.count)]
        self.start = Origin(trees.pool.lender, group.count) if trees.rules.same_start else None
        self.origins = [self.start] if self.start else []
        trees.open.add(self)
        self.add_roots(range(group.count), is_planned=True)

    @property
    def waiting(self) -> int:
        return sum(not each.done() or each in self.without_place for each in self.branches)

    def add_roots(self, numbers: range, *, is_planned: bool = False) -> None:
        """Start these members from the root.

        Those that fill in for an episode that ended before its fork have no weight. They are
        played only after such an end, so counting them would lean a mean away from those ends.
        """
        todo = [numbers]
        while todo:
            if not (numbers := todo.pop()):
                continue
            size = self._trees.leaves_for_a_root(len(numbers), self._group.count)
            own, waiter = numbers[:size], self.branches[numbers[0]]
            todo += [numbers[size:], own[1:]] if waiter.done() else [numbers[size:]]
            if not waiter.done():  # or else its member was cancelled
                waiter.set_result(_Branch(own, float(size * is_planned)))

    def add(self, branch: _Branch) -> None:
        if (waiter := self.branches[branch.numbers[0]]).done():
            self.give_up(branch)
        else:
            waiter.set_result(branch)

    def give_up(self, branch: _Branch) -> None:
        """Release what a branch still holds."""
        if branch.origin:
            branch.origin.leave()
        self.add_roots(branch.numbers[1:])

    def close(self) -> None:
        self.is_closed = True
        self._trees.open.discard(self)
        if self._starts.groups.get(self._group) is self:
            del self._starts.groups[self._group]
        for origin in self.origins:
            origin.close()


class Leaf:
    """One member of a group. Once it has a `session`, it is the env that its episode plays."""

    session: Session

    def __init__(self, trees: Trees, tree: _Tree) -> None:
        self._trees, self._tree = trees, tree
        self._assigned = tree.branches[tree.arrived]
        tree.arrived, tree.present = tree.arrived + 1, tree.present + 1
        self._start = tree.start
        self._is_shared = self._took_start = self._has_place = False

    @property
    def _branch(self) -> _Branch:
        return self._assigned.result()

    @property
    def weight(self) -> float:
        return self._branch.weight

    @property
    def is_branch(self) -> bool:
        return self._branch.so_far is not None

    @property
    def needs_slot(self) -> bool:
        """Whether it resets a session of its own, and does not get one from an origin."""
        return not (self.is_branch or self._start)

    @property
    def may_restart(self) -> bool:
        """Whether it can start again from a reset. Only a seed could give it the same start."""
        seeded = self._trees.pool.context.settings.seeded
        return not self._is_shared and (seeded or not self._took_start)

    async def wait_for_branch(self, episode: Episode) -> None:
        """Wait until the leaf's start is known, and give the episode the steps that it shares."""
        if (places := self._trees.places) and not self._has_place:
            self._tree.without_place.add(self._assigned)
            self._has_place = await places.acquire()
            self._tree.without_place.remove(self._assigned)
        if so_far := (await self._assigned).so_far:
            self._leave_start()
            self._is_shared = True
            continue_from(so_far, episode)
            episode.branched_from = so_far.sample, len(so_far.steps)

    async def begin_branch(self, channel: Channel) -> None:
        """Put the channel at the fork that this branch starts from."""
        branch = self._branch
        assert branch.origin is not None
        await branch.origin.start(channel)
        origin, branch.origin = branch.origin, None
        origin.leave()

    async def reset(self, /, **arguments: Any) -> StepResult:
        if self._start is None:
            return await self.session.reset(**arguments)
        first = await self._start.reset(self.session.channel, arguments)
        self._took_start = True
        self._leave_start()
        return first

    async def step(self, action: Any) -> StepResult:
        return await self.session.step(action)

    async def branch_out(self, so_far: Episode, *, saw_turn: bool = False) -> None:
        """Do as `Forkable` says. Raises what a step would, if this leaf's session is lost."""
        trees, branch, channel = self._trees, self._branch, self.session.channel
        branch.depth += 1
        if len(parts := self._divide(len(so_far.steps))) < 2:
            return
        origin = Origin(trees.pool.lender, len(parts) - 1)
        try:
            await origin.keep(channel)
        except RolloutError as error:
            if channel.lease.slot is None:
                raise
            trees.note_refusal(error)
            return
        self._tree.origins.append(origin)
        if self._tree.is_closed:
            origin.close()
        trees.has_forked = self._is_shared = True
        # If this leaf's turn chose the fork, the others' turns would thin out unlikely ones.
        each = 0.0 if saw_turn else branch.weight / len(branch.numbers)
        branch.weight -= each * (len(branch.numbers) - len(parts[0]))
        branch.numbers = parts[0]
        for part in parts[1:]:
            self._tree.add(_Branch(part, each * len(part), branch.depth, so_far, origin))

    def end(self) -> None:
        self._tree.present -= 1
        self._tree.without_place.discard(self._assigned)
        if self._has_place and self._trees.places:
            self._trees.places.release()
        self._leave_start()
        if self._assigned.cancel() or self._assigned.cancelled():
            return
        trees, tree = self._trees, self._trees.rules.tree
        if tree and callable(tree.at):
            trees.depth = max(trees.depth or 1, self._branch.depth)
        self._tree.give_up(self._branch)

    def _divide(self, step: int) -> list[range]:
        """Divide the leaf's numbers evenly, but keep enough for itself to make its later forks."""
        numbers, tree = self._branch.numbers, self._trees.rules.tree
        assert tree is not None
        if (ways := min(tree.width, len(numbers))) < 2:
            return [numbers]
        later = sum(each > step for each in tree.at) if isinstance(tree.at, tuple) else 0
        needed = min(1 + later * (tree.width - 1), len(numbers) - ways + 1)
        own = max(-(-len(numbers) // ways), needed)
        cuts = [own + (len(numbers) - own) * each // (ways - 1) for each in range(ways)]
        return [numbers[:own], *(numbers[a:b] for a, b in pairwise(cuts))]

    def _leave_start(self) -> None:
        start, self._start = self._start, None
        if start:
            start.leave()
