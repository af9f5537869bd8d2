"""Which stored episodes are to be played again."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rollout_transports.errors import UsageError

from ..episodes.rules import FINISHED, REWARD, failure_of, has_failed, is_penalised
from .format import Row

_FAILURE_NAMES = ("penalised", "timeout", "env_error", "policy_error", "lost", "unscored")
# The types of error that a provider's 429, 5xx or absence gives: ours, and those of the OpenAI and
# Anthropic SDKs, which a policy or a scorer may call by itself.
_OUTAGES = (
    *("ConnectFailed", "AuthFailed", "ConnectionRefusedError"),
    *("RateLimitError", "InternalServerError", "OverloadedError", "APIConnectionError"),
)
_EPISODE_ID = re.compile(r"(0|[1-9]\d*)(\.(0|[1-9]\d*))?")


@dataclass(frozen=True)
class Retry:
    """The arguments `retry_failed` and `retry_episodes`, checked."""

    failed: bool = False
    names: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, failed: bool, names: str | Iterable[str | int]) -> Self:
        several = isinstance(names, Iterable) and not isinstance(names, str)
        given = frozenset(map(str, names if several else [names]))
        for name in given:
            if name not in _FAILURE_NAMES and not _EPISODE_ID.fullmatch(name):
                raise UsageError(
                    f"cannot tell which episodes {name[:100]!r} means; use "
                    f"{', '.join(_FAILURE_NAMES)}, a task's index such as 7, or 7.0 for its first "
                    "sample"
                )
        return cls(failed, given)

    def wants(self, row: Row) -> bool:
        """Return whether to play the row again. Retrying a real score would inflate the mean."""
        if not (has_failed(row) or is_penalised(row)):
            return False
        names = {failure_of(row), str(row.task_index), f"{row.task_index}.{row.sample}"}
        if is_penalised(row):
            names.add("penalised")
        return (self.failed and has_failed(row)) or not self.names.isdisjoint(names)


def going_on_is_biased(row: Row) -> bool:
    """Return whether going on from the row's failure would give it a second try at anything.

    Every stored action is sent again, even one that failed. So only a turn that the policy did not
    finish is sampled again, and only a penalty that was a real score can be replaced.
    """
    asks_again = row.outcome == "policy_error" and retry_is_biased(row)
    return bool(row.redrawn) or is_penalised(row) or asks_again


def retry_is_biased(row: Row) -> bool:
    """Return whether the episode may have caused its own failure, so a new start is biased."""
    if row.redrawn or is_penalised(row):
        return True
    if not has_failed(row):
        return False
    if row.outcome in ("policy_error", *FINISHED):
        kind = (row.score_errors.get(REWARD) or row.error or "").partition(":")[0]
        return kind not in _OUTAGES
    return bool(row.steps or row.last_decision)
