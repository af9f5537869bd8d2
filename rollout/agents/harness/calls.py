"""Answers the model calls of a harness's agent, and records each as a turn of its episode."""

import itertools
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from pydantic_core import to_json

from ...episodes.episode import Decision, EndEpisode, Episode, Turn
from ...models.apis.call import ModelCall
from ...models.budget import token_counts
from ...models.completion import FROM_OLLAMA, SENT_BACK, STOP_SEQUENCE
from ...models.server import ModelServer
from ...options import ModelOptions
from ..agent import BUDGET_SPENT, OUT_OF_TOKENS, no_room
from ..chat import Asked, Chat, ChatRequest, Message, Messages, opening_messages
from ..chat_tokens import ChatTokenizer
from ..conversations import Conversations, call_meaning, reasoning_in, replies_of
from ..served_model import ServedModel, ServedSampler
from ..token_model import Sampler
from .calls_as_tokens import TokenBackend

Answer: TypeAlias = Callable[[ModelCall], Awaitable[Turn]]
"""Answers a call and adds the turn to the episode. It may be running several times at once.

It raises `ContextFull`, `EndEpisode` at the episode's token budget, `CannotPlay`, `CallFailed` if
the request cannot be served as it is, and any other `RolloutError` if the provider failed.
"""
Answerer: TypeAlias = Callable[[Episode], Answer]
"""Makes the `Answer` for one attempt at an episode."""


def served_calls(
    server: ModelServer, options: ModelOptions, tokenizer: ChatTokenizer | None
) -> Answerer:
    """Return what answers calls by sending a server messages, or ids if there is a tokenizer."""
    if tokenizer is not None:
        sampler = ServedSampler(server, options, tokenizer)
        return sampled_calls(sampler, tokenizer, options, takes_schemas=True)
    return lambda episode: _Recorder(episode, _MessageBackend(server), options, None).answer


def sampled_calls(
    sampler: Sampler,
    tokenizer: ChatTokenizer,
    options: ModelOptions,
    row_tokens: int | None = None,
    *,
    takes_schemas: bool = False,
) -> Answerer:
    """Return what answers calls by sending token ids to `sampler`.

    `row_tokens` is the most tokens that a conversation may have after its first prompt.
    `takes_schemas` says that the sampler holds a reply to the request's schema.
    """
    backend = TokenBackend(sampler, tokenizer, options, takes_schemas)
    return lambda episode: _Recorder(episode, backend, options, row_tokens).answer


class _Backend(Protocol):
    """A way to ask the model: with messages, or with token ids."""

    @property
    def needs_previous(self) -> bool:
        """Whether a request must name the turn that it continues, which takes time to find."""

    def prepare(self, message: Message, texts: set[str]) -> Message:
        """Return a message as the model is sent it. `texts` are those of its replies so far."""

    def accept(self, call: ModelCall) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return the tools that the model is offered, and the fields for a server."""

    async def reply(self, call: ModelCall, request: ChatRequest, budget: int | None) -> Turn:
        """Return the model's turn, as `Model.reply` does."""


@dataclass
class _MessageBackend:
    """Sends the calls of one episode to a chat endpoint."""

    server: ModelServer
    needs_previous: bool = False

    def prepare(self, message: Message, texts: set[str]) -> Message:
        return message

    def accept(self, call: ModelCall) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        ignored = self.server.provider.ignores
        return call.tools, {key: each for key, each in call.fields.items() if key not in ignored}

    async def reply(self, call: ModelCall, request: ChatRequest, budget: int | None) -> Turn:
        turn = await ServedModel(self.server, tools=call.tools).reply(request, budget)
        self.needs_previous = bool(turn.extra.get(FROM_OLLAMA))  # to see it shorten a prompt
        if turn.extra.get(STOP_SEQUENCE) not in call.fields.get("stop", ()):
            turn.extra.pop(STOP_SEQUENCE, None)  # a server may also name its own end token
        return turn


