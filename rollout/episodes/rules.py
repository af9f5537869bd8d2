"""The rules that episodes are played under, what counts as failed, and the failure budget."""

import math
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rollout_transports.errors import (
    RolloutError,
    TooManyFailures,
    UsageError,
)
from rollout_transports.host_connector import Deal, new_series
from rollout_transports.redaction import redacted_text, remember, secrets_in

from ..pool.arguments import require_counts
from ..pool.twins import Twins
from .blame import blame_for
from .episode import EndEpisode, Episode, Job, Outcome
from .files import MOST_BYTES

FINISHED = ("done", "truncated")
"""The outcomes of an episode that was played to its end."""
MAX_FAILURE_RATE = 0.8
RESTARTS = 5
DEFAULT_MAX_STEPS = 1000  # of a run, since some envs never end an episode
CUT = (
    f"it was cut at the default limit of {DEFAULT_MAX_STEPS:,} steps, so its score is not known; "
    "set the limit with --max-steps (max_steps=)"
)
"""The reason among the `score_errors` of an episode that reached that limit."""
REWARD = "reward"
"""The key of the reward among an episode's `score_errors`."""
ABSENT = " is absent"
"""After a score's name there: its field was not in a truncated episode, which is no failure."""
RAISED_AT = "_rollout_raised_at"
"""An attribute for an error that is to be pickled, which drops its traceback."""

_WINDOW = 50
_MAX_ERROR_CHARACTERS = 4000


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How episodes are played. `collect` explains those with no docstring."""

    max_steps: int | None = None
    max_steps_given: bool = True
    """Whether the user set that limit. An episode that reaches any other has no score."""
    restarts: int = RESTARTS
    penalty: float | None = None
    policy_timeout: float | None = None
    same_start: bool = False
    unfinished_reward: float | None = None
    """Added if the env did not end the episode, or giving up would never be trained away."""
    forfeit_reward: float | None = None
    meta: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    """What the scores need from the env before its lease ends: `"state"`, and paths to GET."""
    file_bytes: int = MOST_BYTES
    """The most that is fetched of a hosted episode's files. With 0 they are not asked for."""
    seeks_score: bool = False
    """Whether to look in the env's state for a final score, to show beside the sum."""
    env: str | None = None
    """The env's name in a mix."""
    seeds_given: bool = False
    """Whether the seeds are the user's. An env that ignores ours is no cause for a doubt."""
    series: str = field(default_factory=new_series, compare=False)
    """A name for its episodes, whose resets our host counts apart from any others."""

    def __post_init__(self) -> None:
        require_counts(max_steps=self.max_steps)
        if self.restarts < 0:
            raise UsageError(f"restarts is {self.restarts}; use 0 or more")
        seconds = self.policy_timeout
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise UsageError(f"policy_timeout is {seconds!r}; use seconds, more than 0")

    def deal(self, job: Job) -> Deal:
        series = f"{self.series} evaluation" if job.is_evaluation else self.series
        return Deal(job.deal_number, series)

    def job(
        self, task: Mapping[str, Any], task_index: int, sample: int, twins: Twins | None = None
    ) -> Job:
        remember(secrets_in(task))
        if not self.meta:
            return Job(task, task_index, sample, twins=twins)
        sent = {key: value for key, value in task.items() if key not in self.meta}
        meta = {key: task[key] for key in self.meta if key in task}
        return Job(sent, task_index, sample, meta, twins)

    def jobs(
        self, task: Mapping[str, Any], task_index: int, samples: Sequence[int]
    ) -> Iterator[Job]:
        twins = Twins(len(samples)) if self.same_start and len(samples) > 1 else None
        return (self.job(task, task_index, sample, twins) for sample in samples)

    def forfeits(self, error: Exception, episode: Episode) -> bool:
        """Whether this error of its last decision is a refusal that ends it with its score so far.

        A function that has put no price on a refusal pays the penalty instead, if there is one.
        """
        blame, last = blame_for(error), episode.last_decision
        priced = self.forfeit_reward is not None or (last and last.reward_if_refused is not None)
        penalised = self.penalty_for(error) is not None and not (priced or episode.turns)
        return blame is not None and blame.refused and not penalised

    def charge(self, episode: Episode) -> None:
        """Set what the way that it ended costs. `Scoring` then scores one that finished."""
        end = episode.error if isinstance(episode.error, EndEpisode) else None
        if episode.outcome not in FINISHED:
            episode.reward = self.penalty_for(episode.error) if episode.last_decision else None
        elif not ended_by_env(episode):
            if not (self.max_steps_given or end or episode.answer is not None):
                episode.score_errors[REWARD], episode.error = CUT, StoredError(CUT)
            price = end.reward if end else None
            if price is None and is_forfeit(episode):
                price = self.forfeit_reward
            parts = [each for each in (price, self.unfinished_reward) if each is not None]
            episode.bonus = sum(parts) if parts else None

    def penalty_for(self, error: Exception | None) -> float | None:
        """What a step that ended in this error costs its episode."""
        blame = blame_for(error)
        return self.penalty if blame and blame.penalised else None


class Scored(Protocol):
    """An episode, or its stored row."""

    @property
    def outcome(self) -> Outcome | None: ...

    @property
    def reward(self) -> float | None: ...

    @property
    def score_errors(self) -> Mapping[str, str]: ...

    @property
    def metrics(self) -> Mapping[str, float | None]: ...

    @property
    def last_decision(self) -> object: ...


