"""One env as a session sees it, whatever form it came in. Each method returns a whole frame."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from rollout_transports import hosting
from rollout_transports.messages import StepResult

Frame: TypeAlias = dict[str, Any]
NO_SUCH_METHOD = -32601  # JSON-RPC's codes
BAD_PARAMS = -32602
SERVER_ERROR = -32000


class Instance(ABC):
    @abstractmethod
    def reset(self, arguments: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def step(self, action: dict[str, Any]) -> Frame: ...

    @abstractmethod
    def state(self) -> Frame: ...

    @abstractmethod
    def get(self, path: str) -> tuple[int, bytes]:
        """The status and body of a GET at this env's own app, such as for its grade."""

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        """The JSON-RPC answer to an MCP request."""
        return rpc_error(request, NO_SUCH_METHOD, "this env has no MCP tools")

    @abstractmethod
    def close(self) -> None: ...


def result_frame(result: StepResult, cautions: dict[str, str]) -> Frame:
    data = {"observation": result.observation, "reward": result.reward, "done": result.done}
    return {
        **({hosting.CAUTIONS: cautions} if cautions else {}),
        "type": "observation",
        "data": data | {"metadata": result.metadata} if result.metadata else data,
        hosting.READ: True,
    }


def error_frame(code: str, message: str, **details: Any) -> Frame:
    return {"type": "error", "data": {"message": message, "code": code, **details}}


def rpc_result(request: dict[str, Any], result: Any) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request.get("id"), "result": result}


def rpc_error(request: dict[str, Any], code: int, message: str, **data: Any) -> dict[str, Any]:
    error = {"code": code, "message": message, "data": data or None}
    return {"jsonrpc": "2.0", "id": request.get("id"), "error": error}
