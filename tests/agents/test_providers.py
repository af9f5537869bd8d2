"""Each provider's way to fail, and what it needs in a request."""

import ssl
from time import monotonic

import pytest
import trustme
from aiohttp import web

import rollout
from rollout import EndEpisode, ModelPolicy, UsageError
from rollout.models.providers import provider_at
from tests.support.chat_server import chat_server, completion, halving
from tests.support.model_play import SAY, in_turn, play, shown

GUESS = '{"guess": 50}'
GEMINI_FULL = "The input token count (34000) exceeds the maximum number of tokens allowed (32768)."
NO_ROOM_FOR_MAX_TOKENS = (
    "'max_tokens' or 'max_completion_tokens' is too large: 100. This model's maximum context "
    "length is 1024 tokens and your request has 950 input tokens (100 > 1024 - 950)."
)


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
        *[
            {"error": {"message": message, "type": "invalid_request_error", "code": "400"}}
            for message in (
                "prompt is too long: 213462 tokens > 200000 maximum",
                "input length and `max_tokens` exceed context limit: 178902 + 32000 > 200000",
                "litellm.ContextWindowExceededError: litellm.BadRequestError: too much",
                "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
                "The decoder prompt (length 4096) plus the number of requested output tokens (at "
                "least 1) is longer than the maximum model length of 4096.",
                "Input length (5000) exceeds model's maximum context length (4096).",
            )
        ],
        [{"error": {"code": 400, "message": GEMINI_FULL, "status": "INVALID_ARGUMENT"}}],
        {"error": {"message": NO_ROOM_FOR_MAX_TOKENS, "param": "max_tokens", "code": 400}},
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
        (
            {"message": "Unrecognized request argument supplied: max_completion_tokens"},
            "--max-tokens-field max_tokens",
        ),
        (
            {"message": "Function tools are not supported here. Please use /v1/responses instead."},
            "set --api responses",
        ),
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
        completion("", choice={"error": {"message": "upstream"}}, usage=None),
        completion("", choice={"finish_reason": "insufficient_system_resource"}, usage=None),
        completion("", choice={"finish_reason": None}, usage={"completion_tokens": 0}),
    ],
)
async def test_a_fault_inside_a_200_is_retried_and_never_the_models(fault):
    episode, _ = await play(in_turn(fault, GUESS), playing={"max_steps": 1})
    assert len(episode.steps) == len(episode.turns) == 1 and not episode.redrawn
    episode, bodies = await play(in_turn(fault))
    assert (episode.outcome, episode.reward, len(bodies)) == ("policy_error", None, 3)


async def test_a_spent_quota_stops_the_run_at_once():
    async with chat_server(refusing({"error": {"code": "insufficient_quota"}}, 429)) as server:
        result = await rollout.run(policy={"model": "m", "base_url": server.url}, concurrency=2)
    assert "quota" in result.cells[0].stopped and not result.cells[0].finished
    assert len(server.bodies) <= 2


async def test_a_402_that_asks_for_a_pause_is_retried_and_any_other_stops_the_run():
    later = web.Response(status=402, headers={"Retry-After": "0"})
    episode, _ = await play(in_turn(later, GUESS), playing={"max_steps": 1})
    assert len(episode.steps) == 1 and not episode.redrawn
    with pytest.raises(UsageError, match="quota"):
        await play(refusing({}, 402))


