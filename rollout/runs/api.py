"""Runs, sweeps, rescoring and branching from Python."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..agents.policy import ModelPolicy
from ..episodes.backend import Cluster
from ..episodes.episode import Episode, Policy
from ..episodes.policy import EnvInfo, opened
from ..options import (
    BranchOptions,
    EnvOptions,
    GateOptions,
    RunOptions,
    ScoreOptions,
    StorageOptions,
    accepts,
    split_keywords,
)
from ..pool.env_settings import EnvSettings
from ..pool.pool import Pool
from ..pool.targets import Targets
from ..store.format import Cell
from ..tasks.task_set import with_task_seed
from .branch_plan import BranchPlan, as_played
from .branch_result import BranchResult
from .branching import Brancher
from .driver import Driver
from .planning import RunSpec, plan_run
from .replay_plan import stored_addresses, with_stored_options
from .rescoring import NewScores, Rescorer
from .result import RunResult
from .splits import tasks_of
from .sweep_file import plan_sweep

DEFAULT_ENV = "builtin:guess"


@accepts(RunOptions, StorageOptions, GateOptions, EnvOptions)
async def run(
    env: Targets = DEFAULT_ENV,
    policy: Policy | str | Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    ray: Cluster | None = None,
    **options: Any,
) -> RunResult:
    """Play one policy on one env, as `rollout run` does. If `out` holds this run, finish it.

    Args:
        env: Where the env is, as for `Pool`.
        policy: A function, its name, a `ModelPolicy`, a `Harness`, or a dict like a sweep file's
            policy table.
        name: What reports call the env. Runs are compared only under one name.
        ray: A `RayCluster`, whose actors then share out the sessions.
        **options: The options of the tasks, of play, of a run and of the env, such as `episodes`,
            `tasks`, `samples`, `score`, `out` and `thresholds`. The reference lists them all.

    Returns:
        The result. A run that was given up returns too, with the reason in its cell's `stopped`,
        and so does one that misses a threshold, with the reason in `breaches`.

    Raises:
        UsageError: An option is bad, or differs from what `out` holds.
        RolloutError: The directory cannot be written.
    """
    reach, *others = split_keywords(options, EnvOptions, RunOptions, GateOptions, StorageOptions)
    spec = plan_run(EnvSettings.from_options(env, reach), policy, name, *others)
    return await Driver(spec, ray).run()


@accepts(StorageOptions, GateOptions)
async def sweep(
    source: str | PathLike[str] | Mapping[str, Any],
    *,
    dry_run: bool = False,
    ray: Cluster | None = None,
    **options: Any,
) -> RunResult:
    """Play a sweep file, or a dict of the same shape, which may also hold functions and objects.

    Args:
        source: The file's path, or the dict.
        dry_run: Return the cells with what is planned and stored, and neither play nor write.
        ray: A `RayCluster`, whose actors then share out the sessions.
        **options: Where to store and what to require, as for `run`. They replace the file's.

    The result and the errors are those of `run`.
    """
    given = {name: value for name, value in options.items() if value is not None}
    split_keywords(given, StorageOptions, GateOptions)  # so that the file is not blamed for them
    driver = Driver(plan_sweep(source, **given), ray)
    return await (driver.dry_run() if dry_run else driver.run())


@accepts(ScoreOptions, GateOptions)
async def rescore(
    directory: str | PathLike[str],
    *,
    out: str | PathLike[str],
    accept_changes: bool = False,
    **options: Any,
) -> RunResult:
    """Score a run's stored episodes another way, as `rollout rescore` does. It needs no env.

    Args:
        directory: The run, which is left as it is.
        out: A new directory for the episodes with their new scores, or an unfinished one.
        accept_changes: Finish `out` although a scorer's code has changed.
        **options: The new `score`, `metrics` or `missing_reward`, and what to require of the
            result, as for `run`. A score that is left out stays as it is stored.

    The result and the errors are those of `run`.
    """
    return await Rescorer(Path(directory), Path(out), accept_changes, **options).run()


@accepts(BranchOptions, ScoreOptions, EnvOptions)
async def branch(
    directory: str | PathLike[str],
    policy: Policy | str | Mapping[str, Any] | None = None,
    *,
    env: Targets | None = None,
    **options: Any,
) -> BranchResult:
    """Go on from a stored episode and give the chance of success, as `rollout branch` does.

    Without `step` it goes on from every step, finds where the episode was lost, and stores the
    curve in the directory for the viewer.

    Args:
        directory: A run or a training record. Its own episodes are left as they are.
        policy: As for `run`. By default the stored one, unless that is code.
        env: Where the env is, as for `Pool`. By default the stored address.
        **options: The episode's `task`, `sample` and `cell`, the `step` to go on from, how many
            `samples` to play, what counts as a success, and the options of the scores and the env.

    Returns:
        The result. If play was stopped, or too many episodes failed, its `problem` says so.

    Raises:
        UsageError: An option is bad, the env may not be replayed, or its replay differs.
        RolloutError: The env cannot be reached.
    """
    where, scores, reach = split_keywords(options, BranchOptions, NewScores, EnvOptions)

    def env_for(cell: Cell) -> EnvSettings:
        chosen = EnvOptions(**with_stored_options(cell, as_played(cell, reach.given())))
        return EnvSettings.from_options(stored_addresses(cell) if env is None else env, chosen)

    plan = BranchPlan(Path(directory), where, env_for, policy, scores, has_env=env is not None)
    return await Brancher(plan).run()


async def preview(spec: RunSpec) -> dict[str, Any]:
    """Return the first request that a run would send its model. It resets the env once."""
    [env] = spec.envs
    [cell] = env.cells
    if not isinstance(cell.policy.policy, ModelPolicy):
        raise UsageError("only a model has a prompt to show; name one with --model")
    task = {**next(iter(await tasks_of(env))), **cell.reset}
    job = cell.rules.job(with_task_seed(task, 0) if cell.samples > 1 else task, 0, 0)
    episode = Episode(dict(job.task), meta=dict(job.meta))
    settings = replace(env.settings, size=1, options=env.settings.options.replace(chaos=0))
    async with (
        Pool.from_settings(settings) as pool,
        opened(cell.policy.policy, EnvInfo(pool.adapter, pool.schema, pool), job.task) as policy,
        pool.session() as session,
    ):
        assert isinstance(policy, ModelPolicy)
        episode.first = await session.reset(**job.task)
        return policy.preview(episode)
