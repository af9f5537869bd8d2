"""Runs and sweeps from Python."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from rollout_envs.registry import AdapterLike

from ..episodes.episode import Policy
from ..episodes.stream import MAX_FAILURE_RATE
from ..pool.pool import Resume
from ..pool.settings import Timeouts
from ..pool.targets import Targets, adapter_for, parse_targets
from .driver import Driver
from .engine import EngineCluster
from .grid import plan_sweep, policy_spec
from .plan import DEFAULT_CONCURRENCY, DEFAULT_MAX_STEPS, CellSpec, EnvPlan, EnvSpec, RunPlan
from .result import RunResult
from .sweep_file import parse_playing, parse_policy
from .tasks import choose_tasks


async def run(
    env: Targets = "builtin:guess",
    policy: Policy | str | Mapping[str, Any] | None = None,
    *,
    tasks: str | PathLike[str] | Iterable[Mapping[str, Any]] | None = None,
    split: str | None = None,
    episodes: int | None = None,
    first_seed: int | None = None,
    reset: Mapping[str, Any] | None = None,
    samples: int = 1,
    max_steps: int = DEFAULT_MAX_STEPS,
    penalty: float | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    out: str | PathLike[str] | None = None,
    retry_failed: bool = False,
    moved: bool = False,
    max_failure_rate: float = MAX_FAILURE_RATE,
    chaos: float = 0.0,
    adapter: AdapterLike = None,
    resume: Resume | None = None,
    reuse: bool = True,
    transport: Literal["ws", "http"] = "ws",
    timeouts: Timeouts | None = None,
    ray: EngineCluster | None = None,
) -> RunResult:
    """Play one policy on one env, as `rollout run` does. If `out` holds this run, finish it.

    `policy` is a function, its name, or a dict like a policy's table in a sweep file. Bad settings
    and a full disk raise. A run that is given up returns, with the reason in its cell's `stopped`.
    """
    plan = plan_run(
        env,
        policy,
        tasks=tasks,
        split=split,
        episodes=episodes,
        first_seed=first_seed,
        reset=dict(reset or {}),
        samples=samples,
        max_steps=max_steps,
        penalty=penalty,
        concurrency=concurrency,
        chaos=chaos,
        max_failure_rate=max_failure_rate,
        adapter=adapter,
        resume=resume,
        reuse=reuse,
        transport=transport,
        timeouts=timeouts,
    )
    plan = stored_at(plan, out, retry_failed=retry_failed, moved=moved)
    return await Driver(plan, ray=ray).run()


async def sweep(
    source: str | PathLike[str] | Mapping[str, Any],
    *,
    out: str | PathLike[str] | None = None,
    retry_failed: bool = False,
    moved: bool = False,
    dry_run: bool = False,
    ray: EngineCluster | None = None,
) -> RunResult:
    """Play a sweep file, or a dict of the same shape, which may also hold functions and objects.

    `dry_run` returns the cells with what is planned and stored, and neither plays nor writes.
    """
    plan = stored_at(plan_sweep(source), out, retry_failed=retry_failed, moved=moved)
    driver = Driver(plan, ray=ray)
    return await (driver.survey() if dry_run else driver.run())


def plan_run(
    env: Targets,
    policy: Any,
    *,
    adapter: AdapterLike,
    resume: Resume | None,
    reuse: bool,
    transport: Literal["ws", "http"],
    timeouts: Timeouts | None,
    max_failure_rate: float,
    **settings: Any,
) -> RunPlan:
    playing, targets = parse_playing(**settings), parse_targets(env)
    spec = policy_spec(None, parse_policy(policy))
    reached = EnvSpec(
        name=", ".join(target.url for target in targets),
        targets=targets,
        adapter=adapter_for(targets, adapter),
        timeouts=timeouts or Timeouts(),
        transport=transport,
        resume=resume,
        reuse=reuse,
        concurrency=playing.concurrency,
        chaos=playing.chaos,
    )
    tasks = choose_tasks(
        tasks=playing.tasks,
        split=playing.split,
        episodes=playing.episodes,
        first_seed=playing.first_seed,
    )
    cell = CellSpec(
        id="run",
        policy_name=spec.name(targets[0]),
        policy=spec,
        samples=playing.samples,
        max_steps=playing.max_steps,
        penalty=playing.penalty,
        reset=playing.reset,
    )
    envs = [EnvPlan(reached, tasks, [cell])]
    return RunPlan(kind="run", envs=envs, out=None, max_failure_rate=max_failure_rate)


def stored_at(
    plan: RunPlan, out: str | PathLike[str] | None, *, retry_failed: bool, moved: bool
) -> RunPlan:
    directory = plan.out if out is None else Path(out)
    return replace(plan, out=directory, retry_failed=retry_failed, moved=moved)
