"""A stored episode as text to read, for the page and the terminal alike.

It has a section for the reset and each step. A section's `parts` are pairs of a kind and a text.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from rollout_envs.adapters.model_text import split_reasoning
from rollout_transports.errors import UsageError
from rollout_transports.wire.replies import SEVERAL_REWARDS

from ..agents.conversations import place_calls
from ..agents.presenter import take_images
from ..agents.turn import with_new_messages
from ..episodes.episode import Turn
from ..episodes.game import paid_by
from ..episodes.policy import CannotPlay
from ..store.format import Row
from ..store.rows import to_episode
from .wording import compact, dollars, duration, in_and_out, listed_counts

Part = tuple[str, str]
Section = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant")
_LONGEST_NAME = 60
IMAGE = "image"
"""The kind of a part whose text is a data URL."""
RAW = "raw observation"
"""The kind of an observation that the next prompt also shows."""


class Transcript:
    """An episode's sections, numbered from 0 for the reset. A last turn may follow the steps.

    Texts are cut to `longest` characters, and images over `largest_image` are left out.
    """

    def __init__(self, row: Row, longest: int, largest_image: float) -> None:
        self._row, self._longest, self._largest_image = row, longest, largest_image
        self._chat: defaultdict[int, list[Part]] = defaultdict(list)
        self._by_harness = any(each.get("by_harness") for each in row.turns)
        self._game = to_episode(row, with_turns=False) if row.game else None
        with suppress(UsageError, TypeError, AttributeError):  # if damaged, show only the steps
            turns = to_episode(row).turns if row.turns else []
            by_player = defaultdict[str | None, list[Turn]](list)
            for turn in (each for each in turns if not each.by_harness):
                by_player[self._player_at(turn.step)].append(turn)
            for own in by_player.values():  # each has a chat of its own
                self._read_turns(own)
            self._read_calls(turns)
        has_last = len(row.steps) in self._chat or (row.last_decision, row.answer) != (None, None)
        self.numbers = range(row.first is None, len(row.steps) + 1 + has_last)

    def section(self, number: int) -> Section:
        row = self._row
        if number == 0:
            title, step = "Reset", row.first or {}
        elif number <= len(row.steps):
            title, step = f"Step {number}", row.steps[number - 1]
        else:
            last = row.last_decision or {}
            title = "Last turn, which was not played" if row.answer is None else "Answer"
            title = "Last calls" if self._by_harness and row.answer is None else title
            step = {**last, "decision": last}
        parts = [*(self._chat.get(number - 1) or _decision_parts(step))]
        if (
            number > len(row.steps)
            and row.answer
            and ("model", row.answer.strip()) not in parts[-1:]
        ):
            parts.append(("answer", row.answer))
        if step.get("action") is not None:
            parts.append(("action", _readable(step["action"])))
        if (seen := step.get("observation")) is not None:
            text, images = take_images(_readable(seen), seen)
            following = {text for _, text in self._chat.get(number, ())}
            is_in_prompt = number in self._chat and not self._by_harness  # an agent may omit it
            parts.append((RAW if is_in_prompt else "observation", text))
            parts += [(IMAGE, each) for each in images if each not in following]
        if metadata := self._metadata_of(step):
            parts.append(("metadata", _readable(metadata)))
        section: Section = {"title": title, "parts": list(map(self._bounded, parts))}
        if reward := self._reward_of(number, step):
            section["reward"] = clip(reward, self._longest)
        if (player := self._player_at(number - 1)) is not None:
            section["player"] = clip(player, _LONGEST_NAME)
        is_last_turn = number > len(row.steps)
        if (advantage := row.last_advantage if is_last_turn else advantage_in(step)) is not None:
            section["advantage"] = advantage
        return section

    def facts(self) -> dict[str, Any]:
        """Return where the episode forked, and each player's seat and score, if it has those."""
        row, lines = self._row, []
        for name in row.seats | row.rewards:
            seat = f" in seat {row.seats[name]}" if row.seats.get(name, name) != name else ""
            score = row.rewards.get(name)
            lines.append(f"{name}{seat}: {'no reward' if score is None else f'reward {score:g}'}")
        facts = {
            "branched_from": row.branched_from,
            "players": clip("\n".join(lines), self._longest),
        }
        return {name: each for name, each in facts.items() if each}

    def notes(self) -> list[Part]:
        """Return the parts that follow the sections: the judges' reasons, the cost and the time."""
        episode = to_episode(self._row.model_copy(update={"steps": []}), with_turns=False)
        was_retried = episode.requests.get("retried") or episode.requests.get("rate_limited")
        notes = [
            *(("judge", f"{name}: {reason}") for name, reason in episode.reasons.items()),
            ("tokens", in_and_out(episode.usage)),
            ("judge tokens", in_and_out(episode.judge_usage)),
            ("requests", listed_counts(episode.requests).replace("_", " ") if was_retried else ""),
            ("cost", "" if episode.cost is None else dollars(episode.cost)),
            ("time", ", ".join(f"{name} {duration(n)}" for name, n in episode.timing.items() if n)),
        ]
        return [self._bounded(each) for each in notes if each[1]]

    def _player_at(self, index: int) -> str | None:
        """Return who made the decision that comes after so many steps."""
        steps, last = self._row.steps, self._row.last_decision
        made = None if index < 0 else steps[index].get("decision") if index < len(steps) else last
        player = made.get("player") if isinstance(made, dict) else None
        return None if player is None else str(player)

    def _reward_of(self, number: int, step: dict[str, Any]) -> str:
        """Return what a step paid, by player if that is known."""
        if (game := self._game) and 0 < number <= len(game.steps):
            with suppress(CannotPlay, TypeError, AttributeError):
                if any((paid := paid_by(game, game.steps[number - 1])).values()):
                    return ", ".join(f"{round(it, 6):g} to {name}" for name, it in paid.items())
        reward = step.get("reward")
        return str(round(reward, 6)) if isinstance(reward, int | float) else ""

    def _metadata_of(self, step: dict[str, Any]) -> Any:
        metadata = step.get("metadata")
        if self._game and isinstance(metadata, dict):  # which only asks for players
            return {key: each for key, each in metadata.items() if key != SEVERAL_REWARDS}
        return metadata

    def _read_calls(self, turns: Sequence[Turn]) -> None:
        """Add each call of a harness's agent, with what was new in its request."""
        calls, numbers, shown = list(place_calls(turns)), dict[int, int](), set[int]()
        last_of = {call.chat: number for number, call in enumerate(calls, 1)}
        main = latest_chat = 0
        for number, (turn, parent, chat) in enumerate(calls, 1):
            main = chat if last_of.get(main, 0) < number else main  # others are within its span
            where = f"continues call {numbers[id(parent)]}" if parent else "new chat"
            cut = "cut short" * (turn.finish_reason in ("length", "budget"))
            facts = [f"{number}", f"chat {chat}", where, in_and_out(turn.usage or {}), cut]
            heading = " · ".join(filter(None, [*facts, "stale" * turn.stale]))
            parts = self._chat[turn.step]
            parts.append(("call" if chat == main else "side call", heading))
            if turn.tools and chat > latest_chat:
                is_shown = id(turn.tools) in shown
                tools = None if is_shown else json.dumps(turn.tools, ensure_ascii=False, indent=1)
                parts.append(("tools", tools or "The same as in an earlier call."))
            added = turn.messages[len(parent.messages) + 1 :] if parent else turn.messages
            parts += _new_message_parts(added, shown)
            parts += _reply_parts(turn.text, turn.reasoning, turn.tool_calls)
            shown.update(map(id, [*turn.messages, turn.tools]))
            numbers[id(turn)], latest_chat = number, max(chat, latest_chat)

    def _read_turns(self, turns: Sequence[Turn]) -> None:
        for turn, new_messages in with_new_messages(turns):
            parts = self._chat[turn.step]
            if turn.step == 0 and not parts and self._row.tools:
                parts.append(("tools", json.dumps(self._row.tools, ensure_ascii=False, indent=1)))
            for message in (
                turn.messages if new_messages is None else new_messages[1:]
            ):  # [0] is the last reply
                parts += _message_parts(message)
            parts += _reply_parts(turn.text, turn.reasoning, turn.tool_calls)
            if turn.error and turn.tries_left:
                parts.append(("refused", compact(turn.error)))

    def _bounded(self, part: Part) -> Part:
        kind, text = part
        if kind != IMAGE:
            return kind, clip(text, self._longest)
        return part if len(text) <= self._largest_image else ("note", "An image is left out.")


