"""A pool's errors as the frames and JSON-RPC replies that clients get."""

from typing import Any

from rollout_envs.conversation import Frame, error_frame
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

NOT_JSON, BAD_REQUEST, NO_METHOD, BAD_PARAMS, SERVER_ERROR = -32700, -32600, -32601, -32602, -32000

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


def rpc_result(call: Frame, result: Any) -> Frame:
    return {"jsonrpc": "2.0", "id": call.get("id"), "result": result}


def rpc_error(call: Frame, code: int, message: str) -> Frame:
    return {"jsonrpc": "2.0", "id": call.get("id"), "error": {"code": code, "message": message}}
