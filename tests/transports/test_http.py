import anyio
import pytest
from aiohttp import web

from rollout import Adapter, EnvError, EpisodeLost, Pool, ProtocolError, UsageError, collect
from rollout.testing import FaultRelay
from tests.support.history import policy, seeds
from tests.support.sites import answering, hang_up, in_turn, play_once, tiny_env


def over_http(url, size=1, **options):
    return Pool(url, size=size, transport="http", **options)


def on_step(*handlers):
    steps = in_turn(*handlers)
    return lambda request: (steps if request.path == "/step" else tiny_env)(request)


def steps_at(site):
    return [each for each in site.seen if each.path == "/step"]


async def test_one_step_episodes_run_on_the_real_server(openenv_url, logs):
    async with over_http(openenv_url, 4) as pool:
        async with collect(pool, policy, seeds(8), max_steps=1) as groups:
            episodes = [episode async for group in groups for episode in group.episodes]
        async with pool.session() as env:
            await env.reset()
            with pytest.raises(EnvError, match="VALIDATION_ERROR"):
                await env.step({"no_such_field": 1})
            with pytest.raises(EnvError, match="EXECUTION_ERROR"):
                await env.step({"fail": "boom"})
    totals = [
        (each.steps[0].action["add"], each.steps[0].observation["total"]) for each in episodes
    ]
    assert len(totals) == 8 and all(add == total for add, total in totals)
    assert logs.text.count("never saw the reset") == 1


async def test_a_second_step_is_refused_unsent_with_the_reason(openenv_url):
    async with FaultRelay(openenv_url) as relay, over_http(relay.url) as pool:
        with pytest.raises(UsageError, match=r"new env for each HTTP request.*WebSocket"):
            async with collect(pool, policy, seeds(1)) as groups:
                await anext(groups)
    assert relay.requests == 2


async def test_connections_are_reused(network):
    site = await network.site()
    async with over_http(site.url) as pool, pool.session() as env:
        for _ in range(20):
            await env.reset()
            await env.step({})
    assert len({each.peer for each in site.seen}) == 1


@pytest.mark.parametrize("fault", [hang_up, answering(502), answering(504)])
async def test_a_step_of_unknown_fate_is_never_resent(network, fault):
    site = await network.site(on_step(fault, tiny_env))
    with pytest.raises(EpisodeLost, match="never resent"):
        await play_once(site.url, transport="http")
    assert len(steps_at(site)) == 1


async def test_a_reset_that_is_cut_is_sent_again(openenv_url):
    async with FaultRelay(openenv_url) as relay:
        relay.plan("before", "after")
        assert (await play_once(relay.url, transport="http")).observation["total"] == 1


async def test_a_rate_limited_step_waits_and_needs_no_replay(network):
    site = await network.site(on_step(answering(429, Retry_After="0.5"), tiny_env))
    assert (await play_once(site.url, transport="http", resume="off")).done
    refused, accepted = steps_at(site)
    assert accepted.at - refused.at >= 0.49


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (answering(200, "<html>"), "not JSON"),
        (answering(200, "[]"), "not a JSON object"),
        (answering(200, "{}"), "'observation'"),
        (answering(200, "x" * 2000), "max_reply_bytes"),
        (answering(413), "too big"),
    ],
)
async def test_a_bad_reply_is_a_typed_error(network, reply, said):
    site = await network.site(on_step(reply))
    with pytest.raises(ProtocolError, match=said):
        await play_once(site.url, transport="http", max_reply_bytes=1000)


async def test_a_cancelled_step_answers_no_later_call(network):
    cancelled = anyio.Event()

    async def late(request):
        scope.cancel()
        await cancelled.wait()
        return await tiny_env(request)

    site = await network.site(on_step(late, tiny_env))
    async with over_http(site.url) as pool, pool.session() as env:
        await env.reset()
        with anyio.CancelScope() as scope:
            await env.step({})
        cancelled.set()
        assert (await env.reset()).observation == {"path": "/reset"}


class Flat(Adapter):
    dialect = "codesensei"


@pytest.mark.parametrize("adapter", [None, Flat])
async def test_a_restart_that_leaves_the_ids_unchanged_is_noticed(network, adapter):
    """As a 0.1 env with no episode id does, or a server that adopts any session id."""
    count = 0

    async def counting(request):
        nonlocal count
        if request.path == "/schema":
            raise web.HTTPNotFound
        count += request.path == "/step"
        reply = {"observation": {}, "done": False, "attempt": count, "step_count": count}
        return web.json_response(reply)

    site = await network.site(counting)
    pool = over_http(site.url, adapter=adapter, wire={"action": "bare"})
    async with pool, pool.session() as env:
        await env.reset()
        await env.step({})
        await env.step({})
        count = 0
        with pytest.raises(EpisodeLost):
            await env.step({})


async def test_a_connection_is_not_reused_after_a_500(network):
    """uvicorn hangs up just after one, unannounced, which would lose the next step."""
    site = await network.site(on_step(answering(500, "Internal Server Error"), tiny_env))
    async with over_http(site.url) as pool, pool.session() as env:
        await env.reset()
        with pytest.raises(EnvError):
            await env.step({})
        await env.reset()
    assert site.seen[-1].peer != site.seen[-2].peer


async def test_modals_redirect_to_a_long_steps_result_is_followed_and_sends_nothing_again(network):
    later = answering(303, Location="/step?__modal_function_call_id=7")
    polls = in_turn(later, answering(200, '{"observation": {}, "reward": 5, "done": true}'))

    def handler(request):
        if request.path != "/step":
            return tiny_env(request)
        return (later if request.method == "POST" else polls)(request)

    site = await network.site(handler)
    assert (await play_once(site.url, transport="http")).reward == 5
    assert len(steps_at(site)) == 1


@pytest.mark.parametrize("target", ["/other?id=7", "http://127.0.0.1:1/step?id=7", "/step"])
async def test_a_303_to_anywhere_else_is_not_followed(network, target):
    site = await network.site(on_step(answering(303, Location=target)))
    with pytest.raises(ProtocolError, match="redirects are not followed"):
        await play_once(site.url, transport="http")


async def test_a_result_that_cannot_be_fetched_does_not_resend_the_step(network):
    site = await network.site(on_step(answering(303, Location="?id=7"), answering(429), tiny_env))
    with pytest.raises(EpisodeLost, match="never resent"):
        await play_once(site.url, transport="http")
