"""How a task travels through trl, which hands its hooks the prompt and no other column."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode

from ...agents.chat import Messages, with_user_text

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


def messages_of(prompt: Prompt, instructions: str) -> Messages:
    """The prompt's messages, with the instructions added as the end of the user's."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [{key: each[key] for key in each if key != _TASK} for each in given]
    return with_user_text(messages, instructions)
