"""Stores an episode's turns in space that grows linearly with its length.

Each message is stored once. A prompt's ids are stored as an extension of the previous turn's. What
a turn has in common with its decision is stored only in the decision.

The calls of a harness or of several players may alternate between chats, so each is stored
against any earlier turn.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..agents.prefix_tree import PrefixTree, shared_length
from ..agents.token_model import PromptIds
from ..agents.turn import INFO_FIELDS
from ..episodes.episode import Decision, Episode, Turn, decision_at, produced_decision
from ..episodes.loop import REFUSED_ACTION
from ..models.completion import SENT_BACK, STOP_SEQUENCE

_TOKEN_FIELDS = ("completion_ids", "logprobs", "policy_version")
_TURN_FIELDS = ("step", "error", "tries_left")
_REPLY_FIELDS = ("text", *INFO_FIELDS)
_MARKS = ("by_harness", "stale")


def store_turns(episode: Episode) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the row's `turns` and `messages`."""
    turns, messages, places = [], list[dict[str, Any]](), dict[int, int]()
    context: list[int] = []
    decisive_turns = {
        t.step: t for t in episode.turns if produced_decision(t, decision_at(episode, t.step))
    }
    before: list[int] = []
    calls = CallStore(episode, messages)
    for number, turn in enumerate(episode.turns):
        decided = decisive_turns.get(turn.step) is turn
        names = _TURN_FIELDS if decided else (*_TURN_FIELDS, *_REPLY_FIELDS, *_TOKEN_FIELDS)
        stored = {name: each for name in names if _is_set(each := getattr(turn, name))}
        stored |= {name: True for name in _MARKS if getattr(turn, name)}
        if not turn.by_harness:
            stored |= _needed_to_go_on(turn) | ({"decided": True} if decided else {})
        if turn.by_harness or episode.seats:  # several chats alternate
            turns.append(stored | calls.request_of(number))
            continue
        for at, message in enumerate(turn.messages):
            if id(message) not in places and at < len(before) and messages[before[at]] == message:
                places[id(message)] = before[at]  # an equal copy of a stored message
            elif places.setdefault(id(message), len(messages)) == len(messages):
                messages.append(message)
        before = [places[id(each)] for each in turn.messages]
        stored["messages"] = list(_ranges(before))
        if turn.prompt_ids is not None:
            prompt = list(turn.prompt_ids)
            kept = shared_length(context, prompt)
            stored |= {"prompt_kept": kept, "prompt_added": prompt[kept:]}
            context = [*prompt, *(turn.completion_ids or ())]
        turns.append(stored)
    return turns, messages


def reply_of(turn: Turn) -> dict[str, Any]:
    """Return the stored form of all that the model gave in a turn."""
    names = (*_REPLY_FIELDS, *_TOKEN_FIELDS)
    return {name: each for name in names if _is_set(each := getattr(turn, name))}


def what_became_of(turn: Turn) -> dict[str, Any]:
    """Return the stored form of where a turn was made, and whether it could be played."""
    return {name: getattr(turn, name) for name in _TURN_FIELDS} | _needed_to_go_on(turn)


def _needed_to_go_on(turn: Turn) -> dict[str, Any]:
    """Return the part of the turn's `extra` that a replay or the next request needs."""
    kept = {REFUSED_ACTION: turn.extra[REFUSED_ACTION]} if REFUSED_ACTION in turn.extra else {}
    sent_back = turn.tool_calls and turn.extra.get(SENT_BACK)
    return kept | {SENT_BACK: sent_back} if sent_back else kept


