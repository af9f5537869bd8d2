"""Builds the requests to a model server: with messages, or with token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout_envs.adapters.schemas import Schema
from rollout_transports.errors import ProtocolError, how_to_set

from ..episodes.episode import Episode, Turn
from ..episodes.group import seed_from
from ..episodes.policy import CannotPlay
from ..models.apis.upstream import route
from ..models.completion import FROM_OLLAMA, TokenCompletion
from ..models.providers import PROVIDERS, remedy_for
from ..models.replies import ABORTED
from ..models.server import ModelServer
from ..options import ModelOptions, ServerOptions
from .agent import OUT_OF_TOKENS
from .chat import ChatRequest, Messages
from .chat_tokens import ChatTokenizer
from .continuation import generate_whole
from .token_model import SampleRequest

TEMPLATE_OPTIONS = "chat_template_kwargs"
"""The key of `extra_body` for the chat template's options. With a tokenizer, it is not sent."""
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
_LEAST_IN_RESPONSES = 16  # OpenAI refuses a lower limit on a reply's tokens
# A server fills in what is not stated from the model's generation_config, and then samples from
# another distribution than the one that a trainer computes.
_PLAIN_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
_PLAIN_SAMPLING |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
# Fields that apply to a reply's tokens and not to a prompt's, so an aborted reply cannot go on.
_READ_THE_REPLY = {"presence_penalty", "frequency_penalty", "min_tokens", "stop", "response_format"}
_READ_THE_REPLY |= {"structured_outputs", "json_schema", "regex", "ebnf"}


class ServedModel:
    """A `Model` that sends messages to a chat endpoint.

    A reply must fit `schema` if there is one, and must call one of the `tools` if `must_call`.
    """

    def __init__(
        self,
        server: ModelServer,
        *,
        tools: Sequence[dict[str, Any]] = (),
        schema: Schema | None = None,
        must_call: bool = False,
    ) -> None:
        self._server, options = server, server.options
        self._limit_field = options.max_tokens_field or server.provider.max_tokens_field
        fields = {
            self._limit_field: options.max_tokens,
            "logprobs": options.logprobs or None,
            "return_token_ids": options.token_ids or None,
            "tools": list(tools) or None,
            "tool_choice": "required" if tools and must_call else None,
            "response_format": schema and _response_format(schema, server.provider.takes_schemas),
        }
        given = {key: each for key, each in fields.items() if each is not None}
        self._fields = {"model": server.model, **_sampling(options), **given, **options.extra_body}

    async def reply(self, request: ChatRequest, budget: int | None) -> Turn:
        body = self.preview(request)
        limit_field = next(filter(body.__contains__, _LIMIT_FIELDS), self._limit_field)
        most = min(filter(None, [body.get(limit_field), request.asked.max_tokens]), default=None)
        # With no max_tokens, what is left of the budget might be more than the server allows.
        budget_is_tighter = budget and most and (left := budget - request.tokens_spent()) < most
        if most:
            least = _LEAST_IN_RESPONSES if self._server.options.api == "responses" else 1
            body[limit_field] = max(left if budget_is_tighter else most, least)
        turn = await self.send(body, request.episode)
        if turn.extra[FROM_OLLAMA] and _prompt_was_shortened(request, turn):
            raise ProtocolError(
                "Ollama dropped the start of the chat to fit its context; "
                "raise OLLAMA_CONTEXT_LENGTH, or set --history (history=)"
            )
        await self._server.check_cut(turn, body.get(limit_field))
        if budget_is_tighter and turn.finish_reason == "length":
            turn.finish_reason = OUT_OF_TOKENS
        return turn

    def preview(self, request: ChatRequest) -> dict[str, Any]:
        asked = request.asked
        return {**asked.fields, **self.body_for(request.chat, request.episode, asked.number)}

    def take_over(self, request: ChatRequest, turn: Turn) -> bool:
        return True

    def body_for(
        self, messages: Messages, episode: Episode, call: int | None = None
    ) -> dict[str, Any]:
        """Return the body of a request with these messages. `call` numbers a harness's call."""
        return {**self._fields, "messages": messages, **_seed(self._server.options, episode, call)}

    async def send(self, body: dict[str, Any], episode: Episode) -> Turn:
        """Send a request, and add its tokens to the episode's usage."""
        if ignored := body.keys() & self._server.provider.ignores:
            raise CannotPlay(f"this provider ignores {min(ignored)}; {remedy_for(min(ignored))}")
        turn = await self._server.complete(*route(self._server.options.api, body), episode)
        if turn.usage is None:
            turn.messages = body["messages"]
        return turn


