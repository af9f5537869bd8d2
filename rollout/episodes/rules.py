"""The rules that episodes are played under, how they count, and the budget for failures."""

import math
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from pydantic import Field

from rollout_transports.errors import RolloutError, TooManyFailures
from rollout_transports.host_connector import Deal, new_series
from rollout_transports.redaction import redacted_text, remember, secrets_in

from ..options import EpisodeOptions, Tree
from ..options.play import DEFAULT_MAX_STEPS
from ..pool.shared_starts import StartGroup
from .blame import blame_for
from .episode import EndEpisode, Episode, Job, Name, Outcome
from .files import MOST_BYTES
from .game import known_pay, shares_of

FINISHED = ("done", "truncated")
"""The outcomes of an episode that was played to its end."""
CUT = (
    f"it was cut at the default limit of {DEFAULT_MAX_STEPS:,} steps, so its score is not known; "
    "set the limit with --max-steps (max_steps=)"
)
"""What `score_errors` says of an episode that reached a run's default limit on steps."""
REWARD = "reward"
"""The key of the reward among an episode's `score_errors`."""
ANSWER = "agent's answer"
"""The key there that says why a harness's answer is unknown. No metric can have this name."""
ABSENT = " is absent"
"""Follows a score's name in `score_errors` if a truncated episode lacked that score's field."""
RAISED_AT = "_rollout_raised_at"
"""The attribute that keeps where an error was raised, since pickling drops its traceback."""

_WINDOW = 50
_MAX_ERROR_CHARACTERS = 4000


class Rules(EpisodeOptions, frozen=True):
    """The user's options for playing an episode, with what the job adds to them."""

    max_steps_given: bool = True
    """Whether the user set `max_steps`. An episode that reaches any other limit has no score."""
    reads: tuple[str, ...] = ()
    """What the scores need from the env before its lease ends: `"state"`, and paths to GET."""
    file_bytes: int = MOST_BYTES
    """The most that is fetched of a hosted episode's files. With 0 they are not asked for."""
    seeks_score: bool = False
    """Whether to look in the env's state for a final score, to show beside the sum."""
    env: str | None = None
    """The env's name in a mix."""
    seeds_given: bool = False
    """Whether the user chose the seeds. Only then is an env that ignores them doubted."""
    tree: Tree | None = None
    """Where the episodes of each group fork."""
    series: str = Field(default_factory=new_series)
    """Names this job's resets, which rollout's host numbers apart from those of other jobs."""

    @classmethod
    def of(cls, options: EpisodeOptions, **more: Any) -> Self:
        """Return the rules for these options, with `more` laid over them."""
        return cls(**{name: getattr(options, name) for name in EpisodeOptions.model_fields} | more)

    def replace(self, /, **changes: Any) -> Self:
        """Return a copy with these fields changed, and the same `series`."""
        return self.model_copy(update=changes)

    @property
    def shares_starts(self) -> bool:
        """Whether the episodes of a group depend on each other, and so need a `StartGroup`."""
        return self.same_start or self.tree is not None

    def deal(self, job: Job) -> Deal:
        """Return the number under which the host resets the env for this job."""
        series = f"{self.series} evaluation" if job.is_evaluation else self.series
        return Deal(job.deal_number, series)

    def job(
        self,
        task: Mapping[str, Any],
        task_index: int,
        sample: int,
        start_group: StartGroup | None = None,
    ) -> Job:
        """Return the job for one sample of a task, with the `meta` columns held back."""
        remember(secrets_in(task))
        if not self.meta:
            return Job(task, task_index, sample, start_group=start_group)
        sent = {key: value for key, value in task.items() if key not in self.meta}
        meta = {key: task[key] for key in self.meta if key in task}
        return Job(sent, task_index, sample, meta, start_group)

    def jobs(
        self, task: Mapping[str, Any], task_index: int, samples: Sequence[int]
    ) -> Iterator[Job]:
        """Return the jobs for these samples of a task, as one group if they share a start."""
        start_group = StartGroup(len(samples)) if self.shares_starts and len(samples) > 1 else None
        return (self.job(task, task_index, sample, start_group) for sample in samples)

    def forfeits(self, error: Exception, episode: Episode) -> bool:
        """Return whether the error is a refused action that ends the episode as a forfeit.

        If the policy is a function and no forfeit has a price, any `penalty` applies instead.
        """
        blame, last = blame_for(error), episode.last_decision
        priced = self.forfeit_reward is not None or (last and last.reward_if_refused is not None)
        turns = episode.turns
        is_model = turns and (episode.game is None or turns[-1].step == len(episode.steps))
        penalised = self.penalty_for(error) is not None and not (priced or is_model)
        return blame is not None and blame.refused and not penalised

    def charge(self, episode: Episode) -> None:
        """Give an ended episode its penalty, or the `bonus` that `Scoring` adds to its score."""
        episode.views = None
        end = episode.error if isinstance(episode.error, EndEpisode) else None
        if episode.outcome not in FINISHED:
            episode.reward = self.penalty_for(episode.error) if episode.last_decision else None
        elif not ended_by_env(episode):
            if not (self.max_steps_given or end or episode.outcome == "done"):
                episode.score_errors[REWARD], episode.error = CUT, StoredError(CUT)
            price = end.reward if end else None
            if price is None and is_forfeit(episode):
                price = self.forfeit_reward
            parts = [each for each in (price, self.unfinished_reward) if each is not None]
            episode.bonus = sum(parts) if parts else None

    def penalty_for(self, error: Exception | None) -> float | None:
        """Return the reward of an episode whose step ended in this error, if it has one."""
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
    """Return whether the episode broke off or could not be scored, and paid no penalty."""
    unscorable = episode.outcome not in (None, *FINISHED) or REWARD in episode.score_errors
    return unscorable and episode.reward is None


