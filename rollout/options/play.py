"""The options that say which tasks are played, and how episodes are played and scored."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, field_validator

from .base import (
    Count,
    Integer,
    Names,
    Options,
    Reward,
    Seconds,
    Share,
    Table,
    Whole,
    option,
    whole,
)

DEFAULT_EPISODES = 100
MAX_TASKS = 10_000_000
DEFAULT_MAX_STEPS = 1000
"""Where a run cuts an episode if no limit is given, since some envs never end one."""


def _keep_the_seed(names: tuple[str, ...]) -> tuple[str, ...]:
    if "seed" in names:
        raise ValueError("meta names a task's columns, such as ['answer'], but never its seed")
    return names


Columns = Annotated[Names, AfterValidator(_keep_the_seed)]


class TaskOptions(Options, frozen=True):
    """Which tasks to play. A task is the arguments of one reset."""

    tasks: Any = option(
        None,
        "A file of reset arguments: JSON Lines, JSON, CSV, TSV, Parquet, or "
        "hf:OWNER/NAME[:CONFIG][@SPLIT]. By default the tasks are seeds.",
        "FILE",
        secret=True,
    )
    split: str | None = option(
        None, "Take the tasks from this split of the server's Task API.", "NAME"
    )
    episodes: Annotated[int, whole(1, MAX_TASKS)] | None = option(
        None, f"Play N seeds, or the first N tasks. By default {DEFAULT_EPISODES} seeds, or all."
    )
    first_seed: Integer | None = option(None, "Count the seeds from here, and not from 0.")
    reset: Table = option({}, "Reset arguments to add to every task.", "JSON", secret=True)


class EpisodeOptions(Options, frozen=True):
    """The part of `PlayOptions` that the code which plays an episode reads, as its `Rules`."""

    max_steps: Count | None = option(
        None,
        f"Truncate an episode here. Without it, a run cuts one at {DEFAULT_MAX_STEPS:,} steps and "
        "gives it no score.",
    )
    meta: Columns = option((), "A column of the tasks that is kept from the env.", "COLUMN")
    same_start: bool = option(False, "Make the episodes of a task forks of one reset.")
    penalty: Reward | None = option(
        None, "The reward of an episode whose step timed out or raised in the env."
    )
    forfeit_reward: Reward | None = option(
        None, "Added to the score of an episode that ends for lack of a valid action."
    )
    unfinished_reward: Reward | None = option(
        None, "Added to the score of an episode that the env did not end."
    )
    restarts: Whole = option(5, "How often a lost episode starts again.", affects_results=False)
    policy_timeout: Seconds | None = option(
        None, "Fail an episode if one action takes more seconds.", affects_results=False
    )


class ScoreOptions(Options, frozen=True):
    """The part of `PlayOptions` that says how to score, which also suits stored episodes."""

    score: Any = option(
        None,
        "What makes the reward: sum, last, mean, max, observation.PATH, metadata.PATH, state.PATH, "
        "/URL#PATH, MODULE:FUNCTION or a judge. By default the adapter's, or the sum.",
        "SPEC",
        secret=True,
    )
    metrics: Table = option(
        {}, "Another score, kept beside the reward.", "NAME=SPEC", flag="metric", secret=True
    )
    missing_reward: Reward | None = option(
        None, "The score of an episode that finished and was paid nothing."
    )
    score_timeout: Seconds = option(
        600.0, "Leave an episode unscored if a scorer takes more seconds.", affects_results=False
    )


class PlayOptions(ScoreOptions, EpisodeOptions, frozen=True):
    """How episodes are played and scored, in runs and in training alike."""

    max_failure_rate: Share = option(
        0.8, "Stop if more of the last 50 episodes fail.", affects_results=False
    )
    on_episode: Callable[[Any], object] | None = option(
        None,
        "A plain function, called with each episode once it is scored.",
        flag=False,
        affects_results=False,
    )

    @field_validator("on_episode")
    @classmethod
    def _is_not_async(cls, function: Any) -> Any:
        if function and any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            raise ValueError("on_episode is a plain function of the episode, and not an async one")
        return function
