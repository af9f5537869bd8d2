"""How a model is told to write an action, and how one is read from its turn."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from rollout_envs.adapters.adapter import Adapter, action_schema, typed_action
from rollout_envs.adapters.model_text import split_reasoning
from rollout_envs.adapters.schemas import Schema, inlined
from rollout_envs.adapters.tools import CallTool
from rollout_transports.errors import InvalidAction, UsageError

from ..episodes.episode import Answered, Turn
from .action_spec import Briefing
from .turn import decision_of

_LONGEST_NAME = 64
_LARGEST = 10**15 - 1
_LIKE_A_CALL = re.compile(
    r"""<tool_call>|<function|\[TOOL_CALLS]|["'](tool_name|arguments)["']\s*:"""
)
_NAMED = re.compile(r"""["']name["']\s*:\s*["']([^"'\n]{1,200})""")
_WHY_NONE = {
    "length": "it was cut at max_tokens",
    "content_filter": "the provider's content_filter stopped it",
}


class Actions:
    """Raises `UsageError` if the env's action cannot be asked for in that way."""

    def __init__(
        self,
        briefing: Briefing,
        *,
        native_tools: bool = False,
        plain_text: bool = False,
        structured: bool = False,
        max_chars: int | None = None,
    ) -> None:
        self._briefing, self.adapter = briefing, briefing.adapter
        self._structured = structured
        self._native = native_tools and bool(briefing.tools)
        self._own_names: dict[str, str] = {}
        self.tools = [self._renamed(each) for each in briefing.tools or () if self._native]
        """For the request."""
        self.schema = (
            _bounded(self._constraint(), max_chars) if structured and not self._native else None
        )
        """What a reply must fit."""
        if plain_text and self._has_own("parse"):
            raise UsageError("the adapter reads a model's text itself; leave out plain_text")
        if plain_text and self._text_field() is None:
            raise UsageError("plain_text needs an action that is one string; leave it out")
        self._field = self._text_field() if plain_text else None

    def instructions(self) -> str:
        if (asked := self._how_to_reply()) is None:
            return self._briefing.instructions(native_tools=self._native)
        own = self.adapter.instructions(self._briefing.schema)
        return f"{own}\n{asked}" if self._has_own("instructions") else asked

    def _has_own(self, method: str) -> bool:
        return getattr(type(self.adapter), method) is not getattr(Adapter, method)

    def _how_to_reply(self) -> str | None:
        """If that is not as the adapter says."""
        if self._field:
            field = action_schema(self.adapter, self._briefing.schema)["properties"][self._field]
            about = f" ({field['description']})" if field.get("description") else ""
            return f"Reply with your {self._field}{about}, as plain text and nothing else."
        if self._structured and not self._briefing.tools:
            return Adapter.instructions(self.adapter, self._briefing.schema)
        return None

    def read(self, turn: Turn) -> Any:
        """Raises `Answered`, or else a `ValueError` as any parser does for what it cannot read."""
        if calls := [self.of_call(call) for call in turn.tool_calls]:
            if turn.finish_reason in _WHY_NONE and not calls[-1].arguments:
                raise InvalidAction("the last call is unfinished; give a short reply")
            return calls[0]
        reasoning, text = split_reasoning(turn.text)
        turn.reasoning = turn.reasoning or reasoning or None
        whole = turn.finish_reason not in _WHY_NONE and bool(text.strip())
        if self._field:
            if not whole:
                raise InvalidAction("the reply is empty or unfinished; give a short one")
            return typed_action(self.adapter, {self._field: text.strip()})
        if self._structured and not self._briefing.tools:
            return Adapter.parse(self.adapter, text)
        if not (whole and self._briefing.tools) or self._briefing.others:
            return self.adapter.parse(text)
        listed = {each.get("function", each).get("name") for each in self._briefing.tools}
        listed |= self._own_names.keys()
        if looks_like_a_call(text, listed):
            return self.adapter.parse(text)
        with suppress(ValueError):  # an adapter may have a way of its own to write a call
            action = self.adapter.parse(text)
            if not isinstance(action, CallTool) or action.tool_name in listed:
                return action
        raise Answered(text.strip(), decision_of(turn))

    def of_call(self, call: Any) -> CallTool:
        action = CallTool.from_openai(call)
        action.tool_name = self._own_names.get(action.tool_name, action.tool_name)
        return action

    def hint(self, turn: Turn) -> str:
        """For the user, on a turn that had no action."""
        why = _WHY_NONE.get(turn.finish_reason or "")
        if turn.reasoning and not split_reasoning(turn.text)[1].strip():
            why = (
                f"{why}, in its reasoning"
                if why
                else "it gave only reasoning, which is never read for one"
            )
        elif why and self.schema and turn.text.endswith((" ", "\n", "\t")):
            why += ", in blanks; start vLLM with disable_any_whitespace, as docs/models.md shows"
        elif why and self.schema:
            why += "; raise that, or bound its text with --max-chars (max_chars=)"
        elif not why and "{" not in turn.text and not self._field and self._text_field():
            why = "--plain-text, or plain_text=True, sends a reply as it is"
        return f" ({why})" if why else ""

    def _text_field(self) -> str | None:
        """The one field that the action needs, if that is free text."""
        if self._briefing.tools:
            return None
        action = action_schema(self.adapter, self._briefing.schema)
        fields = action.get("properties", {})
        match list(fields) if len(fields) == 1 else action.get("required"):
            case [str(name)] if name in fields:
                kinds = [each.get("type") for each in fields[name].get("anyOf", [fields[name]])]
                return name if "string" in kinds else None
        return None

    def _renamed(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        """Under a name that every provider takes, and that no other tool has."""
        function = tool.get("function", {})
        own = function.get("name", "")
        name = stem = re.sub(r"[^A-Za-z0-9_-]", "_", own)[:_LONGEST_NAME]
        if name == own:
            return dict(tool)
        taken = {each.get("function", {}).get("name") for each in self._briefing.tools or ()}
        for number in range(2, len(taken) + 3):
            if name not in taken and name not in self._own_names:
                break
            name = f"{stem[: _LONGEST_NAME - 6]}_{number}"
        self._own_names[name] = own
        return {**tool, "function": {**function, "name": name}}

    def _constraint(self) -> Schema:
        if tools := self._briefing.tools:
            calls = [_call_schema(each.get("function", each)) for each in tools]
            return {"anyOf": [*calls, *self._briefing.others.values()]}
        if not (action := action_schema(self.adapter, self._briefing.schema)):
            raise UsageError("structured needs the action's schema, and this env gives none")
        return inlined(action, action)


def looks_like_a_call(text: str, tool_names: Collection[str]) -> bool:
    """Whether a reply attempts a tool call, even a malformed one, and so is no plain answer."""
    return bool(_LIKE_A_CALL.search(text) or set(_NAMED.findall(text)) & set(tool_names))


def _call_schema(function: Mapping[str, Any]) -> Schema:
    arguments = dict(function.get("parameters") or {"type": "object"})
    fields = {"tool_name": {"const": function["name"]}, "arguments": inlined(arguments, arguments)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _bounded(schema: Any, max_chars: int | None) -> Any:
    """A model that may add any key, digit or letter can go on until it is cut."""
    if isinstance(schema, list):
        return [_bounded(each, max_chars) for each in schema]
    if not isinstance(schema, dict):
        return schema
    bounds: Schema = {}
    match schema:
        case {"enum": _} | {"const": _} | {"pattern": str()} | {"format": str()}:
            return schema
        case {"type": "object", "properties": dict(fields)} if fields:
            bounds = {"additionalProperties": False}
        case {"type": "integer"}:
            ends = {"minimum": -_LARGEST, "maximum": _LARGEST}
            bounds = {k: v for k, v in ends.items() if f"exclusive{k.title()}" not in schema}
        case {"type": "string"} if max_chars:
            bounds = {"maxLength": max(max_chars, schema.get("minLength", 0))}
    return bounds | {
        key: {name: _bounded(it, max_chars) for name, it in each.items()}
        if key == "properties" and isinstance(each, dict)
        else each
        if key in ("default", "examples")
        else _bounded(each, max_chars)
        for key, each in schema.items()
    }
