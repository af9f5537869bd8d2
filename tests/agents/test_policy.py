import json
import pickle
import socket
from time import monotonic

import anyio
import pytest
from aiohttp import web

from rollout import (
    AuthFailed,
    ConnectFailed,
    Episode,
    ModelPolicy,
    Pool,
    ProtocolError,
    RetryPolicy,
    StepResult,
    StepTimeout,
    UsageError,
    collect,
)
from rollout.adapters import ToolsAdapter
from tests.support.chat_server import chat_server, completion, halving
from tests.support.history import advance, origin
from tests.support.named_server import named_url
from tests.support.processes import until

QUICK = RetryPolicy(attempts=3, backoff=0.001)
KEY = "sk-test-0123456789"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


async def play(url, env="builtin:guess", *, adapter=None, samples=1, max_steps=None, **options):
    async with Pool(env, size=samples, adapter=adapter) as pool:
        policy = await ModelPolicy.for_pool(pool, "m", base_url=url, **{"retry": QUICK, **options})
        playing = collect(pool, policy, [{"seed": 1}], group_size=samples, max_steps=max_steps)
        async with policy, playing as groups:
            episodes = (await anext(groups)).episodes
    return episodes if samples > 1 else episodes[0]


def fresh():
    return Episode({}, first=StepResult({"low": 1, "high": 9}))


def in_turn(*replies):
    queue = iter(replies)
    return lambda body: next(queue)


def calling(*calls):
    made = [{"id": id, "function": {"name": name, "arguments": text}} for id, name, text in calls]
    return completion(None, message={"tool_calls": made})


async def test_an_episode_is_one_growing_chat():
    async with chat_server(halving) as server:
        episode = await play(server.url, system="Be brief.", temperature=0, extra_body={"top_k": 5})
    assert (episode.outcome, episode.reward) == ("done", 1)
    assert len(server.bodies) == len(episode.steps) > 2
    *_, before, last = (body.pop("messages") for body in server.bodies)
    assert server.bodies[0] == {"model": "m", "temperature": 0, "top_k": 5}
    assert last[0]["content"].startswith("Be brief.") and '"guess"' in last[0]["content"]
    step = episode.steps[-2]
    assert last == [
        *before,
        {"role": "assistant", "content": step.decision.info["text"]},
        {"role": "user", "content": json.dumps(step.observation)},
    ]
    assert step.decision.info["usage"] == {"prompt": 10, "completion": 3}
    assert "Authorization" not in server.headers[0]


@pytest.mark.parametrize(
    "reply", ["Fifty.", "", completion(None), '{"number": 5}', '{"guess": NaN}', '{"guess": 5']
)
async def test_a_reply_with_no_valid_action_is_scored_against_the_model(reply):
    async with chat_server(in_turn(reply)) as server:
        episode = await play(server.url)
    assert (episode.outcome, episode.reward, episode.steps) == ("truncated", 0, [])
    assert episode.last_decision.info["usage"]["completion"] == 3


async def test_a_forfeit_keeps_the_rewards_so_far_on_a_real_server(openenv_url):
    async with chat_server(in_turn('{"add": 1}', '{"add": "many"}')) as server:
        episode = await play(server.url, openenv_url, forfeit_reward=-100)
    assert (episode.outcome, len(episode.steps)) == ("truncated", 1)
    assert episode.reward == episode.steps[0].reward - 100
    assert '"add"' in server.bodies[0]["messages"][0]["content"]


async def test_a_reply_cut_short_says_so():
    async with chat_server(in_turn(completion('{"gu', choice={"finish_reason": "length"}))) as s:
        assert "cut at max_tokens" in str((await play(s.url, max_tokens=3)).error)


async def test_a_full_context_is_a_forfeit_unless_the_model_never_had_a_turn():
    def full():
        return web.json_response({"error": {"code": "context_length_exceeded"}}, status=400)

    async with chat_server(in_turn('{"guess": 0}', full(), full())) as server:
        late, early = await play(server.url), await play(server.url)
    assert (late.outcome, late.reward) == ("truncated", 0)
    assert (early.outcome, early.reward) == ("policy_error", None)


