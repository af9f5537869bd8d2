"""The first request of a run, for a look before anything is spent."""

from dataclasses import replace
from typing import Any

from rollout_transports.errors import UsageError

from ..agents.policy import first_request, options_of
from ..episodes.episode import Episode
from ..episodes.policy import EnvInfo, opened
from ..pool.pool import Pool
from ..tasks.task_set import seeded
from .specs import RunSpec
from .splits import tasks_of


async def preview(spec: RunSpec) -> dict[str, Any]:
    """It resets the env with the first task, and sends the model nothing."""
    [env] = spec.envs
    [cell] = env.cells
    if options_of(cell.policy.policy) is None:
        raise UsageError("only a model has a prompt to show; name one with --model")
    task = {**next(iter(await tasks_of(env))), **cell.reset}
    job = cell.rules.job(seeded(task, 0) if cell.samples > 1 else task, 0, 0)
    episode = Episode(dict(job.task), meta=dict(job.meta))
    async with (
        Pool.from_settings(replace(env.settings, size=1, chaos=0)) as pool,
        opened(cell.policy.policy, EnvInfo(pool.adapter, pool.schema, pool), job.task) as policy,
        pool.session() as session,
    ):
        episode.first = await session.reset(**job.task)
        return first_request(policy, episode)
