"""An episode as one sequence of tokens, exactly as the model saw and wrote them."""

from dataclasses import dataclass

from rollout_transports.errors import UsageError

from ..episodes.episode import Decision, Episode
from ..episodes.rules import is_left_out, training_reward
from ..pool.arguments import require_counts
from .turn import decisions


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenRecord:
    """`completion_ids` is everything after the first prompt. `mask` and `logprobs` match it."""

    prompt_ids: list[int]
    completion_ids: list[int]
    mask: list[int]
    """1 on the model's tokens and 0 on the env's. All 0 if the episode failed."""
    logprobs: list[float] | None
    """0.0 on the env's tokens. `None` unless every turn had them."""
    reward: float | None
    policy_version: int | None
    """The oldest that took part."""
    clipped: bool
    """Whether `max_tokens` cut something off."""


def flatten(episode: Episode, *, max_tokens: int | None = None) -> TokenRecord:
    """Join the episode's turns. The completion has at most `max_tokens`, and ends on the model's.

    Each `Decision.prompt_ids` is the whole context of its turn, and so begins with the previous
    turn's prompt and completion. Raises `UsageError` if one does not, or if a turn has no tokens.
    """
    require_counts(max_tokens=max_tokens)
    turns = decisions(episode)
    tokens: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []
    for number, turn in enumerate(turns, 1):
        prompt, completion, scores = _parts(turn, number)
        if prompt[: len(tokens)] != tokens:
            raise UsageError(
                f"the prompt of turn {number} does not begin with the tokens of the turn before, "
                "so no one sequence holds what the model saw; append to the earlier ids instead "
                "of tokenising the conversation again, or train on each step's decision by itself"
            )
        shown = len(prompt) - len(tokens)
        tokens = prompt + completion
        mask += [0] * shown + [1] * len(completion)
        logprobs += [0.0] * shown + scores

    start = len(_parts(turns[0], 1)[0]) if turns else 0
    end = len(tokens) if max_tokens is None else min(len(tokens), start + max_tokens)
    clipped = any(mask[end:])
    while end > start and not mask[end - 1]:
        end -= 1
    versions = [turn.policy_version for turn in turns if turn.policy_version is not None]
    return TokenRecord(
        prompt_ids=tokens[:start],
        completion_ids=tokens[start:end],
        mask=[0] * (end - start) if is_left_out(episode) else mask[start:end],
        logprobs=logprobs[start:end] if all(t.logprobs is not None for t in turns) else None,
        reward=training_reward(episode),
        policy_version=min(versions, default=None),
        clipped=clipped,
    )


def _parts(turn: Decision, number: int) -> tuple[list[int], list[int], list[float]]:
    if turn.prompt_ids is None or turn.completion_ids is None:
        raise UsageError(
            f"turn {number} has no tokens; have the policy return "
            "Decision(action, prompt_ids=..., completion_ids=...)"
        )
    count = len(turn.completion_ids)
    scores = [0.0] * count if turn.logprobs is None else list(map(float, turn.logprobs))
    if len(scores) != count:
        raise UsageError(
            f"turn {number} has {count} completion ids and {len(scores)} logprobs; give one each"
        )
    return list(map(int, turn.prompt_ids)), list(map(int, turn.completion_ids)), scores
