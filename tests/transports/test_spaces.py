"""Against stand-ins for the Hub and a Space. Their real names lead only to our own proxy."""

import anyio
import pytest
from aiohttp import web

from rollout import AuthFailed, ConnectFailed, Endpoint, Pool, ProtocolError, Timeouts
from tests.support.processes import free_port
from tests.support.sites import answering, in_turn, play_once, tiny_env

TOKEN = "hf_standin0123"
BEARER = f"Bearer {TOKEN}"


def hub_for(space, *stages, private=False):
    """Reports each stage once, and the last for good."""
    stages = list(stages or ["RUNNING"])

    async def handler(request):
        hidden = private and request.headers.get("Authorization") != BEARER
        if hidden or not request.path.startswith("/api/spaces/acme/echo"):
            return web.json_response({"error": "Invalid username or password."}, status=401)
        runtime = {"stage": stages.pop(0) if len(stages) > 1 else stages[0]}
        info = {"host": space.url, "private": private, "runtime": runtime}
        return web.json_response(runtime if request.path.endswith("/runtime") else info)

    return handler


async def private_env(request):
    if request.headers.get("Authorization") == BEARER:
        return await tiny_env(request)
    return web.Response(status=404, text="<html>404</html>")


@pytest.fixture
async def space(network, trusted):
    return await network.site(tls=True, name="acme-echo-7f3a.hf.space")


@pytest.fixture
async def hub(network, space):
    return await network.site(hub_for(space), tls=True, name="huggingface.co")


@pytest.fixture
def hf_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@pytest.mark.parametrize("name", ["acme/echo", "https://huggingface.co/spaces/acme/echo"])
async def test_a_running_space_costs_one_question_for_the_whole_pool(hub, space, logs, name):
    async with Pool(name, size=8) as pool, pool.sessions(8) as envs:
        await pool.gather_resets(envs)
    assert [each.path for each in hub.seen] == ["/api/spaces/acme/echo"]
    assert [each.path for each in space.seen] == ["/health", *["/ws"] * 8]
    assert "waiting_for_space" not in logs.text


async def test_a_space_that_is_asleep_then_502_then_up(hub, space, logs):
    hub.handler = hub_for(space, "SLEEPING", "RUNNING")
    space.handler = in_turn(answering(200, "<html>Starting</html>"), answering(502), tiny_env)
    assert (await play_once("acme/echo")).reward == 1
    assert [each.path for each in space.seen] == ["/health"] * 3 + ["/ws"]
    progress = [each.message for each in logs.records if each.levelname == "WARNING"]
    assert len(progress) == 2 and "SLEEPING" in progress[0] and "502" in progress[1]


@pytest.mark.parametrize("stage", ["BUILDING", "STOPPED", "A_NEW_STAGE"])
async def test_a_503_on_the_way_up_is_waited_out(hub, space, stage):
    hub.handler = hub_for(space, stage, "APP_STARTING")
    space.handler = in_turn(answering(503, "Your space is in error"), tiny_env)
    assert (await play_once("acme/echo")).done


@pytest.mark.parametrize(
    ("stages", "said"),
    [
        (["PAUSED"], "paused; only its owner"),
        (["RUNTIME_ERROR"], "broken: its app crashed"),
        (["BUILDING", "BUILD_ERROR"], "broken: its build failed"),
        (["STOPPED"], "stopped and did not wake"),
    ],
)
async def test_a_space_that_will_not_come_up_says_why(hub, space, stages, said):
    hub.handler, space.handler = hub_for(space, *stages), answering(503)
    with pytest.raises(ConnectFailed, match=f"acme/echo: the Space is {said}"):
        await play_once("acme/echo")
    assert len(space.seen) <= 2


async def test_the_wait_is_bounded(hub, space):
    space.handler = answering(200, "<html>a demo</html>")
    with pytest.raises(ConnectFailed, match=r"not up within 1 s.*startup timeout"):
        await play_once("acme/echo", timeouts=Timeouts(startup=1))


async def test_a_private_space_without_a_good_token(hub, space, monkeypatch):
    hub.handler = hub_for(space, private=True)
    with pytest.raises(AuthFailed, match=r"private or does not exist.*set HF_TOKEN"):
        await play_once("acme/echo")
    monkeypatch.setenv("HF_TOKEN", "hf_expired0123")
    with pytest.raises(AuthFailed, match=r"private or does not exist.*token is valid"):
        await play_once("acme/echo")
    assert not space.seen


@pytest.mark.parametrize("given", [False, True])
async def test_a_private_space_gets_the_token(hub, space, monkeypatch, logs, transport, given):
    monkeypatch.setenv("HF_TOKEN", "hf_another0123" if given else TOKEN)
    hub.handler, space.handler = hub_for(space, private=True), private_env
    endpoint = Endpoint("acme/echo", token=TOKEN if given else None)
    assert (await play_once(endpoint, transport=transport)).done
    assert TOKEN not in logs.text


