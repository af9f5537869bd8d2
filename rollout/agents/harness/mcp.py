"""Offers an episode's env to its agent as MCP tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rollout_envs.adapters.schemas import Schema, inlined
from rollout_envs.adapters.tools import CallTool

_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
_INVALID_REQUEST, _NO_SUCH_METHOD, _INVALID_PARAMS = -32600, -32601, -32602
_ABOUT_STEP = "Take one action in the environment, and get the next observation."


@dataclass(frozen=True)
class ToolResult:
    """What the agent's model is shown of a step. `images` are data URLs."""

    text: str
    images: Sequence[str] = ()
    is_error: bool = False


class Playable(Protocol):
    """An episode that takes actions from an MCP client."""

    @property
    def tools(self) -> Sequence[Mapping[str, Any]] | None:
        """The env's own tools, in OpenAI's format."""

    @property
    def action_schema(self) -> Schema | None:
        """The schema of the env's actions that are not calls of those tools."""

    async def act(self, action: Any) -> ToolResult:
        """Play one step."""


async def answer_rpc(episode: Playable, request: Any) -> dict[str, Any] | None:
    """Return the reply to a JSON-RPC request, or `None` if it is a notification."""
    if not (isinstance(request, dict) and isinstance(request.get("method"), str)):
        return _error(None, _INVALID_REQUEST, "send one JSON-RPC request, as a JSON object")
    if "id" not in request:
        return None
    result: dict[str, Any]
    match request["method"], request.get("params") or {}:
        case "initialize", dict(params):
            asked = params.get("protocolVersion")
            result = {
                "protocolVersion": asked if asked in _VERSIONS else _VERSIONS[0],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "rollout", "version": "1"},
            }
        case "ping", _:
            result = {}
        case "tools/list", _:
            result = {"tools": _list_tools(episode)}
        case "tools/call", params:
            try:
                action = _action_in(episode, params)
            except ValueError as error:
                return _error(request["id"], _INVALID_PARAMS, str(error))
            result = _content_of(await episode.act(action))
        case _:
            return _error(request["id"], _NO_SUCH_METHOD, "this server has only tools")
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


def _own_tools(episode: Playable) -> list[Mapping[str, Any]]:
    return [each.get("function", each) for each in episode.tools or ()]


def _step_tool_name(episode: Playable) -> str | None:
    """Return the name of the tool that takes a plain action, if the env has such actions."""
    if episode.tools and not episode.action_schema:
        return None
    name, taken = "step", {each["name"] for each in _own_tools(episode)}
    while name in taken:
        name = f"env_{name}"
    return name


def _is_wrapped(schema: Schema | None) -> bool:
    """Return whether the action is one argument, since a tool's input must be a plain object."""
    return bool(schema and (schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf"}))


def _list_tools(episode: Playable) -> list[dict[str, Any]]:
    tools = [
        (each["name"], each.get("description", ""), each.get("parameters", {}))
        for each in _own_tools(episode)
    ]
    if name := _step_tool_name(episode):
        given = episode.action_schema or {}
        schema = inlined(given, given)
        if _is_wrapped(given):
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"properties": {"action": schema}, "required": ["action"], **shared}
        tools.append((name, _ABOUT_STEP, schema))
    empty = {"type": "object", "properties": {}}
    return [
        {"name": name, "description": about, "inputSchema": empty | schema}
        for name, about, schema in tools
    ]


def _action_in(episode: Playable, params: Any) -> Any:
    """Return the action of a `tools/call`. Raises `ValueError` if it names none."""
    name = params.get("name") if isinstance(params, dict) else None
    if not (isinstance(name, str) and isinstance(arguments := params.get("arguments") or {}, dict)):
        raise ValueError("a call needs a tool's name, and arguments that are one JSON object")
    if name == _step_tool_name(episode):
        is_wrapped = _is_wrapped(episode.action_schema) and arguments.keys() == {"action"}
        return arguments["action"] if is_wrapped else arguments
    if not episode.tools:
        raise ValueError("there is no such tool; call step")
    return CallTool(tool_name=name, arguments=arguments)  # the env answers for an unknown one


def _content_of(result: ToolResult) -> dict[str, Any]:
    content = [{"type": "text", "text": result.text}]
    for url in result.images:
        kind, _, data = url.removeprefix("data:").partition(";base64,")
        content.append({"type": "image", "mimeType": kind, "data": data})
    return {"content": content, "isError": result.is_error}


def _error(request_id: Any, code: int, message: str) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}