class _Recorder:
    """Makes the calls of one episode into turns, which share the messages that they repeat."""

    def __init__(
        self, episode: Episode, backend: _Backend, options: ModelOptions, row_tokens: int | None
    ) -> None:
        self._episode, self._backend = episode, backend
        self._options, self._row_tokens = options, row_tokens
        self._numbers, self._spent = itertools.count(), 0
        self._conversations = Conversations()
        self._continued: Counter[int] = Counter()
        """By a turn's `id`: how many calls continue it, including those in flight."""
        self._known: dict[bytes, Any] = {}
        """Each message and each list of tools as it is recorded, by its JSON as it was sent."""
        self._last_chat: tuple[Messages, Messages] = [], []
        self._texts: set[str] = set()
        self._callers: dict[str, Turn] = {}
        """The turn that made each tool call, by the call's id."""

    async def answer(self, call: ModelCall) -> Turn:
        tools, fields = self._backend.accept(call)
        tools = self._known.setdefault(to_json(tools), tools)
        chat, number, previous = self._chat_of(call.messages), next(self._numbers), None
        if self._backend.needs_previous or self._options.episode_tokens:
            previous = self._conversations.continued_by(chat, tools)
        if call.choices > 1 and isinstance(fields.get("seed"), int):
            fields["seed"] += number  # or the choices would be equal
        added = chat[len(previous.messages) :] if previous else None
        asked = Asked(number, call.max_tokens, fields, self._continued[id(previous)] > 0)
        request = ChatRequest(self._episode, chat, previous, added, previous, asked)
        self._continued[id(previous)] += 1
        spent_at_start = self._spent
        try:
            turn = await self._reply_within_budget(call, request)
        except BaseException:
            self._continued[id(previous)] -= 1
            raise
        turn.messages, turn.tools = chat, tools or ()
        others_spent = self._spent > spent_at_start
        self._record(turn, request)
        # Calls in flight together are each allowed all that is left, so a later one may not fit.
        if others_spent and self._spent > (self._options.episode_tokens or math.inf):
            turn.finish_reason = OUT_OF_TOKENS
        if turn.finish_reason == OUT_OF_TOKENS:
            turn.error = BUDGET_SPENT
            raise self._forfeit(Decision(None, info={"finish_reason": OUT_OF_TOKENS}))
        return turn

    async def _reply_within_budget(self, call: ModelCall, request: ChatRequest) -> Turn:
        """Ask the model. A budget counts from the first prompt of the request's conversation."""
        before, most = request.tokens_spent(), self._options.episode_tokens
        of_episode = None if most is None else before + most - self._spent
        budget = min((n for n in (of_episode, self._row_tokens) if n is not None), default=None)
        try:
            if budget is not None and budget <= before:
                raise EndEpisode(BUDGET_SPENT)
            return await self._backend.reply(call, request, budget)
        except EndEpisode:
            if budget == of_episode:
                raise
            raise self._forfeit(no_room()) from None  # the trainer's row is full

    def _forfeit(self, decision: Decision) -> EndEpisode:
        decision.info["by_harness"] = True
        return EndEpisode(BUDGET_SPENT, decision, self._options.forfeit_reward)

    def _record(self, turn: Turn, request: ChatRequest) -> None:
        episode = self._episode
        turn.step, turn.by_harness = len(episode.steps), True
        turn.tool_calls = [self._with_new_id(each, turn) for each in turn.tool_calls] or ()
        if self._options.episode_tokens or self._row_tokens:
            prompt, completion = token_counts(turn)
            request.chat.spent = request.tokens_spent(prompt) + completion
            self._spent += request.chat.spent - request.tokens_spent()
        self._texts.update(each["content"].strip() for each in replies_of(turn))
        self._conversations.add(turn)
        episode.turns.append(turn)
        episode.tools = episode.tools or turn.tools

    def _with_new_id(self, call: dict[str, Any], turn: Turn) -> dict[str, Any]:
        """Return a tool call with an id that no other has. Mistral's must be nine characters."""
        name, numbers = call.get("id"), itertools.count(len(self._callers))
        while not (isinstance(name, str) and name) or name in self._callers:
            name = f"call{next(numbers):05}"
        self._callers[name] = turn
        return {"type": "function", **call, "id": name}

    def _chat_of(self, sent: Messages) -> Chat:
        """Return the messages as the model is sent them. One that repeats is the same object."""
        options, chat = self._options, Chat()
        if options.system or "system_role" in options.model_fields_set:
            sent = opening_messages(options, "", sent)
        for message, was, recorded in zip(sent, *self._last_chat, strict=False):
            if message != was:  # comparing is far cheaper than looking up
                break
            chat.append(recorded)
        for message in sent[len(chat) :]:
            if (key := to_json(message)) not in self._known:
                self._known[key] = self._backend.prepare(self._restored(message), self._texts)
            chat.append(self._known[key])
        self._last_chat = sent, chat
        return chat

    def _restored(self, message: Message) -> Message:
        """Put back what the provider needs with a reply's tool calls, if the agent dropped it."""
        match message:
            case {"role": "assistant", "tool_calls": [{"id": str(name)}, *_] as calls} if (
                turn := self._callers.get(name)
            ):
                made = {(each["id"], call_meaning(each)): each for each in turn.tool_calls}
                originals = [made.get((str(each.get("id")), call_meaning(each))) for each in calls]
                pairs = zip(originals, calls, strict=True)
                message = message | {"tool_calls": [_filled(now, was or {}) for was, now in pairs]}
                is_edited = reasoning_in(message) not in ("", str(turn.reasoning).strip())
                if originals[0] is turn.tool_calls[0] and not is_edited:
                    return _filled(message, turn.extra.get(SENT_BACK, {}))
        return message


def _filled(fields: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    """Return the fields, with the original's in place of those that are missing or empty."""
    return fields | {key: each for key, each in original.items() if not fields.get(key)}
