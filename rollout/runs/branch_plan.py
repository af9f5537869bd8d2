"""Finds the stored episode to go on from, and the env, rules and policy to do that with."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.redaction import REDACTED

from ..agents.players import Players
from ..episodes.episode import Job, up_to
from ..episodes.figures import Success
from ..episodes.group_scoring import OWN_SCORE
from ..episodes.rules import REWARD, Rules, ended_by_env, is_cut, is_unpriced_forfeit, reaches
from ..options import BranchOptions, EnvOptions, EpisodeOptions, ModelOptions
from ..options.play import DEFAULT_MAX_STEPS
from ..pages.units import counted
from ..pool.env_settings import EnvSettings
from ..store.format import REWARD_RULE, Cell, Row
from ..store.reader import read_manifest, read_rows
from ..store.rows import to_episode, to_job
from .cell_figures import CellFigures
from .planning import PolicyPlan, policy_table
from .replay_plan import ReplayPlan, has_program
from .replaying import require_no_side_effects, require_secrets, with_secrets
from .rescoring import NewScores
from .resume import without_defaults
from .score_spec import is_group_scored

_AGENTS = {"harness", "harness_command"}
_DEFAULT = "default action"
_NAMES_CODE = re.compile(r"[\w.]+:[\w.<>]+")
_PRICED_LIMITS = ("step_timeout", "max_disk")  # stored only where a penalty makes them decisive


class BranchPlan:
    """All that can be checked before anything is played. Raises `UsageError` for what is wrong.

    `env_for` gives the env of the stored cell, and `has_env` says whether the user has named it.
    """

    def __init__(
        self,
        directory: Path,
        options: BranchOptions,
        env_for: Callable[[Cell], EnvSettings],
        policy: Any,
        scores: NewScores,
        *,
        has_env: bool,
    ) -> None:
        self.directory, self.options = directory, options
        self.success = success = Success(options.success_at, options.success)
        cell = _choose_cell(read_manifest(directory).cells, options.cell)
        self._was_ranked = is_group_scored(cell.settings)
        if self._was_ranked:  # a new episode has no group, so each has its own score
            score = cell.settings["score"][OWN_SCORE]
            cell.settings = without_defaults(
                cell.settings | {"score": None if score == "sum" else score}
            )
        self.stored_figures = CellFigures(cell, success)
        """The figures of the episode's cell, whose rewards decide how the new ones count."""
        self.row = row = self._find_row(cell)
        self.episode = to_episode(row)
        self.rules = _with_prices(_stored_rules(cell, row), options)
        self.last_step = self._last_step()
        """The most steps that can be kept with the episode still going on."""
        table = {key: value for key, value in policy_table(policy).items() if value is not None}
        _require_code(cell, table, has_env=has_env)
        self.replay = plan = ReplayPlan(cell, env_for(cell), scores, options.concurrency)
        if plan.env.options.adapter is None:
            plan.require_adapter()
        if plan.scoring is None:
            raise UsageError(
                "a function or a judge scored this episode, and code is never run because a file "
                "names it; give it as --score (score=)"
            )
        self.env, self.scoring = plan.env, plan.scoring
        if success.metric and success.metric not in self.scoring.specs:
            raise UsageError(
                f"no metric called {success.metric[:100]!r} can be scored; give it as --metric "
                "NAME=SPEC (metrics=)"
            )
        self.rules = self.rules.replace(reads=self.scoring.reads)
        if not plan.keeps(*REWARD_RULE):
            self.stored_figures = CellFigures(plan.new_cell, success)
        require_secrets([row], options.reset)
        if not options.force:
            require_no_side_effects([plan], [row])
        table = _with_stored_policy(table, cell.settings)
        self.policy = PolicyPlan(None, table, Path()).policy_at({}, self.env)
        self.player = self._scored_player()
        """In a game, the player whose success it is."""
        if table.get("model") is None and "forfeit_reward" in table:
            self.rules = self.rules.replace(forfeit_reward=table["forfeit_reward"])

    def job(self, step: int, sample: int) -> Job:
        """Return the job that keeps the first `step` steps, and then plays as this sample."""
        prefix = up_to(self.episode, step)
        prefix.redrawn = False  # however the stored episode came about, what follows is a first try
        job = with_secrets(to_job(self.row), self.options.reset)
        return replace(job, sample=sample, prefix=prefix, needs_prefix=True)

    def has_succeeded(self, row: Row) -> bool | None:
        """Return whether the stored episode was a success, or `None` if that is unknown."""
        won = self.success.of(row)
        penalty, price = self.options.penalty, self.options.forfeit_reward
        if self.success.metric or row.game:
            return won
        if penalty is not None and row.outcome in ("env_error", "timeout") and row.last_decision:
            return reaches(penalty, self.success.at)
        if won is not None and is_unpriced_forfeit(self.episode):
            if price is not None:
                return reaches((row.reward or 0) + price, self.success.at)
            if won and self.stored_figures.reward.seen.costs:  # quitting never pays
                return None
        return won

    def _scored_player(self) -> str | None:
        """Return the first trained player of a game, and give the stored row that one's score."""
        row, policy = self.row, self.policy.policy
        if not (row.game and row.seats):
            return None
        names = self.episode.seats.keys()
        if not (isinstance(policy, Players) and policy.policies.keys() == names):
            raise UsageError(
                f"this episode is a game of the players {', '.join(row.seats)}; give a Players "
                "with those names as the policy"
            )
        name = str(policy.game.trained[0])
        row.reward, self.episode.game = row.rewards.get(name), policy.game
        return name

    def _find_row(self, cell: Cell) -> Row:
        task, sample = self.options.task, self.options.sample
        if task is None:
            raise UsageError("give the episode's task as --task (task=); `rollout view` lists them")
        found, samples, last_task = None, list[int](), -1
        for row in (row for row in read_rows(self.directory) if row.cell == cell.id):
            if self._was_ranked and OWN_SCORE in row.metrics:
                row.reward = row.metrics[OWN_SCORE]
                row.score_errors.pop(REWARD, None)  # the group's, if its scorer failed
            self.stored_figures.add_row(row)
            last_task = max(last_task, row.task_index)
            if row.task_index == task:
                samples.append(row.sample)
                found = row if row.sample == sample else found
        if found:
            return found
        if samples:
            raise UsageError(
                f"task {task} has no sample {sample} in {self.directory}; its samples go from "
                f"{min(samples)} to {max(samples)}"
            )
        held = f"its tasks go up to {last_task}" if last_task >= 0 else "it holds no episode yet"
        raise UsageError(f"{self.directory} has no task {task}; {held}")

    def _last_step(self) -> int:
        episode, step = self.episode, self.options.step
        steps = len(episode.steps)
        last = steps - (ended_by_env(episode) or steps >= (self.rules.max_steps or 0))
        if episode.first is None or last < 0:
            why = "its reset failed" if episode.first is None else "it was done at its reset"
            raise UsageError(f"this episode has no step to go on from, since {why}; choose another")
        if step is not None and step > last:
            raise UsageError(
                f"step {step} is past the end: the episode ended after {counted(steps, 'step')}; "
                f"keep at most {last}"
            )
        return last