def failure_of(episode: Scored) -> str:
    """Name the way in which a failed episode failed: its outcome, or "unscored"."""
    return "unscored" if episode.outcome in FINISHED else str(episode.outcome)


def is_forfeit(episode: Scored) -> bool:
    """Return whether the episode ended because the policy gave no action that could be played."""
    return episode.outcome == "truncated" and episode.last_decision is not None


def is_cut(episode: Scored) -> bool:
    """Return whether the episode reached a limit on steps that the user did not set."""
    return episode.score_errors.get(REWARD) == CUT


def is_scorable(episode: Scored) -> bool:
    """Return whether the episode finished, and not at a limit that the user did not set."""
    return episode.outcome in FINISHED and not is_cut(episode)


def ended_by_env(episode: Episode) -> bool:
    """Return whether the env's last reply said that the episode was done."""
    latest = episode.steps[-1] if episode.steps else episode.first
    return latest is not None and latest.done


def is_penalised(episode: Scored) -> bool:
    """Return whether the episode broke off, and has the penalty as its reward."""
    return episode.outcome not in FINISHED and episode.reward is not None


def reaches(value: float | None, least: float) -> bool:
    """Return whether `value` is at least `least`, allowing for rounding in a sum of rewards."""
    return value is not None and value >= least - 1e-9 * abs(least)


def never_began(episode: Episode) -> bool:
    """Return whether the env was already done at the reset."""
    return episode.first is not None and episode.first.done and not episode.steps


def is_left_out(episode: Episode) -> bool:
    """Return whether training must leave the episode out of both the loss and the baseline."""
    has_a_score = any(each is not None for each in episode.rewards.values())
    return (has_failed(episode) and not (has_a_score and episode.game)) or never_began(episode)


def ended_it(episode: Episode, player: Name) -> bool:
    """Return whether the episode ended on a decision of this player's that made no step."""
    return episode.last_decision is not None and episode.last_decision.player == player


def bonus_of(episode: Episode, player: Name) -> float | None:
    """Return a player's `bonus`. That of a forfeit falls on the player who forfeited."""
    if episode.last_decision is None or episode.bonus is None:
        return episode.bonus
    return shares_of(episode, episode.last_decision.player, episode.bonus).get(player)


