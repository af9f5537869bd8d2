"""How a task travels through trl, which hands its hooks the prompt and no other column."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode

Messages: TypeAlias = list[dict[str, Any]]
Prompt: TypeAlias = str | Messages

_TASK = "task"  # a key of the message, which chat templates ignore


def dataset_of(tasks: Iterable[Mapping[str, Any]], prompt: str) -> Any:
    from datasets import Dataset

    rows = []
    for index, task in enumerate(tasks):
        try:
            # As text, since Arrow would fill in the keys that some tasks lack.
            text = encode({**task}).decode()
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"task {index} is not a dict of JSON values ({error}); give one like {{'seed': 1}}"
            ) from None
        rows.append({"prompt": [{"role": "user", "content": prompt, _TASK: text}]})
    if not rows:
        raise UsageError("there are no tasks; give at least one")
    return Dataset.from_list(rows)


def task_in(prompt: Prompt) -> dict[str, Any]:
    carried = [] if isinstance(prompt, str) else [each[_TASK] for each in prompt if each.get(_TASK)]
    return dict(json.loads(carried[0])) if carried else {}


def seeded(task: Mapping[str, Any], *group: object) -> dict[str, Any]:
    """The task, with a seed if it has none. Every rank works out the same one from `group`."""
    return {"seed": zlib.crc32(repr(group).encode()) >> 1, **task}


def opening(prompt: Prompt, *texts: str) -> Messages:
    """The prompt's messages, with `texts` added as the end of the user's."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [{key: each[key] for key in each if key != _TASK} for each in given]
    own = messages.pop()["content"] if messages[-1]["role"] == "user" else ""
    if not isinstance(own, str):
        raise UsageError("only text prompts are supported; give the message's content as a string")
    return [*messages, {"role": "user", "content": "\n\n".join(filter(None, [own, *texts]))}]
