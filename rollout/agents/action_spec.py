"""Finds out which actions and tools an env takes, so that a model can be told of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout_envs.adapters.adapter import Adapter, action_schema
from rollout_envs.adapters.recognition import (
    RecognisedTools,
    other_actions,
    overrides_prompting,
    takes_tool_calls,
)
from rollout_envs.adapters.schemas import Schema, members_of
from rollout_envs.adapters.tools import ToolsAdapter, ToolsObservation
from rollout_transports.errors import RolloutError
from rollout_transports.events import log

from ..episodes.policy import CannotPlay, EnvInfo
from .tool_finder import find_pool_tools


@dataclass(frozen=True)
class ActionSpec:
    """The actions that an env takes: its schema or its tools, and the adapter that reads them."""

    adapter: Adapter
    """Renders observations and parses replies. For an MCP env it may not be the pool's."""
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    """The env's tools, in OpenAI's format."""

    @property
    def other_actions(self) -> Mapping[str, Schema]:
        """The schema of each action that the env takes besides its tools, by name."""
        return self.adapter.others if isinstance(self.adapter, RecognisedTools) else {}

    def require_known(self) -> None:
        """Raise `CannotPlay` if there is nothing to tell a model about how to act."""
        if self.tools or overrides_prompting(self.adapter):
            return
        members = members_of(action_schema(self.adapter, self.schema))
        if not any(it["properties"] or it.get("additionalProperties") is False for it in members):
            raise CannotPlay(
                "the env gives no schema of its action, so a model cannot know how to write one; "
                "describe it with --system (system=), or give an adapter with an action_model"
            )


async def fetch_action_spec(
    env: EnvInfo, adapter: Adapter, task: Mapping[str, Any], *, needs_schema: bool = True
) -> ActionSpec:
    """Ask the env for its schema and tools. One that may have tools is reset with `task` first.

    Unless `needs_schema`, a server whose `/schema` fails is taken to have none.
    """
    known_to_have_tools = env.pool is not None and isinstance(env.adapter, ToolsAdapter)
    is_custom, schema = overrides_prompting(adapter), None
    try:
        if not known_to_have_tools and (needs_schema or not is_custom):
            schema = await env.schema()
    except RolloutError:
        if needs_schema:
            raise
    expected = takes_tool_calls(env.adapter, schema)
    if env.pool is None or expected is False or (is_custom and not known_to_have_tools):
        return ActionSpec(adapter, schema)
    listed = await find_pool_tools(env.pool, task, expected=bool(expected))
    if expected and not listed:
        log().warning("no_tools_listed", then="the model is told of none; check the first task")
    if listed is None:
        return ActionSpec(adapter, schema)
    return ActionSpec(
        adapter if is_custom else RecognisedTools(other_actions(env.adapter, schema)),
        tools=ToolsObservation(tools=listed).openai_tools(),
    )
