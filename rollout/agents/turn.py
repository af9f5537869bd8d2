"""One reply of a model, and how a `Decision` keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..episodes.episode import Decision, Episode

_IN_INFO = ("reasoning", "tool_calls", "finish_reason", "usage", "record")


@dataclass(slots=True, kw_only=True)
class Turn:
    """What is not a field of `Decision` goes into its `info`, under these names, if it is set."""

    text: str = ""
    reasoning: Any = None
    tool_calls: Sequence[dict[str, Any]] = ()
    finish_reason: str | None = None
    usage: dict[str, int] | None = None
    """The counts of `prompt` and `completion` tokens."""
    record: Any = None
    """The sampler's own account of the turn, for a trainer that wants it back."""
    prompt_ids: Sequence[int] | None = None
    completion_ids: Sequence[int] | None = None
    logprobs: Sequence[float] | None = None
    policy_version: int | None = None

    def decision(self, action: Any = None, reward_if_refused: float | None = None) -> Decision:
        info = {name: value for name in _IN_INFO if (value := getattr(self, name))}
        return Decision(
            action,
            prompt_ids=self.prompt_ids,
            completion_ids=self.completion_ids,
            logprobs=self.logprobs,
            policy_version=self.policy_version,
            reward_if_refused=reward_if_refused,
            info={"text": self.text, **info},
        )


def turn_in(decision: Decision | None) -> Turn | None:
    """`None` if no reply of a model's lies behind this decision alone."""
    if decision is None or "text" not in (info := decision.info):
        return None
    return Turn(
        text=info["text"],
        **{name: info[name] for name in _IN_INFO if info.get(name)},
        prompt_ids=decision.prompt_ids,
        completion_ids=decision.completion_ids,
        logprobs=decision.logprobs,
        policy_version=decision.policy_version,
    )


def decisions(episode: Episode) -> list[Decision]:
    """Every turn of the model's, with a last one that made no step."""
    turns = [step.decision or Decision(step.action) for step in episode.steps]
    return [*turns, episode.last_decision] if episode.last_decision else turns