def advantage_in(step: dict[str, Any]) -> float | None:
    advantage = step.get("advantage")
    return advantage if isinstance(advantage, int | float) and abs(advantage) < 1e300 else None


def _new_message_parts(messages: Sequence[dict[str, Any]], shown: set[int]) -> Iterator[Part]:
    """Yield the parts of the messages, with a note in place of those that are already `shown`.

    What the model is answering is always there, since an env may well say the same thing twice.
    """
    asked = len(messages) - bool(messages)
    while asked and messages[asked - 1].get("role") in ("user", "tool"):
        asked -= 1
    for is_old, run in groupby(messages[:asked], lambda each: id(each) in shown):
        if is_old:
            count = len(list(run))
            yield "note", f"{count:,} message{'s' * (count > 1)} from earlier calls"
        else:
            yield from (part for each in run for part in _message_parts(each))
    yield from (part for each in messages[asked:] for part in _message_parts(each))


def _message_parts(message: dict[str, Any]) -> Iterator[Part]:
    """Yield the parts of a message that was sent to the model."""
    role, content = compact(message.get("role")), message.get("content")
    role = "tool result" if role == "tool" else role if role in _ROLES else "message"
    for part in content if isinstance(content, list) else [content] * bool(content):
        match part:
            case {"image_url": {"url": str(url)}} if images := take_images("", url)[1]:
                yield IMAGE, images[0]
            case {"text": str(text)}:
                yield role, text
            case _:
                yield role, compact(part)
    yield from _reply_parts("", None, message.get("tool_calls"))


def _decision_parts(step: dict[str, Any]) -> Iterator[Part]:
    """Yield the model's reply from a step's decision, for a policy that kept no turns."""
    match step:
        case {"decision": {"info": dict(info)}}:
            yield from _reply_parts(info.get("text"), info.get("reasoning"), info.get("tool_calls"))


def _reply_parts(text: Any, reasoning: Any, calls: Any) -> Iterator[Part]:
    """Yield the parts of a model's reply."""
    within, rest = split_reasoning(compact(text or ""))
    for thought in dict.fromkeys([compact(reasoning or "").strip(), within.strip()]):
        if thought:
            yield "reasoning", thought
    if rest.strip():
        yield "model", rest.strip()
    for call in calls if isinstance(calls, list | tuple) else ():
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                yield "tool call", f"{compact(name)}({compact(arguments)})"
            case _:
                yield "tool call", compact(call)


def _readable(value: Any) -> str:
    """Return a line for each field, with text as it was written and not as JSON escapes it."""
    if isinstance(value, dict) and value:
        fields = ((key, each) for key, each in value.items() if (key, each) != ("metadata", {}))
        return "\n".join(f"{key}: {compact(each)}" for key, each in fields)
    return compact(value)


def clip(text: str, longest: int) -> str:
    """Cut the middle out of a text that is over `longest` characters."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
