"""What our servers answer with: results, error frames and JSON-RPC."""

from typing import Any, TypeAlias

from rollout_transports import hosting
from rollout_transports.messages import StepResult

Frame: TypeAlias = dict[str, Any]

MOST_REQUEST_BYTES = 16 * 2**20
CREATE, CLOSE = "openenv/session/create", "openenv/session/close"
NOT_JSON, BAD_REQUEST, NO_METHOD, BAD_PARAMS, SERVER_ERROR = -32700, -32600, -32601, -32602, -32000


def result_frame(result: StepResult, cautions: dict[str, str] | None = None) -> Frame:
    data = {"observation": result.observation, "reward": result.reward, "done": result.done}
    if result.metadata:
        data["metadata"] = result.metadata
    if result.truncated:
        data["truncated"] = True
    frame = {"type": "observation", "data": data, hosting.READ: True}
    return {hosting.CAUTIONS: cautions, **frame} if cautions else frame


def error_frame(code: str, message: str, **details: Any) -> Frame:
    return {"type": "error", "data": {"message": message, "code": code, **details}}


def rpc_result(call: Frame, result: Any) -> Frame:
    return {"jsonrpc": "2.0", "id": call.get("id"), "result": result}


def rpc_error(call: Frame, code: int, message: str, **data: Any) -> Frame:
    error = {"code": code, "message": message} | ({"data": data} if data else {})
    return {"jsonrpc": "2.0", "id": call.get("id"), "error": error}
