"""Stops a run in which nearly everything fails."""

from collections import Counter, deque

from rollout_transports.errors import TooManyFailures, UsageError

from .episode import Episode

_WINDOW = 50


class FailureBudget:
    """Watches the share of failures in the last 50 episodes. A penalised episode is no failure."""

    def __init__(self, max_failure_rate: float) -> None:
        if not 0 <= max_failure_rate <= 1:
            raise UsageError(f"max_failure_rate is {max_failure_rate}; use a share from 0 to 1")
        self._most = max_failure_rate * _WINDOW
        self._recent: deque[str | None] = deque(maxlen=_WINDOW)

    def spend(self, episode: Episode) -> None:
        if episode.outcome in ("done", "truncated") or episode.reward is not None:
            self.record(None, "")
        else:
            self.record(episode.outcome, f"{type(episode.error).__name__}: {episode.error}")

    def record(self, failure: str | None, latest: str) -> None:
        """`failure` is the outcome of an episode that failed, and `latest` its error."""
        self._recent.append(failure)
        if failure is None or len(self._recent) < _WINDOW:
            return
        failures = Counter(filter(None, self._recent))
        if failures.total() > self._most:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in failures.most_common())
            raise TooManyFailures(
                f"stopped because {failures.total()} of the last {_WINDOW} episodes failed "
                f"({counts}). The latest: {latest}"
            )
