"""One longer episode, played towards its end to see how it is scored."""

from collections.abc import Iterable
from itertools import chain, islice
from time import monotonic

from rollout_transports.errors import RolloutError
from rollout_transports.messages import StepResult

from ..episodes.score_fields import score_fields
from .findings import CheckReport
from .probe import Probe, Trial
from .rewards import Payments, judge_rewards, score_candidates
from .score_urls import score_urls

_MORE_STEPS = 200
_MORE_SECONDS = 5


async def find_scoring(
    probe: Probe, script: list[bytes], more: Iterable[bytes], report: CheckReport
) -> None:
    """Plays the script, and then `more`. A failure here does not fail the check."""
    seen, urls, failure = Payments(), {}, ""
    try:
        async with probe.session() as trial:
            await probe.reset(trial, 0)
            for index, body in enumerate(chain(script, islice(more, _MORE_STEPS))):
                if index <= len(script):
                    deadline = monotonic() + _MORE_SECONDS
                if trial.run.over or monotonic() > deadline:
                    break
                await _step(probe, trial, body, seen)
            urls = await score_urls(probe.connector)  # while the session still has its env
    except RolloutError as error:
        failure = f"; then it failed: {error.message[:300]}"
    report.rewards, note = judge_rewards(seen)
    report.notes["rewards"] = note + failure
    report.score_candidates = score_candidates(seen) | urls


async def _step(probe: Probe, trial: Trial, body: bytes, seen: Payments) -> None:
    replies = trial.run.replies
    replies.clear()  # they may be images
    await probe.step(trial, body)
    if replies and isinstance(reply := replies[0], StepResult):
        assert trial.run.latest is not None
        parts = {
            "observation": {**reply.observation, "metadata": None},
            "metadata": reply.metadata,
            "state": await probe.state(trial),
        }
        seen.fields.append(score_fields(parts))
        seen.rewards.append(trial.run.latest.reward)  # an adapter may find it elsewhere
        seen.ended = trial.run.latest.done
