"""The model policy, and the rule for a reply that holds no action."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import anyio

from rollout_envs.adapter import Adapter
from rollout_envs.tools import CallTool, ListTools, ToolsAdapter
from rollout_transports.concurrency import uninterrupted
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import InvalidAction, UsageError

from ..episodes.episode import Decision, EndEpisode, Episode
from ..pool.pool import Pool
from .client import ChatClient, ContextFull, with_key
from .conversation import messages, waiting_call
from .options import ModelOptions


class ModelPolicy:
    """Plays episodes as chats with `model`. Open it with `async with`.

    A reply that holds no valid action forfeits the episode: it ends as truncated, and scores its
    rewards so far plus `forfeit_reward`. A failure of the endpoint gives no score.

    `schema` is the env's `/schema` and `tools` are in OpenAI's form; `for_pool` fetches both.
    Policies that are given one `limiter` share it in place of their own `concurrency`.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Endpoint,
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
        self._options = settings = ModelOptions(**options)
        self._endpoint = with_key(base_url, settings.api_key_env)
        self._adapter = adapter or (ToolsAdapter() if tools else Adapter())
        self._limiter = limiter or anyio.Semaphore(settings.concurrency)
        self._client: ChatClient | None = None
        self._request = {"model": model, **settings.request_fields()}

        instructions = self._adapter.instructions(schema)
        if tools and settings.native_tools:
            self._request["tools"] = [dict(tool) for tool in tools]
            instructions = "Act by calling the tools. A reply that calls none ends the episode."
        elif tools:
            instructions += f"\nThe tools: {json.dumps([t.get('function', t) for t in tools])}"
        self._system = f"{settings.system}\n\n{instructions}".strip()

    @classmethod
    async def for_pool(
        cls,
        pool: Pool,
        model: str,
        *,
        base_url: str | Endpoint,
        task: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """A policy that knows the actions of an open pool's env.

        An MCP env lists its tools only in an episode, so it is reset once, with `task`.
        """
        if isinstance(pool.adapter, ToolsAdapter):
            async with pool.session() as env:
                await env.reset(**(task or {}))
                options["tools"] = (await env.step(ListTools())).observation.openai_tools()
        else:
            options["schema"] = await pool.schema()
        return cls(model, base_url=base_url, adapter=pool.adapter, **options)

    async def __aenter__(self) -> Self:
        if self._client is not None:
            raise UsageError("the model policy is already open; enter it once")
        self._client = ChatClient(self._endpoint, self._options)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        client, self._client = self._client, None
        if client is not None:
            await uninterrupted(client.aclose())

    async def __call__(self, episode: Episode) -> Decision:
        forfeit = self._options.forfeit_reward
        if call := waiting_call(episode):
            return Decision(CallTool.from_openai(call), reward_if_refused=forfeit)
        try:
            decision = await self._ask(episode)
        except ContextFull as error:
            if not episode.steps:
                raise  # the model never had its turn
            full = Decision(None, info={"finish_reason": "context"})
            raise EndEpisode("the model's context is full", full, reward=forfeit) from error
        try:
            decision.action = self._action_in(decision.info)
        except InvalidAction as error:
            cut = " (it was cut at max_tokens)" * (decision.info.get("finish_reason") == "length")
            reason = f"the model gave no valid action{cut}: {error.message}"
            raise EndEpisode(reason, decision, reward=forfeit) from None
        decision.reward_if_refused = forfeit
        return decision

    def __repr__(self) -> str:
        return f"ModelPolicy({self._request['model']!r}, base_url={self._endpoint.url!r})"

    async def _ask(self, episode: Episode) -> Decision:
        if (client := self._client) is None:
            raise UsageError("the model policy is not open; use it inside `async with policy`")
        request = {**self._request, "messages": messages(episode, self._adapter, self._system)}
        if self._options.seed is not None:
            turn = (self._options.seed, episode.task_index, episode.sample, len(episode.steps))
            request["seed"] = zlib.crc32(repr(turn).encode()) >> 1
        # Held through the retries too, so that a server that asks for a pause gets one.
        async with self._limiter:
            return (await client.complete(request)).decision()

    def _action_in(self, reply: Mapping[str, Any]) -> Any:
        calls = [CallTool.from_openai(call) for call in reply.get("tool_calls", ())]
        return calls[0] if calls else self._adapter.parse(reply["text"])
