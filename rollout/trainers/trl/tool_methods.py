"""Turns an env's actions into trl's tools: a method to call, and a schema to show the model."""

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout_envs.adapters.adapter import action_schema
from rollout_envs.adapters.schemas import Schema, constants_of, inlined, variants_of
from rollout_envs.adapters.tools import CallTool
from rollout_transports.errors import UsageError

from ...agents.action_spec import ActionSpec

_RESERVED = ("reset", "get_reward", "episode")  # the names of a ToolEnv's own members
_ACT = "Take one action in the environment."


@dataclass(frozen=True)
class EnvTool:
    """One of an env's tools, or one kind of its actions offered as a tool."""

    description: str
    parameters: Schema
    action: Callable[[dict[str, Any]], Any]
    """Returns the env's action for a call with these arguments."""

    def schema(self, name: str) -> Schema:
        about = {"name": name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": about}

    def method(
        self, name: str, act: Callable[[Any, Any], Awaitable[Any]]
    ) -> Callable[..., Awaitable[Any]]:
        """Return a method with this name, which passes its call's action to `act`."""

        async def method(env: Any, /, **arguments: Any) -> Any:
            return await act(env, self.action(arguments))

        method.__name__ = name
        return method


def tools_in(spec: ActionSpec) -> dict[str, EnvTool]:
    """Return the env's tools by the name that the model calls, which avoids reserved names."""
    tools: dict[str, EnvTool] = {}
    for name, tool in _named_tools(spec):
        while name in _RESERVED or name in tools or name.startswith("_"):
            name = f"tool_{name}"
        tools[name] = tool
    return tools


def _named_tools(spec: ActionSpec) -> Iterator[tuple[str, EnvTool]]:
    if spec.tools is not None:
        if not spec.tools:
            raise UsageError("the env lists no tools; check that it is an MCP env")
        for each in (tool["function"] for tool in spec.tools):
            name, parameters = each["name"], inlined(each["parameters"], each["parameters"])
            yield name, EnvTool(each["description"] or name, parameters, partial(_tool_call, name))
        variants = spec.other_actions
    else:
        variants = variants_of(action_schema(spec.adapter, spec.schema))
        if not any(each["properties"] for each in variants.values()):
            raise UsageError(
                "the env's action has no known fields; give an adapter with action_model"
            )
        if len(variants) == 1:
            variants = dict.fromkeys(["act"], *variants.values())
    for name, variant in variants.items():
        yield re.sub(r"[^\w-]", "_", name), _tool_for_action(variant)


def _tool_call(name: str, arguments: dict[str, Any]) -> CallTool:
    return CallTool(tool_name=name, arguments=arguments)


def _tool_for_action(model: Schema) -> EnvTool:
    """Return the tool for an action's schema. A field with one possible value is filled in."""
    fixed = constants_of(model)
    parameters = {key: each for key, each in model.items() if key not in ("title", "description")}
    parameters |= {
        "type": "object",
        "properties": {key: each for key, each in model["properties"].items() if key not in fixed},
        "required": [key for key in model.get("required", ()) if key not in fixed],
    }
    return EnvTool(model.get("description") or _ACT, parameters, lambda given: given | fixed)
