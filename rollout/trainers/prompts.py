"""How a task travels through a trainer, which may hand its hook the prompt and no other column."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from rollout_transports.errors import UsageError
from rollout_transports.messages import encode

from ..agents.chat import Messages, with_user_text
from ..episodes.group import require_tasks

Prompt: TypeAlias = str | Messages

_TASK = "task"  # a key of the message, which chat templates ignore


def prompts_for(tasks: Iterable[Mapping[str, Any]], prompt: str, system: str) -> list[Messages]:
    """One for each task, which it carries."""
    require_tasks(tasks)
    if not (isinstance(prompt, str) and isinstance(system, str)):
        raise UsageError("prompt and system are text; for messages of your own, make the dataset")
    before = [{"role": "system", "content": system, _TASK: ""}] if system else []
    prompts = []
    for index, task in enumerate(tasks):
        try:
            # As text, since Arrow would fill in the keys that some tasks lack.
            text = encode({**task}).decode()
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"task {index} is not a dict of JSON values ({error}); give one like {{'seed': 1}}"
            ) from None
        prompts.append([*before, {"role": "user", "content": prompt, _TASK: text}])
    if not prompts:
        raise UsageError("there are no tasks; give at least one")
    return prompts


def dataset(tasks: Iterable[Mapping[str, Any]], *, prompt: str = "", system: str = "") -> Any:
    """A `Dataset` with one row per task. `prompt` comes before the env's own text.

    `system` is a system message. Raises `UsageError` if there is no task, or one is not JSON.
    """
    from datasets import Dataset

    return Dataset.from_list([{"prompt": each} for each in prompts_for(tasks, prompt, system)])


def task_in(prompt: Prompt) -> dict[str, Any]:
    carried = [] if isinstance(prompt, str) else [each[_TASK] for each in prompt if each.get(_TASK)]
    return dict(json.loads(carried[0])) if carried else {}


def messages_of(prompt: Prompt, instructions: str) -> Messages:
    """The prompt's messages, with the instructions added as the end of the user's."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [{key: each[key] for key in each if key != _TASK} for each in given]
    return with_user_text(messages, instructions)