@dataclass(frozen=True)
class ServedSampler:
    """A `Sampler` that sends token ids to vLLM, SGLang or llama.cpp."""

    server: ModelServer
    options: ModelOptions
    tokenizer: ChatTokenizer

    async def context_size(self) -> int:
        provider, size, _ = await self.server.identify()
        if not (sizes := [each for each in (size, self.options.context_tokens) if each]):
            setting = how_to_set("context_tokens", "context_tokens=")
            raise CannotPlay(f"the server does not say how long its context is; give {setting}")
        return min(sizes) - provider.reserved_tokens

    async def generate(self, request: SampleRequest) -> Turn:
        # An agent's stop strings are no obstacle, since the caller finds them in the whole reply.
        fields = {**request.asked.fields, "stop": None, **self.options.extra_body}
        return await generate_whole(
            lambda rest: self._generate(rest, len(rest.prompt) - len(request.prompt)),
            request,
            retry=self.options.retry,
            can_continue=not any(map(fields.get, _READ_THE_REPLY)),
        )

    async def _generate(self, request: SampleRequest, written: int) -> Turn:
        """Send one request, whose prompt ends with so many tokens of an aborted reply."""
        server, options, episode = self.server, self.options, request.episode
        path, fields = await self._route(request.stop_ids, request.schema)
        body = {"model": server.model, **_PLAIN_SAMPLING, **request.asked.fields}
        body |= _sampling(options) | fields
        body |= {key: each for key, each in options.extra_body.items() if key != TEMPLATE_OPTIONS}
        most, seed = int(request.max_tokens), _seed(options, episode, request.asked.number)
        body |= {"max_tokens": most, **seed, "prompt": request.prompt}
        if written and "seed" in body:  # or it would draw the same random numbers again
            body["seed"] = seed_from(body["seed"], written)
        turn = await server.complete(path, body, TokenCompletion, episode)
        if turn.finish_reason == ABORTED:
            return turn
        if turn.completion_ids is None:
            raise CannotPlay(
                "the server did not give back the ids of its tokens, so they cannot be kept; "
                "use vLLM, SGLang or llama.cpp, or leave out the tokenizer"
            )
        if not set(request.stop_ids) & set(turn.completion_ids):
            await server.check_cut(turn, most)
        return turn

    async def _route(
        self, stop_ids: Sequence[int], schema: Schema | None
    ) -> tuple[str, dict[str, Any]]:
        """Return the path at which this server takes token ids, and the fields peculiar to it."""
        fields: dict[str, Any]
        provider = (await self.server.identify()).provider
        if provider is PROVIDERS["llamacpp"]:
            stop = [self.tokenizer.decode([each]) for each in stop_ids]
            fields = {"return_tokens": True, "n_probs": 1, "repeat_penalty": 1}
            fields |= {"json_schema": schema} if schema else {}
            return "/completion", fields | {"stop": stop, "preserved_tokens": stop}
        fields = {"return_token_ids": True, "logprobs": 1, "stop_token_ids": stop_ids}
        fields |= {"response_format": _response_format(schema, True)} if schema else {}
        return "/v1/completions", fields


def _prompt_was_shortened(request: ChatRequest, turn: Turn) -> bool:
    """Return whether the prompt grew by fewer tokens than the env's new messages have words."""
    if not (request.previous and request.previous.usage and request.added and turn.usage):
        return False
    words = sum(len(str(each.get("content")).split()) for each in request.added[1:])
    return turn.usage["prompt"] < request.previous.usage["prompt"] + words


def _sampling(options: ServerOptions) -> dict[str, Any]:
    return options.model_dump(include={"temperature", "top_p"}, exclude_none=True)


def _seed(options: ServerOptions, episode: Episode, call: int | None) -> dict[str, int]:
    """Return the seed field, which differs for each task, sample, player, step and try."""
    if options.seed is None:
        return {}
    if call is not None:
        return {"seed": seed_from(options.seed, episode.task_index, episode.sample, "call", call)}
    step, key = len(episode.steps), [episode.task_index, episode.sample, len(episode.steps)]
    key += [] if episode.player is None else [seed_from(episode.player)]
    failed = sum(turn.step == step and turn.error is not None for turn in episode.turns[-100:])
    return {"seed": seed_from(options.seed, *key, *([failed] if failed else []))}


def _response_format(schema: Schema, takes_schemas: bool) -> dict[str, Any]:
    if not takes_schemas:
        return {"type": "json_object"}
    # OpenAI enforces a schema only if it is one object with no optional field.
    is_strict = schema.get("type") == "object" and _has_no_optional_field(schema)
    described = {"name": "action", "schema": schema, "strict": is_strict}
    return {"type": "json_schema", "json_schema": described}


def _has_no_optional_field(part: Any) -> bool:
    if isinstance(part, dict) and part.get("type") == "object":
        fields = part.get("properties", {})
        is_closed = part.get("additionalProperties") is False
        all_required = set(part.get("required", ())) == set(fields)
        return is_closed and all_required and _has_no_optional_field([*fields.values()])
    parts = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return all(map(_has_no_optional_field, parts))
