"""An episode as a chat. It is rebuilt from the steps, so a restarted episode starts clean."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from rollout_envs.adapter import Adapter
from rollout_transports.errors import UsageError

from ..episodes.episode import Episode
from .turn import turn_in

Messages: TypeAlias = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Chat:
    """Built only as far as a model asks, since one that keeps its tokens needs just the end."""

    episode: Episode
    adapter: Adapter
    prompt: Messages
    """What comes first. If it ends with the user, the first observation joins that message."""

    def messages(self) -> Messages:
        return [*self.opening(), *self.exchanges()]

    def opening(self) -> Messages:
        assert self.episode.first is not None
        return with_user_text(self.prompt, self.adapter.render(self.episode.first.observation))

    def exchanges(self, *, as_written: bool = False) -> Messages:
        """Each turn that made a step, and the env's answer.

        Some servers refuse an empty turn, so it shows as its action unless `as_written`.
        """
        chat: Messages = []
        unanswered: Iterator[dict[str, Any]] = iter(())
        for number, step in enumerate(self.episode.steps):
            turn = turn_in(step.decision)
            if turn and turn.tool_calls:
                calls = [
                    {"type": "function", **call, "id": call.get("id") or f"call_{number}_{index}"}
                    for index, call in enumerate(turn.tool_calls)
                ]
                chat.append({"role": "assistant", "content": turn.text, "tool_calls": calls})
                unanswered = iter(calls)
            seen = self.adapter.render(step.observation)
            if call := next(unanswered, None):
                chat.append({"role": "tool", "tool_call_id": call["id"], "content": seen})
            else:  # a step that has no turn was made by a policy that wraps this one
                said = turn.text if turn else ""
                if not (said or as_written):
                    said = json.dumps(self.adapter.action_payload(step.action))
                chat += [{"role": "assistant", "content": said}, {"role": "user", "content": seen}]
        return chat

    def latest(self) -> str:
        return self.adapter.render(self.episode.observation)

    def waiting_call(self) -> dict[str, Any] | None:
        """The next tool call of a reply that made several. Each is a step of its own."""
        for made, step in enumerate(reversed(self.episode.steps), 1):
            if turn := turn_in(step.decision):
                return turn.tool_calls[made] if made < len(turn.tool_calls) else None
        return None


def with_user_text(messages: Messages, text: str) -> Messages:
    """The messages, with `text` as the end of the user's last one."""
    *earlier, last = messages if messages[-1]["role"] == "user" else [*messages, {"content": ""}]
    if not isinstance(last["content"], str):
        raise UsageError("only text prompts are supported; give the message's content as a string")
    joined = "\n\n".join(filter(None, [last["content"], text]))
    return [*earlier, {"role": "user", "content": joined}]
