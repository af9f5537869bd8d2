"""Stores an episode's turns in space that grows linearly with its length.

Each message is stored once. A prompt's ids are stored as an extension of the previous turn's. What
a turn has in common with its decision is stored only in the decision.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..agents.turn import INFO_FIELDS
from ..episodes.episode import Decision, Episode, Turn, decision_at, produced_decision

_TOKEN_FIELDS = ("completion_ids", "logprobs", "policy_version")
_TURN_FIELDS = ("step", "error", "tries_left")
_REPLY_FIELDS = ("text", *INFO_FIELDS)


def store_turns(episode: Episode) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the row's `turns` and `messages`."""
    turns, messages, places = [], list[dict[str, Any]](), dict[int, int]()
    context: list[int] = []
    decisive_turns = {
        t.step: t for t in episode.turns if produced_decision(t, decision_at(episode, t.step))
    }
    before: list[int] = []
    for turn in episode.turns:
        decided = decisive_turns.get(turn.step) is turn
        names = _TURN_FIELDS if decided else (*_TURN_FIELDS, *_REPLY_FIELDS, *_TOKEN_FIELDS)
        stored = {name: each for name in names if _is_set(each := getattr(turn, name))}
        for at, message in enumerate(turn.messages):
            if id(message) not in places and at < len(before) and messages[before[at]] == message:
                places[id(message)] = before[at]  # an equal copy of a stored message
            elif places.setdefault(id(message), len(messages)) == len(messages):
                messages.append(message)
        before = [places[id(each)] for each in turn.messages]
        stored["messages"] = list(_ranges(before))
        if turn.prompt_ids is not None:
            prompt = list(turn.prompt_ids)
            kept = _shared_length(context, prompt)
            stored |= {"prompt_kept": kept, "prompt_added": prompt[kept:]}
            context = [*prompt, *(turn.completion_ids or ())]
        turns.append(stored | {"decided": True} if decided else stored)
    return turns, messages


def restore_turns(
    episode: Episode, turns: Sequence[dict[str, Any]], messages: Sequence[dict[str, Any]]
) -> None:
    """Add the turns that `store_turns` stored to the episode."""
    context: list[int] = []
    for stored in turns:
        turn = Turn(
            **{
                name: stored[name]
                for name in (*_TURN_FIELDS, *_REPLY_FIELDS, *_TOKEN_FIELDS)
                if name in stored
            }
        )
        turn.messages = [each for start, end in stored["messages"] for each in messages[start:end]]
        if "prompt_kept" in stored:
            turn.prompt_ids = context[: stored["prompt_kept"]] + stored["prompt_added"]
        if stored.get("decided") and (decision := decision_at(episode, turn.step)):
            _copy_from_decision(decision, turn)
        if turn.prompt_ids is not None:
            context = [*turn.prompt_ids, *(turn.completion_ids or ())]
        episode.turns.append(turn)


def _copy_from_decision(decision: Decision, turn: Turn) -> None:
    for name in decision.info.keys() & _REPLY_FIELDS:
        setattr(turn, name, decision.info[name])
    for name in _TOKEN_FIELDS:
        setattr(turn, name, getattr(decision, name))
    decision.prompt_ids = turn.prompt_ids


def _shared_length(one: list[int], other: list[int]) -> int:
    if other[: len(one)] == one:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), len(other))


def _is_set(value: Any) -> bool:
    return value is not None and value != ()


def _ranges(places: list[int]) -> Iterator[list[int]]:
    """Yield the start and the end of each run of consecutive numbers."""
    run: list[int] = []
    for place in places:
        if run and run[1] == place:
            run[1] += 1
        else:
            yield (run := [place, place + 1])
