"""Has a cell's episodes go on from their stored steps, after a stop or a failure."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import anyio

from rollout_transports.errors import UsageError
from rollout_transports.redaction import REDACTED

from ..episodes.episode import Episode, Job, add_up_cost
from ..episodes.rules import ANSWER, StoredError, has_failed, is_penalised, is_scorable
from ..episodes.runner import Runner
from ..episodes.spending import current_charges
from ..pool.env_settings import EnvSettings
from ..store.format import RULES, Row
from ..store.reader import EpisodeSet, read_retried
from ..store.retry import going_on_is_biased
from ..store.rows import to_episode
from ..store.unfinished import Place, Unfinished
from .episode_keeper import EpisodeKeeper, FormCheck, Lengths, totals_with, typed
from .planning import CellSpec
from .policy_state import PolicyState
from .result import CellResult


class Failure(NamedTuple):
    """A failed episode that was set aside, and where its line begins in `retried.jsonl`."""

    offset: int
    has_steps: bool
    is_biased: bool

    @classmethod
    def of(cls, row: Row, offset: int) -> Self:
        # A penalty is a real score, so only a new episode may replace it.
        has_steps = bool(row.steps or row.turns or row.last_decision) and not is_penalised(row)
        return cls(offset, has_steps, going_on_is_biased(row))


@dataclass(eq=False)
class HalfPlayed:
    """One cell's stored steps. It is the `Runner` that plays the cell's jobs through `runner`."""

    spec: CellSpec
    env: EnvSettings
    result: CellResult
    directory: Path
    is_in_this_process: bool
    """Whether the policy is called in this process, where what it remembers can be seen."""
    runner: Runner = field(init=False)

    def __post_init__(self) -> None:
        self.lengths = Lengths(self.spec.rules.max_steps)
        self._files = Unfinished(self.directory, self.spec.id)
        self._stopped: set[Place] = set()
        self._failed: dict[Place, int] = {}
        self._second_tries = EpisodeSet()
        self._keepers: dict[Place, EpisodeKeeper] = {}
        self._replaying: dict[Place, asyncio.Event] = {}
        self._going_on: dict[Place, anyio.CancelScope] = {}
        self._failed_again: set[bool] = set()
        """For each action that failed and has been sent again, whether it failed again."""
        state = PolicyState(self.spec.policy.policy)
        self._state = None if state.is_only_models else state
        # The samples of a shared start are played again together, as their reset is gone.
        self._may_replay = self.env.replay and not self.spec.rules.same_start
        self._keeps = self._may_replay and (self.is_in_this_process or not self._state)
        self._may_go_on = self._may_replay

    def find_stopped(self, stored: EpisodeSet, *, is_same_cell: bool) -> None:
        """Find the episodes that were in play, and delete the files that are of no more use."""
        self._may_go_on &= is_same_cell
        for place in self._files.places():
            if stored.has(self.spec.id, *place):
                self._files.delete(place)
                continue
            self._stopped.add(place)
            if not self._may_go_on:
                self._files.delete(place)

    def find_failed(self, failed: dict[Place, Failure], second_tries: EpisodeSet) -> None:
        """Note the missing episodes that were set aside, and those that a new start would bias."""
        self._failed = {place: it.offset for place, it in failed.items() if it.has_steps}
        self._second_tries = second_tries
        if not self.result.resumed and any(each.is_biased for each in failed.values()):
            self._may_go_on = False  # a cell that is played afresh as a whole has no second tries

    async def play(self, job: Job) -> Episode:
        place = job.task_index, job.sample
        had_steps = place in self._stopped or place in self._failed
        prefix = self._prefix_for(job) if had_steps and self._may_go_on else None
        episode = prefix and await self._go_on(replace(job, prefix=prefix))
        episode = episode or await self._play(job)
        self.lengths.note(len(episode.steps), episode.outcome)
        if episode.replay == "same" and prefix:
            _add_earlier_use(prefix, episode)
            # An env that fails for some and not for others fails by chance, and was not just down.
            episode.redrawn |= self._sends_failure(place, prefix) and len(self._failed_again) > 1
        else:
            episode.redrawn |= self._second_tries.has(self.spec.id, *place)
        if had_steps:
            self.result.continued += episode.replay == "same"
            self.result.restarted += episode.replay != "same"
        return episode

    async def _play(self, job: Job) -> Episode:
        place = job.task_index, job.sample
        if not self._keeps or (self._state and self._state.has_memory):
            return await self.runner.play(job)
        is_second_try = self._second_tries.has(self.spec.id, *place)
        write = self._files.writer(place, job)
        keeper = EpisodeKeeper(job, self.env, self.lengths, self._state, write, is_second_try)
        keeper.is_kept, self._keepers[place] = place in self._stopped, keeper
        keeper.past_prefix = partial(self._note_replay, job)
        return await keeper.play(self.runner)

    async def _go_on(self, job: Job) -> Episode | None:
        """Play on from the job's prefix, or return `None` if another episode's replay differs."""
        place, episode = (job.task_index, job.sample), None
        self._replaying[place] = asyncio.Event()
        try:
            with self._going_on.setdefault(place, anyio.CancelScope()) as scope:
                episode = await self._play(job)
                self._note_replay(job, episode)
                if episode.replay == "same":  # its session is free, so the others can finish
                    for other in list(self._replaying.values()):
                        await other.wait()
        finally:
            self._going_on.pop(place, None)
            if replayed := self._replaying.pop(place, None):
                replayed.set()
        if not scope.cancel_called:
            return episode
        if charges := current_charges.get():  # the run has paid for it, but it is in no row
            if episode and episode.costs.model and not charges.dollars:  # a worker sent them
                charges.charge(episode.costs.model)
            charges.admission.spent_in_play -= charges.dollars
            charges.dollars = 0.0
        return None

    def _note_replay(self, job: Job, episode: Episode) -> None:
        """Note what became of the job's replay, as soon as that is known."""
        place = job.task_index, job.sample
        if not (job.prefix and (replayed := self._replaying.pop(place, None))):
            return
        replayed.set()
        if episode.replay != "same":
            self._going_on.pop(place, None)
        elif self._sends_failure(place, job.prefix):
            is_stuck = len(episode.steps) == len(job.prefix.steps)
            self._failed_again.add(is_stuck and not is_scorable(episode))
        if episode.replay == "differed" and self._may_go_on:
            # To keep the replays that agree and draw the others again would favour likely events.
            self._may_go_on = False
            for each in self._stopped.difference(self._keepers).union(self._going_on):
                self._keepers.pop(each, None)
                self._files.delete(each)
            for scope in self._going_on.values():
                scope.cancel()

    def _sends_failure(self, place: Place, prefix: Episode) -> bool:
        """Return whether the prefix ends with an action that failed, perhaps by the env's luck."""
        is_retry = place in self._failed and place not in self._stopped and not prefix.outcome
        is_seeded = self.env.replays_exactly(prefix.task)
        return is_retry and prefix.last_decision is not None and not is_seeded

    def mark(self, job: Job, episode: Episode, row: Row) -> None:
        """Add to an episode's row what a later command needs to know."""
        if episode.replay == "same" and self._second_tries.has(
            row.cell, job.task_index, job.sample
        ):
            row.rules = RULES  # or a reader would take this retry for a second try
        # An episode that only lacks its score needs no policy, wherever that played.
        may_go_on = self._keeps or (self._may_replay and is_scorable(row))
        if self._state and may_go_on and has_failed(row):
            row.resumable = FormCheck(job, self.env).up_to(
                episode, len(episode.steps), episode.last_decision, self._state, is_scorable(row)
            )

    def forget(self, job: Job) -> None:
        """Delete what was kept of an episode whose row has been stored."""
        keeper = self._keepers.pop(place := (job.task_index, job.sample), None)
        if place in self._stopped or (keeper and keeper.is_kept):
            self._files.delete(place)

    def close(self) -> None:
        """Store the episodes that are still in play, however short they are."""
        for keeper in self._keepers.values():
            keeper.save_now()
        self._keepers.clear()
        self._files.close()

    def _prefix_for(self, job: Job) -> Episode | None:
        place = job.task_index, job.sample
        if place in self._stopped:
            row = self._files.read(place, job)
        elif row := next((it for it, _ in read_retried(self.directory, self._failed[place])), None):
            row.redrawn = going_on_is_biased(row)
            if REDACTED in str([it.get("action") for it in [*row.steps, row.last_decision or {}]]):
                return None  # the action may have held a secret
        if row is None or row.first is None or ANSWER in row.score_errors:
            return None
        if self._state and not row.resumable:
            return None
        prefix = _as_prefix(row)
        if prefix and row.resumable == "typed":
            for step in prefix.steps:
                step.action = typed(self.env.adapter, step.action)
            if last := prefix.last_decision:
                last.action = typed(self.env.adapter, last.action)
        if prefix:
            prefix.task = dict(job.task)
        return prefix


def _as_prefix(row: Row) -> Episode | None:
    """Return the row's episode as it was just before it failed, if that is known."""
    try:
        prefix = to_episode(row)
    except UsageError:  # its turns are damaged
        return None
    if is_scorable(row):
        prefix.error = StoredError(row.own_error) if row.own_error else None
        return prefix
    prefix.outcome = prefix.error = None
    was_ended_by_policy = prefix.last_decision and prefix.last_decision.action is None
    return None if was_ended_by_policy else prefix


def _add_earlier_use(earlier: Episode, episode: Episode) -> None:
    """Give the episode the tokens and cost of its first part, which the run has counted already."""
    if not earlier.requests:
        return
    if charges := current_charges.get():
        if episode.costs.model and not charges.dollars:  # a worker sent its requests
            charges.charge(episode.costs.model)
        charges.dollars += earlier.costs.model or 0
        charges.admission.spent_in_play += earlier.costs.model or 0
    episode.usage, episode.requests, episode.costs.model = totals_with(earlier, episode)
    add_up_cost(episode)
