"""The public policy that plays episodes with a served model."""

import copy
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self, cast

import anyio

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.recognition import RecognisedTools, overrides_prompting
from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import UsageError

from ..episodes.episode import Decision, Episode, Policy
from ..episodes.policy import EnvInfo, NeedsOpening
from ..models.addresses import BaseUrl, endpoints_for, urls_of
from ..models.budget import RunBudget
from ..models.limits import SharedLimits
from ..models.server import ModelServer
from ..options import ModelOptions, accepts
from ..pool.pool import Pool
from .action_spec import ActionSpec
from .builder import AgentBuilder, action_spec_for
from .chat_tokens import ChatTokenizer, load_tokenizer
from .served_model import TEMPLATE_OPTIONS
from .templates import compile_template


class ModelPolicy(NeedsOpening):
    """Plays episodes as chats with a model behind an OpenAI-compatible endpoint.

    A reply that holds no valid action forfeits the episode: it ends as truncated, and scores its
    rewards so far plus any `forfeit_reward`. A failure of the endpoint gives no score.

    `run`, `collect` and the feeders open the policy, and ask the env for whatever was not given
    here. To call it yourself, or to wrap it in another policy, open it with `async with`.

    Args:
        model: The name that the server knows it by.
        base_url: The endpoint, such as `http://127.0.0.1:8080/v1`, or a list of its replicas.
        adapter: Renders observations, and reads actions.
        schema: The env's `/schema`, which tells the model how to write an action.
        tools: The env's tools, in OpenAI's form.
        limiter: Policies that are given one share it, in place of their own `concurrency`.
        **options: Those of `ModelOptions`, such as `template`, `tokenizer` and `temperature`.

    Raises:
        UsageError: An argument is bad, or the variable that should hold the key is unset.
    """

    @accepts(ModelOptions)
    def __init__(
        self,
        model: str,
        *,
        base_url: BaseUrl,
        adapter: Adapter | None = None,
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        limiter: anyio.Semaphore | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(model, str) and model.strip()):
            raise UsageError("model is the name that the server knows it by; give one")
        if not isinstance(adapter, Adapter | None):
            raise UsageError("adapter is an Adapter object; pass pool.adapter")
        self._name = model
        if limiter is not None:  # a semaphore cannot go to another process, but its size can
            options.setdefault("concurrency", max(limiter.value, 1))
        self.options = ModelOptions(**options)
        if self.options.tokenizer is None and (
            self.options.thinking == "strip" or self.options.context_tokens
        ):
            raise UsageError("thinking and context_tokens need a tokenizer; give one")
        compile_template(self.options.template)  # so that a bad one fails now
        self._endpoints = endpoints_for(base_url, self.options)
        self._adapter, reader = adapter, adapter or Adapter()
        if tools and not overrides_prompting(reader):
            reader = RecognisedTools({})
        self._spec = ActionSpec(reader, schema, tools)
        self._knows_env = bool(schema or tools)
        self.limits = SharedLimits(self.options, limiter)
        self._open: tuple[AsyncExitStack, Any] | None = None

    @classmethod
    @accepts(ModelOptions)
    async def for_pool(
        cls,
        pool: Pool,
        model: str,
        *,
        base_url: BaseUrl,
        task: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Return a policy, not yet open, that knows the actions of an open pool's env.

        An MCP env may list its tools only in an episode, so it is reset once, with `task`. The
        other arguments are the class's. Raises `UsageError` if one is bad, and the pool's errors
        if the env cannot be asked.
        """
        policy = cls(model, base_url=base_url, adapter=pool.adapter, **options)
        await policy._ask_env(EnvInfo(pool.adapter, pool.schema, pool), task or {})
        return policy

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise UsageError("the model policy is already open; enter it once")
        options, tokenizer = self.options, None
        if options.tokenizer is not None:
            loaded = await anyio.to_thread.run_sync(load_tokenizer, options.tokenizer)
            template_options: Any = options.extra_body.get(TEMPLATE_OPTIONS)
            tokenizer = ChatTokenizer(loaded, [loaded.eos_token_id], template_options)
        server = ModelServer(self._endpoints, self._name, options, self.limits)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(server.aclose)
            player = await self._open_player(server, tokenizer, stack)
            self._open = stack.pop_all(), player
        return self

    async def _open_player(
        self, server: ModelServer, tokenizer: ChatTokenizer | None, stack: AsyncExitStack
    ) -> Policy:
        """Return the async policy that plays with this server. `stack` closes what it opens."""
        return AgentBuilder(self.options, self._spec, tokenizer).for_server(server)

    async def __aexit__(self, *exc_info: object) -> None:
        was, self._open = self._open, None
        if was is not None:
            await uninterrupted(was[0].aclose())

    async def __call__(self, episode: Episode) -> Decision:
        if self._open is None:
            raise UsageError("the model policy is not open; use it inside `async with policy`")
        return cast(Decision, await self._open[1](episode))

    def __repr__(self) -> str:
        return f"ModelPolicy({self._name!r}, base_url={self.base_url!r})"

    @property
    def model(self) -> str:
        """The name that the server knows the model by."""
        return self._name

    @property
    def base_url(self) -> str | list[str]:
        """The server's address without its secrets, or a sorted list of its replicas' addresses."""
        return urls_of(self._endpoints)

    @property
    def needs_schema(self) -> bool:
        """Whether a job will ask the env for its action schema or tools when it opens this."""
        return self._open is None and not self._knows_env

    def preview(self, episode: Episode) -> dict[str, Any]:
        """Return the request that the open policy would send for the episode's next action."""
        assert self._open is not None
        return cast(dict[str, Any], self._open[1].preview(episode))

    def share_limits(self, other: "ModelPolicy") -> None:
        """Take on another policy's limits, and from now on spend one budget with it."""
        self.limits = limits = other.limits
        limits.budget = limits.budget or RunBudget.of(other.options)

    def copy_for_worker(self, concurrency: int | None, workers: int) -> Self:
        """Return a copy that pickles, with one worker's share of the requests and the budget."""
        sent = copy.copy(self)
        sent._knows_env = not self.needs_schema  # so that it plays there just as it does here
        sent._open = None
        budget = RunBudget.of(self.options).share(workers)
        sent.limits = self.limits.for_worker(concurrency, budget)
        return sent

    @asynccontextmanager
    async def open_for(self, env: EnvInfo, task: Mapping[str, Any]) -> AsyncIterator[Policy]:
        if self._open is not None:
            yield self
            return
        policy = copy.copy(self)  # the cells of a sweep open one policy for several envs
        if not policy._knows_env:
            await policy._ask_env(env, task)
        async with policy:
            yield policy

    async def _ask_env(self, env: EnvInfo, task: Mapping[str, Any]) -> None:
        self._spec = await action_spec_for(self.options, env, self._adapter or env.adapter, task)
        self._knows_env = True
