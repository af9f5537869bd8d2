"""Shows a model each kind of tool that a client of the Responses API runs as a plain function."""

from collections.abc import Iterable

from .items import call_item
from .reading import Json, function_tool, optional, required, unsupported
from .writing import input_of, new_id

SEARCH = "tool_search"
"""The type and the name of the tool with which Codex finds an MCP server's tools."""
# A custom tool takes free text, which becomes its function's one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def tools_in(holders: Iterable[Json]) -> dict[str, Json]:
    """Return the `tools` of these requests or items, by their full names."""
    found = {}
    for given in (each for holder in holders for each in optional(holder, "tools", list) or ()):
        is_group = required(given, "type", str) == "namespace"
        namespace = required(given, "name", str) if is_group else None
        for tool in required(given, "tools", list) if is_group else [given]:
            kind = required(tool, "type", str)
            if kind == SEARCH and tool.get("execution") == "client":
                found[SEARCH] = tool
            elif kind in ("function", "custom"):
                named = tool | {"namespace": namespace}
                found[full_name(named)] = named
            else:
                raise unsupported("type of tool", kind)
    return found


def full_name(named: Json) -> str:
    """Return the name by which the model knows a tool, which starts with its namespace."""
    name: str = required(named, "name", str)
    namespace = optional(named, "namespace", str) or "functions"
    return name if namespace == "functions" else f"{namespace.removesuffix('__')}__{name}"


def as_function(name: str, tool: Json) -> Json:
    if tool["type"] == "custom":
        description = optional(tool, "description", str) or ""
        if grammar := optional(tool.get("format") or {}, "definition", str):
            description += f"\n\nThe input must follow this grammar:\n{grammar}"
        tool = {"description": description.strip(), "parameters": _FREE_TEXT}
    return function_tool(tool | {"name": name}, "parameters")


def item_for(call: Json, tools: dict[str, Json]) -> Json:
    """Return the item for a model's call, in the form that its kind of tool has."""
    item = call_item(call) | {"id": new_id("fc_")}
    tool = tools.get(item["name"], {})
    if tool.get("namespace"):
        item |= {"namespace": tool["namespace"], "name": tool["name"]}
    if tool.get("type") == "custom":
        item |= {"type": "custom_tool_call", **free_text(item.pop("arguments"))}
    elif tool.get("type") == SEARCH:
        arguments = input_of(item["arguments"])
        item |= {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    return item


def free_text(arguments: str) -> Json:
    """Return the `input` of a custom tool, which is all the arguments if they do not name one."""
    text = input_of(arguments).get("input")
    return {"input": text if isinstance(text, str) else arguments}
