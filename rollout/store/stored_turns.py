"""An episode's turns in its row, which grows only as fast as the episode does.

Each message is stored once, a prompt's ids go on from the turn before, and what a turn has in
common with its decision is stored there alone.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..agents.turn import IN_INFO
from ..episodes.episode import Decision, Episode, Turn, decision_at, is_behind

_TOKENS = ("completion_ids", "logprobs", "policy_version")
_OWN = ("step", "error", "tries_left")
_SAID = ("text", *IN_INFO)


def store_turns(episode: Episode) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The row's `turns` and `messages`."""
    turns, messages, places = [], list[dict[str, Any]](), dict[int, int]()
    context: list[int] = []
    behind = {t.step: t for t in episode.turns if is_behind(t, decision_at(episode, t.step))}
    before: list[int] = []
    for turn in episode.turns:
        decided = behind.get(turn.step) is turn
        names = _OWN if decided else (*_OWN, *_SAID, *_TOKENS)
        stored = {name: each for name in names if _is_set(each := getattr(turn, name))}
        for at, message in enumerate(turn.messages):
            if id(message) not in places and at < len(before) and messages[before[at]] == message:
                places[id(message)] = before[at]  # the chat was built anew
            elif places.setdefault(id(message), len(messages)) == len(messages):
                messages.append(message)
        before = [places[id(each)] for each in turn.messages]
        stored["messages"] = list(_runs(before))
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
    context: list[int] = []
    for stored in turns:
        turn = Turn(**{name: stored[name] for name in (*_OWN, *_SAID, *_TOKENS) if name in stored})
        turn.messages = [each for start, end in stored["messages"] for each in messages[start:end]]
        if "prompt_kept" in stored:
            turn.prompt_ids = context[: stored["prompt_kept"]] + stored["prompt_added"]
        if stored.get("decided") and (decision := decision_at(episode, turn.step)):
            _take_from(decision, turn)
        if turn.prompt_ids is not None:
            context = [*turn.prompt_ids, *(turn.completion_ids or ())]
        episode.turns.append(turn)


def _take_from(decision: Decision, turn: Turn) -> None:
    for name in decision.info.keys() & _SAID:
        setattr(turn, name, decision.info[name])
    for name in _TOKENS:
        setattr(turn, name, getattr(decision, name))
    decision.prompt_ids = turn.prompt_ids


def _shared_length(one: list[int], other: list[int]) -> int:
    if other[: len(one)] == one:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), len(other))


def _is_set(value: Any) -> bool:
    return value is not None and value != ()


def _runs(places: list[int]) -> Iterator[list[int]]:
    """Each as its start and its end."""
    run: list[int] = []
    for place in places:
        if run and run[1] == place:
            run[1] += 1
        else:
            yield (run := [place, place + 1])
