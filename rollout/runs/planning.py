"""Turns options into the cells of a run: each env, by each policy, by each point of the grid."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rollout_transports.errors import UsageError

from ..agents.harness.harness import Harness
from ..agents.policy import ModelPolicy
from ..episodes.named_policies import find_policy
from ..episodes.rules import REWARD, Rules
from ..options import (
    GateOptions,
    HarnessOptions,
    ModelOptions,
    PolicyOptions,
    RunOptions,
    ServerOptions,
    StorageOptions,
)
from ..options.base import require_known
from ..options.play import DEFAULT_MAX_STEPS
from ..pool.env_settings import EnvSettings
from ..store.format import Kind
from ..store.retry import Retry
from ..tasks.task_set import choose_tasks
from ..tasks.user_files import read_text
from ..tasks.values import encode_or_explain
from .gate import Gate
from .policy_spec import (
    PolicySpec,
    bound_agent,
    function_spec,
    harness_spec,
    model_spec,
    takes_keyword,
)
from .score_spec import scoring_for

_Model = TypeVar("_Model", bound=ModelPolicy)

MAX_CELLS = 1000
MAX_FILE_BYTES = 16 * 2**20

POLICY_KEYS = [*PolicyOptions.model_fields, *ModelOptions.model_fields]
PLAY_AXES = ["max_steps", "penalty"]
"""The options that a grid can vary for every policy."""
MODEL_AXES = [k for k in ModelOptions.model_fields if ModelOptions.usage(k).affects_results]
"""The options that a grid can vary for a model."""
AGENT_AXES = list(HarnessOptions.model_fields)
"""The options with which a grid plays each model under several agents."""


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """One policy on one env, at the grid point `params`. `reset` is added to every task."""

    id: str
    label: str
    policy: PolicySpec
    params: Mapping[str, Any]
    samples: int
    rules: Rules
    reset: Mapping[str, Any]


class EnvSpec:
    """One env and its cells, which all play the same tasks and share its sessions.

    The path of a task file is relative to `folder`.
    """

    def __init__(self, name: str, settings: EnvSettings, options: RunOptions, folder: Path) -> None:
        encode_or_explain(options.reset, "reset")
        self.name, self.options = name, options
        self.cells: list[CellSpec] = []
        self.tasks = choose_tasks(options, options.meta, folder)
        self.scoring = scoring_for(settings.adapter, options)
        settings = settings.scored_by_url() if self.scoring.reads_a_url else settings
        self.settings = replace(settings, size=options.concurrency)


class RunSpec:
    """All the envs of a run or a sweep, what its result must meet, and where it is stored."""

    def __init__(
        self, kind: Kind, envs: list[EnvSpec], gate: GateOptions, storage: StorageOptions
    ) -> None:
        self.kind, self.envs, self.gate, self.storage = kind, envs, Gate(gate), storage
        self.gate.require_known({name for env in envs for name in env.options.metrics})
        self.out = None if storage.out is None else Path(storage.out)
        self.retry = Retry.parse(storage.retry_failed, storage.retry_episodes)
        resuming = storage.replace(out=None, retry_episodes=tuple(self.retry.names)).changed()
        if resuming and self.out is None:
            raise UsageError(f"{min(resuming)} needs the run's directory; add --out DIR (out=)")


def plan_run(
    settings: EnvSettings,
    policy: Any,
    name: str | None,
    options: RunOptions,
    gate: GateOptions,
    storage: StorageOptions,
) -> RunSpec:
    """Plan a run, which is a sweep of one cell. `policy` is a function, its name or its table."""
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise UsageError("name is what reports call the env; give some text, or leave it out")
    env = EnvSpec(name or settings.label, settings, options, Path())
    [cell] = PolicyPlan(None, policy_table(policy), Path()).cells(env, {}, 1)
    env.cells.append(replace(cell, id="run", label=cell.policy.name))
    return RunSpec("run", [env], gate, storage)


def policy_table(policy: Any) -> Mapping[str, Any]:
    """Return the table for a policy that is given as a function, its name or its table."""
    table = policy if isinstance(policy, Mapping) else {"policy": policy}
    require_known(table, [key for key in POLICY_KEYS if key != "envs"], "key ")
    return table


class PolicyPlan:
    """Makes the cells of one policy's table. Without a `policy` key, `label` names the function."""

    def __init__(self, label: str | None, table: Mapping[str, Any], folder: Path) -> None:
        self._model_options = options = dict(table)
        self._folder = folder
        self.label, self.chosen = label, (chosen := PolicyOptions.take(options))
        self._function = label if chosen.policy is None else chosen.policy
        self._own_rules: dict[str, Any] = {}
        if isinstance(ca_file := options.get("ca_file"), str):
            options["ca_file"] = folder / ca_file
        if chosen.template_file is not None:
            if "template" in options:
                raise UsageError("both a template and a template_file are given; choose one")
            text = read_text(folder / chosen.template_file, MAX_FILE_BYTES)
            options["template"] = text.replace("\r\n", "\n").strip("\n")
        if chosen.model is None:
            if (price := options.pop("forfeit_reward", None)) is not None:
                self._own_rules["forfeit_reward"] = price
            if chosen.harness is not None or chosen.harness_command is not None:
                raise UsageError(
                    "a harness needs the model that answers its agent; "
                    "add --model and --base-url (model= and base_url=)"
                )
            if stray := [*options, *(["base_url"] if chosen.base_url else [])]:
                fix = "name the model, or leave it out"
                if stray[0] in ServerOptions.model_fields:
                    fix += " (a judge takes it in its own table)"
                raise UsageError(f"{stray[0]} is a model's setting; {fix}")
        elif chosen.policy is not None:
            raise UsageError(
                "a model takes the place of a policy function; give one, "
                "or give a function that calls the model as --harness (harness=)"
            )
        elif not chosen.base_url:
            raise UsageError("a model needs its base URL, such as http://127.0.0.1:8080/v1")
        self._first: ModelPolicy | None = None

    def cells(self, env: EnvSpec, grid: dict[str, list[Any]], most: int) -> Iterator[CellSpec]:
        """Yield a cell for each point on those axes of the grid that concern this policy."""
        axes = {key: values for key, values in grid.items() if self._varies(key, env.settings)}
        if math.prod(map(len, axes.values())) > most:
            raise UsageError(
                f"the sweep has over {MAX_CELLS:,} cells; shrink the grid, or split it"
            )
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            varied = {key: point[key] for key in PLAY_AXES if key in point}
            options = env.options.replace(**varied, **self._own_rules)
            where = ",".join(f"{key}={_label(value)}" for key, value in point.items())
            yield CellSpec(
                id="/".join(filter(None, [env.name, self.label, where])),
                label=self.label or "",
                policy=self.policy_at(point, env.settings),
                params=point,
                samples=options.samples,
                rules=Rules.of(
                    options,
                    max_steps=options.max_steps or DEFAULT_MAX_STEPS,
                    max_steps_given=options.max_steps is not None,
                    reads=env.scoring.reads,
                    seeks_score=env.scoring.specs[REWARD] == "sum",
                ),
                reset=options.reset | _under("reset.", point),
            )

    def _varies(self, axis: str, env: EnvSettings) -> bool:
        is_model = self.chosen.model is not None
        if axis.startswith("args."):
            function = self.chosen.agent() if is_model else find_policy(self._function, env)
            return callable(function) and takes_keyword(function, axis.removeprefix("args."))
        return is_model or axis not in (*MODEL_AXES, *AGENT_AXES)

    def policy_at(self, point: Mapping[str, Any], env: EnvSettings) -> PolicySpec:
        """Return the policy at one point of the grid."""
        chosen = self.chosen.replace(**{key: point[key] for key in AGENT_AXES if key in point})
        model, args = chosen.model, chosen.args | _under("args.", point)
        if model is None:
            return function_spec(self._function, args, env)
        options = self._model_options | {key: point[key] for key in MODEL_AXES if key in point}
        options["base_url"] = chosen.base_url
        if (agent := bound_agent(chosen, args)) is not None:
            harness = Harness(agent, model, relative_to=self._folder, **options)
            return harness_spec(self._sharing_limits(harness), chosen.harness)
        if stray := options.keys() & {"agent_timeout", "agent_env"}:
            raise UsageError(f"{min(stray)} is a harness's setting; name one, or leave it out")
        return model_spec(self._sharing_limits(ModelPolicy(model, **options)))

    def _sharing_limits(self, policy: _Model) -> _Model:
        """Give the policy the limits of the table, however many envs and grid points it plays."""
        self._first = self._first or policy
        policy.share_limits(self._first)
        return policy


def _under(prefix: str, point: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): point[key] for key in point if key.startswith(prefix)}


def _label(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # 1 and 1.0 are one point
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
