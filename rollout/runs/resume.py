"""What a run directory already holds, and whether a run may add to it."""

import json
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rollout_envs.adapter import Adapter
from rollout_envs.client import ClientAdapter
from rollout_transports.errors import UsageError
from rollout_transports.wire.shape import stated

from ..episodes.rules import Rules
from ..episodes.scoring import Scoring
from ..pool.env_settings import EnvSettings
from .format import EPISODES, MANIFEST, REWARD_RULE, Cell, Kind, Manifest
from .masking import checksum, masked
from .policy_spec import BATCHED
from .reader import read_manifest
from .rows import as_json
from .score_spec import score_settings
from .specs import CellSpec, EnvSpec, RunSpec
from .tasks import TaskSet

_ADDRESSES = ("env", "env_vars", "base_url")
_SCORES = (*REWARD_RULE, "metrics")
_BATCHED_IN_FORMAT_1 = "rollout.training.batching:_Batched"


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
    settings = cell_settings(env.settings, cell.rules, env.scoring)
    settings |= without_defaults({**masked(cell.policy.identity), "reset": cell.reset})
    return Cell(
        id=cell.id,
        env=env.name,
        policy=cell.label,
        params=as_json(cell.params),
        episodes=tasks.count * cell.samples,
        tasks=tasks.count,
        samples=cell.samples,
        tasks_sha256=digest,
        seeds_added=cell.samples > 1,
        settings=settings,
        reads_shapes=env.settings.transport == "http",
        keeps_turns=True,
        readings=list(cell.rules.reads),
        volatile=sorted(env.settings.adapter.volatile),
    )


def cell_settings(env: EnvSettings, rules: Rules, scoring: Scoring) -> dict[str, Any]:
    """All but the policy that decides a cell's results."""
    settings = {
        **env_identity(env),
        "max_steps": rules.max_steps,
        "penalty": rules.penalty,
        # With a penalty, the timeout decides rewards.
        "step_timeout": None if rules.penalty is None else env.links.reply_timeout,
        "same_start": rules.same_start or None,
        "meta": sorted(rules.meta) or None,
        **score_settings(scoring),
    }
    return without_defaults(settings)


def env_identity(env: EnvSettings) -> dict[str, Any]:
    # A variable's value may be a secret, marked or not, so none is kept.
    variables = {f"{k} ({checksum(v)})" for it in env.targets for k, v in it.variables.items()}
    return {
        "env": sorted(target.label for target in env.targets),
        "env_vars": sorted(variables) or None,
        "adapter": adapter_name(env.adapter),
        "wire": stated(env.wire),
    }


def adapter_name(adapter: Adapter) -> str:
    return (adapter.client if isinstance(adapter, ClientAdapter) else type(adapter)).__name__


def without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(as_json({key: each for key, each in settings.items() if each not in (None, {})}))


def new_manifest(kind: Kind, cells: list[Cell]) -> Manifest:
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return Manifest(kind=kind, cells=cells, version=version("openenv-rollout"), started=started)


def next_manifest(
    spec: RunSpec, old: Manifest | None, begun: set[str], cells: list[tuple[Cell, TaskSet]]
) -> Manifest:
    """Only cells that have rows are held to their settings, and they stay on record for good."""
    new = [cell for cell, _ in cells]
    if old is None or not begun:
        return new_manifest(spec.kind, new)
    if old.kind != spec.kind:
        held = "training job" if old.kind == "training" else old.kind
        raise UsageError(f"{spec.out} holds a {held}; give this {spec.kind} another directory")
    earlier = {cell.id: cell for cell in old.cells if cell.id in begun}
    for cell, tasks in cells:
        if (was := earlier.pop(cell.id, None)) is None:
            continue
        where = f"{spec.out}{f' ({cell.id})' if spec.kind == 'sweep' else ''}"
        cautions = list(_carry_over(was, cell, tasks))
        if differences := list(_differences(was, cell, tasks, spec.moved)):
            raise UsageError(
                f"cannot resume {where}: {'; '.join(differences)}. "
                "Go back to those settings, or choose another directory"
            )
        for caution in cautions:
            warnings.warn(f"resuming {where}: {caution}", stacklevel=1)
    return old.model_copy(update={"cells": [*new, *earlier.values()]})


def _carry_over(was: Cell, now: Cell, tasks: TaskSet) -> Iterator[str]:
    """Bring a stored cell up to date, and keep its name and seeding. Yields what to warn of."""
    if was.settings.get("policy") == _BATCHED_IN_FORMAT_1:
        was.settings["policy"] = BATCHED
    before, after = was.settings.get("wraps", {}), now.settings.get("wraps", {})
    if after and not before:
        yield (
            f"it stored only the policy's class, so nothing shows that {_shown(after)} played its "
            "episodes. If another function did, choose another directory"
        )
    if before or after:  # an attribute that is set only at times is state, and no difference
        was.settings["wraps"], now.settings["wraps"] = after | before, before | after
    now.shared_state = was.shared_state
    if now.reads_shapes and not was.reads_shapes:
        now.reads_shapes = False
        yield (
            "its episodes were played without reading the HTTP server's shape, and one written by "
            "hand may have ignored their actions or tasks. If so, choose another directory"
        )
    now.keeps_turns = was.keeps_turns
    if had_old_agent(was):
        yield (
            "its model was played under older rules: a draft in its reasoning could be played, the "
            "env's metadata was shown, a plain answer after tools was a forfeit, and a full "
            "context could go unscored. The rest is played under today's. To have one rule for "
            "all, choose another directory"
        )
    if now.id == "run" and is_unnamed(now) and not is_unnamed(was):
        now.env = was.env
    wanted, now.seeds_added = now.seeds_added, was.seeds_added
    reset = now.settings.get("reset", {})
    if wanted and not was.seeds_added and "seed" not in reset and tasks.lacks_seeds():
        yield (
            "its tasks were played with no seed, and still are, so on a random env the samples of "
            "a task are different problems. In a new directory they would share a seed"
        )


def had_old_agent(cell: Cell) -> bool:
    is_a_model = "model" in cell.settings or "ModelPolicy(" in str(cell.settings)
    return is_a_model and not cell.keeps_turns


def is_unnamed(cell: Cell) -> bool:
    return sorted(cell.env.split(", ")) == cell.settings.get("env")


def _differences(was: Cell, now: Cell, tasks: TaskSet, moved: bool) -> Iterator[str]:
    for key in was.settings | now.settings:
        before, after = was.settings.get(key), now.settings.get(key)
        if before != after and not (moved and key in _ADDRESSES):
            hint = " (add --moved if it is the same server)" if key in _ADDRESSES else ""
            hint += " (`rollout rescore` scores stored episodes another way)" * (key in _SCORES)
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
