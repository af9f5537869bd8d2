"""An episode as a chat. It is rebuilt from the steps, so a restarted episode starts clean."""

import json
from collections.abc import Iterator
from typing import Any

from rollout_envs.adapter import Adapter

from ..episodes.episode import Episode, Step


def messages(episode: Episode, adapter: Adapter, system: str) -> list[dict[str, Any]]:
    assert episode.first is not None
    chat: list[dict[str, Any]] = [
        {"role": "system", "content": system},
        {"role": "user", "content": adapter.render(episode.first.observation)},
    ]
    unanswered: Iterator[dict[str, Any]] = iter(())
    for number, step in enumerate(episode.steps):
        info = _info(step)
        if calls := info.get("tool_calls"):
            calls = [_as_sent(call, f"call_{number}_{index}") for index, call in enumerate(calls)]
            chat.append({"role": "assistant", "content": info["text"], "tool_calls": calls})
            unanswered = iter(calls)
        seen = adapter.render(step.observation)
        if call := next(unanswered, None):
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": seen})
        else:  # a step that has no text was made by a policy that wraps this one
            said = info.get("text") or json.dumps(adapter.action_payload(step.action))
            chat += [{"role": "assistant", "content": said}, {"role": "user", "content": seen}]
    return chat


def waiting_call(episode: Episode) -> dict[str, Any] | None:
    """The next tool call of a reply that made several. Each is a step of its own."""
    for made, step in enumerate(reversed(episode.steps), 1):
        if "text" in (info := _info(step)):
            calls = info.get("tool_calls", ())
            return calls[made] if made < len(calls) else None
    return None


def _info(step: Step) -> dict[str, Any]:
    return step.decision.info if step.decision else {}


def _as_sent(call: dict[str, Any], spare_id: str) -> dict[str, Any]:
    return {"type": "function", **call, "id": call.get("id") or spare_id}
