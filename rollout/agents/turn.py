"""Between a model's `Turn` and the `Decision` that comes of it."""

from typing import Any

from ..episodes.episode import Decision, Episode, Turn

IN_INFO = ("reasoning", "tool_calls", "finish_reason", "usage")


def decision_of(turn: Turn, action: Any = None, reward_if_refused: float | None = None) -> Decision:
    info = {name: value for name in IN_INFO if (value := getattr(turn, name))}
    return Decision(
        action,
        prompt_ids=turn.prompt_ids,
        completion_ids=turn.completion_ids,
        logprobs=turn.logprobs,
        policy_version=turn.policy_version,
        reward_if_refused=reward_if_refused,
        info={"text": turn.text, **info},
    )


def turn_in(decision: Decision | None) -> Turn | None:
    """`None` if no reply of a model's lies behind this decision alone."""
    if decision is None or "text" not in (info := decision.info):
        return None
    return Turn(text=info["text"], **{name: info[name] for name in IN_INFO if info.get(name)})


def turns_of(episode: Episode) -> list[Turn]:
    """Its own, or else those that the decisions of a user's policy stand for."""
    if episode.turns:
        return episode.turns
    made = [step.decision or Decision(step.action) for step in episode.steps]
    return [
        Turn(
            step=step,
            prompt_ids=each.prompt_ids,
            completion_ids=each.completion_ids,
            logprobs=each.logprobs,
            policy_version=each.policy_version,
        )
        for step, each in enumerate([*made, episode.last_decision])
        if each is not None
    ]
