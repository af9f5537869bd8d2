"""Runs and sweeps from Python."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from rollout_envs.adapters.registry import AdapterLike
from rollout_transports.link import MAX_REPLY_BYTES
from rollout_transports.wire.shape import WireLike

from ..episodes.backend import Cluster
from ..episodes.episode import Policy
from ..episodes.figures import MAX_UNKNOWN
from ..episodes.group import meta_names
from ..episodes.rules import MAX_FAILURE_RATE
from ..episodes.scoring import SCORE_TIMEOUT, Score
from ..pool.env_settings import MAX_HANDSHAKES, Resume, Transport
from ..pool.settings import RetryPolicy, Timeouts
from ..pool.targets import Targets
from .driver import Driver
from .planning import plan_run, plan_sweep, stored_at
from .result import RunResult
from .sweep_file import DEFAULT_CONCURRENCY, EnvTable, parse_table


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
    same_start: bool = False,
    max_steps: int | None = None,
    penalty: float | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    out: str | PathLike[str] | None = None,
    retry_failed: bool = False,
    retry_episodes: Iterable[str | int] = (),
    moved: bool = False,
    accept_changes: bool = False,
    max_failure_rate: float = MAX_FAILURE_RATE,
    max_unknown: float = MAX_UNKNOWN,
    chaos: float = 0.0,
    adapter: AdapterLike = None,
    resume: Resume | None = None,
    reuse: bool | None = None,
    transport: Transport | None = None,
    wire: WireLike = None,
    timeouts: Timeouts | None = None,
    retry: RetryPolicy | None = None,
    max_handshakes: int = MAX_HANDSHAKES,
    max_reply_bytes: int = MAX_REPLY_BYTES,
    policy_timeout: float | None = None,
    score: Score | Mapping[str, Any] | None = None,
    metrics: Mapping[str, Score | Mapping[str, Any]] | None = None,
    missing_reward: float | None = None,
    score_timeout: float = SCORE_TIMEOUT,
    forfeit_reward: float | None = None,
    meta: Iterable[str] = (),
    name: str | None = None,
    ray: Cluster | None = None,
) -> RunResult:
    """Play one policy on one env, as `rollout run` does. If `out` holds this run, finish it.

    `penalty`, `max_failure_rate`, `ray` and the arguments from `policy_timeout` to
    `meta` are as for `collect`.
    `env` and the arguments from `adapter` to `max_reply_bytes` are as for `Pool`.

    Args:
        policy: A function, its name, a `ModelPolicy`, or a dict like a sweep file's policy table.
        tasks: Reset arguments, or a file of them. Without it or `split`, the tasks are seeds.
        split: Take the tasks from this split of the server's Task API.
        episodes: How many seeds, or how many tasks from the start of the others.
        first_seed: Count the seeds from here.
        reset: Arguments to add to every task.
        samples: Episodes of each task. They share a seed, which is derived if the task has none.
        same_start: Make a task's samples forks of one reset, as `Session.fork` does.
        max_steps: Truncate an episode here. Without it, one that reaches 1,000 steps is unknown.
        concurrency: Sessions at once.
        out: The run directory. Without one, nothing is stored.
        retry_failed: Play the directory's failed episodes again.
        retry_episodes: Play these again, if they failed or paid the penalty: `"penalised"`, an
            outcome, a task's index, or `"7.0"` for the first sample of task 7.
        moved: Resume although a server's address is new.
        accept_changes: Resume although the policy's, a scorer's or a hosted env's code has changed.
        max_unknown: The share of a cell's episodes that may be unknown while it is still `ok`.
        chaos: The share of requests to cut.
        name: What reports call the env. Runs are compared only under one name.

    Returns:
        The result. A run that was given up returns too, with the reason in its cell's `stopped`.

    Raises:
        UsageError: A setting is bad, or differs from what `out` holds.
        RolloutError: The directory cannot be written.
    """
    # Most of the arguments are keys of an env's table in a sweep file.
    keys = {key: value for key, value in locals().items() if key in EnvTable.model_fields}
    keys |= {"url": env, "reset": dict(reset or {}), "meta": list(meta_names(meta))}
    keys |= {"same_start": bool(same_start), "reuse": None if reuse is None else bool(reuse)}
    keys["metrics"] = dict(metrics) if isinstance(metrics, Mapping) else metrics or {}
    table = parse_table(EnvTable, keys)
    spec = plan_run(table, table.settings(), policy, name, max_failure_rate, max_unknown)
    spec = stored_at(spec, out, retry_failed, retry_episodes, moved, accept_changes)
    return await Driver(spec, ray).run()


async def sweep(
    source: str | PathLike[str] | Mapping[str, Any],
    *,
    out: str | PathLike[str] | None = None,
    retry_failed: bool = False,
    retry_episodes: Iterable[str | int] = (),
    moved: bool = False,
    accept_changes: bool = False,
    max_unknown: float | None = None,
    dry_run: bool = False,
    ray: Cluster | None = None,
) -> RunResult:
    """Play a sweep file, or a dict of the same shape, which may also hold functions and objects.

    `dry_run` returns the cells with what is planned and stored, and neither plays nor writes.
    `max_unknown` replaces the file's. The other arguments, the result and the errors are those of
    `run`.
    """
    spec = plan_sweep(source, max_unknown)
    driver = Driver(stored_at(spec, out, retry_failed, retry_episodes, moved, accept_changes), ray)
    return await (driver.dry_run() if dry_run else driver.run())
