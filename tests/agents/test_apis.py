"""The proxy's three APIs, driven by the vendors' own clients and checked against their types."""

import json
import tracemalloc
from contextlib import asynccontextmanager
from functools import cache
from types import SimpleNamespace

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from rollout.agents.harness.proxy import Proxy
from rollout.episodes.episode import Turn
from rollout.models import completion as upstream
from rollout.models.apis import stored_responses
from rollout.models.apis.call import CallFailed
from rollout.models.apis.paths import APIS
from rollout.models.apis.writing import CONTEXT_FULL
from tests.support.api_requests import CODEX_TOOLS, FIELDS, MESSAGES, REQUESTS, TOOLS, call
from tests.support.chat_server import completion

CHAT = "chat/completions"
HI = {"role": "user", "content": "Hi."}
THINKING = {"thinking": {"type": "adaptive"}}
# No client would write the first call's arguments this way, and the second's are not JSON.
CALLS = [call("c1", arguments='{ "path":"\\u00e9", "n":1.50 }'), call("c2", arguments='{"pa')]
USAGE = {"prompt": 10, "completion": 7, "cached": 4, "reasoning": 2}
TURNS = {
    "text": Turn(text=" é\n\n😀 ", finish_reason="stop", usage=USAGE),
    "nothing": Turn(finish_reason="stop"),
    "calls": Turn(tool_calls=CALLS, finish_reason="stop", usage=USAGE),
    "everything": Turn(text="Wait.", reasoning="Hm.\n", tool_calls=CALLS, usage=USAGE),
}
TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    "responses": (Response, ResponseStreamEvent),
    "messages": (Message, RawMessageStreamEvent),
}
each_api = pytest.mark.parametrize("path", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])
adapter_for = cache(TypeAdapter)


@asynccontextmanager
async def clients(*turns):
    """Both vendors' clients for a model that gives these turns, the last of them repeatedly."""
    calls = []

    async def answer(asked):
        calls.append(asked)
        if isinstance(turn := turns[min(len(calls), len(turns)) - 1], CallFailed):
            raise turn
        return turn

    served = SimpleNamespace(model="m", answer=answer, note_refusal=lambda failure: None)
    async with Proxy() as proxy:
        with proxy.serving(served) as at:
            async with (
                openai.AsyncOpenAI(base_url=at.base_url, api_key=at.api_key) as first,
                anthropic.AsyncAnthropic(base_url=at.base_url, api_key=at.api_key) as second,
            ):
                yield SimpleNamespace(openai=first, anthropic=second, calls=calls)


async def ask(sdk, path, history, stream=False, **fields):
    """The final reply, from the SDK's helper for streams if `stream`."""
    resource, fields = {
        CHAT: (sdk.openai.chat.completions, {"messages": history, **fields}),
        "responses": (sdk.openai.responses, {"input": history, **fields}),
        "messages": (sdk.anthropic.messages, {"messages": history, "max_tokens": 9, **fields}),
    }[path]
    if not stream:
        return await resource.create(model="m", **fields)
    async with resource.stream(model="m", **fields) as events:
        final = {CHAT: "completion", "responses": "response", "messages": "message"}[path]
        return await getattr(events, f"get_final_{final}")()


def as_history(path, reply):
    if path == "messages":
        return [{"role": "assistant", "content": reply.content}]
    return [reply.choices[0].message] if path == CHAT else reply.output


def answered(api, body, turn):
    return json.loads(api.reply(api.read(body), [turn], "m"))


@each_api
def test_each_api_reads_one_conversation_into_the_same_call(path):
    asked = APIS[path]().read(REQUESTS[path])
    assert (asked.messages, asked.tools, asked.fields) == (MESSAGES, TOOLS, FIELDS)
    assert (asked.max_tokens, asked.stream, asked.choices) == (50, True, 1)


@each_api
def test_a_number_that_is_too_large_is_refused_but_not_the_word_for_it(path):
    with pytest.raises(CallFailed, match="too large"):
        APIS[path]().read(REQUESTS[path] | {"top_p": upstream.read_body(b"1e999")})
    assert APIS[path]().read(REQUESTS[path] | {"stop": ["Infinity"]}).messages == MESSAGES


def test_a_plain_chat_is_not_copied_and_a_servers_own_fields_are_passed_on():
    body = {"messages": MESSAGES[2:5], "min_tokens": 3, "tools": [], "parallel_tool_calls": True}
    asked = APIS[CHAT]().read(body | {"tool_choice": "auto"})
    assert asked.messages is body["messages"]
    assert asked.fields == {"min_tokens": 3}


