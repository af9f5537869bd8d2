"""Reads what earlier releases stored, in today's terms. The files are left as they are.

An old directory can always be opened, reported on and exported. It can be resumed only if today's
rules give its settings the same meaning.
"""

import dis
import inspect
import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from ..episodes.rules import CUT, REWARD, is_forfeit
from ..options.play import DEFAULT_MAX_STEPS
from .format import REWARD_RULE, Cell, Row
from .masking import checksum

_MOVED_NAMES = {
    r"^rollout\.training\.batching:_Batched$": "rollout:batched",
    r"^rollout_envs\.embedded\b": "rollout_envs.builtin",
    r"^rollout_envs\.(?!adapters:|builtin:)(?=\w+:)": "rollout_envs.adapters.",
}


def migrate_cell(cell: Cell) -> None:
    """Update the names of moved modules in a cell's settings, in place."""
    for table, key in itertools.product(_function_tables(cell), ("policy", "function")):
        if isinstance(table.get(key), str):
            for old, new in _MOVED_NAMES.items():
                table[key] = re.sub(old, new, table[key])


def drop_fingerprints(cell: Cell) -> None:
    """Remove the fingerprints of code that `sources` replaced, to compare the cell with a new one.

    A report needs them, since they are all that tells two old scorers of one name apart.
    """
    for table, key in itertools.product(_function_tables(cell), ("wraps", "code")):
        table.pop(key, None)


def changed_lambda(cell: Cell, scorers: Mapping[str, Any]) -> str | None:
    """Return the name of a scorer whose function is not the one that an old cell fingerprinted."""
    stored = {REWARD: cell.settings.get("score"), **cell.settings.get("metrics", {})}
    for name, function in scorers.items():
        was = stored[name].get("code") if isinstance(stored.get(name), dict) else None
        if was and inspect.isfunction(function) and was != _fingerprint(function):
            return name
    return None


def _fingerprint(function: Any) -> str:
    """Return the checksum of a function's names and plain values, as older releases stored it."""
    code = function.__code__
    assigned = {it.argval for it in dis.get_instructions(code) if it.opname == "STORE_DEREF"}
    enclosed = inspect.getclosurevars(function).nonlocals.items()
    values = [*code.co_consts, *(function.__defaults__ or ())]
    values += [value for name, value in enclosed if name not in assigned]
    return checksum(ascii([code.co_names, [it for it in values if type(it) in (int, float, str)]]))


def _function_tables(cell: Cell) -> list[dict[str, Any]]:
    """Return the dicts in the cell's settings that may describe a policy or a scorer."""
    settings, metrics = cell.settings, cell.settings.get("metrics")
    scores = [settings.get("score"), *(metrics.values() if isinstance(metrics, dict) else ())]
    return [each for each in [settings, *scores] if isinstance(each, dict)]


def migrate_row(row: Row, cell: Cell, *, retried: bool) -> None:
    """Mark what is unknown in a row that has no `rules` number, in place.

    Where the row cannot say which of two things happened, its score becomes unknown.
    """
    settings = cell.settings
    if retried or row.attempts > 1:
        row.redrawn = True
    if row.outcome != "truncated":
        return
    if row.bonus is None and row.reward is not None and settings.keys().isdisjoint(REWARD_RULE):
        paid = [each for step in row.steps if isinstance(each := step.get("reward"), int | float)]
        if not math.isclose(row.reward, sum(paid), abs_tol=1e-9):
            row.bonus = row.reward - sum(paid)  # the oldest rows hold it only within their reward
    if is_forfeit(row) and row.bonus == 0 and (row.turns or "model" in settings):
        row.bonus = None  # 0 was a model's default, and not a price that the user set
    at_the_limit = len(row.steps) == settings.get("max_steps") == DEFAULT_MAX_STEPS
    if at_the_limit and cell.episodes and row.error is None:  # training has no default limit
        row.reward, row.metrics, row.error, row.score_errors = None, {}, CUT, {REWARD: CUT}


def outdated_rules(stored: Cell, planned: Cell, *, needs_seeds: bool) -> str | None:
    """Return why new episodes would mean something else than the stored ones, if they would.

    `needs_seeds` says whether today's rules would add a seed to any of the cell's tasks.
    """
    if planned.reads_shapes and "reads_shapes" not in stored.model_fields_set:
        return "it was begun by a release that did not read an HTTP server's shape"
    if planned.private_episodes and stored.private_episodes is None:
        return (
            "it was begun by a release whose hosted episodes shared files and processes, which "
            "can change their problems and rewards"
        )
    if used_old_agent(stored):
        return "its model was played under older rules for prompts, actions and forfeits"
    reprompts = stored.settings.get("reprompts") or stored.settings.get("args", {}).get("reprompts")
    if reprompts and stored.prompt_version < planned.prompt_version:
        return "its model was asked for a second try in other words, which is another prompt"
    if needs_seeds and stored.samples > 1 and "seeds_added" not in stored.model_fields_set:
        return (
            "it was begun by a release that gave a task's samples no common seed, so on a random "
            "env they were different problems"
        )
    return None


def used_old_agent(cell: Cell) -> bool:
    """Return whether a model played the cell before turns were kept. It then saw the metadata."""
    is_model = "model" in cell.settings or "ModelPolicy(" in str(cell.settings)
    return is_model and not cell.keeps_turns
