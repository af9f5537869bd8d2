"""The adapter for MCP envs, whose steps list tools and call them."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, ValidationError

from rollout_transports.errors import InvalidAction, UsageError

from .adapter import Adapter, ClosedModel, EnvState, OpenModel, fields_of
from .model_text import json_object, refuse_bare_latex


class ListTools(ClosedModel):
    """The action that asks an MCP env for its tools."""

    type: Literal["list_tools"] = "list_tools"


class CallTool(ClosedModel):
    """The action that calls one tool with its arguments."""

    type: Literal["call_tool"] = "call_tool"
    tool_name: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_openai(cls, call: Any) -> Self:
        """Return the action for one of a chat message's `tool_calls`, a dict or the SDK's object.

        Raises `InvalidAction` if `call` has no name, or its arguments are not one JSON object.
        """
        fields = call.model_dump() if hasattr(call, "model_dump") else call
        try:
            function = fields.get("function", fields)
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                refuse_bare_latex(arguments)
                arguments = json.loads(arguments)
            return cls(tool_name=function.get("name"), arguments=arguments)
        except InvalidAction:
            raise
        except (AttributeError, ValueError, RecursionError):
            raise InvalidAction(
                "a tool call needs a name, and arguments that are one JSON object"
            ) from None


class Tool(OpenModel):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] = Field(
        default_factory=dict, validation_alias=AliasChoices("input_schema", "inputSchema")
    )


class ToolError(OpenModel):
    error_type: str | None = None
    message: str = ""


class ToolsObservation(OpenModel):
    """An MCP env's reply. A listing has `tools`; a call has `tool_name`, `result` and `error`."""

    tools: list[Tool] | None = None
    tool_name: str | None = None
    result: Any = None
    error: ToolError | str | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)

    def openai_tools(self) -> list[dict[str, Any]]:
        """Return the listing as the `tools` of a chat request. Raises `UsageError` if none."""
        if self.tools is None:
            raise UsageError("this observation lists no tools; step with ListTools() for one")
        return [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description or "",
                    "parameters": {"type": "object", "properties": {}, **tool.input_schema},
                },
            }
            for tool in self.tools
        ]


class ToolsAdapter(Adapter):
    """Adapts an MCP env. A tool may have side effects, so replay needs `replayable=True`."""

    observation_model = ToolsObservation
    state_model = EnvState
    replayable = False
    default_action = ListTools().model_dump()

    def action_payload(self, action: Any) -> dict[str, Any]:
        payload = super().action_payload(action)
        if "function" in payload and payload.get("type", "function") == "function":
            return CallTool.from_openai(payload).model_dump()
        if "tool_name" in payload:
            return {"type": "call_tool", **payload}
        return payload  # a listing, or an action that the env has besides its tools

    def fault(self, observation: ToolsObservation) -> str | None:
        error, metadata = observation.error, observation.metadata
        if isinstance(error, ToolError) and error.error_type == "transport_error":
            return f"the tool could not be reached ({error.message[:200]})"
        if metadata.get("error_type") == "list_tools_failed":
            return f"the tools could not be listed ({str(metadata.get('error'))[:200]})"
        return None

    def render(self, observation: Any) -> str:
        if isinstance(observation, ToolsObservation):
            fields = observation.model_dump(exclude_unset=True)
        else:  # the pool has another adapter
            fields = fields_of(observation)
        match fields:
            case {"error": dict(error)} if error:
                return f"Error: {error.get('message', error)}"
            case {"error": str(message)} if message:
                return f"Error: {message}"
            case {"tool_name": str(), "result": result}:
                return _result_text(result)
        return super().render(fields)

    def parse(self, text: str) -> ListTools | CallTool:
        found = json_object(text)
        if found.get("type") == "list_tools":
            return ListTools()
        if "tool_name" not in found:
            return CallTool.from_openai(found)
        try:
            return CallTool.model_validate(found)
        except ValidationError:
            raise InvalidAction("a tool call has a tool_name and an arguments object") from None

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        return (
            'Reply with one JSON object. {"type": "list_tools"} shows the tools, and '
            '{"tool_name": NAME, "arguments": {...}} calls one.'
        )


def is_tool_call(payload: Any) -> bool:
    """Return whether an action's payload calls a tool. A stock server needs no `type` for that."""
    match payload:
        case {"type": "call_tool"} | {"tool_name": str(), "arguments": _}:
            return True
        case {"tool_name": str(), **rest}:
            return rest.keys() <= {"metadata"}
    return False


def _result_text(result: Any) -> str:
    """Return a tool's result as text, unwrapping MCP's content blocks."""
    match result:
        case str():
            return result
        case {"content": list(blocks)} if blocks and all(_is_block(each) for each in blocks):
            return "\n".join(str(each.get("text", f"[{each['type']}]")) for each in blocks)
        case {"content": [], "data": data}:
            result = data
    return json.dumps(result, ensure_ascii=False)


def _is_block(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value
