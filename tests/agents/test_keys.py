"""Where `OPENAI_API_KEY` goes. Hosts off loopback are only named, and never dialled."""

import pytest
from aiohttp import web

from rollout import AuthFailed, Episode, Judge, ModelPolicy, StepResult
from tests.support.chat_server import chat_server

KEY = "sk-test-0123456789"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


async def ask_policy(url, **options):
    async with ModelPolicy("m", base_url=url, **options) as policy:
        await policy(Episode({}, first=StepResult({})))


async def ask_judge(url, **options):
    await Judge("m", base_url=url, rubric="Good?", **options)(Episode({}))


@pytest.mark.parametrize("ask", [ask_policy, ask_judge])
@pytest.mark.parametrize(
    ("options", "usual_url", "is_sent"),
    [
        ({}, "", False),
        ({"provider": "openai"}, "", False),
        ({}, "http://127.0.0.1:1/v1", False),
        ({}, "{url}/another", False),
        ({}, "{url}/", True),
        ({"api_key_env": None}, "{url}", False),
        ({"api_key_env": "OPENAI_API_KEY"}, "", True),
    ],
)
async def test_a_local_server_gets_it_only_if_named(monkeypatch, ask, options, usual_url, is_sent):
    async with chat_server(lambda body: '{"score": 1}') as server:
        monkeypatch.setenv("OPENAI_BASE_URL", usual_url.format(url=server.url))
        await ask(server.url, **options)
    assert (KEY in str(list(server.headers[0].values()))) == is_sent


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example.invalid/v1", False),
        ("https://example.invalid/api.openai.com", False),
        ("https://openrouter.ai/api/v1", False),
        ("https://mine.openai.azure.com/openai/v1", False),
    ],
)
def test_of_other_hosts_only_openais_would_get_it(url, is_sent):
    for made in ModelPolicy("m", base_url=url), Judge("m", base_url=url, rubric="Good?"):
        assert (KEY in str(made._endpoints[0].request_headers())) == is_sent


async def test_a_refusal_says_how_to_name_it():
    async with chat_server(lambda body: web.Response(status=401)) as server:
        with pytest.raises(AuthFailed, match=r"--api-key-env.*OPENAI_API_KEY is sent only"):
            await ask_policy(server.url)
