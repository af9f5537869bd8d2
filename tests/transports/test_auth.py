import base64
import os
import sys
import traceback

import anyio
import pytest
from aiohttp import web
from pydantic import SecretStr

from rollout import (
    Adapter,
    AuthFailed,
    Endpoint,
    EnvError,
    Pool,
    ProtocolError,
    RolloutError,
    UsageError,
)
from rollout_transports.auth import is_secret
from tests.support.sites import NO_RETRY, answering, hang_up, play_once, tiny_env

SECRET = "hush-4c1d9e"


class WantsModal(Adapter):
    modal_auth = True


@pytest.fixture
def modal_pair(monkeypatch):
    monkeypatch.setenv("MODAL_PROXY_KEY", f"key-{SECRET}")
    monkeypatch.setenv("MODAL_PROXY_SECRET", f"secret-{SECRET}")


async def test_the_token_and_headers_arrive_over_tls(network, transport):
    site = await network.site(tls=True, name="env.test")
    headers = {"X-Team": "blue", "authorization": "superseded"}
    endpoint = Endpoint(site.url, token=f"{SECRET}\n", headers=headers, ca_file=network.ca_file)
    await play_once(endpoint, transport=transport)
    assert {tuple(each.headers.getall("Authorization")) for each in site.seen} == {
        (f"Bearer {SECRET}",)
    }
    assert site.values("X-Team") == {"blue"}


async def test_a_login_in_the_url_becomes_basic_auth(network, transport):
    site = await network.site()
    await play_once(site.url.replace("//", "//me:p%40ss@"), transport=transport)
    assert site.values("Authorization") == {f"Basic {base64.b64encode(b'me:p@ss').decode()}"}


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://env.test", {"token": SECRET}),
        ("ws://env.test/ws", {"headers": {"X-Api-Key": SECRET}}),
        ("env.test:8000", {"headers": {"X-Door": SecretStr(SECRET)}}),
        ("localhost.env.test", {"headers": {"Cookie": SECRET}}),
        ("http://env.test", {"modal": True}),
        ("http://acme--env.modal.direct", {"modal": True}),
        ("ws://acme--env.modal.direct", {"token": SECRET}),
        (f"http://me:{SECRET}@env.test", {}),
        (f"http://:{SECRET}@env.test", {}),
        (f"http://env.test?token={SECRET}", {}),
    ],
)
async def test_credentials_in_the_clear_are_refused_unsent(network, modal_pair, url, options):
    site = await network.site(name="env.test")
    with pytest.raises(UsageError, match="unencrypted") as caught:
        await play_once(Endpoint(url, **options))
    assert SECRET not in repr(caught.value) + str(caught.value)
    assert not site.seen and not network.proxy.heads


@pytest.mark.parametrize(
    "options",
    [
        {"token": f"{SECRET}\r\nX-More: 1"},
        {"token": f"{SECRET}é"},
        {"headers": {f"Authorization: Bearer {SECRET}": ""}},
        {"headers": {"X-Api-Key": None}},
        {"headers": [f"X-Api-Key: {SECRET}"]},
        {"url": f"https://me:{SECRET}@env.test:port"},
        {"url": f"ftp://env.test/?key={SECRET}"},
        {"url": f"me:{SECRET}/x@env.test"},
        {"modal": True},
    ],
)
def test_bad_credentials_are_refused_unquoted(options):
    with pytest.raises(UsageError) as caught:
        Endpoint(**{"url": "https://env.test", **options})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_a_redirect_is_not_followed(network, trusted, modal_pair, transport, status):
    elsewhere = await network.site(tls=True, name="elsewhere.test")
    moved = answering(status, Location=f"{elsewhere.url}/ws?t={SECRET}")
    site = await network.site(moved, tls=True)
    with pytest.raises(ProtocolError, match=r"elsewhere\.test.*final address") as caught:
        await play_once(Endpoint(site.url, token=SECRET, modal=True), transport=transport)
    assert site.values("Modal-Secret") == {f"secret-{SECRET}"}
    assert not elsewhere.seen and SECRET not in str(caught.value)


@pytest.mark.parametrize("status", [401, 403])
async def test_a_refusal_is_not_retried(network, transport, status):
    site = await network.site(answering(status))
    with pytest.raises(AuthFailed, match="token"):
        await play_once(site.url, transport=transport)
    assert len(site.seen) == 1


async def test_modals_pair_goes_only_where_it_was_asked_for(network, trusted, modal_pair):
    async def key_sent(tls, adapter=None, **options):
        site = await network.site(tls=tls, name="env.test")
        await play_once(Endpoint(site.url, **options), adapter=adapter)
        return site.seen[0].headers.get("Modal-Key")

    assert await key_sent(True) is None
    assert await key_sent(True, modal=True) == f"key-{SECRET}"
    assert await key_sent(True, WantsModal) == f"key-{SECRET}"
    assert await key_sent(True, WantsModal, headers={"modal-key": "mine"}) == "mine"
    assert await key_sent(False, WantsModal) is None


