"""An agent's damaged requests as far as their replies, and damaged replies of Responses."""

from contextlib import asynccontextmanager

from pydantic import ValidationError

from rollout.episodes.episode import Turn
from rollout.models.apis.call import CallFailed
from rollout.models.apis.paths import APIS
from rollout.models.apis.upstream import ResponsesReply, route
from rollout.models.completion import read_body
from tests.support.api_requests import CODEX_TOOLS, REQUESTS, call, text
from tests.support.chat_server import response

from .damage import spoilt_json

_PATCH = {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "***"}
_SEARCH = {"type": "tool_search_call", "call_id": "s", "arguments": {}}
_FOUND = {"type": "tool_search_output", "call_id": "s", "tools": CODEX_TOOLS}
_CODEX = {"input": [_PATCH, _SEARCH, _FOUND], "tools": CODEX_TOOLS}
_SEEDS = [*REQUESTS.items(), ("responses", _CODEX)]
_OTHERS = [_PATCH, {"id": "rs_1"}, text("a"), "assistant", "user", "tool", "system", "reasoning"]
_ARGUMENTS = ["", "{", "[]", '{"input": 1}', '{"input": "a"}', '{"a": 1e999}', '{"a": "\ud800"}']


def _spoilt(value, draw):
    body = spoilt_json(value, draw, draw.choice([0.005, 0.02, 0.08]), _OTHERS)
    try:
        return read_body(body.replace(b"1e+308", b"1e999"))
    except ValueError:
        return None


@asynccontextmanager
async def request_fuzzer():
    async def once(draw):
        path, seed = draw.choice(_SEEDS)
        api = APIS[path]()
        try:
            asked = api.read(_spoilt(seed, draw))
        except CallFailed as failure:
            assert read_body(api.error(failure))["error"]["message"]
            return "CallFailed"
        route("responses", {"messages": asked.messages, "tools": asked.tools, **asked.fields})
        names = ["look", "apply_patch", "mcp__env__look", "tool_search"]
        calls = [call(name, name, draw.choice(_ARGUMENTS)) for name in names]
        turn = Turn(text="a", reasoning="b", tool_calls=calls, messages=asked.messages)
        assert api.reply(asked, [turn] * asked.choices, "m")
        return type(api).__name__

    yield once


@asynccontextmanager
async def reply_fuzzer():
    thought = {"type": "reasoning", "id": "r", "summary": [text("Hm.")], "encrypted_content": "e"}
    made = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}

    async def once(draw):
        try:
            ResponsesReply.model_validate(_spoilt(response(thought, "Hi.", made), draw)).turn()
        except ValidationError:
            return "ValidationError"
        return "Turn"

    yield once
