"""What a model is told of an env's actions, whether it is served or being trained."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout_envs.adapters.adapter import Adapter, action_schema
from rollout_envs.adapters.recognition import (
    RecognisedTools,
    has_its_own_words,
    other_actions,
    takes_tool_calls,
)
from rollout_envs.adapters.schemas import Schema, members_of
from rollout_envs.adapters.tools import ToolsAdapter, ToolsObservation
from rollout_transports.events import log

from ..episodes.policy import CannotPlay, EnvInfo
from .tool_finder import dial_in, find_tools


@dataclass(frozen=True)
class Briefing:
    adapter: Adapter
    """Renders observations and reads replies. For an MCP env it may not be the pool's."""
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    """In OpenAI's form."""

    @property
    def others(self) -> Mapping[str, Schema]:
        """The actions that the env takes besides its tools."""
        return self.adapter.others if isinstance(self.adapter, RecognisedTools) else {}

    def require_actions(self) -> None:
        """Raise if a model would be told nothing of how to act, and so could only forfeit."""
        if self.tools or has_its_own_words(self.adapter):
            return
        members = members_of(action_schema(self.adapter, self.schema))
        if not any(it["properties"] or it.get("additionalProperties") is False for it in members):
            raise CannotPlay(
                "the env gives no schema of its action, so a model cannot know how to write one; "
                "describe it with --system (system=), or give an adapter with an action_model"
            )

    def instructions(self, *, native_tools: bool = False) -> str:
        """With `native_tools`, the tools go to the model in some other way."""
        text = self.adapter.instructions(self.schema)
        if self.tools and native_tools:
            text = "Act by calling the tools."
            text += "" if self.others else " A reply that calls none ends the episode."
        elif self.tools:
            text += f"\nThe tools: {json.dumps([t.get('function', t) for t in self.tools])}"
        if self.others:
            schema = json.dumps({"anyOf": list(self.others.values())})
            text += f"\nFor any other action, reply with one JSON object in this schema:\n{schema}"
        return text


async def briefing_for(env: EnvInfo, adapter: Adapter, task: Mapping[str, Any]) -> Briefing:
    """Ask the env. `task` is for one that shows its tools only after a reset."""
    named = env.pool is not None and isinstance(env.adapter, ToolsAdapter)
    schema = None if named else await env.schema()
    own = has_its_own_words(adapter)
    expected = takes_tool_calls(env.adapter, schema)
    if env.pool is None or expected is False or (own and not named):
        return Briefing(adapter, schema)
    dial = partial(dial_in, env.pool)
    listed = await find_tools(dial, env.adapter, task, expected=bool(expected))
    if expected and not listed:
        log().warning("no_tools_listed", then="the model is told of none; check the first task")
    if listed is None:
        return Briefing(adapter, schema)
    return Briefing(
        adapter if own else RecognisedTools(other_actions(env.adapter, schema)),
        tools=ToolsObservation(tools=listed).openai_tools(),
    )
