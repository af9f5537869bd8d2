"""Answers the model calls of a harness's agent, and records each as a turn of its episode."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from ...episodes.episode import Episode, Turn
from ...models.apis.call import ModelCall
from ...models.server import ModelServer
from ...options import ModelOptions
from ..chat import Chat, ChatRequest
from ..chat_tokens import ChatTokenizer
from ..served_model import ServedModel, ServedSampler
from ..token_model import Sampler, TokenModel

Answer: TypeAlias = Callable[[ModelCall], Awaitable[Turn]]
Answerer: TypeAlias = Callable[[Episode], Answer]


def served_calls(
    server: ModelServer, options: ModelOptions, tokenizer: ChatTokenizer | None
) -> Answerer:
    """Return what answers calls with a model server."""
    if tokenizer is not None:
        return sampled_calls(ServedSampler(server, options, tokenizer), tokenizer, options)

    async def answer(episode: Episode, call: ModelCall) -> Turn:
        model = ServedModel(server, tools=call.tools)
        body = call.fields | model.body_for(call.messages, episode)
        return _record(episode, call, await model.send(body, episode))

    return lambda episode: partial(answer, episode)


def sampled_calls(
    sampler: Sampler, tokenizer: ChatTokenizer, options: ModelOptions, row_tokens: int | None = None
) -> Answerer:
    """Return what answers calls with a sampler of token ids."""

    async def answer(episode: Episode, call: ModelCall) -> Turn:
        model = TokenModel(tokenizer.with_tools(call.tools), sampler, options, None)
        request = ChatRequest(episode, Chat(call.messages), None, None, None)
        return _record(episode, call, await model.reply(request, row_tokens))

    return lambda episode: partial(answer, episode)


def _record(episode: Episode, call: ModelCall, turn: Turn) -> Turn:
    turn.messages, turn.step, turn.by_harness = call.messages, len(episode.steps), True
    turn.tool_calls = [
        {"id": f"call_{len(episode.turns)}_{at}", **each} for at, each in enumerate(turn.tool_calls)
    ] or ()
    episode.turns.append(turn)
    return turn
