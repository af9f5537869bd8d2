"""Builds the chat for each turn of an episode.

Each request extends the one before, so a turn costs the same at any length. That state is kept in
the episode's own turns, so a restarted episode starts clean.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

from rollout_transports.errors import UsageError

from ..episodes.episode import Episode, Turn, produced_decision
from ..episodes.prefix import REPLAYED
from ..models.budget import token_counts
from ..models.completion import SENT_BACK
from ..options import ServerOptions
from .presenter import Content, Presenter, with_images
from .turn import turn_in

Message: TypeAlias = dict[str, Any]
Messages: TypeAlias = list[Message]


class Chat(Messages):
    """The messages of one request, with the state that the next request needs to extend them."""

    builder_id: tuple[int, Messages]
    body: Messages
    """The messages after the opening ones, with the first observation as a message of its own."""
    starts: list[int]
    """The index in `body` at which each turn's observation begins."""
    spent = 0
    """The tokens from the end of the first prompt to the end of the reply to this chat."""
    text: str | None = None
    """The chat as its template renders it, kept only under `thinking="strip"`."""


@dataclass(frozen=True, slots=True)
class Asked:
    """What a harness's agent asks of one reply, besides its chat. The user's options win."""

    number: int | None = None
    """How many calls the agent made before this one, so that each has a seed of its own."""
    max_tokens: int | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """More fields for a request to a server, such as `temperature` and `stop`."""
    branches: bool = False
    """Whether another call already continues the turn that this one continues."""


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """The chat for a model's next turn, and how it relates to the turns before."""

    episode: Episode
    chat: Chat
    previous: Turn | None
    """The turn whose chat this one extends."""
    added: Messages | None
    """The reply of `previous` and the messages after it. `None` if earlier ones were dropped."""
    latest: Turn | None
    """The agent's last turn, even if a policy that wraps the agent did not play it."""
    asked: Asked = field(default_factory=Asked)

    def tokens_spent(self, prompt_tokens: int | None = None) -> int:
        """Count the tokens after the first prompt. `prompt_tokens` adds the env's latest text."""
        if self.latest is None:
            return 0
        grown = 0 if prompt_tokens is None else prompt_tokens - sum(token_counts(self.latest))
        return cast(Chat, self.latest.messages).spent + max(grown, 0)


class ChatBuilder:
    """Makes each request of one agent: the `opening` messages, then the last `history` turns."""

    def __init__(self, opening: Messages, presenter: Presenter, history: int | None) -> None:
        self.opening, self._presenter, self._history = opening, presenter, history
        # Each leaf of a trainer's tree has an agent of its own, and goes on with its parent's chat.
        self._id = id(presenter), opening

    def next_request(self, episode: Episode) -> ChatRequest:
        """Return the request for the episode's next action, or for another try at it."""
        previous = self._previous_turn(episode)
        latest = next(filter(self._is_ours, reversed(episode.turns)), None)
        if previous is None:
            body, starts = [_user(self._presenter.user_turn(episode, 0))], [0]
        else:
            assert isinstance(previous.messages, Chat)
            body, starts = previous.messages.body.copy(), previous.messages.starts.copy()
        known = len(body)
        if previous and previous.step == len(episode.steps):
            request = f"Your last reply could not be played{retry_reason(previous)}"
            body += [_as_plain_reply(previous), _user(request)]
        for reply, results in self._exchanges(episode, previous):
            starts.append(len(body) + 1)
            body += [reply, *results]
        if self._history is not None and len(starts) > self._history + 1:
            cut = starts[-self._history - 1]
            kept = _without_orphaned_results(body[cut:])
            dropped, body = len(body) - len(kept), kept
            starts = [max(each - dropped, 0) for each in starts[-self._history - 1 :]]
        elif previous:
            chat = self._chat([*previous.messages, *body[known:]], body, starts)
            return ChatRequest(episode, chat, previous, body[known:], latest)
        opening = with_user_text(self.opening, body[0]["content"])
        opening[-1] = body[0] if opening[-1] == body[0] else opening[-1]  # so it is stored once
        chat = self._chat([*opening, *body[1:]], body, starts)
        return ChatRequest(episode, chat, previous, None, latest)

    def _chat(self, messages: Messages, body: Messages, starts: list[int]) -> Chat:
        chat = Chat(messages)
        chat.builder_id, chat.body, chat.starts = self._id, body, starts
        return chat

    def has_asked(self, episode: Episode) -> bool:
        """Return whether any of the episode's turns answered a chat of this builder."""
        return any(map(self._is_ours, reversed(episode.turns)))

    def _is_ours(self, turn: Turn) -> bool:
        return getattr(turn.messages, "builder_id", None) == self._id

    def _previous_turn(self, episode: Episode) -> Turn | None:
        """Return this agent's latest turn that was played, or that failed and has tries left."""
        steps = episode.steps
        for turn in filter(self._is_ours, reversed(episode.turns)):
            if turn.step < len(steps) and produced_decision(turn, steps[turn.step].decision):
                return turn
            is_latest = turn.step == len(steps) and turn is episode.turns[-1]
            if is_latest and turn.error and turn.tries_left:
                return turn
        return None

    def _exchanges(
        self, episode: Episode, first: Turn | None
    ) -> Iterator[tuple[Message, Messages]]:
        """Yield each reply that was played, from `first` on, with the env's answers to it."""
        number = first.step if first else 0
        while number < len(episode.steps):
            step = episode.steps[number]
            turn = first if first and first.step == number else turn_in(step.decision)
            if turn and turn.tool_calls:
                reply, results = self._tool_exchange(episode, number, turn)
                number += len(reply["tool_calls"])
            else:  # a step with no turn was chosen by a policy that wraps this one
                payload = self._presenter.adapter.action_payload
                text = (turn and turn.text) or json.dumps(payload(step.action))
                number += 1
                reply = {"role": "assistant", "content": text}
                results = [_user(self._presenter.user_turn(episode, number))]
            yield reply, results

    def _tool_exchange(self, episode: Episode, number: int, turn: Turn) -> tuple[Message, Messages]:
        """Return a reply with its tool calls, and their results from step `number` on."""
        calls, results, images = [], [], []
        pairs = zip(turn.tool_calls, episode.steps[number:], strict=False)
        for index, (call, step) in enumerate(pairs):
            call_id = call.get("id") or f"call_{number}_{index}"
            calls.append({"type": "function", **call, "id": call_id})
            text, shown = self._presenter.show(step.observation)
            results.append({"role": "tool", "tool_call_id": call_id, "content": text})
            images += shown
        if images:  # servers take images only in a user's message
            results.append(_user(with_images("The images in those results:", images)))
        reply = {"role": "assistant", "content": turn.text, "tool_calls": calls}
        return reply | turn.extra.get(SENT_BACK, {}), results


