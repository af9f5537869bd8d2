"""`rollout serve`: which kind of server an argument asks for, and its flags."""

import json
import shlex

import anyio
import pytest

from rollout import Endpoint
from rollout.cli.serve import _kind_of
from rollout.testing import FaultRelay
from tests.support import forks
from tests.support.gateways import ask, gateway, socket_to
from tests.support.hosts import DICE, hosting, lines_of
from tests.support.processes import ROOT
from tests.support.runs import rollout, started


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("a builtin env", "guess builtin:wait misspelt"),
        ("hosted code", "local:x ~/a . ./a ../a /a folder a/b.py:App pkg.mod:Env app:make"),
        (
            "a gateway",
            "localhost local:8000 host:8000 host:80/a.py http://a/b.py:c own/space docker:img a.io",
        ),
    ],
)
def test_the_argument_says_what_to_serve(kind, targets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("folder", "guess"):
        (tmp_path / name).mkdir()
    assert {each: _kind_of(each) for each in targets.split()} == dict.fromkeys(
        targets.split(), kind
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Missing argument"),
        ("gues", "no builtin env is named"),
        ("guess 127.0.0.1:1", "only servers can be replicas"),
        ("guess --resume off", "--resume is for a gateway, and this is a builtin env"),
        ("127.0.0.1:1 --grace 1", "--grace is for hosted code"),
        ("./env --upstream-token-env T", "is for a gateway, and this is hosted code"),
        ("127.0.0.1:1 --host 0.0.0.0", "or add --public"),
        ("127.0.0.1:1 --token-env UNSET_HERE", "--token-env names is unset"),
        ("127.0.0.1:1 --upstream-token-env UNSET_HERE", "--upstream-token-env names is unset"),
        ("tests/gateway", "write ./tests/gateway"),
    ],
)
def test_bad_usage_is_explained(arguments, words):
    done = rollout("serve", *arguments.split(), cwd=ROOT)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


async def test_a_gateway_starts_its_servers_keeps_its_token_from_them_and_stops():
    server = shlex.join([*forks.python(), "-m", "rollout", "serve", "guess", "--port"])
    command = shlex.join(["sh", "-c", f'test -z "$GATE" && exec {server} "$0"', "{port}"])
    arguments = ("serve", "--command", command, "--port", 0, "--json", "--token-env", "GATE")
    with started(*arguments, env={"GATE": "open-sesame"}) as process:
        try:
            url = json.loads(await anyio.to_thread.run_sync(process.stdout.readline))["url"]
            headers = {"Authorization": "Bearer open-sesame"}
            async with socket_to(url, additional_headers=headers) as socket:
                assert (await ask(socket, "reset"))["observation"]["turns_left"] == 7
        finally:
            process.terminate()
            stderr = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in stderr) == (0, False)


async def test_a_host_takes_its_flags_and_behind_a_gateway_loses_nothing(tmp_path):
    variables = {"GATE": "open-sesame", "HOSTED_LOG": str(log := tmp_path / "log")}
    log.touch()
    with hosting(DICE, "--token-env", "GATE", "--grace", 30, "--share", log, env=variables) as host:
        async with (
            FaultRelay(host.url) as relay,
            gateway(Endpoint(relay.url, token="open-sesame")) as (url, _),
            socket_to(url) as socket,
        ):
            await ask(socket, "reset")
            relay.plan("after", None, "after", None, "after")
            await ask(socket, "step")
            for number, method in enumerate(("tools/list", "tools/call")):
                assert (await ask(socket, "mcp", id=number, method=method))["id"] == number
            assert (await ask(socket, "step"))["observation"]["steps"] == 2
        host.process.terminate()
        assert host.process.wait(60) == 0
    assert (len(lines_of(log, "step")), relay.injected.total()) == (2, 3)
