"""A pool's errors as the frames that clients get."""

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

from ..pool.recovery import has_no_cause

_CODES: dict[type, str] = {
    InvalidAction: "VALIDATION_ERROR",
    UsageError: "EXECUTION_ERROR",
    PoolTimeout: "CAPACITY_REACHED",
    ConnectFailed: "FACTORY_ERROR",
    AuthFailed: "FACTORY_ERROR",
    StepTimeout: hosting.STEP_KILLED,
    WrongWire: hosting.WRONG_WIRE,
    ProtocolError: hosting.BAD_REPLY,
}


def frame_for(error: RolloutError) -> Frame:
    """The link has blanked out its secrets in the env's words, and ours hold none."""
    if isinstance(error, EnvError):
        return {
            "type": "error",
            "data": {"message": error.message, "code": error.code} | error.details,
        }
    code = next(
        (_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), hosting.EPISODE_LOST
    )
    if has_no_cause(error):  # a silent network is not the step's fault
        code = hosting.EPISODE_LOST
    if isinstance(error, EpisodeLost):
        where = {"step": error.step, "field": error.field, "restartable": error.restartable}
        return error_frame(code, error.message, **where)
    return error_frame(code, error.message)