@each_api
@streamed_or_not
def test_replies_and_events_fit_the_vendors_types_strictly(path, stream):
    cut = [Turn(text="a", finish_reason=each) for each in ("length", "content_filter", "eos")]
    codex = Turn(tool_calls=[call(e, e) for e in ("apply_patch", "mcp__env__look", "tool_search")])
    body = REQUESTS[path] | {"stream": stream}
    body |= {"tools": CODEX_TOOLS} if path == "responses" else {}
    for turn in [*TURNS.values(), *cut, codex]:
        api = APIS[path]()
        raw = api.reply(api.read(body), [turn], "m").decode()
        parts = [each[6:] for each in raw.splitlines() if each.startswith("data: {")]
        assert bool(parts) == stream
        for each in parts or [raw]:
            adapter_for(TYPES[path][stream]).validate_json(each, strict=True)


@each_api
def test_a_stream_is_ascii_so_that_every_client_reads_the_same_lines(path):
    api = APIS[path]()
    turn = Turn(text="é\u2028", tool_calls=[call("c1", arguments='{"path": "\ud83d"}')])
    raw = api.reply(api.read(REQUESTS[path] | {"stream": True}), [turn], "m")
    assert raw.isascii() and b"\\u00e9\\u2028" in raw


@each_api
@streamed_or_not
async def test_a_reply_that_is_sent_back_reads_as_the_turn_that_it_was(path, stream):
    history, fields = [HI], THINKING if path == "messages" else {}
    async with clients(*TURNS.values()) as sdk:
        for _ in range(len(TURNS) + 1):
            reply = await ask(sdk, path, history, stream, **fields)
            history = [*history, *as_history(path, reply), HI]
    messages = sdk.calls[-1].messages
    assert messages[::2] == [HI] * 5
    for message, turn in zip(messages[1::2], TURNS.values(), strict=True):
        made = [
            call(each["id"], each["function"]["name"], each["function"]["arguments"])
            for each in message.get("tool_calls") or ()
        ]
        said = message["content"] or "", message.get("reasoning_content"), made
        assert said == (turn.text, turn.reasoning, list(turn.tool_calls))


@streamed_or_not
async def test_usage_is_counted_as_each_vendor_counts_it(stream):
    async with clients(TURNS["text"]) as sdk:
        options = {"stream_options": {"include_usage": True}} if stream else {}
        chat = await ask(sdk, CHAT, [HI], stream, n=3, **options)
        response = (await ask(sdk, "responses", "Hi.", stream)).usage
        message = (await ask(sdk, "messages", [HI], stream)).usage
        assert (await ask(sdk, CHAT, [HI], True)).usage is None
    assert [each.message.content for each in chat.choices] == [TURNS["text"].text] * 3
    assert (chat.usage.prompt_tokens, chat.usage.total_tokens) == (10, 31)
    assert chat.usage.prompt_tokens_details.cached_tokens == 4
    assert chat.usage.completion_tokens_details.reasoning_tokens == 6
    assert (response.input_tokens, response.input_tokens_details.cached_tokens) == (10, 4)
    assert (response.output_tokens, response.output_tokens_details.reasoning_tokens) == (7, 2)
    assert (message.input_tokens, message.cache_read_input_tokens) == (6, 4)
    assert message.output_tokens == 7


@pytest.mark.parametrize(
    ("choice", "chat", "incomplete", "message"),
    [
        ({}, "stop", None, ("end_turn", None)),
        ({"stop_reason": "END"}, "stop", None, ("stop_sequence", "END")),
        ({"matched_stop": 2}, "stop", None, ("end_turn", None)),
        ({"finish_reason": "length"}, "length", "max_output_tokens", ("max_tokens", None)),
        ({"finish_reason": "SAFETY"}, "content_filter", "content_filter", ("refusal", None)),
        ({"message": {"tool_calls": CALLS}}, "tool_calls", None, ("tool_use", None)),
    ],
)
def test_each_api_says_why_the_reply_ended(choice, chat, incomplete, message):
    turn = upstream.ChatCompletion(**completion("a", choice=choice)).turn()
    got = {path: answered(APIS[path](), REQUESTS[path] | {"stream": False}, turn) for path in APIS}
    assert got[CHAT]["choices"][0]["finish_reason"] == chat
    assert got["responses"]["status"] == ("incomplete" if incomplete else "completed")
    assert got["responses"]["incomplete_details"] == (incomplete and {"reason": incomplete})
    assert (got["messages"]["stop_reason"], got["messages"]["stop_sequence"]) == message


