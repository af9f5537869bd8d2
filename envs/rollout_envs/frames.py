"""What our servers answer with, besides results: error frames and JSON-RPC."""

from typing import Any, TypeAlias

Frame: TypeAlias = dict[str, Any]

CREATE, CLOSE = "openenv/session/create", "openenv/session/close"
NOT_JSON, BAD_REQUEST, NO_METHOD, BAD_PARAMS, SERVER_ERROR = -32700, -32600, -32601, -32602, -32000


def error_frame(code: str, message: str, **details: Any) -> Frame:
    return {"type": "error", "data": {"message": message, "code": code, **details}}


def rpc_result(call: Frame, result: Any) -> Frame:
    return {"jsonrpc": "2.0", "id": call.get("id"), "result": result}


def rpc_error(call: Frame, code: int, message: str, **data: Any) -> Frame:
    error = {"code": code, "message": message} | ({"data": data} if data else {})
    return {"jsonrpc": "2.0", "id": call.get("id"), "error": error}
