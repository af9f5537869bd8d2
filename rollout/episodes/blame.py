"""The outcome and the penalty for each error of a reset or a step, the same in every job.

A policy is penalised only for what it did, and never for the network, a stopped client or another
session. The pool raises a timeout or a crash only once it has shown that this step caused it.
"""

from dataclasses import dataclass, replace

from rollout_transports.errors import (
    ConnectFailed,
    EnvError,
    EpisodeLost,
    InvalidAction,
    PoolTimeout,
    ProtocolError,
    StepTimeout,
    WrongWire,
    marks_of,
)

from .episode import Outcome


@dataclass(frozen=True)
class Blame:
    """How an error ends an episode."""

    outcome: Outcome
    penalised: bool = False
    """Whether a step that raises the error costs the `penalty`."""
    refused: bool = False
    """Whether the env rejected the action, which makes a model's episode a forfeit."""


_TABLE: dict[type, Blame | None] = {
    WrongWire: None,
    StepTimeout: Blame("timeout", penalised=True),
    EnvError: Blame("env_error", penalised=True),
    ProtocolError: Blame("env_error"),
    InvalidAction: Blame("policy_error", refused=True),
    EpisodeLost: Blame("lost"),
    ConnectFailed: Blame("lost"),  # this and the next can end a reset that reconnects
    PoolTimeout: Blame("lost"),
}


def blame_for(error: BaseException | None) -> Blame | None:
    """Return how the error ends an episode, or `None` if it would fail every episode alike."""
    blame = next((_TABLE[kind] for kind in type(error).__mro__ if kind in _TABLE), None)
    if blame and isinstance(error, EnvError) and error.code == "VALIDATION_ERROR":
        return replace(blame, refused="not_the_action" not in marks_of(error))
    return blame
