"""The tasks that a load test's episodes take in turn."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, NamedTuple, TypeAlias

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.payloads import encode_reset
from rollout_transports.errors import UsageError
from rollout_transports.redaction import remember, secrets_in

from ..episodes.group import meta_names
from ..tasks.task_set import Split, choose_tasks

Tasks: TypeAlias = str | PathLike[str] | Iterable[Mapping[str, Any]]

MOST_TASKS = 100_000  # they are held in memory, so that no episode waits for a file


class Reset(NamedTuple):
    body: bytes
    task: dict[str, Any]
    meta: dict[str, Any]


def read_resets(
    adapter: Adapter, task: Mapping[str, Any], tasks: Tasks | None, meta: str | Iterable[str]
) -> tuple[Reset, ...]:
    """`task` alone, or each of `tasks` with it added."""
    hidden = meta_names(meta)
    remember(secrets_in(task))
    if tasks is None:
        if hidden:
            raise UsageError("meta names columns of the tasks; give --tasks (tasks=) too")
        return (Reset(encode_reset(adapter, task), dict(task), {}),)
    if not isinstance(task, Mapping):
        raise UsageError("task is a dict of reset arguments, which is added to each of the tasks")
    rows = choose_tasks(tasks=tasks, split=None, episodes=MOST_TASKS, first_seed=None, meta=hidden)
    assert not isinstance(rows, Split)
    resets = []
    for row in rows:
        row.update(task)
        remember(secrets_in(row))
        kept = {name: row.pop(name) for name in hidden if name in row}
        resets.append(Reset(encode_reset(adapter, row), row, kept))
    return tuple(resets)
