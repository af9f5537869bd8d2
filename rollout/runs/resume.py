"""Describes a run for its manifest, and checks that it may add to what a directory holds."""

import json
import re
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.client import ClientAdapter
from rollout_transports.errors import UsageError
from rollout_transports.json_values import to_json_value
from rollout_transports.redaction import distinctive_secrets, known_secrets, redacted
from rollout_transports.wire.shape import stated

from ..episodes.rules import Rules
from ..episodes.scoring import Scoring
from ..pool.env_settings import EnvSettings
from ..store.format import EPISODES, MANIFEST, PROMPT_VERSION, REWARD_RULE, Cell, Kind, Manifest
from ..store.masking import checksum, is_same_setting, masked
from ..store.migration import drop_fingerprints, outdated_rules
from ..store.reader import read_manifest
from ..tasks.task_set import TaskSet
from .code_sources import describe_code_change, run_sources, scorers_differ
from .planning import CellSpec, EnvSpec, RunSpec
from .score_spec import score_settings

_ADDRESSES = ("env", "env_vars", "base_url")
_IN_A_NAME = re.compile(r"^(ModelPolicy\(.*), base_url=.*")  # a policy that was given as an object
_SCORES = (*REWARD_RULE, "metrics")


def stored_manifest(directory: Path | None) -> Manifest | None:
    """Return the directory's manifest, or `None` if no run has been begun there."""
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
    """Return the manifest's entry for a planned cell. `digest` is that of its tasks."""
    settings = cell_settings(env.settings, cell.rules, env.scoring)
    reset = redacted(to_json_value(cell.reset), distinctive_secrets(known_secrets()), by_name=True)
    settings |= without_defaults({**masked(cell.policy.identity), "reset": reset})
    return Cell(
        id=cell.id,
        env=env.name,
        policy=cell.label,
        params=to_json_value(cell.params),
        episodes=tasks.count * cell.samples,
        tasks=tasks.count,
        samples=cell.samples,
        tasks_sha256=digest,
        seeds_added=cell.samples > 1,
        settings=settings,
        reads_shapes=env.settings.transport == "http",
        keeps_turns=True,
        prompt_version=PROMPT_VERSION,
        private_episodes=env.settings.hosted,
        readings=list(cell.rules.reads),
        volatile=sorted(env.settings.adapter.volatile),
    )


def cell_settings(env: EnvSettings, rules: Rules, scoring: Scoring) -> dict[str, Any]:
    """Return the settings that decide a cell's results, apart from the policy's."""
    settings = {
        **env_identity(env),
        **rules.decisive(),
        # With a penalty, the timeout and the limit on files decide rewards.
        "step_timeout": None if rules.penalty is None else env.links.reply_timeout,
        "max_disk": None if rules.penalty is None else env.targets[0].max_disk,
        "reuse": (env.hosted and env.options.reuse) or env.targets[0].reuse or None,
        "pack": env.packs or None,
        "meta": sorted(rules.meta) or None,
        **score_settings(scoring),
    }
    return without_defaults(settings)


def env_identity(env: EnvSettings) -> dict[str, Any]:
    """Return the settings that tell one env from another."""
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
    """Return the settings as JSON, without those that are `None` or empty."""
    return dict(
        to_json_value({key: each for key, each in settings.items() if each not in (None, {})})
    )


def new_manifest(kind: Kind, cells: list[Cell]) -> Manifest:
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return Manifest(kind=kind, cells=cells, version=version("openenv-rollout"), started=started)


def next_manifest(
    spec: RunSpec, old: Manifest | None, begun: set[str], cells: list[tuple[Cell, TaskSet]]
) -> Manifest:
    """Return the manifest to write, or raise `UsageError` if the run cannot be resumed.

    Only the cells in `begun`, which have stored rows, must keep their settings. They stay in the
    manifest even if they are no longer played.
    """
    new = [cell for cell, _ in cells]
    sources = run_sources(spec) if spec.out else {}
    for cell in new:
        cell.sources = sources.get(cell.id, {})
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
        drop_fingerprints(was)
        # Only a cell that began without added seeds has to look through its tasks.
        has_seed = was.seeds_added or "seed" in cell.settings.get("reset", {})
        needs_seeds = cell.seeds_added and not has_seed and tasks.lacks_seeds()
        if differences := list(_differences(was, cell, tasks, spec.storage.moved)):
            raise UsageError(
                f"cannot resume {where}: {'; '.join(differences)}. "
                "Go back to those settings, or choose another directory"
            )
        if reason := outdated_rules(was, cell, needs_seeds=needs_seeds):
            raise UsageError(
                f"cannot resume {where}: {reason}. Its episodes can still be reported on and "
                "exported; to play more, choose another directory"
            )
        change = describe_code_change(was.sources, cell.sources)
        if change and not spec.storage.accept_changes:
            hint = " (`rollout rescore` scores stored episodes anew)" * scorers_differ(was, cell)
            raise changed_code_error(f"resume {where}", change + hint)
        if was.sources and not change:
            cell.sources = was.sources  # without the values that turned out to be state
        _carry_over(was, cell)
        if needs_seeds:
            warnings.warn(
                f"resuming {where}: its tasks were played with no seed, and still are, so on a "
                "random env the samples of a task are different problems. In a new directory they "
                "would share a seed",
                stacklevel=1,
            )
    return old.model_copy(update={"cells": [*new, *earlier.values()]})


def plays_alike(was: Cell, now: Cell, tasks: TaskSet, moved: bool) -> bool:
    """Return whether steps that were stored under `was` could have been played under `now`."""
    code = {k: v for k, v in was.sources.items() if not k.startswith(("score: ", "metric "))}
    is_same = was.seeds_added == now.seeds_added and not describe_code_change(code, now.sources)
    return (
        is_same
        and was.prompt_version == now.prompt_version
        and not any(_differences(was, now, tasks, moved))
    )


def changed_code_error(what: str, change: str) -> UsageError:
    """Return the error for a job that cannot continue because the user's code has changed."""
    return UsageError(
        f"cannot {what}: {change}. The stored results are not those of this program, so choose "
        "another directory; or to keep them and go on, add --accept-changes (accept_changes=True)"
    )


def _carry_over(was: Cell, now: Cell) -> None:
    """Copy a stored cell's name, its seeding and what was learned of its env to the planned one."""
    for name in ("seeds_added", "reads_shapes", "wire", "shared_state", "trial", "retried_from"):
        setattr(now, name, getattr(was, name))
    if now.id == "run" and is_unnamed(now) and not is_unnamed(was):
        now.env = was.env


def is_unnamed(cell: Cell) -> bool:
    """Return whether the cell's env is called only by its address."""
    return sorted(cell.env.split(", ")) == cell.settings.get("env")


def _differences(was: Cell, now: Cell, tasks: TaskSet, moved: bool) -> Iterator[str]:
    """Describe each way in which the planned cell would not continue the stored one."""
    for key in was.settings | now.settings:
        before, after = was.settings.get(key), now.settings.get(key)
        is_address = key in _ADDRESSES or (key == "policy" and _same_model(before, after))
        if not (is_same_setting(before, after, key) or (moved and is_address)):
            hint = " (add --moved if it is the same server)" * is_address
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


def _same_model(*names: Any) -> bool:
    """Return whether the names of policies are the same, but for a model's address."""
    return len({_IN_A_NAME.sub(r"\1", str(each)) for each in names}) == 1


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    return json.dumps(redacted(value, (), by_name=True), ensure_ascii=False)[:200]
