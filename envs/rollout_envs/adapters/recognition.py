"""Recognises an MCP env from its adapter or its schema, without the user saying so."""

from collections.abc import Mapping
from typing import Any

from pydantic import PydanticUserError

from .adapter import Adapter, action_schema
from .client import ClientAdapter, is_mcp_client
from .model_text import json_object
from .schemas import Schema, variants_of
from .tools import ToolsAdapter

_MODEL_METHODS = ("instructions", "parse", "render", "action_payload")


def takes_tool_calls(adapter: Adapter, served: Mapping[str, Any] | None) -> bool | None:
    """Return whether a step can call a tool, or `None` if only asking the server can tell."""
    if isinstance(adapter, ToolsAdapter) or (
        isinstance(adapter, ClientAdapter) and is_mcp_client(adapter.client)
    ):
        return True
    variants = _variants(adapter, served).values()
    if any(_is_of_type(each, "call_tool") for each in variants):
        return True
    # openenv's bare Action has no fields, and a server that names it lets tool calls through.
    bare = variants and not any(each["properties"] for each in variants)
    return None if bare and has_stock_action(served) else False


def has_stock_action(served: Mapping[str, Any] | None) -> bool:
    """Return whether the server's action subclasses openenv's, which implies openenv's frames."""
    action = (served or {}).get("action")
    variants = variants_of(action).values() if isinstance(action, dict) else ()
    return any("metadata" in each["properties"] for each in variants)


def overrides_prompting(adapter: Adapter) -> bool:
    """Return whether the adapter overrides how a model is prompted or how its reply is read."""
    stock = {getattr(kind, name) for kind in (Adapter, ClientAdapter) for name in _MODEL_METHODS}
    methods = (getattr(adapter, name) for name in _MODEL_METHODS)
    return any(getattr(method, "__func__", None) not in stock for method in methods)


def other_actions(adapter: Adapter, served: Mapping[str, Any] | None) -> dict[str, Schema]:
    """Return the schemas of the actions that an MCP env takes besides its tools, by name."""
    return {
        name: each
        for name, each in _variants(adapter, served).items()
        if each["properties"]
        and not (_is_of_type(each, "call_tool") or _is_of_type(each, "list_tools"))
    }


class RecognisedTools(ToolsAdapter):
    """Prompts a model and parses its replies for an MCP env whose pool has another adapter.

    `others` holds the schemas of the actions that are not tool calls.
    """

    def __init__(self, others: Mapping[str, Schema]) -> None:
        super().__init__()
        self.others = others

    def parse(self, text: str) -> Any:
        found = json_object(text)
        if "tool_name" not in found and any(
            found.keys() <= each["properties"].keys() for each in self.others.values()
        ):
            return found
        return super().parse(text)


def _variants(adapter: Adapter, served: Mapping[str, Any] | None) -> dict[str, Schema]:
    try:
        return variants_of(action_schema(adapter, served))
    except PydanticUserError:  # the adapter's model has no JSON schema, as with a tensor
        return {}


def _is_of_type(model: Schema, kind: str) -> bool:
    fields = model["properties"]
    if kind == "call_tool" and "tool_name" not in fields:
        return False
    return f"'{kind}'" in str(fields.get("type"))  # as its const, default or one of its enum