@streamed_or_not
async def test_logprobs_come_with_their_tokens_only_when_asked_for(stream):
    other = {"token": "b", "logprob": -2.0, "bytes": [98]}
    token = {"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": [other]}
    given = completion("a", choice={"logprobs": {"content": [token]}})
    async with clients(upstream.ChatCompletion(**given).turn()) as sdk:
        chat = await ask(sdk, CHAT, [HI], stream, logprobs=True, top_logprobs=1)
        response = await ask(sdk, "responses", "Hi.", stream, top_logprobs=1)
        assert (await ask(sdk, CHAT, [HI], stream)).choices[0].logprobs is None
    assert [each.model_dump() for each in chat.choices[0].logprobs.content] == [token]
    assert [each.model_dump() for each in response.output[0].content[0].logprobs] == [token]
    assert [each.fields for each in sdk.calls[:2]] == [{"logprobs": True, "top_logprobs": 1}] * 2


async def test_the_sdks_parse_structured_output():
    class Guess(BaseModel):
        guess: int

    async with clients(Turn(text='{"guess": 5}')) as sdk:
        first, second, chat = sdk.openai, sdk.anthropic, {"model": "m", "messages": [HI]}
        replies = [
            (await first.chat.completions.parse(**chat, response_format=Guess))
            .choices[0]
            .message.parsed,
            (await first.responses.parse(model="m", input="Hi.", text_format=Guess)).output_parsed,
            (await second.messages.parse(**chat, max_tokens=9, output_format=Guess)).parsed_output,
        ]
    assert replies == [Guess(guess=5)] * 3
    formats = [each.fields["response_format"]["json_schema"] for each in sdk.calls]
    assert [each["schema"]["required"] for each in formats] == [["guess"]] * 3


@each_api
async def test_a_full_context_reads_as_each_vendor_words_it(path):
    async with clients(CallFailed("it is full", 400, CONTEXT_FULL)) as sdk:
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
            await ask(sdk, path, [HI], stream=True)
    if path == "messages":
        error = ErrorResponse.model_validate(raised.value.body, strict=True).error
        assert error.message.startswith("prompt is too long")
    else:
        assert raised.value.code == "context_length_exceeded"
        assert "maximum context length" in raised.value.message


def _with_part(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        (CHAT, {"modalities": ["text", "audio"]}, "audio"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"messages": _with_part({"type": "input_audio"})}, "input_audio"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "must have a function"),
        (CHAT, {"messages": []}, "no messages"),
        (CHAT, {"n": 129}, "from 1 to 128"),
        (CHAT, {"max_tokens": 0}, "at least 1"),
        (CHAT, {"temperature": "hot"}, "temperature must be a number"),
        (CHAT, {"tools": []}, "no tools"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"tools": [{"type": "tool_search"}]}, "tool_search"),
        ("responses", {"background": True}, "background"),
        ("responses", {"input": _with_part({"type": "input_file"})}, "input_file"),
        ("responses", {"input": [{"type": "compaction"}]}, "compaction"),
        ("responses", {"previous_response_id": "resp_0"}, "'resp_0' was not found"),
        ("messages", {"tools": [{"type": "web_search_20250305"}]}, "web_search"),
        ("messages", {"messages": [HI, {"role": "assistant", "content": "{"}]}, "prefill"),
        ("messages", {"context_management": {"edits": [{"type": "compact"}]}}, "compact"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, change, words):
    with pytest.raises(CallFailed, match=words):
        APIS[path]().read(REQUESTS[path] | change)


def test_thinking_that_was_not_asked_for_is_hidden_from_the_agent_but_not_from_the_model():
    api, signed = APIS["messages"](), CALLS[0] | {"extra_content": {"thought_signature": "s"}}
    blocks = answered(api, {"messages": [HI]}, Turn(reasoning="Hm.", tool_calls=[signed]))[
        "content"
    ]
    assert [each["type"] for each in blocks] == ["tool_use"]
    failed = {"type": "tool_result", "tool_use_id": "c1", "content": "No.", "is_error": True}
    body = {"messages": [HI, {"role": "assistant", "content": blocks}, *_with_part(failed)]}
    assert api.read(body).messages[1:] == [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [signed]},
        {"role": "tool", "tool_call_id": "c1", "content": "Error: No."},
    ]


