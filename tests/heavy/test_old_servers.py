"""The basic suite against older releases, each in a venv that is built once and kept."""

import pytest

from rollout import EpisodeLost, Pool, PoolTimeout, ProtocolError, Timeouts, UsageError
from tests.support import venvs
from tests.support.basic_suite import BasicSuite
from tests.support.history import APP, active
from tests.support.hosts import hosting
from tests.support.processes import Server

pytestmark = pytest.mark.timeout(900)
# What its server imports, and what our host does.
NEEDS_030 = ("fastapi<1", "uvicorn<1", "websockets", "requests", "fastmcp<5")
NEEDS_030 += ("aiohttp", "click", "ijson", "rich", "structlog", "tenacity")


def python_with(release, *needs):
    """`needs` is what its server imports, which is far less than it declares."""
    core = ["--no-deps", f"openenv-core=={release}"]
    return venvs.python_with(f"openenv-core-{release}", needs, core)


@pytest.fixture(scope="module")
def server_030():
    python = python_with("0.3.0", *NEEDS_030)
    with Server(APP, python=python) as server:
        yield server


@pytest.fixture(scope="module")
def server_011():
    python = python_with("0.1.1", "fastapi<1", "uvicorn<1", "websockets", "requests")
    with Server("tests.support.history_env_01:app", python=python) as server:
        yield server


async def lease(url, **options):
    async with Pool(url, size=1, **options) as pool, pool.session():
        pass


class TestOpenEnvCore030(BasicSuite):
    @pytest.fixture
    def url(self, server_030):
        return server_030.url

    @pytest.mark.parametrize("slots", [1, 3])
    async def test_attach_finds_out_that_the_id_is_ignored(self, url, slots):
        with pytest.raises(ProtocolError, match="does not honour session ids"):
            await lease(f"{url}/slots{slots}", resume="attach")
        assert active(f"{url}/slots{slots}") == 0

    async def test_http_is_found_to_be_stateless(self, url):
        async with Pool(url, size=1, transport="http") as pool, pool.session() as env:
            await env.reset()
            await env.step({"add": 1})
            with pytest.raises(UsageError, match="new env for each HTTP request"):
                await env.step({"add": 1})


class TestOpenEnvCore011(BasicSuite):
    transport = "http"
    seeded = False

    @pytest.fixture
    def url(self, server_011):
        return server_011.url

    async def test_http_is_found_at_first_contact(self, url):
        async with Pool(url, size=1) as pool, pool.session() as env:
            await env.reset()
            await env.step({"add": 1})
            await env.step({"add": 1})
            assert env.channel.lease.wire["transport"] == "http"

    async def test_attach_is_refused(self, url):
        with pytest.raises(ProtocolError, match="does not honour session ids"):
            await lease(url, resume="attach")

    async def test_it_holds_one_session(self, url):
        async with self.pool(url, 2, timeouts=Timeouts(acquire=2)) as pool:
            with pytest.raises(PoolTimeout, match="allows 1"):
                await pool.sessions(2).__aenter__()

    async def test_a_rivals_reset_loses_the_episode(self, url):
        async with self.pool(url) as ours, ours.session() as env:
            await env.reset()
            async with self.pool(url) as theirs, theirs.session() as rival:
                await rival.reset()
            with pytest.raises(EpisodeLost, match="another client"):
                await env.step({"add": 1})

    async def test_a_restart_between_steps_loses_the_episode(self, url, server_011):
        async with self.pool(url) as pool, pool.session() as env:
            await env.reset()
            await env.step({"add": 1})
            server_011.stop()
            server_011.start()
            with pytest.raises(EpisodeLost):
                await env.step({"add": 1})


async def test_the_host_finds_the_env_inside_an_openenv_core_030_app():
    python = python_with("0.3.0", *NEEDS_030)
    with hosting("tests.support.task_env:plain", python=[python]) as host:
        async with Pool(host.url, size=12) as pool, pool.session() as env:
            assert "add" in (await pool.schema())["action"]["properties"]
            await env.reset()
            async with env.fork(11) as forks:
                steps = await pool.gather_steps([env, *forks], [{"add": 2}] * 12)
            assert steps == [steps[0]] * 12 and steps[0].observation["total"] == 2
    with hosting("tests.support.mcp_envs:Office", python=[python]) as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            await env.reset()
            assert len((await env.step({"type": "list_tools"})).observation["tools"]) == 3
