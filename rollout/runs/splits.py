"""Tasks from a server's Task API. A task is chosen by giving its split and index to the reset."""

from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import anyio
from pydantic_core import from_json

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import StepTimeout, UsageError
from rollout_transports.http_client import HttpClient
from rollout_transports.messages import encode

from ..pool.env_settings import EnvSettings
from ..pool.retries import ask_with_retries
from ..tasks.task_set import NumberedTasks, Split, TaskSet
from .planning import EnvSpec

_NO_TASK_API = "the server lists no tasks; in place of a split give a file of tasks, or use seeds"


async def tasks_of(env: EnvSpec) -> TaskSet:
    """Return an env's tasks. For a split, one of its servers is started and asked."""
    if not isinstance(env.tasks, Split):
        return env.tasks
    async with replace(env.settings, targets=env.settings.targets[:1]).open_targets() as endpoints:
        return await list_split(env.tasks, endpoints[0], env.settings, env.name)


async def list_split(split: Split, endpoint: Endpoint, settings: EnvSettings, env: str) -> TaskSet:
    """Ask the server how long the split is, and return its tasks. `env` names it in errors."""

    async def ask(path: str, body: bytes | None = None) -> Any:
        """Return the reply's JSON, or `None` if the server has no such route."""
        with anyio.move_on_after(settings.links.reply_timeout):
            reply = await http.fetch(path, body)
            if reply.status in (401, 403, 429, 502, 503, 504):
                raise http.rejection(reply)
            with suppress(ValueError):
                return from_json(reply.body) if reply.status == 200 else None
            return None
        raise StepTimeout(f"no reply to {path}; check the server's log", endpoint=env)

    async def count_tasks() -> int:
        match await ask("/list_environments"):
            case [str(name), *_]:
                root = "/" + quote(name, safe="")
            case _:
                raise UsageError(_NO_TASK_API, endpoint=env)
        if isinstance(listed := await ask(f"{root}/splits"), list):
            names = [str(each.get("name")) for each in listed if isinstance(each, dict)]
            if names and split.name not in names:
                problem = f"there is no split {split.name!r}; use one of: {', '.join(names)}"
                raise UsageError(problem, endpoint=env)
        match await ask(f"{root}/num_tasks", encode({"split": split.name})):
            case {"num_tasks": int(count)} if 0 < count < 2**31:
                return count
            case {"num_tasks": 0}:
                raise UsageError(f"the split {split.name!r} is empty; choose another", endpoint=env)
        raise UsageError(_NO_TASK_API, endpoint=env)

    async with aclosing(HttpClient(endpoint, settings.links)) as http:
        count = await ask_with_retries(settings.retry, count_tasks)
    return NumberedTasks("index", 0, min(count, split.limit or count), {"split": split.name})