async def test_a_bare_modal_host_gets_its_credentials_over_tls(network, trusted, modal_pair):
    site = await network.site(tls=True, name="acme--env.modal.direct")
    await play_once(Endpoint("acme--env.modal.direct", modal=True))
    assert site.values("Modal-Key") == {f"key-{SECRET}"}


def test_a_secret_is_known_by_its_name_or_by_a_password_in_its_url():
    secret = """OPENAI_API_KEY OPENAI_API_KEY_2 HF_TOKEN AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID
        PGPASSWORD DB_PASS APIKEY GITHUB_PAT SECRET_KEY_BASE MYSQL_PWD API_KEYS X-Auth
        Proxy-Authorization Set-Cookie accessTokenValue X-Amz-Signature
        x-vercel-protection-bypass"""
    plain = """TOKENIZERS_PARALLELISM MAX_TOKENS max_tokens GIT_AUTHOR_NAME XAUTHORITY PATH PWD
        KEYBOARD_LAYOUT PASS_THRESHOLD BYPASS_CACHE HF_TOKEN_PATH TIKTOKEN_CACHE_DIR OLDPWD
        PYTHON_KEYRING_BACKEND DATABASE_URL"""
    assert list(filter(is_secret, secret.split() + plain.split())) == secret.split()
    assert not is_secret("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert is_secret("DATABASE_URL", "postgres://me:hush@db/app")
    assert not is_secret("DATABASE_URL", "postgres://me@db:5432/app@2")


async def echo_in_errors(request):
    """A server whose errors quote the request, as debug pages do."""
    quoted = f"{request.path_qs} {dict(request.headers)}"
    if request.path == "/step":
        return web.Response(status=500, text=quoted)
    if request.path != "/ws":
        return await tiny_env(request)
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for frame in socket:
        if "close" in frame.data:
            break
        error = {"type": "error", "data": {"code": "EXECUTION_ERROR", "message": quoted}}
        fine = {"type": "observation", "data": {"observation": {}}}
        await socket.send_json(fine if "reset" in frame.data else error)
    return socket


async def babble(request):
    request.transport.write(f"{request.headers['Authorization']}\r\n\r\n".encode())
    return await hang_up(request)


@pytest.mark.parametrize(
    "handler", [echo_in_errors, hang_up, babble, answering(401), answering(503), answering(200)]
)
async def test_no_secret_is_in_a_log_error_or_repr(network, trusted, logs, transport, handler):
    site = await network.site(handler, tls=True)
    endpoint = Endpoint(
        f"{site.url}?sig=query-{SECRET}",
        token=f"token-{SECRET}",
        headers={"X-Door": SecretStr(f"door-{SECRET}")},
    )
    pool = Pool(endpoint, size=1, transport=transport, retry=NO_RETRY)
    with pytest.raises(RolloutError) as caught:
        async with pool, pool.session() as env:
            shown = [repr(env), repr(pool)]
            await env.reset()
            await env.step({})
    error = caught.value
    if handler is echo_in_errors:
        assert isinstance(error, EnvError) and "Bearer" not in str(error) and "***" in str(error)
    else:
        shown = []
    shown += [repr(endpoint), repr(error), repr(vars(error)), logs.text]
    assert SECRET not in "".join([*shown, *traceback.format_exception(error)])


async def test_no_secret_is_in_a_runs_output_or_files(network, tmp_path):
    site = await network.site(echo_in_errors, tls=True)
    (tmp_path / "mine.py").write_text("def act(episode):\n    return {}\n")
    command = [sys.executable, "-m", "rollout", "-v", "run", f"{site.url}?sig=query-{SECRET}"]
    command += ["--ca-file", network.ca_file, "--token-env", "T", "--header-env", "X-Door=D"]
    command += ["--header", f"X-Api-Key: key-{SECRET}", "--policy", "mine:act"]
    done = await anyio.run_process(
        [*command, "--episodes", "2", "--out", "out"],
        cwd=tmp_path,
        env={**os.environ, "T": f"token-{SECRET}", "D": f"door-{SECRET}"},
        check=False,
    )
    assert site.values("Authorization") == {f"Bearer token-{SECRET}"}, done.stderr.decode()
    assert site.values("X-Door") == {f"door-{SECRET}"}
    stored = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert site.url.encode() in stored["run.json"] and b"***" in stored["episodes.jsonl"]
    assert SECRET.encode() not in b"".join([done.stdout, done.stderr, *stored.values()])
