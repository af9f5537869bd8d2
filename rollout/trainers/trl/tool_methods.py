"""An env's tools as trl takes them: a method to call, and a schema to show the model."""

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout_envs.adapters.adapter import action_schema
from rollout_envs.adapters.schemas import Schema, constants_of, inlined, variants_of
from rollout_envs.adapters.tools import CallTool
from rollout_transports.errors import UsageError

from ...agents.action_spec import Briefing

_RESERVED = ("reset", "get_reward", "episode")  # a ToolEnv's own
_ACT = "Take one action in the environment."


@dataclass(frozen=True)
class EnvTool:
    description: str
    parameters: Schema
    action: Callable[[dict[str, Any]], Any]
    """The action that a call with these arguments stands for."""

    def schema(self, name: str) -> Schema:
        about = {"name": name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": about}

    def method(
        self, name: str, act: Callable[[Any, Any], Awaitable[str]]
    ) -> Callable[..., Awaitable[str]]:
        async def method(env: Any, /, **arguments: Any) -> str:
            return await act(env, self.action(arguments))

        method.__name__ = name
        return method


def tools_in(briefing: Briefing) -> dict[str, EnvTool]:
    """By the name that the model calls."""
    tools: dict[str, EnvTool] = {}
    for name, tool in _listed(briefing):
        while name in _RESERVED or name in tools or name.startswith("_"):
            name = f"tool_{name}"
        tools[name] = tool
    return tools


def _listed(briefing: Briefing) -> Iterator[tuple[str, EnvTool]]:
    if briefing.tools is not None:
        if not briefing.tools:
            raise UsageError("the env lists no tools; check that it is an MCP env")
        for each in (tool["function"] for tool in briefing.tools):
            name, parameters = each["name"], inlined(each["parameters"], each["parameters"])
            yield name, EnvTool(each["description"] or name, parameters, partial(_call, name))
        variants = briefing.others
    else:
        variants = variants_of(action_schema(briefing.adapter, briefing.schema))
        if not any(each["properties"] for each in variants.values()):
            raise UsageError(
                "the env's action has no known fields; give an adapter with action_model"
            )
        if len(variants) == 1:
            variants = dict.fromkeys(["act"], *variants.values())
    for name, variant in variants.items():
        yield re.sub(r"[^\w-]", "_", name), _for_action(variant)


def _call(name: str, arguments: dict[str, Any]) -> CallTool:
    return CallTool(tool_name=name, arguments=arguments)


def _for_action(model: Schema) -> EnvTool:
    """The model is not asked for a field that has one possible value."""
    fixed = constants_of(model)
    parameters = {key: each for key, each in model.items() if key not in ("title", "description")}
    parameters |= {
        "type": "object",
        "properties": {key: each for key, each in model["properties"].items() if key not in fixed},
        "required": [key for key in model.get("required", ()) if key not in fixed],
    }
    return EnvTool(model.get("description") or _ACT, parameters, lambda given: given | fixed)
