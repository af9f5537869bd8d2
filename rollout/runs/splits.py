"""Tasks from a server's Task API. A task is chosen by giving its split and index to the reset."""

from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import anyio
from pydantic_core import from_json

from rollout_transports.errors import RolloutError, StepTimeout, UsageError
from rollout_transports.http_client import HttpClient
from rollout_transports.messages import encode

from ..pool.settings import ask_patiently
from ..tasks.task_set import Numbered, Split, TaskSet
from .specs import EnvSpec


async def tasks_of(env: EnvSpec) -> TaskSet:
    """The server is asked only for the length of a split."""
    if not isinstance(env.tasks, Split):
        return env.tasks
    split, settings = env.tasks, env.settings
    async with (
        replace(settings, targets=settings.targets[:1]).open_targets() as endpoints,
        aclosing(HttpClient(endpoints[0], settings.links)) as http,
    ):

        async def ask(path: str, body: bytes | None = None) -> Any:
            """The reply's JSON, or `None` if the server has no answer to this."""
            with anyio.move_on_after(settings.links.reply_timeout):
                reply = await http.fetch(path, body)
                if reply.status in (401, 403, 429, 502, 503, 504):
                    raise http.rejection(reply)
                with suppress(ValueError):
                    return from_json(reply.body) if reply.status == 200 else None
                return None
            raise StepTimeout(f"no reply to {path}; check the server's log", endpoint=env.name)

        async def count_tasks() -> int:
            match await ask("/list_environments"):
                case [str(name), *_]:
                    root = "/" + quote(name, safe="")
                case _:
                    raise _no_task_api(env)
            listed = await ask(f"{root}/splits")
            if isinstance(listed, list):
                names = [str(each.get("name")) for each in listed if isinstance(each, dict)]
                if names and split.name not in names:
                    raise UsageError(
                        f"there is no split {split.name!r}; use one of: {', '.join(names)}",
                        endpoint=env.name,
                    )
            match await ask(f"{root}/num_tasks", encode({"split": split.name})):
                case {"num_tasks": int(count)} if 0 < count < 2**31:
                    return count
                case {"num_tasks": 0}:
                    raise UsageError(
                        f"the split {split.name!r} is empty; choose another", endpoint=env.name
                    )
            raise _no_task_api(env)

        count = await ask_patiently(settings.retry, count_tasks)
    return Numbered("index", 0, min(count, split.limit or count), {"split": split.name})


def _no_task_api(env: EnvSpec) -> RolloutError:
    return UsageError(
        "the server lists no tasks; in place of a split give a file of tasks, or use seeds",
        endpoint=env.name,
    )
