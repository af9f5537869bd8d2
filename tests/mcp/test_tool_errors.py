"""A tool whose backend is dead does not stop the scoring, so its errors must be seen."""

import json

import pytest

import rollout
from rollout.adapters import ToolsAdapter
from tests.support import runs
from tests.support.mcp_server import mcp_url

POLICY = "tests.support.mcp_server:blundering"


@pytest.mark.parametrize("adapter", ["generic", "tools", "tests.support.clients:MCPToolClient"])
def test_they_are_counted_alike_in_a_run_and_from_its_rows(adapter, tmp_path):
    run = ["run", f"{mcp_url()}/stock", "--policy", POLICY, "--adapter", adapter]
    run += ["--episodes", 3, "--out", tmp_path]
    played = json.loads(runs.rollout(*run, "--json").stdout)
    assert (played["tool_errors"], played["mean_reward"]) == (3, 2)
    resumed = runs.rollout(*run)
    assert ["tool", "errors", "3"] in map(str.split, resumed.stdout.splitlines())
    assert "first tool error: lookup: " in resumed.stderr
    assert rollout.report(tmp_path).cells[0].tool_errors == 3
    if adapter == "generic":
        assert "tool errors" in runs.rollout("report", tmp_path).stdout
        assert "3 tool errors" in (tmp_path / "report.html").read_text()


class NeedsDatabase(ToolsAdapter):
    def fault(self, observation):
        message = getattr(observation.error, "message", "")
        return message if "refused the connection" in message else super().fault(observation)


async def test_an_adapter_can_call_one_a_fault():
    pool = rollout.Pool(f"{mcp_url()}/stock", size=1, adapter=NeedsDatabase)
    async with pool, pool.session() as env:
        await env.reset()
        assert (await env.step({"tool_name": "no_such_tool"})).observation.error
        with pytest.raises(rollout.EpisodeLost, match=r"infrastructure fault.*database"):
            await env.step({"tool_name": "lookup"})
