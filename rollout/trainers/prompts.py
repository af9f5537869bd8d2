"""Makes a trainer's dataset from tasks.

A trainer may hand its hook the prompt and no other column, so each prompt carries its task, under
keys of a message that chat templates ignore.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode

from ..agents.chat import Messages
from ..collection.mix import Mix
from ..collection.task_stream import iter_tasks
from ..options import PlayOptions, TaskOptions, accepts

Prompt: TypeAlias = str | Messages

TASK, ENV, DEAL = "task", "env", "deal"


@accepts(TaskOptions, without=["split"])
def dataset(
    tasks: Any = None,
    *,
    prompt: str = "",
    system: str = "",
    meta: Collection[str] = (),
    **options: Any,
) -> Any:
    """Return a `datasets.Dataset` with one row for each task.

    Args:
        tasks: Dicts of reset arguments, a file of them, `hf:OWNER/NAME`, or a `Mix`. By default
            they are seeds. A mix's envs take turns by weight, until one of them has no more tasks.
        prompt: Text to put before the env's first observation.
        system: Text to put in the system message, before the instructions.
        meta: The columns of a file that are kept from the env. On an instance, it is that env's.
        **options: `episodes` (the most rows), `first_seed` and `reset`, as for `run`.

    Raises:
        UsageError: There is no task, or one is not JSON.
    """
    from datasets import Dataset

    prompts = prompts_for(TaskOptions(tasks=tasks, **options), prompt, system, meta)
    return Dataset.from_list([{"prompt": each} for each in prompts])


def prompts_for(
    source: TaskOptions, prompt: str, system: str, meta: Collection[str]
) -> list[Messages]:
    """Return a prompt for each task, which carries that task.

    In a mix it also carries its env's name, and its number among that env's tasks. A hosted env may
    pick its problem by that number, which is then the same on every rank and after a resume.
    """
    if not (isinstance(prompt, str) and isinstance(system, str)):
        raise UsageError("prompt and system are text; for messages of your own, make the dataset")
    is_mix = isinstance(source.tasks, Mix)
    meta = PlayOptions.take({"meta": meta}).meta
    named = _interleave(source, meta) if is_mix else (("", it) for it in iter_tasks(source, meta))
    prompts, deals = [], defaultdict[str, Iterator[int]](itertools.count)
    for index, (env, task) in enumerate(named):
        try:
            # As text, since Arrow would fill in the keys that some tasks lack.
            carried = {TASK: encode({**task}).decode()}
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"task {index} is not a dict of JSON values ({error}); give one like {{'seed': 1}}"
            ) from None
        carried |= {ENV: env, DEAL: str(next(deals[env]))} if is_mix else {}
        before = [{"role": "system", "content": system, **dict.fromkeys(carried, "")}]
        prompts.append(
            [*(before if system else ()), {"role": "user", "content": prompt, **carried}]
        )
    if not prompts:
        raise UsageError("there are no tasks; give at least one")
    return prompts


def _interleave(
    source: TaskOptions, meta: Collection[str]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield a mix's tasks with their env's name, spread so that any stretch keeps the weights."""
    if stray := source.given().keys() - {"tasks", "episodes"}:
        raise UsageError(f"each env of a Mix has its own tasks; leave out {min(stray)}")
    weights = {name: weight for name, weight in source.tasks.weights.items() if weight}
    members = {name: source.tasks.members[name] for name in weights}
    endless = (
        isinstance(it.tasks.tasks, Iterator) and not it.tasks.episodes for it in members.values()
    )
    if source.episodes is None and all(endless):
        raise UsageError(
            "the tasks of this Mix may never end; give the number of rows as episodes="
        )
    streams = {
        name: iter(iter_tasks(member.tasks, member.options.get("meta", meta)))
        for name, member in members.items()
    }
    drawn = dict.fromkeys(weights, 0)
    for _ in itertools.islice(itertools.count(), source.episodes):
        name = min(drawn, key=lambda each: (drawn[each] + 0.5) / weights[each])
        if (task := next(streams[name], None)) is None:
            return
        drawn[name] += 1
        yield name, task


def carried_by(prompt: Prompt, key: str) -> str | None:
    """Return what `dataset` stored in a prompt under `TASK`, `ENV` or `DEAL`, if anything."""
    messages = [] if isinstance(prompt, str) else prompt
    return next((each[key] for each in messages if each.get(key)), None)


def task_in(prompt: Prompt) -> dict[str, Any]:
    """Return the task that `dataset` stored in a prompt, or an empty one."""
    return dict(json.loads(carried_by(prompt, TASK) or "{}"))


def messages_of(prompt: Prompt) -> Messages:
    """Return a prompt as the messages that the model is to see."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{key: each[key] for key in each if key not in (TASK, ENV, DEAL)} for each in given]
