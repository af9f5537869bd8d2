"""The public policy that plays episodes with the user's own agent."""

import shlex
from collections.abc import Mapping
from contextlib import AsyncExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

from rollout_transports.errors import UsageError
from rollout_transports.launchers import split_command
from rollout_transports.redaction import masked_command

from ...episodes.episode import Episode, Policy
from ...episodes.policy import EnvInfo
from ...models.addresses import BaseUrl
from ...models.server import ModelServer
from ...options import ModelOptions, accepts
from ...pool.pool import Pool
from ..builder import action_spec_for
from ..chat_tokens import ChatTokenizer
from ..policy import ModelPolicy
from .calls import served_calls
from .launcher import UNUSED_OPTIONS, AgentLauncher, UserAgent, check_agent


class Harness(ModelPolicy):
    """Plays episodes with an agent that has its own loop and its own model client.

    In each episode the agent gets a model address and a key of its own. Every call that it makes
    there is sent on to the model, and becomes a `Turn`. It goes wherever a `ModelPolicy` goes.

    Args:
        agent: A sync or async function of an `AgentContext`, or a command as a string or a list.
            A command reads the first observation on stdin, finds the model through the variables
            of the OpenAI and Anthropic SDKs, and acts through the tools at `ROLLOUT_MCP_URL`. What
            the agent returns or prints is the episode's `answer`.
        model: The name that the server knows it by.
        base_url: The model's endpoint, or a list of its replicas.
        relative_to: The folder in which a command's relative paths are, if not the current one.
            The command itself runs in an empty folder.
        **options: Those of `ModelPolicy`, apart from those that build its chat, such as `history`.

    Raises:
        UsageError: An argument is bad, or the variable that should hold the key is unset.
    """

    @accepts(ModelOptions, without=UNUSED_OPTIONS)
    def __init__(
        self,
        agent: UserAgent,
        model: str,
        *,
        base_url: BaseUrl,
        relative_to: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, base_url=base_url, **options)
        check_agent(agent, self.options)
        self.agent = agent
        self.relative_to = Path(relative_to or "").absolute()  # a Ray actor has another folder

    @classmethod
    @accepts(ModelOptions, without=UNUSED_OPTIONS)
    async def for_pool(  # type: ignore[override]
        cls,
        pool: Pool,
        agent: UserAgent,
        model: str,
        *,
        base_url: BaseUrl,
        task: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Return a harness, not yet open, that knows the actions of an open pool's env.

        The arguments and errors are those of the class and of `ModelPolicy.for_pool`.
        """
        policy = cls(agent, model, base_url=base_url, adapter=pool.adapter, **options)
        await policy._ask_env(EnvInfo(pool.adapter, pool.schema, pool), task or {})
        return policy

    def preview(self, episode: Episode) -> dict[str, Any]:
        """Raise `UsageError`, since only the agent knows what it will send."""
        raise UsageError("a harness's agent writes its own prompts; play an episode to see them")

    def __repr__(self) -> str:
        if callable(self.agent):
            agent = getattr(self.agent, "__qualname__", type(self.agent).__qualname__)
        else:
            agent = repr(shlex.join(masked_command(split_command(self.agent))))
        return f"Harness({agent}, {self.model!r}, base_url={self.base_url!r})"

    async def _ask_env(self, env: EnvInfo, task: Mapping[str, Any]) -> None:
        adapter = self._adapter or env.adapter
        self._spec = await action_spec_for(self.options, env, adapter, task, has_prompt=True)
        self._knows_env = True

    async def _open_player(
        self, server: ModelServer, tokenizer: ChatTokenizer | None, stack: AsyncExitStack
    ) -> Policy:
        keys = {secret for each in self._endpoints for secret in each.secrets}
        launcher = AgentLauncher(
            self.agent,
            self.model,
            self.options,
            self._spec,
            relative_to=self.relative_to,
            keys=keys,
        )
        await stack.enter_async_context(launcher)
        return launcher.policy(served_calls(server, self.options, tokenizer))
