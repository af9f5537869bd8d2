"""Tells the model's faults, which are scored, from the world's, which never are."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from statistics import fmean

from ...episodes.budget import FailureBudget
from ...episodes.episode import Episode
from ...episodes.group import has_failed
from ...pool.pool import Pool
from ...pool.stats import Counters


class Referee:
    def __init__(self, pool: Pool, unfinished_reward: float, budget: FailureBudget) -> None:
        self._pool = pool
        self._unfinished_reward = unfinished_reward
        self._budget = budget
        self._reported = asdict(Counters())

    def judge(self, episode: Episode) -> None:
        """Settle the reward. Raises `TooManyFailures` when the run should stop."""
        if episode.outcome == "truncated":
            # Left unscored, giving up or writing nonsense would never be trained away.
            earned = sum(step.reward or 0.0 for step in episode.steps)
            episode.reward = earned + self._unfinished_reward
        self._budget.spend(episode)

    def metrics(self, episodes: Sequence[Episode], *, suffix: str = "") -> dict[str, float]:
        """Shares of these episodes, and what the pool has counted since the last call."""
        stats = self._pool.stats()
        totals = {each.name: getattr(stats, each.name) for each in fields(Counters)}
        before, self._reported = self._reported, totals
        return {
            **{f"pool/{name}{suffix}": float(totals[name] - before[name]) for name in totals},
            "pool/open": float(stats.open),
            "episodes/failed": fmean(map(has_failed, episodes)),
            "episodes/unfinished": fmean(each.outcome == "truncated" for each in episodes),
            "episodes/restarted": fmean(each.attempts > 1 for each in episodes),
        }
