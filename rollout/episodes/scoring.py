"""How an episode ended, what it scores, and when so many fail that a job should stop."""

import traceback
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rollout_transports.errors import (
    ConnectFailed,
    EnvError,
    EpisodeLost,
    InvalidAction,
    PoolTimeout,
    ProtocolError,
    RolloutError,
    StepTimeout,
    TooManyFailures,
    UsageError,
)

from ..pool.arguments import require_counts
from .episode import EndEpisode, Episode, Job, Outcome

FINISHED = ("done", "truncated")
"""The outcomes of an episode that was played to its end."""
MAX_FAILURE_RATE = 0.8
RESTARTS = 5

_WINDOW = 50
_MAX_ERROR_CHARACTERS = 4000
_OUTCOMES: dict[type[Exception], Outcome] = {
    StepTimeout: "timeout",
    EnvError: "env_error",
    ProtocolError: "env_error",
    InvalidAction: "policy_error",
    EpisodeLost: "lost",
    ConnectFailed: "lost",  # these two can end a reset that is replacing its link
    PoolTimeout: "lost",
}


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How episodes are played and scored. `collect` explains each, but for `unfinished_reward`."""

    max_steps: int | None = None
    restarts: int = RESTARTS
    penalty: float | None = None
    policy_timeout: float | None = None
    unfinished_reward: float | None = None
    """Added to a truncated episode. Left unscored, giving up would never be trained away."""

    def __post_init__(self) -> None:
        require_counts(max_steps=self.max_steps)
        if self.restarts < 0:
            raise UsageError(f"restarts is {self.restarts}; use 0 or more")
        seconds = self.policy_timeout
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise UsageError(f"policy_timeout is {seconds!r}; use seconds, more than 0")

    def score(self, episode: Episode) -> float | None:
        if episode.outcome not in FINISHED:
            return self.penalty_for(episode.error) if episode.last_decision else None
        rewards = [step.reward for step in episode.steps if step.reward is not None]
        if isinstance(episode.error, EndEpisode) and episode.error.reward is not None:
            rewards.append(episode.error.reward)
        if episode.outcome == "truncated" and self.unfinished_reward is not None:
            rewards.append(self.unfinished_reward)
        return sum(rewards) if rewards else None

    def penalty_for(self, error: Exception | None) -> float | None:
        """What a step that ended in this error costs its episode."""
        return self.penalty if isinstance(error, StepTimeout | EnvError) else None


def outcome_of(error: Exception) -> Outcome | None:
    """How this error from a reset or a step ends one episode. `None` if it would end them all."""
    return next((_OUTCOMES[kind] for kind in type(error).__mro__ if kind in _OUTCOMES), None)


class Scored(Protocol):
    """An episode, or its stored row."""

    @property
    def outcome(self) -> Outcome | None: ...

    @property
    def reward(self) -> float | None: ...


def has_failed(episode: Scored) -> bool:
    """Whether it broke off without a score. A penalised episode has its score."""
    return episode.reward is None and episode.outcome not in (None, *FINISHED)


def error_text(error: BaseException) -> str:
    """With the line that raised it, unless it is one of ours, which explain themselves."""
    if isinstance(error, StoredError):
        return str(error)
    text = f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARACTERS]
    frames = [] if isinstance(error, RolloutError) else traceback.extract_tb(error.__traceback__)
    return f"{text} ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else text


class StoredError(Exception):
    """An error of which only the `error_text` was kept."""


class FailureBudget:
    """Raises `TooManyFailures` when too many of the last 50 episodes have failed."""

    def __init__(self, max_failure_rate: float) -> None:
        if not 0 <= max_failure_rate <= 1:
            raise UsageError(f"max_failure_rate is {max_failure_rate}; use a share from 0 to 1")
        self._most = max_failure_rate * _WINDOW
        self._recent: deque[str | None] = deque(maxlen=_WINDOW)

    def observe(self, job: Job, episode: Episode) -> None:
        self.spend(episode)

    def spend(self, episode: Episode) -> None:
        failed = has_failed(episode)
        self._recent.append(episode.outcome if failed else None)
        if not failed or len(self._recent) < _WINDOW:
            return
        failures = Counter(filter(None, self._recent))
        if failures.total() > self._most:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in failures.most_common())
            raise TooManyFailures(
                f"stopped because {failures.total()} of the last {_WINDOW} episodes failed "
                f"({counts}). The latest: {episode.error and error_text(episode.error)}"
            )
