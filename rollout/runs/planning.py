"""From a sweep's tables to its specs: envs, by policies, by the grid points that concern them."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import anyio

from rollout_transports.errors import UsageError
from rollout_transports.redaction import secrets_in

from ..agents.options import PLUMBING, ModelOptions
from ..episodes.figures import checked_max_unknown
from ..episodes.group import meta_names
from ..episodes.named_policies import find_policy
from ..episodes.rules import DEFAULT_MAX_STEPS, REWARD, Rules
from ..models.budget import RunBudget
from ..pool.env_settings import EnvSettings
from ..store.retry import Retry
from ..tasks.sources import located
from ..tasks.task_set import choose_tasks
from ..tasks.user_files import read_text
from ..tasks.values import checked_json
from .policy_spec import PolicySpec, function_spec, model_spec, takes
from .score_spec import scoring_for
from .specs import CellSpec, EnvSpec, RunSpec
from .sweep_file import (
    MAX_FILE_BYTES,
    EnvTable,
    Playing,
    PolicyTable,
    SweepFile,
    check_options,
    parse_table,
    read_sweep_file,
    unknown_key,
)

MAX_CELLS = 1000

_SOURCES = {"tasks", "split", "first_seed"}
_OF_PLAYING = ["max_steps", "penalty"]
_OF_MODELS = sorted(ModelOptions.model_fields.keys() - PLUMBING)


def plan_sweep(
    source: str | PathLike[str] | Mapping[str, Any], max_unknown: float | None = None
) -> RunSpec:
    """Paths in a file are relative to it. Without `out`, its results go to runs/ and its name."""
    given = {} if max_unknown is None else {"max_unknown": checked_max_unknown(max_unknown)}
    if isinstance(source, Mapping):
        return _plan(parse_table(SweepFile, {**source, **given}), Path(), None)
    path = Path(source)
    tables = read_sweep_file(path)
    with _within(str(path)):
        return _plan(parse_table(SweepFile, tables | given), path.parent, Path("runs", path.stem))


def plan_run(
    playing: Playing,
    settings: EnvSettings,
    policy: Any,
    name: str | None,
    max_failure_rate: float,
    max_unknown: float,
) -> RunSpec:
    """A sweep of one cell, whose env and policy have no names unless they are given some."""
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise UsageError("name is what reports call the env; give some text, or leave it out")
    spec = _env(name or settings.label, playing, settings, Path())
    table = parse_table(PolicyTable, policy)
    check_options("", table)
    [cell] = _Policy(None, table).cells(spec, playing, {}, 1)
    spec.cells.append(replace(cell, id="run", label=cell.policy.name))
    return RunSpec("run", [spec], max_failure_rate, checked_max_unknown(max_unknown))


def stored_at(
    spec: RunSpec,
    out: str | PathLike[str] | None,
    retry_failed: bool,
    retry_episodes: Iterable[str | int],
    moved: bool,
    accept_changes: bool,
) -> RunSpec:
    directory = spec.out if out is None else Path(out)
    retry = Retry.parse(retry_failed, retry_episodes)
    return replace(spec, out=directory, retry=retry, moved=moved, accept_changes=accept_changes)


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _plan(sweep: SweepFile, folder: Path, usual_out: Path | None) -> RunSpec:
    grid, policies = _flatten(sweep.grid), []
    for name, table in sweep.policies.items():
        check_options(f"policies.{name}.", table)
        with _within(f"policies.{name}"):
            policies.append(_Policy(name, table, folder))
            if stray := set(table.envs or ()) - sweep.envs.keys():
                raise UsageError(f"no env is named {min(stray)}; use {', '.join(sweep.envs)}")
    envs: list[EnvSpec] = []
    for name, own in sweep.envs.items():
        with _within(f"envs.{name}"):
            playing = _inherit(own, sweep)
            envs.append(env := _env(name, playing, playing.settings(folder), folder))
        for policy in policies:
            if policy.table.envs is None or name in policy.table.envs:
                room = MAX_CELLS - sum(len(each.cells) for each in envs)
                with _within(f"policies.{policy.label}"):
                    env.cells.extend(policy.cells(env, playing, grid, room))
        if not env.cells:
            raise UsageError(f"no policy plays envs.{name}; add it to the envs of one")
    cells = [cell for env in envs for cell in env.cells]
    if unused := grid.keys() - {key for cell in cells for key in cell.params}:
        raise UsageError(f"no policy takes grid.{min(unused)}; remove it, or check its name")
    if len({cell.id for cell in cells}) < len(cells):
        raise UsageError("two cells are the same; remove a repeated value from the grid")
    out = usual_out if sweep.out is None else folder / sweep.out
    envs = [replace(env, settings=_among(env.settings, envs)) for env in envs]
    return RunSpec("sweep", envs, sweep.max_failure_rate, sweep.max_unknown, out)


def _env(name: str, table: Playing, settings: EnvSettings, folder: Path) -> EnvSpec:
    checked_json(table.reset, "reset")
    tasks = choose_tasks(
        tasks=located(table.tasks, folder),
        split=table.split,
        episodes=table.episodes,
        first_seed=table.first_seed,
        meta=meta_names(table.meta),
    )
    scoring = scoring_for(
        settings.adapter, table.score, table.metrics, table.missing_reward, table.score_timeout
    )
    settings = replace(
        settings,
        size=table.concurrency,
        chaos=table.chaos,
        one_per_server=scoring.reads_a_url and not settings.hosted,
    )
    return EnvSpec(name, settings, tasks, scoring, [])


def _among(settings: EnvSettings, envs: list[EnvSpec]) -> EnvSettings:
    """Each env has a pool of its own, and two may be at one address."""
    ours = {each.label for each in settings.targets if not each.own_copy}
    users = sum(any(each.label in ours for each in env.settings.targets) for env in envs)
    if users > 1 and settings.one_per_server:
        raise UsageError("two envs have one address, so a score from a URL could be the other's")
    return replace(settings, shared=settings.shared or users > 1)


def _inherit(env: EnvTable, sweep: SweepFile) -> EnvTable:
    keys = sweep.model_fields_set & Playing.model_fields.keys() - env.model_fields_set
    if env.model_fields_set & _SOURCES:
        keys -= _SOURCES
    inherited = {key: getattr(sweep, key) for key in keys}
    merged = {"reset": sweep.reset | env.reset, "metrics": sweep.metrics | env.metrics}
    return env.model_copy(update=inherited | merged)


def _flatten(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    """TOML reads `reset.length` as a table within the grid."""
    flat: dict[str, Any] = {}
    for key, values in grid.items():
        nested = key in ("reset", "args") and isinstance(values, Mapping)
        flat |= {f"{key}.{inner}": values[inner] for inner in values} if nested else {key: values}
    if secret := next((key for key in flat if secrets_in(flat[key], key)), None):
        raise UsageError(f"{secret} would be shown in the cells' names; read it from a variable")
    known = [*_OF_PLAYING, *_OF_MODELS]
    for key, values in flat.items():
        if key not in known and not key.startswith(("reset.", "args.")):
            raise UsageError(unknown_key("grid.", key, [*known, "reset.NAME", "args.NAME"]))
        if not (isinstance(values, list) and values):
            raise UsageError(f"grid.{key} is a list of the values to try; write it like [1, 2]")
        checked_json({key: values}, f"grid.{key}")
        with _within("grid"):
            for value in values if key in _OF_PLAYING else ():
                parse_table(Playing, {key: value})
    return dict(sorted(flat.items()))  # so that a cell's id outlives a reordering of the file


class _Policy:
    """One policy's table. Without a `policy` key, its `label` names the function."""

    def __init__(self, label: str | None, table: PolicyTable, folder: Path = Path()) -> None:
        self.label, self.table = label, table
        self._function = label if table.policy is None else table.policy
        self._options = options = _with_files(table, folder)
        self._price: float | None = None  # of a function's forfeit; a model has its own option
        if table.model is None:
            own = {"forfeit_reward": options.pop("forfeit_reward", None)}
            self._price = parse_table(Playing, own).forfeit_reward
            if stray := [*options, *(["base_url"] if table.base_url else [])]:
                raise UsageError(
                    f"{stray[0]} is a model's setting; name the model, or leave it out"
                )
        elif table.policy is not None or table.args:
            raise UsageError("a model takes the place of a policy function and its args; give one")
        elif not table.base_url:
            raise UsageError("a model needs its base URL, such as http://127.0.0.1:8080/v1")
        else:  # the limit is the model's, however many envs and grid points it plays
            keys = options.keys() & {"concurrency", "run_tokens"}
            limits = ModelOptions(**{key: options[key] for key in keys})
            self._limiter = anyio.Semaphore(limits.concurrency) if limits.concurrency else None
            self._budget = RunBudget(limits.run_tokens)

    def cells(
        self, env: EnvSpec, playing: Playing, grid: dict[str, list[Any]], room: int
    ) -> Iterator[CellSpec]:
        axes = {key: values for key, values in grid.items() if self._takes(key, env.settings)}
        if math.prod(map(len, axes.values())) > room:
            raise UsageError(
                f"the sweep has over {MAX_CELLS:,} cells; shrink the grid, or split it"
            )
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            here = parse_table(Playing, {k: point.get(k, getattr(playing, k)) for k in _OF_PLAYING})
            where = ",".join(f"{key}={_label(value)}" for key, value in point.items())
            yield CellSpec(
                id="/".join(filter(None, [env.name, self.label, where])),
                label=self.label or "",
                policy=self._at(point, env.settings),
                params=point,
                samples=playing.samples,
                rules=Rules(
                    max_steps=here.max_steps or DEFAULT_MAX_STEPS,
                    max_steps_given=here.max_steps is not None,
                    forfeit_reward=playing.forfeit_reward if self._price is None else self._price,
                    penalty=here.penalty,
                    policy_timeout=playing.policy_timeout,
                    meta=meta_names(playing.meta),
                    reads=env.scoring.reads,
                    seeks_score=env.scoring.specs[REWARD] == "sum",
                    same_start=playing.same_start,
                ),
                reset=playing.reset | _under("reset.", point),
            )

    def _takes(self, key: str, env: EnvSettings) -> bool:
        if self.table.model is not None:
            return not key.startswith("args.")
        if key.startswith("args."):
            return takes(find_policy(self._function, env), key.removeprefix("args."))
        return key not in _OF_MODELS

    def _at(self, point: Mapping[str, Any], env: EnvSettings) -> PolicySpec:
        table = self.table
        if table.model is None:
            return function_spec(self._function, table.args | _under("args.", point), env)
        options = self._options | {key: point[key] for key in _OF_MODELS if key in point}
        return model_spec(table.model, table.base_url, options, self._limiter, self._budget)


def _with_files(table: PolicyTable, folder: Path) -> dict[str, Any]:
    """Its model's options. Paths are relative to `folder`."""
    options = dict(table.model_extra or {})
    if isinstance(ca_file := options.get("ca_file"), str):
        options["ca_file"] = folder / ca_file
    if table.template_file is not None:
        if "template" in options:
            raise UsageError("both a template and a template_file are given; choose one")
        text = read_text(folder / table.template_file, MAX_FILE_BYTES)
        options["template"] = text.replace("\r\n", "\n").strip("\n")
    return options


def _under(prefix: str, point: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): point[key] for key in point if key.startswith(prefix)}


def _label(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # 1 and 1.0 are one point
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