async def test_moderation_fails_only_the_episode_that_it_flags():
    flagged = {"code": 403, "message": "flagged", "metadata": {"reasons": ["violence"]}}
    answers = iter([refusing({"error": flagged}, 403)])
    async with chat_server(lambda body: next(answers, halving)(body)) as server:
        policy = {"model": "m", "base_url": server.url}
        [cell] = (await rollout.run(policy=policy, episodes=4, concurrency=1)).cells
    assert cell.outcomes == {"policy_error": 1, "done": 3}
    assert "flagged" in cell.errors["policy_error"] and "key" not in cell.errors["policy_error"]


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"finish_reason": "MAX_TOKENS", "message": {"content": "My dr"}}, "length"),
        ({"finish_reason": "MAX_TOKENS"}, "length"),
        ({"finish_reason": "content_filter: PROHIBITED_CONTENT"}, "content_filter"),
        ({"finish_reason": "SAFETY", "message": {"content": "My dr"}}, "content_filter"),
    ],
)
async def test_a_cut_or_filtered_reply_is_known_by_any_name(choice, reason):
    with pytest.raises(EndEpisode) as forfeit:
        await shown([{}], in_turn({"choices": [choice]}), schema=SAY, plain_text=True, max_tokens=3)
    assert forfeit.value.decision.info["finish_reason"] == reason


async def test_a_reply_with_no_message_is_not_the_models():
    episode, _ = await play(in_turn({"choices": [{"text": GUESS, "finish_reason": "stop"}]}))
    assert episode.outcome == "policy_error" and "not a chat completion" in str(episode.error)


@pytest.mark.parametrize(
    ("options", "context", "outcome"),
    [
        ({}, None, "policy_error"),
        ({}, 1000, "policy_error"),
        ({"max_tokens": 500}, 1000, "policy_error"),
        ({}, 100, "truncated"),
        ({"max_tokens": 500}, 100, "truncated"),
        ({"max_tokens": 60}, 1000, "truncated"),
        ({"extra_body": {"max_completion_tokens": 60}}, 1000, "truncated"),
    ],
)
async def test_a_cut_is_a_forfeit_only_at_the_users_limit_or_a_full_context(
    options, context, outcome
):
    usage = {"prompt_tokens": 40, "completion_tokens": 60}
    cut = completion("Let me", choice={"finish_reason": "length"}, usage=usage)
    episode, bodies = await play(in_turn(cut), context=context, **options)
    assert (episode.outcome, len(bodies)) == (outcome, 1)
    assert ("--max-tokens" in str(episode.error)) == (outcome == "policy_error")


async def test_reasoning_that_only_the_total_counts_is_spent():
    usage = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 1000}
    async with chat_server(lambda body: completion(halving(body), usage=usage)) as server:
        policy = {"model": "m", "base_url": server.url, "run_tokens": 2500}
        [cell] = (await rollout.run(policy=policy, episodes=50, concurrency=1)).cells
    assert "2,500 tokens is spent" in cell.stopped and len(server.bodies) == 3


@pytest.mark.parametrize(
    ("option", "words"),
    [({"structured": True}, "--structured"), ({"seed": 1}, "--model-seed")],
)
async def test_an_option_that_the_provider_would_ignore_is_refused(option, words):
    with pytest.raises(UsageError, match=f"ignores .* leave out {words}"):
        await play(halving, provider="anthropic", **option)
    assert provider_at("api.anthropic.com", None) is provider_at("", "anthropic")


async def test_a_chat_that_ollama_shortens_is_not_played_on():
    def as_ollama(body):
        usage = {"prompt_tokens": min(50 * len(body["messages"]), 300), "completion_tokens": 3}
        return completion(GUESS, usage=usage, system_fingerprint="fp_ollama")

    episode, _ = await play(as_ollama)
    assert (episode.outcome, len(episode.steps)) == ("policy_error", 3)
    assert "OLLAMA_CONTEXT_LENGTH" in str(episode.error)
    episode, _ = await play(as_ollama, history=1)
    assert episode.outcome == "done"


async def test_azure_is_known_by_each_of_its_hosts():
    assert provider_at("mine.cognitiveservices.azure.com", None) is provider_at("", "azure")
    _, [body] = await shown([{}], provider="azure", max_tokens=9)
    assert (body["max_completion_tokens"], "max_tokens" in body) == (9, False)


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
            "api_key_env": "OPENAI_API_KEY",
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
