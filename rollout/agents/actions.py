"""How a model is told to write an action, and how one is read from its turn."""

import json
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
from ..options import ModelOptions
from .action_spec import ActionSpec
from .turn import decision_of

CALL_TOOLS = "Act by calling the tools."
CALL_TOOLS_OR_ANSWER = f"{CALL_TOOLS} A reply that calls none ends the episode."
_LONGEST_NAME = 64
_LARGEST_INTEGER = 10**15 - 1
_LIKE_A_CALL = re.compile(
    r"""<tool_call>|<function|\[TOOL_CALLS]|["'](tool_name|arguments)["']\s*:"""
)
_NAME_FIELD = re.compile(r"""["']name["']\s*:\s*["']([^"'\n]{1,200})""")
_WHY_UNFINISHED = {
    "length": "it was cut at max_tokens",
    "content_filter": "the provider's content_filter stopped it",
}


class ActionFormat:
    """The form in which a model writes its actions: tool calls, JSON, plain text or an adapter's.

    With `native_tools`, the env's tools go in the request, and not in the instructions. Raises
    `UsageError` if the env's action cannot be asked for as the options say.
    """

    def __init__(self, spec: ActionSpec, options: ModelOptions, *, native_tools: bool) -> None:
        self._spec, self._adapter = spec, spec.adapter
        self._forfeit_reward = options.forfeit_reward
        self._reads_json = options.structured and not spec.tools  # whatever the adapter's `parse`
        self._env_names: dict[str, str] = {}  # of the tools that the model knows by another name
        self.tools = [self._renamed(each) for each in spec.tools or () if native_tools]
        """The tools to put in each request."""
        self.schema: Schema | None = None
        """The JSON schema that a reply must fit."""
        if options.structured and not self.tools:
            self.schema = _bounded(self._reply_schema(), options.max_chars)
        self._plain_field = self._text_field() if options.plain_text else None
        if options.plain_text and self._adapter_overrides("parse"):
            raise UsageError("the adapter reads a model's text itself; leave out plain_text")
        if options.plain_text and self._plain_field is None:
            raise UsageError("plain_text needs an action that is one string; leave it out")

    def instructions(self) -> str:
        """Return the text that tells a model how to write an action."""
        spec, adapter = self._spec, self._adapter
        text = adapter.instructions(spec.schema)
        if asked := self._format_request():
            return f"{text}\n{asked}" if self._adapter_overrides("instructions") else asked
        if self.tools:
            text = CALL_TOOLS if spec.other_actions else CALL_TOOLS_OR_ANSWER
        elif spec.tools:
            text += f"\nThe tools: {json.dumps([t.get('function', t) for t in spec.tools])}"
        if spec.other_actions:
            schema = json.dumps({"anyOf": list(spec.other_actions.values())})
            text += f"\nFor any other action, reply with one JSON object in this schema:\n{schema}"
        return text

    def read(self, turn: Turn) -> Any:
        """Return the turn's action.

        Raises `Answered` if a model with tools gave its answer, and `ValueError` if there is no
        valid action.
        """
        if calls := [self.from_call(call) for call in turn.tool_calls]:
            if turn.finish_reason in _WHY_UNFINISHED and not calls[-1].arguments:
                raise InvalidAction("the last call is unfinished; give a short reply")
            return calls[0]
        reasoning, text = split_reasoning(turn.text)
        turn.reasoning = turn.reasoning or reasoning or None
        whole = turn.finish_reason not in _WHY_UNFINISHED and bool(text.strip())
        if self._plain_field:
            if not whole:
                raise InvalidAction("the reply is empty or unfinished; give a short one")
            return typed_action(self._adapter, {self._plain_field: text.strip()})
        if self._reads_json:
            return Adapter.parse(self._adapter, text)
        if not (whole and self._spec.tools) or self._spec.other_actions:
            return self._adapter.parse(text)
        listed = {each.get("function", each).get("name") for each in self._spec.tools}
        listed |= self._env_names.keys()
        if looks_like_a_call(text, listed):
            return self._adapter.parse(text)
        with suppress(ValueError):  # an adapter may have a way of its own to write a call
            action = self._adapter.parse(text)
            if not isinstance(action, CallTool) or action.tool_name in listed:
                return action
        raise Answered(text.strip(), decision_of(turn), self._forfeit_reward)

    def from_call(self, call: Any) -> CallTool:
        """Return the action for a tool call in OpenAI's format."""
        action = CallTool.from_openai(call)
        action.tool_name = self._env_names.get(action.tool_name, action.tool_name)
        return action

    def hint(self, turn: Turn) -> str:
        """Return the likely reason that a turn had no action, to add to an error, or `""`."""
        why = _WHY_UNFINISHED.get(turn.finish_reason or "")
        if turn.reasoning and not split_reasoning(turn.text)[1].strip():
            only_reasoning = "it gave only reasoning, which is never read for one"
            why = f"{why}, in its reasoning" if why else only_reasoning
        elif why and self.schema and turn.text.endswith((" ", "\n", "\t")):
            why += ", in blanks; start vLLM with disable_any_whitespace, as docs/models.md shows"
        elif why and self.schema:
            why += "; raise that, or bound its text with --max-chars (max_chars=)"
        elif not why and "{" not in turn.text and not self._plain_field and self._text_field():
            why = "--plain-text, or plain_text=True, sends a reply as it is"
        return f" ({why})" if why else ""

    def _adapter_overrides(self, method: str) -> bool:
        return getattr(type(self._adapter), method) is not getattr(Adapter, method)

    def _format_request(self) -> str | None:
        """Return the instruction for `plain_text` or `structured`, if one of them applies."""
        if name := self._plain_field:
            field = action_schema(self._adapter, self._spec.schema)["properties"][name]
            about = f" ({field['description']})" if field.get("description") else ""
            return f"Reply with your {name}{about}, as plain text and nothing else."
        return Adapter.instructions(self._adapter, self._spec.schema) if self._reads_json else None

    def _text_field(self) -> str | None:
        """Return the name of the action's only required field, if that field is a string."""
        if self._spec.tools:
            return None
        action = action_schema(self._adapter, self._spec.schema)
        fields = action.get("properties", {})
        match list(fields) if len(fields) == 1 else action.get("required"):
            case [str(name)] if name in fields:
                kinds = [each.get("type") for each in fields[name].get("anyOf", [fields[name]])]
                return name if "string" in kinds else None
        return None

    def _renamed(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tool under a name that every provider accepts and no other tool has."""
        function = tool.get("function", {})
        own = function.get("name", "")
        name = stem = re.sub(r"[^A-Za-z0-9_-]", "_", own)[:_LONGEST_NAME]
        if name == own:
            return dict(tool)
        taken = {each.get("function", {}).get("name") for each in self._spec.tools or ()}
        for number in range(2, len(taken) + 3):
            if name not in taken and name not in self._env_names:
                break
            name = f"{stem[: _LONGEST_NAME - 6]}_{number}"
        self._env_names[name] = own
        return {**tool, "function": {**function, "name": name}}

    def _reply_schema(self) -> Schema:
        """Return the schema of a valid reply: a call of any tool, or the env's action."""
        if tools := self._spec.tools:
            calls = [_call_schema(each.get("function", each)) for each in tools]
            return {"anyOf": [*calls, *self._spec.other_actions.values()]}
        if not (action := action_schema(self._adapter, self._spec.schema)):
            raise UsageError("structured needs the action's schema, and this env gives none")
        return inlined(action, action)


def looks_like_a_call(text: str, tool_names: Collection[str]) -> bool:
    """Return whether a reply attempts a tool call, even a malformed one, and so is no answer."""
    return bool(_LIKE_A_CALL.search(text) or set(_NAME_FIELD.findall(text)) & set(tool_names))


def _call_schema(function: Mapping[str, Any]) -> Schema:
    arguments = dict(function.get("parameters") or {"type": "object"})
    fields = {"tool_name": {"const": function["name"]}, "arguments": inlined(arguments, arguments)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _bounded(schema: Any, max_chars: int | None) -> Any:
    """Return the schema with limits on keys, digits and text, so that a reply has to end."""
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
            ends = {"minimum": -_LARGEST_INTEGER, "maximum": _LARGEST_INTEGER}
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
