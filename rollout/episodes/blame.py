"""Who pays when a reset or a step fails. Every job goes by this one table.

The policy pays for what it did. It never pays for a network, a stopped client or a neighbour:
`Recovery` hands on a timeout or a crash only once it is shown to be the step's own.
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
    outcome: Outcome
    penalised: bool = False
    """Whether a step that ends so costs the `penalty`."""
    refused: bool = False
    """Whether the action was turned down, which costs a model its forfeit."""


_TABLE: dict[type, Blame | None] = {
    WrongWire: None,
    StepTimeout: Blame("timeout", penalised=True),
    EnvError: Blame("env_error", penalised=True),
    ProtocolError: Blame("env_error"),
    InvalidAction: Blame("policy_error", refused=True),
    EpisodeLost: Blame("lost"),
    ConnectFailed: Blame("lost"),  # these two can end a reset that is replacing its link
    PoolTimeout: Blame("lost"),
}


def blame_for(error: BaseException | None) -> Blame | None:
    """`None` for an error that would fail every episode alike."""
    blame = next((_TABLE[kind] for kind in type(error).__mro__ if kind in _TABLE), None)
    if blame and isinstance(error, EnvError) and error.code == "VALIDATION_ERROR":
        return replace(blame, refused="not_the_action" not in marks_of(error))
    return blame