async def test_a_saved_token_that_is_replaced_in_mid_run_is_read_again(
    hub, space, tmp_path, monkeypatch, transport
):
    (saved := tmp_path / "token").write_text(valid := TOKEN)
    monkeypatch.setenv("HF_TOKEN_PATH", str(saved))

    async def env(request):
        is_valid = request.headers.get("Authorization") == f"Bearer {valid}"
        return await tiny_env(request) if is_valid else web.Response(status=401)

    async def play():
        async with pool.session() as session:
            await session.reset()
            return (await session.step({})).reward

    hub.handler, space.handler = hub_for(space, private=True), env
    async with Pool("acme/echo", size=1, reuse=False, transport=transport) as pool:
        assert await play() == 1
        saved.write_text(valid := "hf_oauth_renewed0123")
        assert await play() == 1
        saved.write_text("")  # as it is for a moment, while it is written again
        assert await play() == 1
    assert space.values("Authorization") == {BEARER, f"Bearer {valid}"}


async def test_a_public_space_never_gets_the_token_even_if_it_asks(hub, space, hf_token):
    space.handler = in_turn(answering(404, "<html>"), answering(401))
    with pytest.raises(AuthFailed):
        await play_once("acme/echo")
    space.handler = private_env
    with pytest.raises(AuthFailed, match=r"private.*owner/space"):
        await play_once(space.url)
    assert space.values("Authorization") == {None}


async def test_the_token_goes_to_no_other_host(network, hub, hf_token, monkeypatch):
    other = await network.site(tls=True, name="hf.space.env.test")
    hub.handler = hub_for(other, private=True)
    await play_once("acme/echo")
    await play_once(other.url)
    mirror = await network.site(hub_for(other, private=True))
    monkeypatch.setenv("HF_ENDPOINT", mirror.url)
    with pytest.raises(AuthFailed, match="HF_ENDPOINT"):
        await play_once("acme/echo")
    assert other.values("Authorization") == mirror.values("Authorization") == {None}


async def test_the_envs_own_token_is_not_shown_to_the_hub(hub, space):
    await play_once(Endpoint("acme/echo", token="for-the-env"))
    assert hub.values("Authorization") == {None}
    assert space.values("Authorization") == {"Bearer for-the-env"}


@pytest.mark.parametrize("who", ["hub", "space", "handshake"])
async def test_retry_after_is_honoured(hub, space, who):
    site = hub if who == "hub" else space
    first = [tiny_env] if who == "handshake" else []
    site.handler = in_turn(*first, answering(429, Retry_After="1"), site.handler)
    assert (await play_once("acme/echo")).done
    assert site.seen[len(first) + 1].at - site.seen[len(first)].at >= 0.99


async def test_a_long_rate_limit_fails_at_once(hub):
    hub.handler = answering(429, Retry_After="3600")
    with pytest.raises(ConnectFailed, match=r"Hub is limiting requests.*3600 s"):
        await play_once("acme/echo")
    assert len(hub.seen) == 1


async def test_a_spaces_own_address_is_woken_without_the_hub(hub, space):
    space.handler = in_turn(answering(503), tiny_env)
    assert (await play_once(space.url.removeprefix("https://"))).done
    assert not hub.seen


async def test_the_host_is_derived_if_the_hub_gives_none(network, hub):
    hub.handler = answering(200, '{"runtime": {"stage": "RUNNING"}}')
    derived = await network.site(tls=True, name="acme-echo-env-v1-2.hf.space")
    await play_once("Acme/echo_env-v1.2")
    assert derived.seen


async def test_a_renamed_space_is_named(hub):
    hub.handler = answering(307, Location="/api/spaces/acme/echo2")
    with pytest.raises(ProtocolError, match="now called acme/echo2"):
        await play_once("acme/echo")


async def test_hf_endpoint_names_the_hub(network, monkeypatch):
    mirror = await network.site(hub_for(await network.site()))
    monkeypatch.setenv("HF_ENDPOINT", mirror.url + "/")
    assert (await play_once("acme/echo")).done
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(ConnectFailed, match="cannot connect"):  # not after the startup timeout
        await play_once("acme/echo")
    assert not network.proxy.heads


async def test_spaces_wake_side_by_side(network, trusted):
    asked = {name: anyio.Event() for name in ("a.hf.space", "b.hf.space")}

    async def up_once_both_are_asked(request):
        asked[request.host].set()
        for event in asked.values():
            await event.wait()
        return await tiny_env(request)

    sites = [await network.site(up_once_both_are_asked, tls=True, name=name) for name in asked]
    assert (await play_once([site.url for site in sites])).done


async def test_the_token_that_a_login_saved_is_used(hub, space, tmp_path, monkeypatch):
    hub.handler, space.handler = hub_for(space, private=True), private_env
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text(f"{TOKEN}\n")
    assert (await play_once("acme/echo")).reward == 1
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    with pytest.raises(AuthFailed, match="hf auth login"):
        await play_once("acme/echo")


async def test_the_hubs_own_rate_limit_header_is_honoured(hub):
    hub.handler = answering(429, RateLimit='"pages";r=90;t=5, "api";r=0;t=3000')
    with pytest.raises(ConnectFailed, match="a pause of 3000 s"):
        await play_once("acme/echo")


@pytest.mark.parametrize(
    "health", [answering(404, "<html>"), answering(200, "<html>"), answering(200, "OK")]
)
async def test_a_space_with_no_health_of_the_usual_kind_is_up(hub, space, health):
    own = {"/health": health, "/openapi.json": answering(200, '{"paths": {}}')}
    space.handler = lambda request: own.get(request.path, tiny_env)(request)
    assert (await play_once("acme/echo")).reward == 1
