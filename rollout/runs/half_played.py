"""Has a cell's episodes go on from their stored steps, after a stop or a failure."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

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
        has_steps = bool(row.steps or row.turns or row.last_decision)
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
        if had_steps and self._may_go_on:
            job = replace(job, prefix=self._prefix_for(job))
        is_second_try = self._second_tries.has(self.spec.id, *place)
        if self._keeps and not (self._state and self._state.has_memory):
            write = self._files.writer(place, job)
            keeper = EpisodeKeeper(job, self.env, self.lengths, self._state, write, is_second_try)
            keeper.is_kept, self._keepers[place] = place in self._stopped, keeper
            episode = await keeper.play(self.runner)
        else:
            episode = await self.runner.play(job)
        self.lengths.note(len(episode.steps), episode.outcome)
        if episode.replay == "same" and job.prefix:
            _add_earlier_use(job.prefix, episode)
        else:
            episode.redrawn |= is_second_try
        if episode.replay == "differed":
            # To keep the replays that agree and draw the others again would favour likely events.
            self._may_go_on = False
        if had_steps:
            self.result.continued += episode.replay == "same"
            self.result.restarted += episode.replay != "same"
        return episode

    def mark(self, job: Job, episode: Episode, row: Row) -> None:
        """Add to an episode's row what a later command needs to know."""
        if episode.replay == "same":
            row.rules = RULES  # or a reader would take any retry for a second try
        if self._state and self._keeps and (has_failed(row) or is_penalised(row)):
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
