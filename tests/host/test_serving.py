"""What a client of the host meets while it starts, while the client is idle, and when it fails."""

import contextlib
import json
import socket
import time
import urllib.request

import psutil
import pytest

from rollout import Local, Pool, RolloutError
from tests.support.hosts import DICE, ENVS, hosting
from tests.support.processes import free_port, http_get, wait_until
from tests.support.runs import started

SLOW_IMPORT = f"""
import sys
from {ENVS} import Dice
print("importing", flush=True)
sys.stdin.readline()
"""


def test_the_port_is_closed_until_the_env_is_imported(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_IMPORT)
    port = free_port()
    with started("serve", f"{tmp_path}/slow.py:Dice", "--port", port, stdin=-1) as process:
        assert "importing\n" in iter(process.stderr.readline, "")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        print(file=process.stdin, flush=True)
        assert b"healthy" in http_get(f"{process.stdout.readline().strip()}/health")


@pytest.mark.parametrize(
    ("flags", "idle"), [(("--grace", 0.1), 1), pytest.param((), 66, marks=pytest.mark.slow)]
)
def test_a_session_over_http_outlasts_the_grace(flags, idle):
    def call(method, **params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return json.loads(http_get(urllib.request.Request(f"{host.url}/mcp", body.encode())))

    with hosting(DICE, *flags) as host:
        session = call("openenv/session/create")["result"]
        time.sleep(idle)
        assert "no MCP tools" in call("tools/list", **session)["error"]["message"]
        assert call("openenv/session/close", **session)["result"]["closed"]
        wait_until(lambda: not host.workers())


@pytest.mark.parametrize("failure", ["fail", "segfault", "the host is killed"])
async def test_an_error_names_the_env_and_no_port(failure, caplog):
    before = set(psutil.Process().children(recursive=True))
    pool = Pool(Local(DICE), size=1, resume="off")
    async with pool, pool.session() as env:
        pid = (await env.reset()).observation["pid"]
        if failure == "the host is killed":
            ours = set(psutil.Process(pid).parents()) & set(psutil.Process().children(True))
            for each in ours - before:
                with contextlib.suppress(psutil.NoSuchProcess):  # it has ended with its parent
                    each.kill()
            failure = "segfault"
        with pytest.raises(RolloutError) as caught:
            await env.step({"do": failure})
    assert DICE in str(caught.value)
    assert "127.0.0.1" not in f"{caught.value} {caplog.text}" and "port=" not in caplog.text


async def test_sockets_are_passed_as_on_macos(tmp_path):
    (tmp_path / "mac.py").write_text(
        f"from {ENVS} import Dice\nfrom rollout_host import control\ncontrol.ACKNOWLEDGE = True\n"
    )
    async with Pool(Local(f"{tmp_path}/mac.py:Dice"), size=3) as pool, pool.session() as env:
        for _ in range(3):
            await env.reset()
            secret = (await env.step({})).observation["secret"]
            async with env.fork(2) as clones:
                for clone in clones:
                    assert (await clone.step({})).observation["secret"] == secret
