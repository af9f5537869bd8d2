"""One conversation as a request to each API, with the extra fields that real agents send."""

URL = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
_LOOK = {"name": "look", "description": "Look."}
_ARGUMENTS = '{"path": "a"}'
_CACHED = {"cache_control": {"type": "ephemeral"}}
_FORMAT = {"name": "output", "schema": SCHEMA}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def call(call_id, name="look", arguments=_ARGUMENTS):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [text("What is this?"), IMAGE]},
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [call("a"), call("b")],
    },
    {"role": "tool", "tool_call_id": "a", "content": "A cat."},
    {"role": "tool", "tool_call_id": "b", "content": "A dog."},
    {"role": "user", "content": [text("The images in those results:"), IMAGE]},
    {"role": "user", "content": "And\nnow?"},
]
TOOLS = [{"type": "function", "function": _LOOK | {"parameters": SCHEMA}}]
FIELDS = {
    "temperature": 0.5,
    "stop": ["END"],
    "tool_choice": {"type": "function", "function": {"name": "look"}},
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "response_format": {"type": "json_schema", "json_schema": _FORMAT},
}

_INPUT_IMAGE = {"type": "input_image", "image_url": URL, "detail": "auto"}
_SOURCE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
REQUESTS = {
    "chat/completions": {
        "model": "any",
        "messages": [
            {"role": "developer", "content": [text("Be brief.") | _CACHED]},
            *MESSAGES[1:3],
            {"role": "tool", "tool_call_id": "a", "content": [text("A cat."), IMAGE]},
            MESSAGES[4],
            {"role": "user", "content": [text("And"), text("now?")]},
        ],
        "tools": TOOLS,
        "max_completion_tokens": 50,
        **FIELDS,
        "stop": "END",
        "seed": None,
        "n": 1,
        "store": True,
        "user": "u",
        "metadata": {},
        "stream": True,
        "stream_options": {"include_usage": True},
    },
    "responses": {
        "model": "any",
        "input": [
            {"type": "message", "role": "developer", "content": [text("Be brief.", "input_text")]},
            {"role": "user", "content": [text("What is this?", "input_text"), _INPUT_IMAGE]},
            {"type": "reasoning", "summary": [text("Hm.", "summary_text")], "content": None},
            {"type": "message", "role": "assistant", "content": [text("Wait.", "output_text")]},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": _ARGUMENTS},
            {"type": "function_call", "call_id": "b", "name": "look", "arguments": _ARGUMENTS},
            {
                "type": "function_call_output",
                "call_id": "a",
                "output": [text("A cat.", "input_text"), _INPUT_IMAGE],
            },
            {"type": "function_call_output", "call_id": "b", "output": "A dog."},
            {"role": "user", "content": "And\nnow?"},
        ],
        "tools": [{"type": "function", **_LOOK, "parameters": SCHEMA, "strict": False}],
        "tool_choice": {"type": "function", "name": "look"},
        "text": {"format": {"type": "json_schema", **_FORMAT}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 50,
        "temperature": 0.5,
        "stop": "END",
        "stream": True,
        "parallel_tool_calls": False,
        "prompt_cache_key": "k",
        "background": False,
    },
    "messages": {
        "model": "any",
        "system": [text("x-anthropic-billing-header: cch=1a2b;"), text("Be brief.") | _CACHED],
        "messages": [
            {"role": "user", "content": [text("What is this?"), _SOURCE]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "theirs"},
                    text("Wait."),
                    {"type": "tool_use", "id": "a", "name": "look", "input": {"path": "a"}},
                    {"type": "tool_use", "id": "b", "name": "look", "input": {"path": "a"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [text("A cat."), _SOURCE],
                    },
                    {"type": "tool_result", "tool_use_id": "b", "content": "A dog.", **_CACHED},
                    text("And"),
                    text("now?"),
                ],
            },
        ],
        "tools": [{**_LOOK, "input_schema": SCHEMA, **_CACHED}],
        "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 50,
        "temperature": 0.5,
        "stop_sequences": ["END"],
        "stream": True,
        "thinking": {"type": "adaptive"},
        "metadata": {"user_id": "u"},
    },
}

# As Codex has them: a tool that takes free text, and an MCP server's tools in a namespace.
CODEX_TOOLS = [
    {
        "type": "custom",
        "name": "apply_patch",
        "description": "Edit files.",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'},
    },
    {
        "type": "namespace",
        "name": "mcp__env",
        "description": "The env.",
        "tools": [{"type": "function", **_LOOK, "parameters": SCHEMA}],
    },
    {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
]
