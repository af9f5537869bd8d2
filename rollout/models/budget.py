"""Counts tokens, and bounds how many a run may use."""

import json
from dataclasses import dataclass

from rollout_transports.errors import ProtocolError, how_to_set

from ..episodes.episode import Turn
from ..episodes.policy import CannotPlay

_CHARACTERS_PER_TOKEN = 4  # for a server that reports no usage


class ContextFull(ProtocolError):
    """The conversation has outgrown the model's context."""


def token_counts(turn: Turn) -> tuple[int, int]:
    """Return how many tokens a turn's prompt and completion have, or else an estimate."""
    if turn.prompt_ids is not None and turn.completion_ids is not None:
        return len(turn.prompt_ids), len(turn.completion_ids)
    if turn.usage and turn.usage["prompt"]:
        return turn.usage["prompt"], turn.usage["completion"]
    sent, written = json.dumps(turn.messages), f"{turn.text}{turn.reasoning or ''}{turn.tool_calls}"
    return len(sent) // _CHARACTERS_PER_TOKEN, len(written) // _CHARACTERS_PER_TOKEN + 1


@dataclass
class RunBudget:
    """The tokens that all the requests of a run may use, and have used."""

    limit: int | None
    spent: int = 0

    def check(self) -> None:
        """Raise `CannotPlay` if the budget is spent."""
        if self.limit is not None and self.spent >= self.limit:
            raise CannotPlay(
                f"the budget of {self.limit:,} tokens is spent. Run it again on the same directory "
                "to go on. Unfinished episodes are dropped, so if few ended, lower the concurrency "
                f"or raise {how_to_set('run_tokens', 'run_tokens=')}"
            )
