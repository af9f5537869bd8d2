"""From a sweep's tables to its plan: envs, by policies, by the grid points that concern them."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..agents.options import ModelOptions
from .env_table import env_spec
from .masking import is_credential
from .plan import CellSpec, EnvPlan, EnvSpec, RunPlan
from .policy_spec import FunctionSpec, ModelSpec, PolicySpec
from .sweep_file import (
    EnvTable,
    Playing,
    PolicyTable,
    SweepFile,
    parse_playing,
    parse_sweep,
    read_sweep_file,
    unknown_key,
)
from .tasks import checked_json, choose_tasks

MAX_CELLS = 1000

_SOURCES = {"tasks", "split", "first_seed"}
_OF_PLAYING = ["max_steps", "penalty"]
_OF_MODELS = sorted(
    ModelOptions.model_fields.keys() - {"api_key_env", "concurrency", "timeout", "retry"}
)


def plan_sweep(source: str | PathLike[str] | Mapping[str, Any]) -> RunPlan:
    """Paths in a file are relative to it. Without `out`, its results go to runs/ and its name."""
    if isinstance(source, Mapping):
        return _plan(parse_sweep(source), Path(), None)
    path = Path(source)
    tables = read_sweep_file(path)
    with _within(str(path)):
        return _plan(parse_sweep(tables), path.parent, Path("runs", path.stem))


def policy_spec(name: str | None, table: PolicyTable) -> PolicySpec:
    options = table.model_extra or {}
    if table.model is None:
        if stray := [*options, *(["base_url"] if table.base_url else [])]:
            raise UsageError(f"{stray[0]} is a model's setting; name the model, or leave it out")
        return FunctionSpec(name if table.policy is None else table.policy, table.args)
    if table.policy is not None or table.args:
        raise UsageError("a model takes the place of a policy function and its args; give one")
    if not table.base_url:
        raise UsageError("a model needs its base URL, such as http://127.0.0.1:8080/v1")
    return ModelSpec(table.model, table.base_url, options)


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _plan(sweep: SweepFile, folder: Path, usual_out: Path | None) -> RunPlan:
    grid, policies = _flatten(sweep.grid), {}
    for name, table in sweep.policies.items():
        with _within(f"policies.{name}"):
            policies[name] = policy_spec(name, table)
            if stray := set(table.envs or ()) - sweep.envs.keys():
                raise UsageError(f"no env is named {min(stray)}; use {', '.join(sweep.envs)}")

    envs: list[EnvPlan] = []
    room = MAX_CELLS
    for name, own in sweep.envs.items():
        with _within(f"envs.{name}"):
            playing = _inherit(own, sweep)
            checked_json(playing.reset, "reset")
            env, tasks = env_spec(name, playing, folder), playing.tasks
            chosen = choose_tasks(
                tasks=folder / tasks if isinstance(tasks, str) else tasks,
                split=playing.split,
                episodes=playing.episodes,
                first_seed=playing.first_seed,
            )
        cells: list[CellSpec] = []
        for label, policy in policies.items():
            if (only := sweep.policies[label].envs) is None or name in only:
                with _within(f"policies.{label}"):
                    cells += _cells(env, playing, label, policy, grid, room - len(cells))
        if not cells:
            raise UsageError(f"no policy plays envs.{name}; add it to the envs of one")
        envs.append(EnvPlan(env, chosen, cells))
        room -= len(cells)

    cells = [cell for env in envs for cell in env.cells]
    if unused := grid.keys() - {key for cell in cells for key in cell.params}:
        raise UsageError(f"no policy takes grid.{min(unused)}; remove it, or check its name")
    if len({cell.id for cell in cells}) < len(cells):
        raise UsageError("two cells are the same; remove a repeated value from the grid")
    out = usual_out if sweep.out is None else folder / sweep.out
    return RunPlan(kind="sweep", envs=envs, out=out, max_failure_rate=sweep.max_failure_rate)


def _inherit(env: EnvTable, sweep: SweepFile) -> EnvTable:
    keys = sweep.model_fields_set & Playing.model_fields.keys() - env.model_fields_set
    if env.model_fields_set & _SOURCES:
        keys -= _SOURCES
    inherited = {key: getattr(sweep, key) for key in keys}
    return env.model_copy(update=inherited | {"reset": sweep.reset | env.reset})


def _flatten(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    """TOML reads `reset.length` as a table within the grid."""
    flat: dict[str, Any] = {}
    for key, values in grid.items():
        nested = key in ("reset", "args") and isinstance(values, Mapping)
        flat |= {f"{key}.{inner}": values[inner] for inner in values} if nested else {key: values}
    known = [*_OF_PLAYING, *_OF_MODELS]
    for key, values in flat.items():
        if key not in known and not key.startswith(("reset.", "args.")):
            raise UsageError(unknown_key("grid.", key, [*known, "reset.NAME", "args.NAME"]))
        if not (isinstance(values, list) and values):
            raise UsageError(f"grid.{key} is a list of the values to try; write it like [1, 2]")
        checked_json({key: values}, f"grid.{key}")
        with _within("grid"):
            for value in values if key in _OF_PLAYING else ():
                parse_playing(**{key: value})
    return dict(sorted(flat.items()))  # so that a cell's id outlives a reordering of the file


def _cells(
    env: EnvSpec,
    playing: Playing,
    label: str,
    policy: PolicySpec,
    grid: dict[str, list[Any]],
    room: int,
) -> Iterator[CellSpec]:
    if secret := next(filter(is_credential, grid), None):
        raise UsageError(f"{secret} would be shown in the cells' names; read it from a variable")
    axes = {key: values for key, values in grid.items() if _concerns(key, policy, env)}
    if math.prod(map(len, axes.values())) > room:
        raise UsageError(f"the sweep has over {MAX_CELLS:,} cells; shrink the grid, or split it")
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        rules = {key: point.get(key, getattr(playing, key)) for key in _OF_PLAYING}
        here = parse_playing(**rules, reset=playing.reset | _under("reset.", point))
        if isinstance(policy, ModelSpec):
            options = {key: point[key] for key in _OF_MODELS if key in point}
            tuned: PolicySpec = replace(policy, options={**policy.options, **options})
        else:
            tuned = replace(policy, args={**policy.args, **_under("args.", point)})
        tuned.load(env.targets[0], env.adapter)
        where = ",".join(f"{key}={_label(value)}" for key, value in point.items())
        yield CellSpec(
            id="/".join(filter(None, [env.name, label, where])),
            policy_name=label,
            policy=tuned,
            params=point,
            samples=playing.samples,
            max_steps=here.max_steps,
            penalty=here.penalty,
            reset=here.reset,
        )


def _concerns(key: str, policy: PolicySpec, env: EnvSpec) -> bool:
    if key.startswith("args."):
        keyword, target = key.removeprefix("args."), env.targets[0]
        return isinstance(policy, FunctionSpec) and policy.takes(keyword, target, env.adapter)
    return key not in _OF_MODELS or isinstance(policy, ModelSpec)


def _under(prefix: str, point: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): point[key] for key in point if key.startswith(prefix)}


def _label(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # 1 and 1.0 are one point
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