def has_failed(episode: Scored) -> bool:
    """Whether it broke off without a score, or could not be scored. A penalty is a score."""
    unscorable = episode.outcome not in (None, *FINISHED) or REWARD in episode.score_errors
    return unscorable and episode.reward is None


def failure_of(episode: Scored) -> str:
    return "unscored" if episode.outcome in FINISHED else str(episode.outcome)


def is_forfeit(episode: Scored) -> bool:
    """Whether it ended on a turn of the policy's that made no step."""
    return episode.outcome == "truncated" and episode.last_decision is not None


def is_cut(episode: Scored) -> bool:
    """Whether it reached a limit on steps that the user did not set."""
    return episode.score_errors.get(REWARD) == CUT


def is_scorable(episode: Scored) -> bool:
    """Whether it finished, and not at a limit that the user did not set."""
    return episode.outcome in FINISHED and not is_cut(episode)


def ended_by_env(episode: Episode) -> bool:
    latest = episode.steps[-1] if episode.steps else episode.first
    return latest is not None and latest.done


def is_penalised(episode: Scored) -> bool:
    return episode.outcome not in FINISHED and episode.reward is not None


def reaches(value: float | None, least: float) -> bool:
    """Allows for rounding: ten rewards of 0.1 sum to under 1."""
    return value is not None and value >= least - 1e-9 * abs(least)


def never_began(episode: Episode) -> bool:
    return episode.first is not None and episode.first.done and not episode.steps


def is_left_out(episode: Episode) -> bool:
    """Whether training must leave it out of both the loss and the baseline."""
    return has_failed(episode) or never_began(episode)


def training_reward(episode: Episode) -> float | None:
    """One that finished unpaid counts as 0, or a group's lone win would have nothing to beat."""
    if is_left_out(episode):
        return None
    if episode.reward_in_group is not None:
        return episode.reward_in_group
    return 0.0 if episode.reward is None and episode.outcome else episode.reward


def has_cost(episode: Episode) -> bool:
    """Whether one of its steps, or its score before any bonus, was below zero."""
    score = None if episode.outcome not in FINISHED else episode.reward
    if score is not None and score < (episode.bonus or 0):
        return True
    return any(isinstance(s.reward, int | float) and s.reward < 0 for s in episode.steps)


def is_unpriced_forfeit(episode: Episode) -> bool:
    return is_forfeit(episode) and episode.bonus is None


def training_rewards(group: Sequence[Episode]) -> list[float | None]:
    """Each member's `training_reward`. Once steps are known to cost, quitting must not pay."""
    quits = list(map(is_unpriced_forfeit, group))
    costs = any(quits) and any(each.steps_cost or has_cost(each) for each in group)
    return fair_rewards(list(map(training_reward, group)), [costs and each for each in quits])


def fair_rewards(rewards: Sequence[float | None], quits: Sequence[bool]) -> list[float | None]:
    """Give the group's lowest reward to each member that quit, or is above it only by rounding."""
    lowest = min((each for each in rewards if each is not None), default=0.0)
    return [
        lowest
        if reward is not None and (has_quit or math.isclose(reward, lowest, abs_tol=1e-12))
        else reward
        for reward, has_quit in zip(rewards, quits, strict=True)
    ]


def error_text(error: BaseException) -> str:
    """With the line that raised it, unless it is one of ours, which explain themselves."""
    if isinstance(error, StoredError):
        return redacted_text(str(error))
    text = f"{type(error).__name__}: {error}"[: 2 * _MAX_ERROR_CHARACTERS]
    text = redacted_text(text)[:_MAX_ERROR_CHARACTERS]  # cut again, so that no key is split
    return text if isinstance(error, RolloutError) else text + raised_at(error)


def raised_at(error: BaseException) -> str:
    if frames := traceback.extract_tb(error.__traceback__):
        return f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    return str(vars(error).get(RAISED_AT, ""))


class StoredError(Exception):
    """An error of which only the `error_text` was kept."""


class FailureBudget:
    """Raises `TooManyFailures` when too many of the last 50 episodes have failed."""

    def __init__(self, max_failure_rate: float, *, training: bool = False) -> None:
        if not 0 <= max_failure_rate <= 1:
            raise UsageError(f"max_failure_rate is {max_failure_rate}; use a share from 0 to 1")
        self._training = training
        self._most = max_failure_rate * _WINDOW
        self._recent: deque[str | None] = deque(maxlen=_WINDOW)

    def observe(self, job: Job, episode: Episode) -> None:
        self.spend(episode)

    def spend(self, episode: Episode) -> None:
        failure = failure_of(episode) if has_failed(episode) else None
        if self._training and never_began(episode):
            failure = "no_steps"
        self._recent.append(failure)
        if failure is None or len(self._recent) < _WINDOW:
            return
        failures = Counter(filter(None, self._recent))
        if failures.total() > self._most:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in failures.most_common())
            raise TooManyFailures(
                f"stopped because {failures.total()} of the last {_WINDOW} episodes failed "
                f"({counts}). The latest: {why_failed(episode) or 'the env was done at its reset'}"
            )


def why_failed(episode: Episode) -> str | None:
    return episode.score_errors.get(REWARD, error_text(episode.error) if episode.error else None)
