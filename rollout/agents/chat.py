"""An episode as a chat. Each request goes on from the last, so a turn costs the same at any length.

It is kept in the episode's own turns, so a restarted episode starts clean.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import UsageError

from ..episodes.episode import Episode, Turn, is_behind
from ..models.completion import SENT_BACK
from .options import AgentOptions
from .presenter import Content, Presenter, with_images
from .turn import turn_in

Message: TypeAlias = dict[str, Any]
Messages: TypeAlias = list[Message]
Opening: TypeAlias = Callable[[Episode], Messages]


_authors = itertools.count()


class Chat(Messages):
    """The messages of one request, with what the next needs in order to go on from them."""

    author: int
    body: Messages
    """Those after the prompt, before the first was joined to it."""
    starts: list[int]
    """Where in the body each turn's observation begins."""
    spent = 0
    """The tokens after the first prompt, to the end of the reply."""
    text: str | None = None
    """As the chat template renders it, where the next request is to be compared with that."""


@dataclass(frozen=True, slots=True)
class Request:
    episode: Episode
    chat: Chat
    previous: Turn | None
    """The turn that it goes on from."""
    added: Messages | None
    """That turn's own message and those after it. `None` if any before them have changed."""
    latest: Turn | None
    """The agent's last turn, whether or not it was played."""


class Chats:
    """`prompt` gives what comes first. If that ends with the user, an observation joins it."""

    def __init__(self, prompt: Opening, adapter: Adapter, options: AgentOptions) -> None:
        self._prompt, self._adapter, self._history = prompt, adapter, options.history
        self._presenter = Presenter(adapter, options)
        self._author = next(_authors)

    def next(self, episode: Episode) -> Request:
        previous = self._previous(episode)
        latest = next(filter(self._is_ours, reversed(episode.turns)), None)
        if previous is None:
            body, starts = [_user(self._presenter.user_turn(episode, 0))], [0]
        else:
            assert isinstance(previous.messages, Chat)
            body, starts = previous.messages.body.copy(), previous.messages.starts.copy()
        known = len(body)
        if previous and previous.step == len(episode.steps):
            body += [_as_text(previous), _user(complaint_about(previous))]
        for said, seen in self._exchanges(episode, previous):
            starts.append(len(body) + 1)
            body += [said, *seen]
        if self._history is not None and len(starts) > self._history + 1:
            cut = starts[-self._history - 1]
            body, starts = body[cut:], [each - cut for each in starts[-self._history - 1 :]]
            whole, body = len(body), _without_orphans(body)
            starts = [max(each - whole + len(body), 0) for each in starts]
        elif previous:
            chat = self._chat([*previous.messages, *body[known:]], body, starts)
            return Request(episode, chat, previous, body[known:], latest)
        opening = with_user_text(self._prompt(episode), body[0]["content"])
        opening[-1] = body[0] if opening[-1] == body[0] else opening[-1]  # so it is stored once
        return Request(
            episode, self._chat([*opening, *body[1:]], body, starts), previous, None, latest
        )

    def _chat(self, messages: Messages, body: Messages, starts: list[int]) -> Chat:
        chat = Chat(messages)
        chat.author, chat.body, chat.starts = self._author, body, starts
        return chat

    def _is_ours(self, turn: Turn) -> bool:
        return getattr(turn.messages, "author", None) == self._author

    def _previous(self, episode: Episode) -> Turn | None:
        """Our latest turn that made a step, or that is to be tried again."""
        steps = episode.steps
        for turn in reversed(episode.turns):
            if not self._is_ours(turn) or turn.step > len(steps):
                continue
            if turn.step < len(steps) and is_behind(turn, steps[turn.step].decision):
                return turn
            if (
                turn.step == len(steps)
                and turn.error
                and turn.tries_left
                and turn is episode.turns[-1]
            ):
                return turn
        return None

    def _exchanges(
        self, episode: Episode, first: Turn | None
    ) -> Iterator[tuple[Message, Messages]]:
        """Each reply from the `first` on that made steps, and the env's answers to it."""
        number = first.step if first else 0
        while number < len(episode.steps):
            step = episode.steps[number]
            turn = first if first and first.step == number else turn_in(step.decision)
            if turn and turn.tool_calls:
                said, seen = self._calls(episode, number, turn)
                number += len(said["tool_calls"])
            else:  # a step that has no turn was made by a policy that wraps this one
                text = (turn and turn.text) or json.dumps(self._adapter.action_payload(step.action))
                number += 1
                said = {"role": "assistant", "content": text}
                seen = [_user(self._presenter.user_turn(episode, number))]
            yield said, seen

    def _calls(self, episode: Episode, number: int, turn: Turn) -> tuple[Message, Messages]:
        calls, results, images = [], [], []
        for index, (call, step) in enumerate(
            zip(turn.tool_calls, episode.steps[number:], strict=False)
        ):
            calls.append(
                {"type": "function", **call, "id": call.get("id") or f"call_{number}_{index}"}
            )
            text, shown = self._presenter.show(step.observation)
            results.append({"role": "tool", "tool_call_id": calls[-1]["id"], "content": text})
            images += shown
        if images:  # which servers take only from the user
            results.append(_user(with_images("The images in those results:", images)))
        said = {"role": "assistant", "content": turn.text, "tool_calls": calls}
        return said | turn.extra.get(SENT_BACK, {}), results


def complaint_about(turn: Turn) -> str:
    return f"That made no step: {turn.error}. Try again."


def waiting_call(episode: Episode) -> dict[str, Any] | None:
    """The next tool call of a reply that made several. Each is a step of its own."""
    for made, step in enumerate(reversed(episode.steps), 1):
        if turn := turn_in(step.decision):
            return turn.tool_calls[made] if made < len(turn.tool_calls) else None
    return None


def with_user_text(messages: Messages, content: Content) -> Messages:
    """The messages, with `content` as the end of the user's last one."""
    *earlier, last = messages if messages[-1]["role"] == "user" else [*messages, {"content": ""}]
    if not isinstance(last["content"], str):
        raise UsageError("only text prompts are supported; give the message's content as a string")
    if isinstance(content, str):
        return [*earlier, _user("\n\n".join(filter(None, [last["content"], content])))]
    ahead = [{"type": "text", "text": last["content"]}] if last["content"] else []
    return [*earlier, _user([*ahead, *content])]


def _user(content: Content) -> Message:
    return {"role": "user", "content": content}


def _as_text(turn: Turn) -> Message:
    """Servers refuse a chat with an empty turn or a malformed call in it."""
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.tool_calls)
    return {"role": "assistant", "content": "\n".join([turn.text, *calls]).strip() or "(nothing)"}


def _without_orphans(body: Messages) -> Messages:
    """Tools' results whose calls are no longer in the chat become the user's text."""
    end = next((at for at, each in enumerate(body) if each["role"] != "tool"), len(body))
    if not end:
        return body
    results = _user("\n\n".join(each["content"] for each in body[:end]))
    if body[end:] and body[end]["role"] == "user":  # their images
        return [*with_user_text([results], body[end]["content"]), *body[end + 1 :]]
    return [results, *body[end:]]


def said_in(episode: Episode) -> Messages:
    """The conversation after the first prompt, which ends on the model's last turn."""
    said: Messages = []
    for turn, following in itertools.zip_longest(episode.turns, episode.turns[1:]):
        said.append({"role": "assistant", "content": turn.text})
        said += cast(Chat, following.messages).body[-1:] if following else []
    return said or [{"role": "assistant", "content": ""}]