class CallStore:
    """Stores the requests of an episode's turns, each as what earlier turns did not have."""

    def __init__(self, episode: Episode, messages: list[dict[str, Any]]) -> None:
        self._turns, self._messages = episode.turns, messages
        self._seen: dict[int, tuple[int, int]] = {}
        """By a message's `id`: the last turn that had it, and its place there."""
        self._tools: dict[int, int] = {}
        """By the `id` of a list of tools: the first turn that had it."""
        self._prompts = PrefixTree[int]()

    def request_of(self, number: int) -> dict[str, Any]:
        """Return the stored form of this turn's messages, tools and prompt."""
        turn = self._turns[number]
        stored: dict[str, Any] = {"messages": self._runs_of(turn.messages)}
        self._seen |= {id(each): (number, at) for at, each in enumerate(turn.messages)}
        if stop := turn.extra.get(STOP_SEQUENCE):
            stored["stop"] = stop  # since the agent may send the reply back with it
        if turn.tools:
            first = self._tools.setdefault(id(turn.tools), number)
            stored |= {"tools": turn.tools} if first == number else {"tools_of": first}
        if turn.prompt_ids is not None:
            source, kept = self._prompts.most_alike(prompt := list(turn.prompt_ids))
            stored |= {} if source is None else {"prompt_of": source}
            stored |= {"prompt_kept": kept, "prompt_added": prompt[kept:]}
            self._prompts.add([*prompt, *(turn.completion_ids or ())], number)
        return stored

    def _runs_of(self, chat: Sequence[dict[str, Any]]) -> list[list[int]]:
        """Return runs: `[start, end]` of the row's messages, `[start, end, turn]` of a turn's."""
        runs: list[list[int]] = []
        source: Sequence[dict[str, Any]] = ()
        for message in chat:
            if runs and runs[-1][1] < len(source) and source[runs[-1][1]] is message:
                runs[-1][1] += 1
            elif found := self._seen.get(id(message)):
                source = self._turns[found[0]].messages
                runs.append([found[1], found[1] + 1, found[0]])
            else:
                if source is not self._messages:
                    source = self._messages
                    runs.append([len(source), len(source)])
                self._messages.append(message)
                runs[-1][1] += 1
        return runs


def restore_turns(
    episode: Episode, turns: Sequence[dict[str, Any]], messages: Sequence[dict[str, Any]]
) -> None:
    """Add the turns that `store_turns` stored to the episode."""
    context: list[int] = []
    names = (*_TURN_FIELDS, *_REPLY_FIELDS, *_TOKEN_FIELDS, *_MARKS, "tools")
    for stored in turns:
        turn = Turn(**{name: stored[name] for name in names if name in stored})
        turn.messages = [
            each
            for start, end, *of in stored["messages"]
            for each in (episode.turns[of[0]].messages if of else messages)[start:end]
        ]
        turn.extra = {key: stored[key] for key in (REFUSED_ACTION, SENT_BACK) if key in stored}
        if "stop" in stored:
            turn.extra[STOP_SEQUENCE] = stored["stop"]
        if "tools_of" in stored:
            turn.tools = episode.turns[stored["tools_of"]].tools
        if "prompt_of" in stored:
            turn.prompt_ids = _prompt_from(episode.turns[stored["prompt_of"]], stored)
        elif "prompt_kept" in stored:
            turn.prompt_ids = context[: stored["prompt_kept"]] + stored["prompt_added"]
        if stored.get("decided") and (decision := decision_at(episode, turn.step)):
            _copy_from_decision(decision, turn)
        if turn.prompt_ids is not None and not turn.by_harness:
            context = [*turn.prompt_ids, *(turn.completion_ids or ())]
        episode.turns.append(turn)


def _prompt_from(source: Turn, stored: dict[str, Any]) -> PromptIds:
    """Return a prompt that begins with some of another turn's ids, sharing them if it can."""
    before, kept, added = source.prompt_ids or (), stored["prompt_kept"], stored["prompt_added"]
    written = (source.completion_ids or ())[: max(kept - len(before), 0)]
    shared = before if isinstance(before, PromptIds) and kept >= len(before) else None
    return (shared or PromptIds(list(before[:kept]))).followed_by([*written, *added])


def _copy_from_decision(decision: Decision, turn: Turn) -> None:
    for name in decision.info.keys() & _REPLY_FIELDS:
        setattr(turn, name, decision.info[name])
    for name in _TOKEN_FIELDS:
        setattr(turn, name, getattr(decision, name))
    decision.prompt_ids = turn.prompt_ids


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
