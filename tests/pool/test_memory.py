"""What a session costs, and what happens when the client has no more."""

import asyncio
import gc
import resource
import ssl
import tracemalloc

import pytest

from rollout import Adapter, ConnectFailed, Endpoint, Pool, RolloutError
from rollout_transports.connector import Connector
from rollout_transports.link import LinkSettings
from tests.support.history import collect_all
from tests.support.runs import rollout, rows, stored
from tests.support.sites import Network, answering, hang_up


@pytest.mark.parametrize("name", [None, "behind-a-proxy.test"])
async def test_websockets_over_tls_hold_no_read_buffers_of_their_own(tmp_path, monkeypatch, name):
    async with Network(tmp_path) as network:
        monkeypatch.setenv("https_proxy", network.proxy.url)
        site = await network.site(tls=True, name=name)
        connector = Connector(Endpoint(site.url, ca_file=network.ca_file), LinkSettings())
        tracemalloc.start()
        try:
            await asyncio.gather(*(connector.open() for _ in range(16)))
            large = [each for each in tracemalloc.take_snapshot().traces if each.size > 2**17]
        finally:
            tracemalloc.stop()
            await connector.aclose()
    assert len(large) == 16  # the server's own


async def padded(episode):
    return {"pad": 5_000_000}


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [150, 250])
def test_running_out_of_memory_is_not_the_envs_error(openenv_url, tmp_path, megabytes):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 2**20,) * 2)

    arguments = [
        "--policy",
        "tests.pool.test_memory:padded",
        "--reset",
        '{"length": 30}',
        "--episodes",
        1,
    ]
    arguments += ["--penalty", -1, "--out", tmp_path / "run"]
    done = rollout("run", openenv_url, *arguments, preexec_fn=cap)
    assert done.returncode == 1 and "itself ran out of memory" in done.stderr
    assert not stored(tmp_path / "run"), rows(tmp_path / "run")[0]["error"]


@pytest.mark.parametrize("method", ["action_payload", "result"])
async def test_an_adapter_that_runs_out_stops_the_job(openenv_url, method):
    def hungry(self, value):
        raise MemoryError

    async with Pool(openenv_url, size=1, adapter=type("Big", (Adapter,), {method: hungry})) as pool:
        with pytest.raises(RolloutError, match="itself ran out"):
            await collect_all(pool, [{}], penalty=-1)


@pytest.mark.parametrize(("server", "status"), [(answering(502), 502), (hang_up, None)])
async def test_a_refused_handshakes_error_does_not_keep_its_connection(tmp_path, server, status):
    def connections():
        gc.collect()
        return sum(type(it) is ssl.SSLObject and not it.server_side for it in gc.get_objects())

    async with Network(tmp_path) as network:
        site = await network.site(server, tls=True)
        connector = Connector(Endpoint(site.url, ca_file=network.ca_file), LinkSettings())
        before = connections()
        errors = await asyncio.gather(*(connector.open() for _ in range(8)), return_exceptions=True)
        await connector.aclose()
        assert [(type(each), each.status) for each in errors] == [(ConnectFailed, status)] * 8
        assert connections() <= before
