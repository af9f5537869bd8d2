"""Starts an agent for each episode, and makes a policy of it, for a `Harness` or a trainer."""

import os
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias

from rollout_transports.concurrency import run_concurrently, uninterrupted
from rollout_transports.errors import UsageError
from rollout_transports.launchers import split_command
from rollout_transports.open_files import reserve_files_up_to

from ...episodes.episode import Decision, Episode, Outcome
from ...episodes.policy import CannotPlay
from ...options import ModelOptions
from ..action_spec import ActionSpec
from .attempt import Attempt
from .calls import Answerer
from .command import AgentCommand
from .context import AgentContext, EnvText
from .functions import run_function
from .variables import loopback_exemption

UserAgent: TypeAlias = Callable[[AgentContext], Any] | str | Sequence[str | PathLike[str]]
"""A function of the context, or a command as a string or a list of words."""

_OPEN_FILES = 2**17  # an episode takes about ten, and only the job knows how many it will play

UNUSED_OPTIONS = {
    "history": "the agent builds its own chat",
    **dict.fromkeys(
        ("structured", "max_chars", "native_tools"), "the agent chooses the form of its replies"
    ),
}
_UNUSED_BY_A_COMMAND = {
    "instructions": "a command is given only the observation, which template shapes",
    "plain_text": "a command acts through MCP tools",
}
_UNUSED_BY_A_FUNCTION = {"agent_env": "a function sees all of this process's variables"}


def check_agent(agent: UserAgent, options: ModelOptions) -> None:
    """Raise `UsageError` if `agent` is no function or command, or has no use for an option."""
    if not callable(agent):
        words = split_command(agent) if isinstance(agent, str | list | tuple) else []
        if not words or re.match(r"\w+=", words[0]):
            raise UsageError(
                "the agent is a function of its context, or a command that starts with a program, "
                "like 'python agent.py'"
            )
    unused = UNUSED_OPTIONS | (_UNUSED_BY_A_FUNCTION if callable(agent) else _UNUSED_BY_A_COMMAND)
    for name in options.changed():
        if name in unused:
            raise UsageError(f"{name} does not apply to this harness: {unused[name]}; leave it out")


class AgentLauncher:
    """Runs one agent on one env's episodes. It holds the proxy, so open it with `async with`.

    A command's relative paths are from `relative_to`, and it is given no variable that holds one
    of the model's `keys`. Raises `UsageError` as `check_agent` does.
    """

    def __init__(
        self,
        agent: UserAgent,
        model_name: str,
        options: ModelOptions,
        spec: ActionSpec,
        *,
        relative_to: str | PathLike[str] | None = None,
        keys: Collection[str] = (),
    ) -> None:
        check_agent(agent, options)
        self._model, self._options, self._env = model_name, options, EnvText(spec, options)
        self._attempts: dict[int, Attempt] = {}  # by the episode's id
        self._run: Callable[[AgentContext], Awaitable[Any]]
        if callable(agent):
            self._run = partial(run_function, agent)
            os.environ.update(loopback_exemption(os.environ))
        else:
            folder = Path(relative_to or "").absolute()
            self._run = AgentCommand(split_command(agent), folder, options.agent_env, keys)

    async def __aenter__(self) -> Self:
        from .proxy import Proxy  # aiohttp is slow to import

        reserve_files_up_to(_OPEN_FILES)
        self._opened = AsyncExitStack()
        self._proxy = await self._opened.enter_async_context(Proxy())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        async with self._opened:  # any that are left were played by hand, and not by the loop
            left = [each.aclose() for each in self._attempts.values()]
            await uninterrupted(run_concurrently(left))

    def policy(
        self, answerer: Answerer, prompt: Sequence[Mapping[str, Any]] = ()
    ) -> Callable[[Episode], Awaitable[Decision]]:
        """Return a policy that starts the agent in an episode, and then gives its actions.

        `answerer` answers its model calls. `prompt` is the messages of a trainer's dataset row.
        """

        async def next_action(episode: Episode) -> Decision:
            attempt = self._attempts.get(id(episode)) or self._start(episode, answerer, prompt)
            return await attempt.next_action()

        return next_action

    def _start(
        self, episode: Episode, answerer: Answerer, prompt: Sequence[Mapping[str, Any]]
    ) -> Attempt:
        if episode.on_end is not None:
            raise CannotPlay("two harnesses cannot play one episode; give each its own episodes")
        attempt = Attempt(episode, self._env, self._model, self._options, answerer(episode))
        serving = ExitStack()
        addresses = serving.enter_context(self._proxy.serving(attempt))
        context = AgentContext(episode, self._env, prompt, self._model, addresses, attempt.step)
        stale_before = self._proxy.stale_requests

        async def end(outcome: Outcome | None) -> Outcome | None:
            with serving:
                if self._proxy.stale_requests > stale_before:
                    attempt.note_stale_request()
                return await attempt.end(outcome)

        self._attempts[id(episode)] = attempt
        serving.callback(self._attempts.pop, id(episode))
        episode.on_end, episode.on_refusal = end, attempt.retries
        attempt.start(self._run, context)
        return attempt
