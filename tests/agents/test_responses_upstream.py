"""A model that is asked through the Responses API, and the token counts of every provider."""

import json

import openai
import pytest
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import TypeAdapter

import rollout
from rollout import Episode, Harness, Judge
from rollout.models.apis.paths import APIS
from rollout.models.apis.upstream import ResponsesReply, route
from rollout.models.completion import Billed
from tests.support.api_requests import FIELDS, MESSAGES, TOOLS, text
from tests.support.chat_server import chat_server, response
from tests.support.model_play import in_turn, play, shown, tool

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [text("Hm.", "summary_text")]}
THOUGHT["encrypted_content"] = "sealed"
CALL = {"type": "function_call", "call_id": "c", "name": "t", "arguments": '{"a":1}'}
COMMENT = response("Wait.")["output"][0] | {"phase": "commentary"}
THINKS = response(THOUGHT | {"status": "completed"}, COMMENT, CALL | {"id": "fc_1"})
SENT_BACK = [THOUGHT, {"role": "assistant", "content": "Wait.", "phase": "commentary"}, CALL]


def test_the_stand_in_and_our_requests_fit_openais_types():
    Response.model_validate_json(json.dumps(THINKS), strict=True)
    fields = {name: each for name, each in FIELDS.items() if name != "stop"}
    chat = {"model": "m", "messages": MESSAGES, "tools": TOOLS, "max_tokens": 50, **fields}
    _, body, _ = route("responses", chat | {"logprobs": True})
    adapter = TypeAdapter(ResponseCreateParamsNonStreaming)
    checked = adapter.validate_python(body)
    assert checked.keys() == body.keys()
    assert len(list(checked["input"])) == 9 and list(checked["tools"]) == body["tools"]
    assert (body["store"], body["tools"][0]["strict"]) == (False, False)
    read = APIS["responses"]().read(body)
    assert read.messages == [{k: e[k] for k in e if k != "reasoning_content"} for e in MESSAGES]
    assert (read.tools, read.fields, read.max_tokens) == (TOOLS, fields | {"logprobs": True}, 50)


async def test_a_policy_plays_with_structured_output_and_counts_its_tokens():
    options = {"structured": True, "max_tokens": 20, "playing": {"max_steps": 2}}
    options["extra_body"] = {"reasoning_effort": "low", "reasoning": {"summary": "auto"}}
    episode, bodies = await play(lambda body: '{"guess": 1}', api="responses", **options)
    assert len(episode.steps) == 2
    assert episode.usage == {"prompt": 20, "completion": 6, "cached": 8, "reasoning": 4}
    assert bodies[1]["input"][2] == {"role": "assistant", "content": '{"guess": 1}'}
    assert bodies[1]["text"]["format"]["schema"]["required"] == ["guess"]
    assert bodies[1]["reasoning"] == {"effort": "low", "summary": "auto"}
    assert bodies[1]["max_output_tokens"] == 20


async def test_a_policy_sends_encrypted_reasoning_back_with_its_calls():
    episode, bodies = await shown(["a", "b"], in_turn(THINKS), api="responses", tools=[tool("t")])
    result = {"type": "function_call_output", "call_id": "c", "output": '"b"'}
    assert bodies[1]["input"][-4:] == [*SENT_BACK, result]
    assert (episode.turns[0].text, episode.turns[0].reasoning) == ("Wait.", "Hm.")


async def _responses_agent(context):
    async with openai.AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
        history = [{"role": "user", "content": "Hi."}]
        first = await client.responses.create(model="m", input=history, store=False)
        history += [each.model_dump(exclude={"id"}) for each in first.output]  # as Codex does
        history.append({"type": "function_call_output", "call_id": "c", "output": "b"})
        await client.responses.create(model="m", input=history, store=False)


async def _chat_agent(context):
    async with openai.AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
        history = [{"role": "user", "content": "Hi."}]
        async with client.chat.completions.stream(model="m", messages=history) as events:
            first = await events.get_final_completion()
        history += [first.choices[0].message, {"role": "tool", "tool_call_id": "c", "content": "b"}]
        await client.chat.completions.create(model="m", messages=history)


@pytest.mark.parametrize("agent", [_responses_agent, _chat_agent])
async def test_encrypted_reasoning_survives_the_trip_through_an_agent(agent):
    async with (
        chat_server(in_turn(THINKS)) as server,
        rollout.Pool("builtin:guess", size=1) as pool,
    ):
        policy = Harness(agent, "m", base_url=server.url, api_key_env=None, api="responses")
        async with rollout.collect(pool, policy, [{"seed": 1}]) as groups:
            [episode] = (await anext(groups)).episodes
    assert len(episode.turns) == 2
    assert server.bodies[1]["input"][-4:-1] == SENT_BACK


async def test_a_judge_can_ask_through_responses():
    async with chat_server(lambda body: '{"score": 0.5}') as server:
        judge = Judge("m", base_url=server.url, rubric="Good?", api_key_env=None, api="responses")
        assert await judge(Episode({})) == 0.5
    assert "Good?" in server.bodies[0]["input"][0]["content"]


@pytest.mark.parametrize(
    "broken",
    [
        {"status": "failed", "error": {"code": "server_error", "message": "Oops."}},
        {"status": "cancelled"},
    ],
)
async def test_a_response_that_failed_is_asked_for_again(broken):
    answer = in_turn(response('{"guess": 2}', **broken), '{"guess": 1}')
    episode, bodies = await play(answer, api="responses", playing={"max_steps": 1})
    assert ([turn.text for turn in episode.turns], len(bodies)) == (['{"guess": 1}'], 2)


@pytest.mark.parametrize(
    ("given", "reason"), [("max_output_tokens", "length"), ("content_filter", "content_filter")]
)
def test_an_incomplete_response_says_why(given, reason):
    bare = {"type": "reasoning", "id": "rs_1", "summary": []}
    cut = response(bare, status="incomplete", incomplete_details={"reason": given})
    turn = ResponsesReply.model_validate(cut).turn()
    assert (turn.text, turn.finish_reason, turn.extra["sent_back"]) == ("", reason, {})


@pytest.mark.parametrize(
    ("usage", "top", "parts"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 4}}, {}, {"cached": 4}),
        ({"completion_tokens_details": {"reasoning_tokens": 2}}, {}, {"reasoning": 2}),
        ({"prompt_cache_hit_tokens": 4, "prompt_tokens_details": None}, {}, {"cached": 4}),
        ({"cache_read_input_tokens": 4, "reasoning_tokens": 2}, {}, {"cached": 4, "reasoning": 2}),
        ({}, {"timings": {"cache_n": 4}}, {"cached": 4}),
        ({"cached_tokens": 99}, {}, {"cached": 10}),
        ({"prompt_tokens_details": {"cached_tokens": 0}, "reasoning_tokens": "2"}, {}, {}),
    ],
)
def test_cached_and_reasoning_tokens_are_read_wherever_a_provider_puts_them(usage, top, parts):
    billed = Billed(usage={"prompt_tokens": 10, "completion_tokens": 3, **usage}, **top)
    assert billed.counts() == {"prompt": 10, "completion": 3, **parts}
