"""Plays one longer episode, to find how the env pays rewards and what may be its score."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from time import monotonic

from rollout_transports.errors import RolloutError
from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import SEVERAL_REWARDS

from ..episodes.score_fields import score_fields, underscored_words
from ..pages.units import counted
from .findings import CheckReport, RewardPattern
from .probe import Probe, ProbeSession

# "total" counts only in the state: in a reply it often means the sum of one step's parts.
_TOTAL_NAME = re.compile(r"_(cumulative|accumulated|running|so_far|episode)_|^_state_(.*_)?total_")
_SCORE_ROUTE = re.compile(
    r"(/[\w{}-]+)*/((get|final|episode)[_-])?(grad(e|er)|scores?|evaluate)(/.*)?"
)
_MAX_CANDIDATES = 6
_EXTRA_STEPS = 200
_EXTRA_SECONDS = 5


@dataclass
class RewardTrace:
    """The reward of each step of an episode, and the reply's fields that are named like a score."""

    rewards: list[float | None] = field(default_factory=list)
    fields: list[dict[str, float]] = field(default_factory=list)
    ended: bool = False
    several: str | None = None
    """Why the parts of a reward are not one reward, if they are not."""

    @property
    def amounts(self) -> list[float]:
        return [reward or 0 for reward in self.rewards]


async def find_scoring(probe: Probe, script: list[bytes], report: CheckReport) -> None:
    """Repeat the script until the episode ends, or for a while. A failure is only a note."""
    seen, failure = RewardTrace(), ""
    try:
        async with probe.session() as session:
            await session.play(0)
            for index, body in enumerate(islice(cycle(script), len(script) + _EXTRA_STEPS)):
                if index <= len(script):
                    deadline = monotonic() + _EXTRA_SECONDS
                if session.trace.over or monotonic() > deadline:
                    break
                await _record_step(session, body, seen)
    except RolloutError as error:
        failure = f"; then it failed: {error.message[:300]}"
    report.rewards, note = judge_rewards(seen)
    report.notes["rewards"] = note + failure
    report.score_candidates = score_candidates(seen) | dict.fromkeys(await _score_routes(probe))


async def _record_step(session: ProbeSession, body: bytes, seen: RewardTrace) -> None:
    replies = session.trace.replies
    replies.clear()  # replies may hold images, and there are hundreds
    await session.step(body)
    if replies and isinstance(reply := replies[0], StepResult):
        assert session.trace.latest is not None
        parts = {
            "observation": {**reply.observation, "metadata": None},
            "metadata": reply.metadata,
            "state": await session.state(),
        }
        seen.fields.append(score_fields(parts))
        seen.rewards.append(session.trace.latest.reward)  # an adapter may find it elsewhere
        seen.several = seen.several or reply.metadata.get(SEVERAL_REWARDS)
        seen.ended = session.trace.latest.done


async def _score_routes(probe: Probe) -> list[str]:
    """Return the GET routes named like a score. None is requested, as it may have effects."""
    with suppress(RolloutError):
        paths = (await probe.connector.api()).paths
        routes = [
            path for path in paths if "get" in paths[path] and _SCORE_ROUTE.fullmatch(path[:100])
        ]
        return routes[:_MAX_CANDIDATES]
    return []


def judge_rewards(seen: RewardTrace) -> tuple[RewardPattern | None, str]:
    """Return the pattern of the rewards, or `None` if it is unknown, and the reason."""
    amounts, paid = seen.amounts, [reward for reward in seen.rewards if reward]
    steps = counted(len(amounts), "step") + (", to the end" if seen.ended else ", with no end")
    if not amounts:
        return None, "no step was played"
    if seen.several:
        return None, f"{seen.several!s:.1000}"
    if proof := _proof_of_total(seen):
        return "running_total", f"{proof}, so a sum would count it many times"
    if len(paid) > 1:
        low, high = min(paid), max(paid)
        span = f"{low:g}" if low == high else f"{low:g} to {high:g}"
        doubt = "; it never fell, so it may be a running total" if _rises(amounts) else ""
        return "each_step", f"{span} on {len(paid)} of {steps}{doubt}"
    if seen.ended and all(reward is None for reward in seen.rewards):
        return "none", f"null in {steps}; it may still pay for a win"
    if not paid:
        return None, f"nothing was paid in {steps}; better play may earn something"
    if not (seen.ended and amounts[-1]):
        return None, f"only one payment, of {paid[0]:g}, in {steps}"
    if len(amounts) == 1:
        return None, f"the first step paid {paid[0]:g} and ended the episode"
    return "last_step", f"{paid[0]:g} at the end of {len(amounts)} steps, and nothing before"


def score_candidates(seen: RewardTrace) -> dict[str, float | None]:
    """Return the rules and fields that may be the score, with their values in this episode."""
    amounts, found = seen.amounts, dict[str, float | None]()
    if not amounts:
        return found
    if _rises(amounts) or _proof_of_total(seen):
        found["last"] = amounts[-1]
    elif min(amounts) >= 0 and max(amounts) <= 1 < sum(amounts):  # as when each attempt is graded
        found = {"last": amounts[-1], "mean": sum(amounts) / len(amounts), "max": max(amounts)}
    last = seen.fields[-1]
    paths = [path for path in last if not _repeats_reward(seen, path)]
    paths.sort(key=lambda path: (path.count("."), "score" not in path))
    return found | {path: last[path] for path in paths[:_MAX_CANDIDATES]}


def _proof_of_total(seen: RewardTrace) -> str | None:
    """Return evidence in the env's fields that the reward is a running total. Rising is none."""
    amounts = seen.amounts
    if len(amounts) < 3 or len(set(amounts) - {0}) < 2:
        return None
    changes = [after - before for before, after in pairwise([0, *amounts])]
    for path in seen.fields[-1]:
        if _TOTAL_NAME.search(underscored_words(path)) and _field_equals(seen, path, amounts):
            return f"it equalled {path} at each of {len(amounts)} steps"
        if _field_equals(seen, path, changes):
            return f"it moved by {path} at each of {len(amounts)} steps"
    return None


def _repeats_reward(seen: RewardTrace, path: str) -> bool:
    words = underscored_words(path)
    return (
        "_reward_" in words
        and not _TOTAL_NAME.search(words)
        and _field_equals(seen, path, seen.amounts)
    )


def _field_equals(seen: RewardTrace, path: str, values: list[float]) -> bool:
    return all(
        math.isclose(fields.get(path, math.nan), value, abs_tol=1e-6)
        for fields, value in zip(seen.fields, values, strict=True)
    )


def _rises(amounts: list[float]) -> bool:
    return amounts == sorted(amounts) and len({each for each in amounts if each > 0}) > 2
