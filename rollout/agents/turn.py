"""Between a model's `Turn` and the `Decision` that comes of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..episodes.episode import Decision, Episode, Turn, decision_at, is_behind

IN_INFO = ("reasoning", "tool_calls", "finish_reason", "usage")
_IN_BOTH = ("prompt_ids", "completion_ids", "logprobs", "policy_version")


def decision_of(turn: Turn, action: Any = None, reward_if_refused: float | None = None) -> Decision:
    info = {"text": turn.text} | {name: value for name in IN_INFO if (value := getattr(turn, name))}
    return Decision(action, **_tokens_of(turn), reward_if_refused=reward_if_refused, info=info)


def turn_in(decision: Decision | None) -> Turn | None:
    """`None` if no reply of a model's lies behind this decision alone."""
    if decision is None or "text" not in (info := decision.info):
        return None
    return Turn(text=info["text"], **{name: info[name] for name in IN_INFO if info.get(name)})


def turns_of(episode: Episode) -> Iterator[tuple[Turn, bool]]:
    """Those that the episode came of, each with whether it was played.

    A user's policy may pick among a model's turns, or have only decisions that stand for them.
    """
    by_step: defaultdict[int, list[Turn]] = defaultdict(list)
    for turn in episode.turns:
        by_step[turn.step].append(turn)
    for step in range(len(episode.steps) + 1):
        decision, own = decision_at(episode, step), by_step[step]
        played = next((each for each in reversed(own) if is_behind(each, decision)), None)
        if played is None and decision is not None and decision.completion_ids is not None:
            played = Turn(step=step, **_tokens_of(decision))
        elif played is None and not episode.turns and (decision or step < len(episode.steps)):
            played = Turn(step=step)
        elif played is None and own and not own[-1].error and step < len(episode.steps):
            played = own[-1]
        for turn in own:
            if turn.error and turn.tries_left and turn is not played:
                yield turn, False
        if played is not None:
            yield played, True


def _tokens_of(source: Turn | Decision) -> dict[str, Any]:
    return {name: getattr(source, name) for name in _IN_BOTH}


def with_news(turns: Iterable[Turn]) -> Iterator[tuple[Turn, Sequence[dict[str, Any]] | None]]:
    """Each with the messages that were added for it, or `None` if its chat was begun anew."""
    before: Sequence[dict[str, Any]] = ()
    for turn in turns:
        goes_on = before and turn.messages[: len(before)] == before
        yield turn, turn.messages[len(before) :] if goes_on else None
        before = turn.messages