@pytest.mark.parametrize(
    ("reply", "error", "requests"),
    [
        (lambda: web.Response(status=503), ConnectFailed, 3),
        (lambda: web.Response(status=429), ConnectFailed, 3),
        (lambda: completion("", choice={"finish_reason": "abort"}), ConnectFailed, 3),
        (lambda: web.Response(status=401), AuthFailed, 1),
        (lambda: web.Response(status=404), ProtocolError, 1),
        (lambda: web.Response(status=307, headers={"Location": "/v2"}), ProtocolError, 1),
        (lambda: web.Response(text="<html>"), ProtocolError, 1),
        (lambda: {"choices": []}, ProtocolError, 1),
    ],
)
async def test_a_failing_endpoint_is_never_scored(reply, error, requests):
    async with chat_server(lambda body: reply() if body["messages"][2:] else halving(body)) as s:
        episode = await play(s.url)
    assert (episode.outcome, episode.reward, len(episode.steps)) == ("policy_error", None, 1)
    assert (type(episode.error), len(s.bodies) - 1) == (error, requests)
    assert s.url in str(pickle.loads(pickle.dumps(episode.error)))


async def test_an_address_that_never_answered_is_given_up_early():
    with socket.socket() as closed, anyio.fail_after(60):
        closed.bind(("127.0.0.1", 0))
        patient = RetryPolicy(attempts=10**6, deadline=3600, first_contact=0.1)
        episode = await play(f"127.0.0.1:{closed.getsockname()[1]}", retry=patient)
    assert (type(episode.error), episode.reward) == (ConnectFailed, None)


async def test_a_silent_endpoint_times_out():
    async with chat_server(lambda body: anyio.sleep(1)) as server:
        episode = await play(server.url, timeout=0.05)
    assert (episode.outcome, type(episode.error)) == ("policy_error", StepTimeout)


async def test_passing_failures_are_retried_no_sooner_than_asked():
    times = []
    busy = web.Response(status=429, headers={"Retry-After": "0.3"})
    script = in_turn(busy, web.Response(status=500), None, '{"guess": 3}')
    async with (
        chat_server(lambda body: times.append(monotonic()) or script(body)) as server,
        ModelPolicy("m", base_url=server.url, retry=RetryPolicy(backoff=0.001)) as policy,
    ):
        assert (await policy(fresh())).action == {"guess": 3}
    assert times[1] - times[0] >= 0.29
    assert server.bodies == [server.bodies[0]] * 4


async def test_concurrency_is_limited_and_cancelling_frees_it():
    go = anyio.Event()

    async def held(body):
        await go.wait()
        return halving(body)

    async with chat_server(held) as s, ModelPolicy("m", base_url=s.url, concurrency=2) as policy:
        async with anyio.create_task_group() as group:
            for _ in range(6):
                group.start_soon(policy, fresh())
            await until(lambda: len(s.bodies) >= 2)
            await anyio.wait_all_tasks_blocked()
            assert len(s.bodies) == 2
            group.cancel_scope.cancel()
        go.set()
        with anyio.fail_after(60):
            assert (await policy(fresh())).action == {"guess": 5}


async def test_samples_get_different_seeds_and_a_rerun_the_same():
    async with chat_server(halving) as server:
        for _ in range(2):
            await play(server.url, samples=3, max_steps=2, seed=7)
    seeds = [body["seed"] for body in server.bodies]
    assert len(set(seeds[:6])) == 6 and set(seeds[:6]) == set(seeds[6:])


@pytest.mark.parametrize(
    ("choice", "top", "expected"),
    [
        (  # as vLLM gives them
            {"token_ids": [4, 5], "logprobs": {"content": [{"logprob": -1}, {"logprob": -2}]}},
            {"prompt_token_ids": [1, 2, 3]},
            ([1, 2, 3], [4, 5], [-1, -2]),
        ),
        (  # as SGLang does, with a logprob that it lacks
            {
                "response_token_ids": [4, 5],
                "prompt_token_ids": [1],
                "logprobs": {"content": [{"logprob": -9999}, {"logprob": -2}]},
            },
            {},
            ([1], [4, 5], [None, -2]),
        ),
        # llama.cpp lists all three tokens, or leaves out those that end within a character.
        ({"logprobs": {"content": [{"id": 4, "logprob": -1}] * 3}}, {}, (None, [4] * 3, [-1] * 3)),
        ({"logprobs": {"content": [{"id": 4, "logprob": -1}] * 2}}, {}, (None, None, None)),
        ({"logprobs": None}, {"usage": None}, (None, None, None)),
    ],
)
async def test_token_ids_and_logprobs_are_kept_where_given(choice, top, expected):
    async with (
        chat_server(in_turn(completion("{}", choice=choice, **top))) as server,
        ModelPolicy("m", base_url=server.url, logprobs=True, token_ids=True) as policy,
    ):
        decision = await policy(fresh())
    assert (decision.prompt_ids, decision.completion_ids, decision.logprobs) == expected
    assert server.bodies[0]["logprobs"] is server.bodies[0]["return_token_ids"] is True


