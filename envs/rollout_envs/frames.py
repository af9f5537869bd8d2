"""The standard protocol's frames and JSON-RPC messages, as all of our servers write them."""

from typing import Any, TypeAlias

from rollout_transports import hosting
from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import REWARD_PARTS, SEVERAL_REWARDS

Frame: TypeAlias = dict[str, Any]

MAX_REQUEST_BYTES = 16 * 2**20
CREATE_SESSION, CLOSE_SESSION = "openenv/session/create", "openenv/session/close"
# The error codes of JSON-RPC.
NOT_JSON, BAD_REQUEST, NO_METHOD, BAD_PARAMS, SERVER_ERROR = -32700, -32600, -32601, -32602, -32000


def result_frame(result: StepResult) -> Frame:
    data = {"observation": result.observation, "reward": result.reward, "done": result.done}
    if result.metadata:
        data["metadata"] = result.metadata
        if SEVERAL_REWARDS in result.metadata:  # another client would take a null for no reward
            data["reward"] = result.metadata.get(REWARD_PARTS)
    if result.truncated:
        data["truncated"] = True
    return {"type": "observation", "data": data, hosting.READ: True}


def error_frame(code: str, message: str, **details: Any) -> Frame:
    return {"type": "error", "data": {"message": message, "code": code, **details}}


INVALID_JSON = error_frame("INVALID_JSON", "send one JSON object per frame, at most 200 deep")


def unknown_type(kind: object) -> Frame:
    return error_frame("UNKNOWN_TYPE", f"Unknown message type: {kind!s:.200}")


def schema_reply(action_schema: dict[str, Any]) -> Frame:
    """Return the body of `/schema` for an env that describes only its action."""
    return {"action": action_schema, "observation": {"type": "object"}, "state": {"type": "object"}}


def lasting_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a reset that an env may keep for later episodes, as a data set."""
    given = {name: value for name, value in arguments.items() if value is not None}
    return {name: value for name, value in given.items() if name not in ("seed", "episode_id")}


def session_id_in(call: Frame) -> object:
    """Return the session id in a JSON-RPC call's parameters, or `None`."""
    return params.get("session_id") if isinstance(params := call.get("params"), dict) else None


def rpc_result(call: Frame, result: Any) -> Frame:
    return {"jsonrpc": "2.0", "id": call.get("id"), "result": result}


def rpc_error(call: Frame, code: int, message: str, **data: Any) -> Frame:
    error = {"code": code, "message": message} | ({"data": data} if data else {})
    return {"jsonrpc": "2.0", "id": call.get("id"), "error": error}
