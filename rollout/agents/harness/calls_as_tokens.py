"""Does for an agent's call what a chat endpoint would, so that the model is sent token ids."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import to_json

from rollout_envs.adapters.schemas import Schema
from rollout_transports.errors import describe

from ...episodes.episode import Turn
from ...episodes.policy import CannotPlay
from ...models.apis.call import CallFailed, ModelCall
from ...models.completion import TOKEN_LOGPROBS
from ...options import ModelOptions
from ..chat import ChatRequest, Message
from ..chat_tokens import ChatTokenizer, NotByTheModel, TemplateRefused
from ..conversations import reasoning_in, without_empty_fields
from ..images import open_image
from ..served_model import TEMPLATE_OPTIONS
from ..token_model import Sampler, TokenModel

_CALLS_DROPPED = "calls_dropped"  # in a turn's `extra`: it wrote calls that the agent was not given
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_REFUSED = (
    *("continue_final_message", "top_logprobs", "structured_outputs"),
    *("guided_json", "guided_choice", "guided_regex", "guided_grammar"),
)
_NO_CALLS = (
    "the agent uses tools, and rollout cannot read tool calls as this chat template writes them; "
    "use a model with the format of Qwen, Llama 3 or gpt-oss, or have the agent describe its tools "
    "in the prompt"
)


@dataclass(frozen=True)
class TokenBackend:
    """Asks a `Sampler`. What the agent's code would ask for in every episode stops the job."""

    sampler: Sampler
    tokenizer: ChatTokenizer
    options: ModelOptions
    takes_schemas: bool
    needs_previous = True

    def prepare(self, message: Message, texts: set[str]) -> Message:
        """Return a message in the one form that templates take. Raises `CallFailed` if none is."""
        if message.get("tool_calls") and not self.tokenizer.reads_tool_calls:
            raise CallFailed(_NO_CALLS)
        plain = without_empty_fields(message)  # since templates only ask whether a field is there
        if not (isinstance(content := plain["content"], str) or self._can_show(content)):
            raise CallFailed(
                "as token ids, a message can hold only text, or valid images as data URLs under "
                "verl or Tinker with images=True; have the agent send text"
            )
        if thought := reasoning_in(message):
            plain.setdefault("reasoning_content", thought)
        is_the_models = isinstance(content, str) and content.strip() in texts
        return plain if is_the_models or plain["role"] != "assistant" else NotByTheModel(plain)

    def accept(self, call: ModelCall) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return the tools for the template, and the fields for a server."""
        given, tools = call.fields, _offered(call)
        if tools and not self.tokenizer.reads_tool_calls:
            raise CannotPlay(_NO_CALLS)
        wanted = given.get(TEMPLATE_OPTIONS) or {}
        if not (isinstance(wanted, dict) and wanted.keys() <= self.tokenizer.options.keys()):
            raise CannotPlay(
                f"as token ids, every call has the same {TEMPLATE_OPTIONS}; give the agent's in "
                "extra_body, or in the trainer's config"
            )
        for name in filter(given.get, _REFUSED):
            raise CannotPlay(f"as token ids, {name} cannot be given; have the agent leave it out")
        return tools, {name: given[name] for name in _SAMPLING if name in given}

    async def reply(self, call: ModelCall, request: ChatRequest, budget: int | None) -> Turn:
        tokenizer, prefill = self.tokenizer.with_tools(_offered(call)), self._prefill_for(call)
        schema = None if prefill else self._schema_for(call)
        model = TokenModel(tokenizer, self.sampler, self.options, schema, prefill)
        if request.previous and request.previous.extra.get(_CALLS_DROPPED):
            request = replace(request, added=None)  # its ids hold more than the chat does
        try:
            turn = await model.reply(request, budget)
        except TemplateRefused as error:
            # If the system message and the tools alone are refused, no episode can be played.
            system = [each for each in request.chat[:1] if each["role"] == "system"]
            tokenizer.render([*system, {"role": "user", "content": "."}])
            why = describe(error.__cause__ or error)
            raise CallFailed(f"the chat template refused these messages ({why:.300})") from error
        if call.fields.get("parallel_tool_calls") is False and len(turn.tool_calls) > 1:
            turn.tool_calls, turn.extra[_CALLS_DROPPED] = turn.tool_calls[:1], True
        if call.fields.get("logprobs") and turn.logprobs is not None:
            pairs = zip(turn.completion_ids or (), turn.logprobs, strict=True)
            listed = [{"token": tokenizer.decode([n]), "logprob": each} for n, each in pairs]
            turn.extra[TOKEN_LOGPROBS] = to_json(listed)
        return turn

    def _can_show(self, content: Any) -> bool:
        """Return whether the content is parts, each a text or an image that the model can take."""
        with suppress(Exception):  # PIL raises many kinds
            urls = [each["image_url"]["url"] for each in content if each["type"] != "text"]
            return bool(self.tokenizer.images) and all(map(open_image, urls))
        return False

    def _prefill_for(self, call: ModelCall) -> list[int]:
        """Return the ids that begin a tool call, if `tool_choice` demands one."""
        if (choice := call.fields.get("tool_choice", "none")) == "none":
            return []
        name = None if choice == "required" else choice["function"]["name"]
        if not (opening := self.tokenizer.call_opening(name)):
            raise CannotPlay(
                "as token ids and with this chat template, the agent's tool_choice cannot be "
                'enforced; have it ask for "auto"'
            )
        return opening

    def _schema_for(self, call: ModelCall) -> Schema | None:
        match call.fields.get("response_format"):
            case None | {"type": "text"}:
                return None
            case _ if not self.takes_schemas:
                raise CannotPlay(
                    "the agent asks for a response_format, and this trainer cannot hold a reply to "
                    "one; have the agent ask for JSON in its prompt"
                )
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"json_schema": {"schema": dict(schema)}}:
                return schema
        raise CallFailed("response_format must be text, json_object, or json_schema with a schema")


def _offered(call: ModelCall) -> list[dict[str, Any]]:
    return [] if call.fields.get("tool_choice") == "none" else call.tools