def as_played(cell: Cell, given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the run's volatile fields to the env's options, and the limits that decided rewards."""
    stored = {key: cell.settings[key] for key in _PRICED_LIMITS if key in cell.settings}
    limits = {key: value for key, value in stored.items() if given.get(key) is None}
    if "step" in getattr(given.get("timeouts"), "model_fields_set", ()):
        limits.pop("step_timeout", None)
    volatile = (*EnvOptions(volatile=given.get("volatile") or ()).volatile, *cell.volatile)
    return {**given, **limits, "volatile": volatile}


def _choose_cell(cells: list[Cell], name: str | None) -> Cell:
    chosen = [each for each in cells if each.id == name]
    chosen = chosen or [each for each in cells if name in (None, each.env, each.policy)]
    if len(chosen) == 1:
        return chosen[0]
    if not cells:
        raise UsageError("the directory holds no episode yet; wait for one")
    ids = ", ".join(each.id for each in (chosen or cells)[:20])
    problem = "the directory holds several cells" if chosen else f"no cell is called {name!r}"
    raise UsageError(f"{problem}; give --cell (cell=) one of: {ids}")


def _stored_rules(cell: Cell, row: Row) -> Rules:
    """Return the rules that the episode was played under, for episodes that play alone."""
    options = EpisodeOptions.take(dict(cell.settings, same_start=False))
    if options.max_steps is None:  # training has no limit, but another policy may never end
        most = len(row.steps) + DEFAULT_MAX_STEPS
        return Rules.of(options, max_steps=most, max_steps_given=False)
    # A run stores its default limit as it does the user's, and only a row at it tells them apart.
    was_scored_there = len(row.steps) == DEFAULT_MAX_STEPS and row.outcome == "truncated"
    is_default = options.max_steps == DEFAULT_MAX_STEPS and cell.episodes > 0
    return Rules.of(
        options, max_steps_given=not is_default or (was_scored_there and not is_cut(row))
    )


def _with_prices(rules: Rules, options: BranchOptions) -> Rules:
    """Add the prices that the user gives for episodes that would otherwise be unknown."""
    for name in "penalty", "forfeit_reward":
        stored, given = getattr(rules, name), getattr(options, name)
        if stored is None:
            rules = rules.replace(**{name: given})
        elif given not in (None, stored):
            raise UsageError(f"the run's own {name} is {stored:g}, and it applies; leave yours out")
    return rules


def _require_code(cell: Cell, table: Mapping[str, Any], *, has_env: bool) -> None:
    """Raise one `UsageError` for the stored env and policy, if they are code that was not given."""
    stored, needed = cell.settings, dict[str, str]()
    if has_program(cell) and not has_env:
        env = str((stored.get("env") or ["ENV"])[0])
        needed["env="] = "--command CMD" if env.startswith("command:") else shlex.quote(env)
    if not table.keys() & {"policy", "model"}:
        function = str(stored.get("policy"))
        if "harness_command" in stored and not table.keys() & _AGENTS:
            needed["policy="] = "--harness-command CMD"
        elif "harness" in stored and not table.keys() & _AGENTS:
            needed["policy="] = f"--harness {_importable(stored['harness'])}"
        elif not stored.keys() & {"policy", "model"}:
            raise UsageError("no policy is stored; give --policy or --model (policy=)")
        elif "model" not in stored and not (function.isidentifier() or function == _DEFAULT):
            needed["policy="] = f"--policy {_importable(function)}"
    if needed:
        raise UsageError(
            "the run used your code, and code is never run because a file names it; name it "
            f"again, by adding `{' '.join(needed.values())}` ({', '.join(needed)})"
        )


def _importable(name: object) -> str:
    """Return a stored function's name, unless a command could not load it by that."""
    is_usable = re.fullmatch(r"(?!__main__:|rollout:)[\w./-]+:[\w.]+", str(name))
    return str(name) if is_usable else "MODULE:FUNCTION"


def _with_stored_policy(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what is stored of the run's policy, unless the user has named another."""
    table = dict(given)
    if not table.keys() & {"policy", "model"}:
        key = "model" if "model" in stored else "policy"
        table |= {} if stored[key] == _DEFAULT else {key: stored[key]}
    if "model" in table and table["model"] == stored.get("model"):
        _add_model_options(table, stored)
    is_same = any(key in table and table[key] == stored.get(key) for key in ("policy", "harness"))
    if is_same and "args" in stored and "args" not in table:
        table["args"] = _usable("args", stored["args"])
    return table


def _add_model_options(table: dict[str, Any], stored: Mapping[str, Any]) -> None:
    for key in stored.keys() & ModelOptions.model_fields.keys() - table.keys():
        # A run stores no other options, and they could name a variable that holds a secret.
        is_taken = ModelOptions.usage(key).affects_results
        if is_taken and not (key == "template" and "template_file" in table):
            table[key] = _usable(key, stored[key])
    if not table.get("base_url"):
        urls = stored.get("base_url")
        table["base_url"] = urls = list(map(str, urls if isinstance(urls, list) else [urls]))
        if not all(Endpoint(each).address.is_loopback for each in urls):
            raise UsageError(
                f"{table['model']} was played at {urls[0]}, and no key is sent to an address "
                "because a file names it; give that as --base-url (base_url=)"
            )


def _usable(key: str, value: Any) -> Any:
    """Return a stored setting of the policy, unless it would load something or lacks a secret."""
    loads = key == "tokenizer" or (key == "template" and _NAMES_CODE.fullmatch(str(value)))
    if loads or REDACTED in str(value):
        why = f"is {value}, and nothing is loaded because a file names it"
        how = "in the policy's table" if key == "args" else f"as --{key.replace('_', '-')}"
        raise UsageError(
            f"the stored policy's {key} {why if loads else 'held a secret, which was not stored'}; "
            f"give it again {how}"
        )
    return value
