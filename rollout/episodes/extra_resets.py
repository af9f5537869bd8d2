"""A few extra resets, which answer what a run's own replies leave open. No step is taken.

They must not shift the problems of an env that counts its resets. So a run makes them last, and
sends a task's number with each to rollout's host.
"""

from contextlib import suppress
from typing import Any

import anyio

from rollout_transports.errors import RolloutError
from rollout_transports.host_connector import Deal
from rollout_transports.json_values import to_json_value
from rollout_transports.messages import StepResult

from ..pool.pool import Pool
from ..pool.session import Session
from .episode import Job
from .group import copy_task
from .reply_comparison import ReplyComparison
from .reply_fields import form_of, leaves

_SESSION_WAIT = 20  # seconds for a second session, which a busy server may not have


async def make_extra_resets(pool: Pool, replies: ReplyComparison, *, listed: bool) -> None:
    """Make the resets, and record what they show in `replies.trial`. Server errors are ignored.

    `listed` says whether the user chose the tasks, and not only how many seeds to play.
    """
    replies.trial.listed = listed
    await check_for_sharing(pool, replies)
    with suppress(RolloutError):
        while job := replies.next_repeat():
            async with pool.session() as session:
                # The host numbers each reset, and a seed's problem may depend on that number. A
                # listed task's must depend on its arguments alone, so it is sent another number.
                deal = job.task_index + (1 if listed else 0)
                replies.add_repeat(job, await _reset(pool, session, job, deal))


async def check_for_sharing(pool: Pool, replies: ReplyComparison, hold: int = 2) -> None:
    """Find out whether two sessions have one env, if the replies give cause to ask.

    It leases `hold` sessions. Holding them all keeps episodes from changing the env meanwhile.
    """
    hold = int(min(hold, pool.size, pool.lender.ceiling))
    isolated = pool.context.settings.own_copies or pool.context.disk
    if hold > 1 and not isolated and (job := replies.task_for_sharing_check()):
        with suppress(RolloutError), anyio.move_on_after(_SESSION_WAIT):
            replies.trial.shared = await _changed_by_another(pool, job, hold)


async def _reset(pool: Pool, session: Session, job: Job, deal: int) -> StepResult:
    session.channel.lease.deal = Deal(deal, pool.context.series)
    first = await session.reset(**copy_task(job.task))
    pool.context.counters["resets"] -= 1  # the counter is of episodes' resets only
    return first


async def _changed_by_another(pool: Pool, job: Job, hold: int) -> str | None:
    """Return a field of an idle session's state that changes when another session resets."""
    async with pool.sessions(hold) as (idle, other, *_):
        if idle.channel.lease.wire:  # a hand-written server may have one state for all sessions
            return None
        before = await _state_fields(idle)
        await _reset(pool, other, job, job.task_index)
        theirs, after, again = [await _state_fields(each) for each in (other, idle, other)]
    for path, value in after.items():
        was = before.get(path)
        if was != value and value == theirs.get(path) == again.get(path):
            # Clocks and a server's totals move too, but only upwards.
            rose = type(was) in (int, float) and type(value) in (int, float) and value > was
            if not (rose or (form_of(value) == "stamp" and ":" in str(value))):
                return path
    return None


async def _state_fields(session: Session) -> dict[str, Any]:
    return dict(leaves(to_json_value(await session.state(), attributes=True)))