def test_what_the_agent_changed_in_a_reply_stays_changed():
    api = APIS["messages"]()
    blocks = answered(api, {"messages": [HI], **THINKING}, TURNS["everything"])["content"]
    blocks[0]["thinking"], blocks[2]["input"] = "Oh.", {"path": "b"}
    _, read, _ = api.read({"messages": [HI, {"role": "assistant", "content": blocks}, HI]}).messages
    assert read["reasoning_content"] == "Oh."
    assert read["tool_calls"] == [call("c1", arguments='{"path": "b"}'), CALLS[1]]


@streamed_or_not
async def test_custom_tools_and_namespaces_are_functions_to_the_model(stream):
    made = [call("a", "apply_patch", '{"input":"*** Begin\\n"}'), call("b", "mcp__env__look")]
    async with clients(Turn(tool_calls=made)) as sdk:
        patch, look = (await ask(sdk, "responses", [HI], stream, tools=CODEX_TOOLS)).output
        result = {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."}
        await ask(sdk, "responses", [HI, patch, look, result], tools=CODEX_TOOLS)
    assert (patch.type, patch.input) == ("custom_tool_call", "*** Begin\n")
    assert (look.type, look.namespace, look.name) == ("function_call", "mcp__env", "look")
    first, second, _ = (each["function"] for each in sdk.calls[0].tools)
    assert 'start: "*** Begin"' in first["description"]
    assert (first["parameters"]["required"], second["name"]) == (["input"], "mcp__env__look")
    assert sdk.calls[1].messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": made},
        {"role": "tool", "tool_call_id": "a", "content": "Done."},
    ]


def test_codex_declares_and_finds_tools_within_its_input():
    patch, group, search = CODEX_TOOLS
    usual = {"type": "namespace", "name": "functions", "tools": [patch]}
    api, made = APIS["responses"](), call("a", "tool_search", '{ "query":"look"}')
    history = [{"type": "additional_tools", "role": "developer", "tools": [usual, search]}, HI]
    first = answered(api, {"input": history}, Turn(tool_calls=[made]))
    assert first["output"][0]["arguments"] == {"query": "look"}
    found = {"type": "tool_search_output", "call_id": "a", "tools": [group]}
    asked = api.read({"previous_response_id": first["id"], "input": [found]})
    names = [each["function"]["name"] for each in asked.tools]
    assert names == ["apply_patch", "tool_search", "mcp__env__look"]
    assert asked.messages[1]["tool_calls"] == [made]
    assert "mcp__env__look" in asked.messages[2]["content"]


def test_claude_code_finds_tools_and_has_system_messages_within_its_chat():
    found = [{"type": "tool_reference", "tool_name": "mcp__env__look"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    body = {"messages": [*_with_part(result), HI | {"role": "system"}]}
    tool, reminder = APIS["messages"]().read(body).messages
    assert ("mcp__env__look" in tool["content"], reminder) == (True, HI)


async def test_a_stored_response_stands_for_its_history():
    async with clients(TURNS["everything"], TURNS["text"]) as sdk:
        first = await ask(sdk, "responses", "Hi.", instructions="Only this once.")
        second = await ask(sdk, "responses", "Hi.", True, previous_response_id=first.id)
        await ask(sdk, "responses", "Hi.", previous_response_id=second.id)
        references = [{"type": "item_reference", "id": each.id} for each in first.output]
        await ask(sdk, "responses", [HI, *references, HI, {"id": second.output[0].id}, HI])
        unkept = await ask(
            sdk, "responses", [HI, *first.output, HI, *second.output, HI], store=False
        )
        with pytest.raises(openai.BadRequestError, match="was not found"):
            await ask(sdk, "responses", "Hi.", previous_response_id=unkept.id)
    by_id, by_reference, whole = (each.messages for each in sdk.calls[2:])
    assert by_id == by_reference == whole
    assert len(whole) == 5


def test_stored_responses_grow_with_the_history_and_only_up_to_a_limit(monkeypatch):
    api, history = APIS["responses"](), []
    tracemalloc.start()
    try:
        for number in range(60):
            history.append({"role": "user", "content": f"{number:10000}"})
            last = answered(api, json.loads(json.dumps({"input": history})), TURNS["text"])
            history += last["output"]
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 4 * 60 * 10_000  # a copy for each response would be 30 times the history
    monkeypatch.setattr(stored_responses, "MAX_STORED_BYTES", 100_000)
    over = answered(api, {"previous_response_id": last["id"], "input": "Hi."}, TURNS["text"])
    with pytest.raises(CallFailed, match="send the whole history"):
        api.read({"previous_response_id": over["id"]})