def training_reward(episode: Episode, player: Name = None) -> float | None:
    """Return the reward to train on, or `None` if the episode is left out.

    One that finished unpaid counts as 0, or a group's only win would have nothing to beat. Under
    `Players` it is the `player`'s, by default the first trained one's.
    """
    if is_left_out(episode):
        return None
    if episode.game:
        player = episode.game.trained[0] if player is None else player
        own = episode.rewards_in_group.get(player, episode.rewards.get(player))
        return 0.0 if own is None and episode.outcome in FINISHED else own
    if episode.reward_in_group is not None:
        return episode.reward_in_group
    return 0.0 if episode.reward is None and episode.outcome else episode.reward


def has_cost(episode: Episode) -> bool:
    """Return whether a step's reward, or the score before any bonus, was below zero."""
    scores = [(episode.reward, episode.bonus)]
    if episode.game:
        scores = [(each, bonus_of(episode, name)) for name, each in episode.rewards.items()]
        if any(paid < 0 for step in episode.steps for paid in known_pay(episode, step).values()):
            return True
    if episode.outcome in FINISHED and any(
        score is not None and score < (bonus or 0) for score, bonus in scores
    ):
        return True
    return any(isinstance(s.reward, int | float) and s.reward < 0 for s in episode.steps)


def is_unpriced_forfeit(episode: Episode) -> bool:
    """Return whether the episode is a forfeit to which no `forfeit_reward` was added."""
    return is_forfeit(episode) and episode.bonus is None


def training_rewards(group: Sequence[Episode], player: Name = None) -> list[float | None]:
    """Return each member's `training_reward`, lowered where quitting would otherwise pay."""
    player = next(iter(trained_in(group)), None) if player is None else player
    quits = [is_unpriced_forfeit(e) and (player is None or ended_it(e, player)) for e in group]
    costs = any(quits) and any(each.steps_cost or has_cost(each) for each in group)
    rewards = [training_reward(each, player) for each in group]
    return lower_quit_rewards(rewards, [costs and each for each in quits])


def trained_in(group: Sequence[Episode]) -> tuple[Name, ...]:
    """Return the players that a group trains. There are none without `Players`."""
    return next((each.game.trained for each in group if each.game), ())


def lower_quit_rewards(
    rewards: Sequence[float | None], quits: Sequence[bool]
) -> list[float | None]:
    """Give the group's lowest reward to each member that quit, or is above it only by rounding."""
    lowest = min((each for each in rewards if each is not None), default=0.0)
    return [
        lowest
        if reward is not None and (has_quit or math.isclose(reward, lowest, abs_tol=1e-12))
        else reward
        for reward, has_quit in zip(rewards, quits, strict=True)
    ]


def error_text(error: BaseException) -> str:
    """Describe an error without secrets, and say where it was raised unless it is rollout's."""
    if isinstance(error, StoredError):
        return redacted_text(str(error))
    text = f"{type(error).__name__}: {error}"[: 2 * _MAX_ERROR_CHARACTERS]
    text = redacted_text(text)[:_MAX_ERROR_CHARACTERS]  # cut again, so that no key is split
    return text if isinstance(error, RolloutError) else text + raised_at(error)


def raised_at(error: BaseException) -> str:
    """Return " (FILE:LINE)" for the place that raised the error, or "" if that is unknown."""
    if frames := traceback.extract_tb(error.__traceback__):
        return f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    return str(vars(error).get(RAISED_AT, ""))


class StoredError(Exception):
    """An error of which only the `error_text` was kept."""


class FailureBudget:
    """Stops a job when too many of its last 50 episodes have failed.

    In `training`, an episode that was done at its reset counts as failed too.
    """

    def __init__(self, max_failure_rate: float, *, training: bool = False) -> None:
        self._training = training
        self._most = max_failure_rate * _WINDOW
        self._recent: deque[str | None] = deque(maxlen=_WINDOW)

    def spend(self, episode: Episode) -> None:
        """Count an episode that has ended. Raises `TooManyFailures` once the budget is spent."""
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
    """Return why the episode could not be scored, or else its own error, if it had one."""
    return episode.score_errors.get(REWARD, error_text(episode.error) if episode.error else None)
