"""What a run directory already holds, and whether a plan may add to it."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rollout_envs.client import ClientAdapter
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError

from ..pool.settings import link_settings
from ..pool.targets import Target
from .format import EPISODES, MANIFEST, Cell, Manifest
from .masking import checksum, masked
from .plan import CellSpec, EnvSpec, RunPlan
from .reader import read_manifest
from .rows import as_json
from .tasks import TaskSet

_ADDRESSES = ("env", "env_vars", "base_url")


def stored_manifest(directory: Path | None) -> Manifest | None:
    if directory is None:
        return None
    if (directory / MANIFEST).exists():
        return read_manifest(directory)
    if (directory / EPISODES).exists():
        raise UsageError(
            f"{directory} has {EPISODES} but no {MANIFEST}; restore it, or choose another directory"
        )
    return None


def describe_cell(env: EnvSpec, tasks: TaskSet, digest: str, cell: CellSpec) -> Cell:
    adapter = env.adapter.client if isinstance(env.adapter, ClientAdapter) else env.adapter
    step_timeout = link_settings(env.adapter, env.timeouts).reply_timeout
    settings = {
        "env": sorted(target.url for target in env.targets),
        "env_vars": sorted({pair for target in env.targets for pair in _variables(target)}) or None,
        "adapter": (adapter if isinstance(adapter, type) else type(adapter)).__name__,
        **masked(cell.policy.identity(env.targets[0])),
        "max_steps": cell.max_steps,
        "penalty": cell.penalty,
        # With a penalty, the timeout decides rewards.
        "step_timeout": None if cell.penalty is None else step_timeout,
        "reset": cell.reset,
    }
    return Cell(
        id=cell.id,
        env=env.name,
        policy=cell.policy_name,
        params=as_json(cell.params),
        episodes=tasks.count * cell.samples,
        tasks=tasks.count,
        samples=cell.samples,
        tasks_sha256=digest,
        settings=as_json(
            {key: value for key, value in settings.items() if value not in (None, {})}
        ),
    )


def next_manifest(
    plan: RunPlan, old: Manifest | None, begun: set[str], cells: list[tuple[Cell, TaskSet]]
) -> Manifest:
    """Only cells that have rows are held to their settings, and they stay on record for good."""
    new = [cell for cell, _ in cells]
    if old is None or not begun:
        started = datetime.now(UTC).isoformat(timespec="seconds")
        return Manifest(
            kind=plan.kind, cells=new, version=version("openenv-rollout"), started=started
        )
    if old.kind != plan.kind:
        raise UsageError(f"{plan.out} holds a {old.kind}; give this {plan.kind} another directory")
    earlier = {cell.id: cell for cell in old.cells if cell.id in begun}
    for cell, tasks in cells:
        was = earlier.pop(cell.id, None)
        if was and (differences := list(_differences(was, cell, tasks, plan.moved))):
            raise UsageError(
                f"cannot resume {plan.out}{f' ({cell.id})' if plan.kind == 'sweep' else ''}: "
                f"{'; '.join(differences)}. Go back to those settings, or choose another directory"
            )
    return old.model_copy(update={"cells": [*new, *earlier.values()]})


def _variables(target: Target) -> list[str]:
    """What a launched server is given. A value may be a secret, marked or not, so none is kept."""
    if isinstance(target, Endpoint):
        return []
    return [
        f"{name} ({checksum(value)})"
        for name, value in target._env.items()
        if value not in target._secrets
    ]


def _differences(was: Cell, now: Cell, tasks: TaskSet, moved: bool) -> Iterator[str]:
    for key in was.settings | now.settings:
        before, after = was.settings.get(key), now.settings.get(key)
        if before != after and not (moved and key in _ADDRESSES):
            hint = " (add --moved if it is the same server)" if key in _ADDRESSES else ""
            yield f"{key} was {_shown(before)} and is now {_shown(after)}{hint}"
    if now.samples < was.samples:
        yield f"samples was {was.samples} and is now {now.samples}, but can only be raised"
    if now.tasks < was.tasks:
        yield f"episodes was {was.tasks} tasks and is now {now.tasks}, but can only be raised"
    elif was.tasks_sha256 != (
        now.tasks_sha256 if now.tasks == was.tasks else tasks.digest(was.tasks)
    ):
        yield f"the first {was.tasks} tasks are not the same, and new ones can only go at the end"


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    return json.dumps(value, ensure_ascii=False)[:200]