async def test_tool_calls_on_a_real_mcp_env_are_a_step_each():
    script = in_turn(
        calling(("x", "push", '{"word": "a"}'), (None, "push", '{"word": "b"}')),
        calling(("y", "explode", "")),
        calling(("z", "push", '{"word": "c"}'), ("w", "push", "{broken")),
    )
    async with chat_server(script) as server:
        episode = await play(
            server.url, f"{named_url()}/tools", adapter=ToolsAdapter(), task={"seed": 1}
        )
    assert (episode.outcome, episode.reward, len(episode.steps)) == ("truncated", 0, 3)
    assert {tool["function"]["name"] for tool in server.bodies[0]["tools"]} == {"push", "explode"}
    _, _, asked, first, second, _, failed = server.bodies[2]["messages"]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [first["tool_call_id"], second["tool_call_id"]] == ids and all(ids)
    assert second["content"] == advance(advance(origin(1), "a"), "b")
    assert (failed["role"], failed["tool_call_id"]) == ("tool", "y")
    assert "it blew up" in failed["content"]


async def test_tools_can_be_described_in_the_prompt():
    async with chat_server(in_turn('{"tool_name": "push", "arguments": {"word": "a"}}', "")) as s:
        await play(s.url, f"{named_url()}/tools", adapter=ToolsAdapter(), native_tools=False)
    assert "tools" not in s.bodies[0]
    assert "Add a word to the chain" in s.bodies[0]["messages"][0]["content"]
    assert s.bodies[1]["messages"][-1] == {"role": "user", "content": advance(origin(1), "a")}


@pytest.mark.parametrize("status", [200, 400, 401])
async def test_the_key_is_sent_and_never_shown(monkeypatch, status):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    echo = web.json_response({"error": {"message": f"bad key {KEY}"}}, status=status)
    async with chat_server(in_turn(echo)) as server:
        episode = await play(server.url, api_key_env="OPENAI_API_KEY")
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert "bad key ***" in str(episode.error)
    assert KEY not in repr(episode) + repr(ModelPolicy("m", base_url=server.url))


def test_a_key_never_travels_unencrypted(monkeypatch):
    """Only constructs the policies, which connects to nothing."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OWN_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://gpu.invalid/v1")
    assert not ModelPolicy("m", base_url="http://gpu.invalid/v1")._endpoints[0]._headers
    with pytest.raises(UsageError, match="unencrypted"):
        ModelPolicy("m", base_url="http://gpu.invalid/v1", api_key_env="OWN_KEY")


@pytest.mark.parametrize("ending", ["", "/v1/", "/v1/chat/completions"])
async def test_base_urls_as_people_type_them(ending):
    async with chat_server(halving) as server:
        assert (await play(server.url.removesuffix("/v1") + ending)).reward == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temprature": 1}, "temprature"),
        ({"concurrency": 0}, "concurrency"),
        ({"extra_body": {"stream": True}}, "stream"),
        ({"extra_body": {"top_k": float("nan")}}, "extra_body"),
        ({"api_key_env": KEY}, "unset or empty"),
        ({"adapter": "tools"}, "pool.adapter"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(UsageError, match=words) as caught:
        ModelPolicy("m", base_url="http://127.0.0.1/v1", **options)
    assert KEY not in str(caught.value)


async def test_a_policy_that_is_not_open_says_so():
    with pytest.raises(UsageError, match="async with"):
        await ModelPolicy("m", base_url="http://127.0.0.1/v1")(fresh())
