"""Adapters by name, by entry point, by path, and made from an OpenEnv client."""

import importlib
import pickle
import subprocess
import sys

import pytest

import rollout
from rollout import InvalidAction, Pool, UsageError, collect
from rollout.adapters import ClientAdapter
from rollout.testing import FaultRelay
from rollout_envs.adapters.registry import find_adapter
from tests.support.history import advance, origin, seeds
from tests.support.named_server import named_url

NAMES = ["kernel", "codesensei", "benchmark", "code_fixer", "math", "tools", "generic"]


@pytest.fixture
def clients():
    return importlib.import_module("tests.support.clients")


async def test_a_client_class_plays_whole_episodes_under_cuts(clients):
    async def policy(episode):
        return clients.Move(amount=3) if len(episode.steps) % 2 else {"amount": 3}

    async with (
        FaultRelay(f"{named_url()}/seeded", rate=0.08, seed=3) as relay,
        Pool(relay.url, size=4, adapter=clients.HistoryClient) as pool,
        collect(pool, policy, seeds(12)) as groups,
    ):
        episodes = [group.episodes[0] async for group in groups]
        assert pool.stats().replays > 0
    assert [(each.outcome, each.error) for each in episodes] == [("done", None)] * 12
    for episode in episodes:
        chain = origin(episode.task["seed"])
        for step in episode.steps:
            chain = advance(chain, 3)
            assert (step.observation.digest, step.reward) == (chain, int(chain[0], 16))


async def test_a_client_gives_typed_state_text_and_refusals():
    url, name = f"{named_url()}/seeded", "tests.support.clients:HistoryClient"
    async with Pool(url, size=1, adapter=name) as pool, pool.session() as env:
        first = await env.reset(seed=1)
        await env.step(pool.adapter.parse('So {"amount": 2}'))
        with pytest.raises(InvalidAction, match="amount"):
            await env.step({"add": 1})
        assert (await env.state()).step_count == 1
    assert pool.adapter.render(first.observation) == f'{{"digest": "{origin(1)}"}}'
    assert '"amount"' in pool.adapter.instructions()


async def test_the_stock_mcp_client_is_not_replayed(clients):
    async with (
        Pool(f"{named_url()}/tools", size=1, adapter=clients.MCPToolClient) as pool,
        pool.session() as env,
    ):
        await env.reset()
        listing = await env.step({"type": "list_tools"})
    assert {tool.name for tool in listing.observation.tools} == {"push", "explode"}
    assert not pool.adapter.replayable
    assert ClientAdapter(clients.MCPToolClient, replayable=True).replayable


@pytest.mark.parametrize(
    ("client", "action"),
    [
        ("HistoryClient", {"amount": 1}),
        ("DataclassClient", {"amount": 1}),
        ("GenericEnvClient", {"add": 1}),
        ("fussy", {"amount": 1}),
    ],
)
def test_client_adapters_take_dicts_and_survive_pickling(clients, client, action):
    adapter = ClientAdapter(getattr(clients, client), volatile={"at"})
    assert adapter.action_payload(action) == {"add": 1}
    copy = pickle.loads(pickle.dumps(adapter))
    assert (copy.action_payload(action), copy.volatile) == ({"add": 1}, {"at"})


@pytest.mark.parametrize("name", NAMES)
def test_named_adapters_survive_pickling(name):
    adapter = find_adapter(name)
    assert repr(pickle.loads(pickle.dumps(adapter))) == repr(adapter)


def test_an_entry_point_registers_a_name(tmp_path, monkeypatch):
    (info := tmp_path / "chess_env-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: chess-env\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[rollout.adapters]\nchess = chess_env:Chess [extra]\n")
    (tmp_path / "chess_env.py").write_text(
        "import rollout\nclass Chess(rollout.Adapter):\n    volatile = {'clock'}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert find_adapter("chess").volatile == {"clock"}
    with pytest.raises(UsageError, match="benchmark, chess, code_fixer"):
        find_adapter("chest")


@pytest.mark.parametrize(
    ("adapter", "mend"),
    [
        ("no_such_module:Thing", "write module:name"),
        ("json:JSONDecoder", "subclass of rollout.Adapter or of EnvClient"),
        ("rollout.adapters:ClientAdapter", "give an instance"),
    ],
)
def test_what_is_no_adapter_is_refused(adapter, mend):
    with pytest.raises(UsageError, match=mend):
        find_adapter(adapter)


def test_a_client_class_that_needs_more_than_a_url_is_refused(clients):
    with pytest.raises(UsageError, match="give an instance"):
        find_adapter(clients.Fussy)


def test_only_the_adapter_that_is_asked_for_is_imported():
    program = (
        "import sys, rollout; rollout.Pool('127.0.0.1:1', size=1, adapter='math');"
        "print([m for m in ('openenv', 'rollout_envs.adapters.kernel') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("kind", "faulty"), [("transport_error", True), ("execution_error", False)]
)
def test_an_mcp_clients_unreachable_tool_is_a_fault(clients, kind, faulty):
    adapter = ClientAdapter(clients.MCPToolClient)
    reply = {"tool_name": "find", "result": None, "error": {"error_type": kind, "message": "no"}}
    assert bool(adapter.fault(adapter.result(rollout.StepResult(reply)).observation)) == faulty
