"""Each provider's way to fail, and what it needs in a request."""

import ssl
from time import monotonic

import pytest
import trustme
from aiohttp import web

import rollout
from rollout import ModelPolicy, UsageError
from rollout.agents.providers import provider_at
from tests.support.chat_server import chat_server, completion, halving
from tests.support.model_play import in_turn, play, shown

GUESS = '{"guess": 50}'


def refusing(body, status=400, **headers):
    return lambda _: web.json_response(body, status=status, headers=headers)


def after_one_turn(answer):
    return lambda body: GUESS if len(body["messages"]) == 2 else answer(body)


def as_sglang(message):
    return {
        "object": "error",
        "message": message,
        "type": "BadRequestError",
        "param": None,
        "code": 400,
    }


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"code": "context_length_exceeded"}},
        {"error": {"type": "exceed_context_size_error", "code": 400}},
        {"error": {"param": "input_tokens", "code": 400}},
        {"error": {"param": "input_text", "code": 400}},
        {
            "error": {
                "message": "This endpoint's maximum context length is 8192 tokens.",
                "code": 400,
            }
        },
        as_sglang(
            "The input (9000 tokens) is longer than the model's context length (8192 tokens)."
        ),
        as_sglang(
            "Requested token count exceeds the model's maximum context length of 8192 tokens."
        ),
        as_sglang("Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."),
    ],
)
async def test_a_full_context_is_a_forfeit(body):
    episode, _ = await play(after_one_turn(refusing(body)), forfeit_reward=-1)
    assert (episode.outcome, episode.reward) == ("truncated", -1)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            {"param": "max_tokens", "message": "max_tokens is over the context length"},
            "lower --max-tokens",
        ),
        (
            {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."},
            "--max-tokens-field max_completion_tokens",
        ),
        ({"message": "content: string exceeds the maximum allowed length of 9"}, "its options"),
        ({"message": "bad input: 'what is the maximum context length is'"}, "its options"),
        ({"message": "System role not supported"}, "--system-role user"),
        (
            {"message": "'messages[0].role' does not support 'system' with this model."},
            "--system-role",
        ),
        ({"message": 'Unknown name "seed": Cannot find field.'}, "--model-seed"),
    ],
)
async def test_the_users_mistake_is_unscored_and_names_the_setting(error, words):
    episode, _ = await play(after_one_turn(refusing({"error": error})))
    assert (episode.outcome, episode.reward) == ("policy_error", None)
    assert words in str(episode.error)


async def test_those_settings_change_the_request():
    options = {"max_tokens": 9, "max_tokens_field": "max_completion_tokens", "system_role": "user"}
    _, [body] = await shown([{"a": 1}], **options)
    assert (body["max_completion_tokens"], "max_tokens" in body) == (9, False)
    [message] = body["messages"]
    assert message["role"] == "user" and message["content"].endswith('action.\n\n{"a": 1}')
    assert provider_at("api.openai.com", None).max_tokens_field == "max_completion_tokens"


@pytest.mark.parametrize(
    "fault",
    [
        {"error": {"code": 429, "message": "slow down"}},
        {"error": {"code": 502}},
        completion("", choice={"error": {"message": "upstream"}}),
        completion("", choice={"finish_reason": "insufficient_system_resource"}),
    ],
)
async def test_a_fault_inside_a_200_is_retried_and_never_the_models(fault):
    episode, _ = await play(in_turn(fault, GUESS), playing={"max_steps": 1})
    assert len(episode.steps) == len(episode.turns) == 1
    episode, bodies = await play(in_turn(fault))
    assert (episode.outcome, episode.reward, len(bodies)) == ("policy_error", None, 3)


async def test_a_spent_quota_stops_the_run_at_once():
    async with chat_server(refusing({"error": {"code": "insufficient_quota"}}, 429)) as server:
        result = await rollout.run(policy={"model": "m", "base_url": server.url}, concurrency=2)
    assert "quota" in result.cells[0].stopped and not result.cells[0].finished
    assert len(server.bodies) <= 2


async def test_retry_after_ms_is_honoured():
    times = []

    def answer(body):
        times.append(monotonic())
        return GUESS if times[1:] else web.Response(status=429, headers={"retry-after-ms": "300"})

    await shown([{}], answer)
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize("how", [{"provider": "azure"}, {"api_key_header": "api-key"}])
async def test_a_private_authority_and_a_key_in_a_header_of_its_own(tmp_path, monkeypatch, how):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(pem := tmp_path / "ca.pem")
    monkeypatch.setenv("OPENAI_API_KEY", "key-0123456789")
    async with chat_server(halving, ssl=tls) as server:
        policy = {
            "model": "m",
            "base_url": f"{server.url}?api-version=1",
            "ca_file": str(pem),
            **how,
        }
        result = await rollout.run(policy=policy, episodes=1, out=tmp_path / "run")
    assert result.cells[0].mean_reward == 1
    assert (
        server.headers[0]["api-key"] == "key-0123456789"
        and "Authorization" not in server.headers[0]
    )
    assert "key-0123" not in (tmp_path / "run/run.json").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"structured": True, "plain_text": True},
        {"thinking": "strip"},
        {"tokenizer": "x", "images": True},
        {"max_chars": 3},
    ],
)
def test_options_that_do_not_go_together_are_refused(options):
    with pytest.raises(UsageError):
        ModelPolicy("m", base_url="127.0.0.1:1", **options)
