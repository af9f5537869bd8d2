"""A few extra resets, which settle what a run's own replies leave open. No step is taken.

They come after the last episode, so they cannot shift the problems of an env that counts resets.
"""

from contextlib import suppress

import anyio

from rollout_transports.errors import RolloutError

from ..pool.pool import Pool, ceiling_of, context_of
from ..pool.session import wire_of
from .episode import Job
from .fields import form_of, leaves, plain
from .group import copy_task
from .replies import Replies

_PATIENCE = 20  # seconds for a second session, which a busy server may not have


async def run_trial(pool: Pool, replies: Replies, *, listed: bool) -> None:
    """Add to `replies.trial`. A server that fails now leaves it as it is."""
    context, replies.trial.listed = context_of(pool), listed
    resets, side_by_side = context.counters.resets, min(pool.size, ceiling_of(pool)) > 1
    with suppress(RolloutError), anyio.move_on_after(_PATIENCE):
        if side_by_side and not context.settings.own_copies and (job := replies.to_share()):
            replies.trial.shared = await _changed_by_another(pool, job)
    with suppress(RolloutError):
        while job := replies.next_repeat():
            async with pool.session() as session:
                replies.add_repeat(job, await session.reset(**copy_task(job.task)))
    context.counters.resets = resets  # which counts those of episodes


async def _changed_by_another(pool: Pool, job: Job) -> str | None:
    """A field of an idle session's state that takes the value which another's reset gives it."""
    async with pool.sessions(2) as (idle, other):
        if wire_of(idle):  # a server written by hand may have one state for all its sessions
            return None
        before = dict(leaves(plain(await idle.state())))
        await other.reset(**copy_task(job.task))
        theirs, after, again = [
            dict(leaves(plain(await each.state()))) for each in (other, idle, other)
        ]
    for path, value in after.items():
        was = before.get(path)
        if was != value and value == theirs.get(path) == again.get(path):
            # Clocks and a server's totals move too, but only upwards.
            rose = type(was) in (int, float) and type(value) in (int, float) and value > was
            if not (rose or (form_of(value) == "stamp" and ":" in str(value))):
                return path
    return None
