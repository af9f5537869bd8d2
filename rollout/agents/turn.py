"""Converts between a model's `Turn` and the `Decision` that is made from it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..episodes.episode import Decision, Episode, Turn, decision_at, produced_decision

INFO_FIELDS = ("reasoning", "tool_calls", "finish_reason", "usage")
"""The fields of a turn that its decision keeps in `info`, besides the text."""
_STALE = "stale"  # a key of `Decision.info`
GAVE_UP = "gave_up"
"""The key of `Decision.info` that marks a player's forfeit for which no model wrote anything."""
_TOKEN_FIELDS = ("prompt_ids", "completion_ids", "logprobs", "policy_version")


def decision_of(turn: Turn, action: Any = None, reward_if_refused: float | None = None) -> Decision:
    """Return the decision to play `action`, with the turn's text and tokens."""
    info = {"text": turn.text} | {
        name: value for name in INFO_FIELDS if (value := getattr(turn, name))
    }
    return Decision(action, **_tokens_of(turn), reward_if_refused=reward_if_refused, info=info)


def turn_in(decision: Decision | None) -> Turn | None:
    """Rebuild the turn that a decision was made from, or return `None` if it holds no reply."""
    if decision is None or "text" not in (info := decision.info):
        return None
    return Turn(text=info["text"], **{name: info[name] for name in INFO_FIELDS if info.get(name)})


def turns_of(episode: Episode) -> Iterator[tuple[Turn, bool]]:
    """Yield the turns that led to the episode's steps, each with whether it was played.

    The others are failed tries. A turn that a wrapping policy discarded is left out, and for a
    policy that keeps no turns they are made from its decisions. All of a harness's count as played.
    """
    by_step: defaultdict[int, list[Turn]] = defaultdict(list)
    for turn in episode.turns:
        by_step[turn.step].append(turn)
    for step in range(len(episode.steps) + 1):
        decision, own = decision_at(episode, step), by_step[step]
        yield from ((each, True) for each in own if each.by_harness)
        own = [each for each in own if not each.by_harness]
        played = next((each for each in reversed(own) if produced_decision(each, decision)), None)
        if played is None and decision is not None and decision.completion_ids is not None:
            played = Turn(step=step, stale=_is_marked(decision, _STALE), **_tokens_of(decision))
        elif played is None and not episode.turns and (decision or step < len(episode.steps)):
            has_none = _is_marked(decision, "by_harness") or _is_marked(decision, GAVE_UP)
            played = None if has_none else Turn(step=step)
        elif played is None and own and not own[-1].error and step < len(episode.steps):
            played = own[-1]
        for turn in own:
            if turn.error and turn.tries_left and turn is not played:
                yield turn, False
        if played is not None:
            yield played, True


def mark_stale(episode: Episode, oldest: int) -> None:
    """Mark what was written before version `oldest`, so that training rows mask its tokens."""
    for turn in episode.turns:
        turn.stale |= turn.policy_version is not None and turn.policy_version < oldest
    for decision in [*(step.decision for step in episode.steps), episode.last_decision]:
        if decision is None or decision.policy_version is None:
            continue
        if decision.policy_version < oldest and isinstance(decision.info, dict):
            decision.info = {**decision.info, _STALE: True}


def _is_marked(decision: Decision | None, key: str) -> bool:
    return bool(decision and isinstance(decision.info, dict) and decision.info.get(key) is True)


def _tokens_of(source: Turn | Decision) -> dict[str, Any]:
    return {name: getattr(source, name) for name in _TOKEN_FIELDS}


def with_new_messages(
    turns: Iterable[Turn],
) -> Iterator[tuple[Turn, Sequence[dict[str, Any]] | None]]:
    """Yield each turn with the messages that its chat added, or `None` if the chat started over."""
    before: Sequence[dict[str, Any]] = ()
    for turn in turns:
        goes_on = before and turn.messages[: len(before)] == before
        yield turn, turn.messages[len(before) :] if goes_on else None
        before = turn.messages
