"""Servers that are not there, or do not keep to the protocol."""

import asyncio
import pickle
from contextlib import AsyncExitStack

import anyio
import pytest

from rollout import (
    AuthFailed,
    ConnectFailed,
    EpisodeLost,
    Pool,
    ProtocolError,
    RetryPolicy,
    RolloutError,
    Timeouts,
)
from tests.support.history import collect_all, seeds
from tests.support.processes import free_port, until
from tests.support.scripted import observation, raw_server, scripted

BAD_REPLIES = {
    "html": "<html>Bad gateway</html>",
    "broken json": '{"type": "observation", "da',
    "empty": "",
    "binary": observation().encode(),
    "not an object": "[1, 2]",
    "no data": '{"type": "observation"}',
    "no observation": '{"type": "observation", "data": {"reward": 1}}',
    "another type": '{"type": "state", "data": {}}',
    "text reward": observation(reward="high"),
    "huge reward": observation(reward=10**400),
    "text done": observation(done="false"),
    "too big": observation({"pad": "x" * 2**20}),
    "too deep": observation().replace("{}", '{"a":' + "[" * 100_000 + "]" * 100_000 + "}"),
}


@pytest.mark.parametrize("name", BAD_REPLIES)
async def test_a_bad_reply_is_a_typed_error_and_the_others_go_on(name):
    async def script(socket, action):
        await socket.send(BAD_REPLIES[name] if action else observation())

    async with (
        scripted(script) as server,
        Pool(server.url, size=3, max_reply_bytes=2**20) as pool,
        pool.sessions(3) as envs,
    ):
        await pool.gather_resets(envs)
        before, error, after = await pool.gather_steps(envs, [{}, {"bad": True}, {}])
        assert isinstance(error, ProtocolError)
        assert error.endpoint == server.url
        assert (before.reward, after.reward, len(server.steps)) == (1.0, 1.0, 3)
        assert (await envs[1].reset(seed=4)).observation == {"seed": 4}


async def test_a_reply_that_nobody_asked_for_never_answers_the_next_step():
    async def twice(socket, action):
        await socket.send(observation({"n": 1}))
        await socket.send(observation({"n": 2}))

    async with (
        scripted(twice) as server,
        Pool(server.url, size=1, resume="off") as pool,
        pool.session() as env,
    ):
        await env.reset()
        await env.step({})
        await until(lambda: pool.stats().open == 0)
        with pytest.raises(EpisodeLost, match="nobody asked"):
            await env.step({})


@pytest.mark.parametrize("size", [0, 30, 200, 70_000, 3_000_000])
async def test_replies_arrive_whole_however_they_are_framed(size):
    async def script(socket, action):
        text = observation(action)
        if action["split"]:
            await socket.ping()
        await socket.send([text[:9], text[9:-1], text[-1:]] if action["split"] else text)

    async with (
        scripted(script, max_size=None) as server,
        Pool(server.url, size=1) as pool,
        pool.session() as env,
    ):
        await env.reset()
        for split in (False, True, False):
            action = {"text": "x" * size, "split": split}
            assert (await env.step(action)).observation == action


async def test_a_request_over_the_servers_limit_is_not_retried(openenv_url):
    async with Pool(openenv_url, size=1) as pool, pool.session() as env:
        await env.reset()
        with pytest.raises(ProtocolError, match="too big"):
            await env.step({"echo": "x" * 17 * 2**20})
    assert pool.stats().reconnects == 0


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (200, ProtocolError),
        (404, ProtocolError),
        (302, ProtocolError),
        (401, AuthFailed),
        (503, ConnectFailed),
    ],
)
async def test_a_web_page_in_place_of_a_handshake(status, kind):
    page = b"HTTP/1.1 %d X\r\nContent-Length: 6\r\n\r\n<html>" % status
    async with raw_server(page) as url, Pool(url, size=4, retry=RetryPolicy(attempts=2)) as pool:
        leases = (pool.session().__aenter__() for _ in range(8))
        errors = await asyncio.gather(*leases, return_exceptions=True)
    assert {(type(error), error.status) for error in errors} == {(kind, status)}


async def test_a_wrong_path_names_the_other_causes_of_a_403(openenv_url):
    async with Pool(f"{openenv_url}/typo", size=1) as pool:
        with pytest.raises(AuthFailed, match=r"wrong path.*no /ws"):
            await collect_all(pool, seeds(100))


async def test_an_address_that_never_answered_says_what_to_check():
    async with Pool(f"127.0.0.1:{free_port()}", size=1, retry=RetryPolicy(deadline=3600)) as pool:
        with pytest.raises(ConnectFailed, match=r"server is running.*never answered"):
            await pool.session().__aenter__()


async def test_an_outage_spends_the_retry_policy_and_not_acquire():
    port, policy = free_port(), RetryPolicy(deadline=5, first_contact=0, max_backoff=0.1)
    pool = Pool(f"127.0.0.1:{port}", size=1, retry=policy, timeouts=Timeouts(acquire=1))
    async with pool, AsyncExitStack() as stack:
        async with scripted(port=port):
            env = await stack.enter_async_context(pool.session())
            await env.reset(seed=1)
        step = asyncio.create_task(env.step({"n": 1}))
        await anyio.sleep(1.5)  # an outage that is longer than acquire
        async with scripted(port=port):
            assert (await step).observation == {"n": 1}
        with pytest.raises(EpisodeLost, match="could not be resumed") as caught:
            await env.step({})
    assert isinstance(caught.value.__cause__, ConnectFailed)


@pytest.mark.parametrize("kind", [RolloutError, *RolloutError.__subclasses__()])
def test_errors_survive_pickling(kind):
    error = kind("what happened", endpoint="http://host")
    vars(error).update({name: 7 for name, value in vars(error).items() if value is None})
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), vars(copy), str(copy)) == (kind, vars(error), "http://host: what happened")


async def test_a_retry_after_beyond_the_policy_fails_each_caller_and_is_kept():
    dials = []

    def busy(connection, request):
        dials.append(request)
        response = connection.respond(429, "")
        response.headers["Retry-After"] = "3600"
        return response

    async with scripted(process_request=busy) as server, Pool(server.url, size=1) as pool:
        for _ in range(2):
            with pytest.raises(ConnectFailed, match="429"):
                await pool.session().__aenter__()
    assert len(dials) == 1


@pytest.mark.parametrize("resume", ["off", "replay"])
async def test_restarts_do_not_carry_a_fatal_action_round_every_endpoint(resume):
    async def fatal(socket, action):
        socket.server.server.close()
        socket.transport.abort()

    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(scripted(fatal)) for _ in range(5)]
        async with Pool([each.url for each in servers], size=1, resume=resume) as pool:
            [episode] = await collect_all(pool, seeds(1), lambda episode: {})
    assert (episode.outcome, sum(len(each.steps) for each in servers)) == ("env_error", 2)
