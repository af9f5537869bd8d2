"""The options of `rollout branch`: which stored episode, from which step, and how often."""

from typing import Annotated

from .base import Count, Options, Reward, Share, Table, Whole, option, whole
from .jobs import MAX_UNKNOWN


class BranchOptions(Options, frozen=True):
    """Where to go on from in a stored run."""

    task: Whole | None = option(None, "The number of the episode's task, or of its training group.")
    sample: Whole = option(0, "Which of that task's episodes.")
    cell: str | None = option(None, "The episode's cell, if the directory holds several.", "ID")
    step: Whole | None = option(None, "Keep the first N steps. By default, try every step.")
    samples: Annotated[int, whole(1, 1_000_000)] = option(16, "Episodes to play from a step.")
    success_at: Reward = option(1.0, "The least successful reward.")
    success: str | None = option(
        None, "Hold this metric to success_at, in place of the reward.", "METRIC"
    )
    penalty: Reward | None = option(
        None, "If the run had none: the reward of an episode whose step timed out or raised."
    )
    forfeit_reward: Reward | None = option(
        None, "If the run had none: added to the score of an episode that gives no valid action."
    )
    max_unknown: Share = option(MAX_UNKNOWN, "Fail if more of the new episodes are unknown.")
    concurrency: Count = option(32, "Sessions at once.")
    reset: Table = option(
        {}, "The secret reset arguments, which are not stored.", "JSON", secret=True
    )
    force: bool = option(False, "Replay although it repeats the env's side effects.")