def opening_messages(
    options: ServerOptions, instructions: str, prompt: Sequence[Message] = ()
) -> Messages:
    """Return the messages that come before the first observation.

    One message holds the `system` option, any system text of a dataset's `prompt`, and the
    instructions. The rest of the `prompt` follows it.
    """
    texts, role = [options.system, instructions], options.system_role
    match prompt:
        case [{"role": "system" | "developer" as given_role, "content": str(text)}, *prompt]:
            texts.insert(1, text)
            role = role if "system_role" in options.model_fields_set else given_role
    text = "\n\n".join(filter(None, texts)).strip()
    opening = [{"role": role, "content": text}] if text else []
    if role == "user" and prompt and prompt[0]["role"] == "user":  # templates refuse two in a row
        return [*with_user_text(opening, prompt[0]["content"]), *prompt[1:]]
    return [*opening, *prompt]


def retry_reason(turn: Turn) -> str:
    """Return the end of the request for a second try, which every release has worded alike."""
    return f": {turn.error}. Try again."


def pending_tool_call(episode: Episode) -> dict[str, Any] | None:
    """Return the next unplayed call of a reply that made several. Each call is one step."""
    for played, step in enumerate(reversed(episode.steps), 1):
        if turn := turn_in(step.decision):
            is_anothers = episode.turns and REPLAYED in episode.turns[-1].extra
            has_more = played < len(turn.tool_calls) and not is_anothers
            return turn.tool_calls[played] if has_more else None
    return None


def with_user_text(messages: Messages, content: Content) -> Messages:
    """Return the messages with `content` added to a final user message, or as a new one."""
    ends_on_user = messages and messages[-1]["role"] == "user"
    *earlier, last = messages if ends_on_user else [*messages, _user("")]
    if not isinstance(last["content"], str):
        raise UsageError("only text prompts are supported; give the message's content as a string")
    if isinstance(content, str):
        return [*earlier, _user("\n\n".join(filter(None, [last["content"], content])))]
    ahead = [{"type": "text", "text": last["content"]}] if last["content"] else []
    return [*earlier, _user([*ahead, *content])]


def completion_messages(episode: Episode) -> Messages:
    """Return the conversation after the first prompt, up to the model's last turn, for a log."""
    messages: Messages = []
    for turn, following in itertools.zip_longest(episode.turns, episode.turns[1:]):
        messages.append({"role": "assistant", "content": turn.text})
        if turn.tool_calls:
            messages[-1]["tool_calls"] = list(turn.tool_calls)
        body = getattr(following.messages, "body", following.messages) if following else []
        answers = itertools.takewhile(lambda each: each["role"] != "assistant", reversed(body))
        messages += reversed(list(answers))
    return messages or [{"role": "assistant", "content": ""}]


def _user(content: Content) -> Message:
    return {"role": "user", "content": content}


def _as_plain_reply(turn: Turn) -> Message:
    """Return a failed turn as text, since servers refuse an empty turn or a malformed call."""
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.tool_calls)
    return {"role": "assistant", "content": "\n".join([turn.text, *calls]).strip() or "(nothing)"}


def _without_orphaned_results(body: Messages) -> Messages:
    """Turn leading tool results, whose calls have left the chat, into the user's text."""
    end = next((at for at, each in enumerate(body) if each["role"] != "tool"), len(body))
    if not end:
        return body
    results = _user("\n\n".join(each["content"] for each in body[:end]))
    if body[end:] and body[end]["role"] == "user":  # the results' images
        return [*with_user_text([results], body[end]["content"]), *body[end + 1 :]]
    return [results, *body[end:]]
