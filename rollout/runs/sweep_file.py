"""Reads a sweep file into a plan. Each error says where in the file the mistake is."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError
from rollout_transports.launchers import split_command
from rollout_transports.redaction import masked_command, secrets_in

from ..options import EnvOptions, GateOptions, RunOptions, StorageOptions
from ..options.base import require_known
from ..pool.env_settings import EnvSettings
from ..tasks.user_files import read_text
from ..tasks.values import encode_or_explain
from .planning import (
    AGENT_AXES,
    MAX_CELLS,
    MAX_FILE_BYTES,
    MODEL_AXES,
    PLAY_AXES,
    POLICY_KEYS,
    EnvSpec,
    PolicyPlan,
    RunSpec,
)

TOP_KEYS = [
    *("envs", "policies", "grid", "out", "chaos"),
    *RunOptions.model_fields,
    *GateOptions.model_fields,
]
ENV_KEYS = ["url", "command", *EnvOptions.model_fields, *RunOptions.model_fields]
_TASK_SOURCES = {"tasks", "split", "first_seed"}


def plan_sweep(source: str | PathLike[str] | Mapping[str, Any], **options: Any) -> RunSpec:
    """Plan a sweep file, or a dict of its shape. Paths in a file are relative to it.

    `options` are `StorageOptions` and `GateOptions`, and replace the file's own. Without any `out`,
    a file's results go to runs/ and its name.
    """
    if isinstance(source, Mapping):
        return _plan(dict(source), options, Path(), None)
    path = Path(source)
    text = read_text(path, MAX_FILE_BYTES)
    try:
        tables = tomllib.loads(text)
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply; flatten it") from None
    with _errors_at(str(path)):
        return _plan(tables, options, path.parent, Path("runs", path.stem))


def _plan(
    top: dict[str, Any], given: dict[str, Any], folder: Path, default_out: Path | None
) -> RunSpec:
    require_known(top, TOP_KEYS, "key ")
    env_tables = _tables(top, "envs", "url", ENV_KEYS)
    policy_tables = _tables(top, "policies", "policy", POLICY_KEYS)
    grid, defaults, policies = _read_grid(top.get("grid", {})), RunOptions.take(top), []
    for name, table in policy_tables.items():
        with _errors_at(f"policies.{name}"):
            policies.append(policy := PolicyPlan(name, table, folder))
            if stray := set(policy.chosen.envs or ()) - env_tables.keys():
                raise UsageError(f"no env is named {min(stray)}; use {', '.join(env_tables)}")
    envs: list[EnvSpec] = []
    for name, table in env_tables.items():
        with _errors_at(f"envs.{name}"):
            options = _inherit(RunOptions.take(table), defaults)
            url, command = table.pop("url", None), table.pop("command", None)
            reach = EnvOptions(**{"chaos": top.get("chaos", 0)} | table)
            settings = EnvSettings.from_options(url, reach, command=command, folder=folder)
            envs.append(env := EnvSpec(name, settings, options, folder))
        for policy in policies:
            if policy.chosen.envs is None or name in policy.chosen.envs:
                room = MAX_CELLS - sum(len(each.cells) for each in envs)
                with _errors_at(f"policies.{policy.label}"):
                    env.cells.extend(policy.cells(env, grid, room))
        if not env.cells:
            raise UsageError(f"no policy plays envs.{name}; add it to the envs of one")
    cells = [cell for env in envs for cell in env.cells]
    if unused := grid.keys() - {key for cell in cells for key in cell.params}:
        raise UsageError(f"no policy takes grid.{min(unused)}; remove it, or check its name")
    if len({cell.id for cell in cells}) < len(cells):
        raise UsageError("two cells are the same; remove a repeated value from the grid")
    for env in envs:
        env.settings = _mark_if_shared(env.settings, envs)
    storage, own_out = StorageOptions.take(given), StorageOptions.take(top).out
    if storage.out is None:
        storage = storage.replace(out=default_out if own_out is None else folder / own_out)
    return RunSpec("sweep", envs, GateOptions.take(top).replace(**given), storage)


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _tables(
    top: Mapping[str, Any], section: str, main_key: str, known: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Return a section's tables by name. A value that is no table stands for its `main_key`."""
    given = top.get(section)
    if not (isinstance(given, Mapping) and given and all(isinstance(k, str) for k in given)):
        raise UsageError(f"{section} needs a table for each, written [{section}.NAME]")
    tables = {k: dict(v) if isinstance(v, Mapping) else {main_key: v} for k, v in given.items()}
    for name, table in tables.items():
        _require_keys(table, known, f"{section}.{name}.")
    return tables


def _require_keys(keys: Collection[str], known: Collection[str], prefix: str) -> None:
    for key in keys:
        if key in TOP_KEYS and key not in known:
            fix = "move it to the top of the file, above the first [table]"
            raise UsageError(f"unknown key {prefix}{key} ({fix})")
    require_known(keys, known, f"key {prefix}")


def _inherit(own: RunOptions, defaults: RunOptions) -> RunOptions:
    """Lay an env's options over those at the top of the file."""
    inherited = defaults.given()
    if own.model_fields_set & _TASK_SOURCES:
        inherited = {key: inherited[key] for key in inherited.keys() - _TASK_SOURCES}
    merged = {"reset": defaults.reset | own.reset, "metrics": defaults.metrics | own.metrics}
    return own.replace(**inherited | own.given() | merged)


def _mark_if_shared(settings: EnvSettings, envs: list[EnvSpec]) -> EnvSettings:
    """Note that another env of the sweep, which has its own pool, is at the same address."""
    ours = {each.label for each in settings.targets if not each.own_copy}
    users = sum(any(each.label in ours for each in env.settings.targets) for env in envs)
    if users > 1 and settings.one_per_server:
        raise UsageError("two envs have one address, so a score from a URL could be the other's")
    return replace(settings, shared=settings.shared or users > 1)


def _read_grid(grid: object) -> dict[str, list[Any]]:
    """Return the values of each axis. TOML reads `reset.length` as a table within the grid."""
    if not isinstance(grid, Mapping):
        raise UsageError("grid is a table of lists; write it as [grid]")
    axes: dict[str, Any] = {}
    for key, values in grid.items():
        nested = key in ("reset", "args") and isinstance(values, Mapping)
        axes |= {f"{key}.{k}": values[k] for k in values} if nested else {str(key): values}
    if secret := next((key for key in axes if secrets_in(axes[key], key)), None):
        raise UsageError(f"{secret} would be shown in the cells' names; read it from a variable")
    if named := axes.keys() & {"model", "base_url"}:
        raise UsageError(
            f"grid.{min(named)} cannot be varied; give each model a [policies.NAME], "
            "and list its replicas in its base_url"
        )
    for key, values in axes.items():
        if not key.startswith(("reset.", "args.")):
            _require_keys(
                [key], [*PLAY_AXES, *MODEL_AXES, *AGENT_AXES, "reset.NAME", "args.NAME"], "grid."
            )
        if not (isinstance(values, list) and values):
            raise UsageError(f"grid.{key} is a list of the values to try; write it like [1, 2]")
        encode_or_explain({key: values}, f"grid.{key}")
        with _errors_at("grid"):
            for value in values if key in PLAY_AXES else ():
                RunOptions(**{key: value})
            for value in values if key == "harness_command" else ():
                if masked_command(words := split_command(value)) != words:
                    raise UsageError(
                        "a secret in harness_command would be shown in the cells' names; "
                        "pass it in a variable, with agent_env"
                    )
    return dict(sorted(axes.items()))  # so that a cell's id outlives a reordering of the file
