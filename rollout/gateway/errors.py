"""Converts the pool's errors to the error frames that the gateway's clients get."""

from rollout_envs.frames import Frame, error_frame
from rollout_transports import hosting
from rollout_transports.errors import (
    AuthFailed,
    ConnectFailed,
    EnvError,
    EpisodeLost,
    InvalidAction,
    PoolTimeout,
    ProtocolError,
    RolloutError,
    StepTimeout,
    UsageError,
    WrongWire,
)

from ..pool.recovery import is_unexplained_timeout

# An error gets the code of the first class that it is an instance of.
_CODES: dict[type, str] = {
    InvalidAction: "VALIDATION_ERROR",
    UsageError: "EXECUTION_ERROR",
    PoolTimeout: "CAPACITY_REACHED",
    ConnectFailed: "FACTORY_ERROR",
    AuthFailed: "FACTORY_ERROR",
    StepTimeout: hosting.STEP_KILLED,
    WrongWire: hosting.WRONG_WIRE,
    ProtocolError: hosting.BAD_REPLY,
    RolloutError: hosting.EPISODE_LOST,
}


def frame_for(error: RolloutError) -> Frame:
    """Return the error frame for an error. The link has already redacted any secrets in it."""
    if isinstance(error, EnvError):
        data = {"message": error.message, "code": error.code} | error.details
        return {"type": "error", "data": data}
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    if is_unexplained_timeout(error):  # a silent network is not the step's fault
        code = hosting.EPISODE_LOST
    if isinstance(error, EpisodeLost):
        where = {"step": error.step, "field": error.field, "restartable": error.restartable}
        return error_frame(code, error.message, **where)
    return error_frame(code, error.message)
