"""A served model that is sent messages."""

from collections.abc import Sequence
from typing import Any

from rollout_envs.adapters.schemas import Schema
from rollout_transports.errors import ProtocolError
from rollout_transports.messages import encode

from ..episodes.episode import Episode, Turn
from ..episodes.group import seed_from
from ..episodes.policy import CannotPlay
from ..models.budget import sizes_of
from ..models.completion import FROM_OLLAMA, ChatCompletion
from ..models.providers import remedy_for
from ..models.server import CHAT, ModelServer
from .agent import OUT_OF_TOKENS, spent_before
from .chat import Messages, Request
from .options import JudgeOptions

_LIMITS = ("max_completion_tokens", "max_tokens")


class ServedModel:
    """`schema` is what a reply must fit, and `must_call` the same for one with `tools`."""

    def __init__(
        self,
        server: ModelServer,
        *,
        tools: Sequence[dict[str, Any]] = (),
        schema: Schema | None = None,
        must_call: bool = False,
    ) -> None:
        self._server, options = server, server.options
        self._limit = options.max_tokens_field or server.provider.max_tokens_field
        fields = {
            self._limit: options.max_tokens,
            "logprobs": options.logprobs or None,
            "return_token_ids": options.token_ids or None,
            "tools": list(tools) or None,
            "tool_choice": "required" if tools and must_call else None,
            "response_format": schema and response_format(schema, server.provider.takes_schemas),
        }
        given = {key: each for key, each in fields.items() if each is not None}
        self._fields = {"model": server.model, **sampling(options), **given, **options.extra_body}

    async def reply(self, request: Request, budget: int | None) -> Turn:
        body, most = self.preview(request), self._server.options.max_tokens
        # With no max_tokens, what is left of the budget might be more than the server allows.
        cuts = budget and most and (left := budget - spent_before(request)) < most
        if cuts:
            body[self._limit] = left
        turn = await self.answer(body, request.episode)
        if turn.extra[FROM_OLLAMA] and _was_shortened(request, turn):
            raise ProtocolError(
                "Ollama dropped the start of the chat to fit its context; "
                "raise OLLAMA_CONTEXT_LENGTH, or set --history (history=)"
            )
        await self._server.check_cut(turn, next(filter(None, map(body.get, _LIMITS)), None))
        if cuts and turn.finish_reason == "length":
            turn.finish_reason = OUT_OF_TOKENS
        return turn

    def preview(self, request: Request) -> dict[str, Any]:
        return self.request(request.chat, request.episode)

    def request(self, messages: Messages, episode: Episode) -> dict[str, Any]:
        return {**self._fields, "messages": messages, **seed_for(self._server.options, episode)}

    async def answer(self, body: dict[str, Any], episode: Episode) -> Turn:
        if ignored := body.keys() & self._server.provider.ignores:
            raise CannotPlay(f"this provider ignores {min(ignored)}; {remedy_for(min(ignored))}")
        turn = await self._server.complete(CHAT, encode(body), ChatCompletion, episode)
        if turn.usage is None:
            turn.messages = body["messages"]
            self._server.spend({}, {"estimated": sum(sizes_of(turn))})
        return turn


def _was_shortened(request: Request, turn: Turn) -> bool:
    """Whether the prompt grew by fewer tokens than the env's new messages have words."""
    if not (request.previous and request.previous.usage and request.added and turn.usage):
        return False
    words = sum(len(str(each["content"]).split()) for each in request.added[1:])
    return turn.usage["prompt"] < request.previous.usage["prompt"] + words


def sampling(options: JudgeOptions) -> dict[str, Any]:
    return options.model_dump(include={"temperature", "top_p"}, exclude_none=True)


def seed_for(options: JudgeOptions, episode: Episode) -> dict[str, int]:
    """Each turn of each sample has its own, and so has each further try at a step."""
    if options.seed is None:
        return {}
    step, key = len(episode.steps), [episode.task_index, episode.sample, len(episode.steps)]
    failed = sum(turn.step == step and turn.error is not None for turn in episode.turns[-100:])
    return {"seed": seed_from(options.seed, *key, *([failed] if failed else []))}


def response_format(schema: Schema, takes_schemas: bool) -> dict[str, Any]:
    if not takes_schemas:
        return {"type": "json_object"}
    described = {"name": "action", "schema": schema, "strict": _is_strict(schema)}
    return {"type": "json_schema", "json_schema": described}


def _is_strict(schema: Any) -> bool:
    """OpenAI holds a reply to a schema only if it is one object with no optional field."""

    def allows(part: Any) -> bool:
        if isinstance(part, dict) and part.get("type") == "object":
            fields = part.get("properties", {})
            is_closed = part.get("additionalProperties") is False
            return (
                is_closed
                and set(part.get("required", ())) == set(fields)
                and allows([*fields.values()])
            )
        parts = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        return all(map(allows, parts))

    return schema.get("type") == "object" and allows(schema)
