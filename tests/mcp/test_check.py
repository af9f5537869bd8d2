"""What `check` makes of tools, unions of actions, and ids in a list."""

import json

import pytest

from rollout import Adapter, Pool, check
from tests.support.mcp_server import OFFICE_TOOLS, mcp_url
from tests.support.runs import rollout


@pytest.mark.parametrize(
    ("path", "adapter"),
    [("subclass", "tools"), ("bare", "tools"), ("mixed", "tools"), ("uncallable", None)],
)
async def test_tools_are_listed_and_their_adapter_advised_if_a_step_can_call_them(path, adapter):
    report = await check(f"{mcp_url()}/{path}", max_sessions=1)
    assert (set(report.tools), report.settings.get("adapter")) == (OFFICE_TOOLS, adapter)
    assert (report.problem, report.drawn_actions) == (None, [])


def test_a_unions_variants_are_shown():
    shown = rollout("check", f"{mcp_url()}/union", "--max-sessions", 1).stdout
    assert "one of move(kind, steps), flag(kind, finding), stop(kind)" in shown


async def test_actions_are_drawn_from_a_union():
    task = {"seed": 4}  # with which the first draw is not "stop"
    report = await check(f"{mcp_url()}/union", policy="random", task=task, max_sessions=1)
    assert len({each["kind"] for each in report.drawn_actions}) > 1
    assert report.replayable


async def test_a_models_instructions_hold_the_whole_union():
    async with Pool(f"{mcp_url()}/union", size=1) as pool:
        served = await pool.schema()
    told = json.loads(Adapter().instructions(served).partition("\n")[2])
    for name in ("Move", "Flag", "Stop"):
        del served["action"]["$defs"][name]["properties"]["metadata"]
    assert told == served["action"]


async def test_an_id_that_a_policy_could_act_on_is_random_until_it_is_declared():
    options = {"actions": [{"steps": 1}], "max_sessions": 1}
    report = await check(f"{mcp_url()}/ids", **options)
    assert (report.volatile, report.random_fields, report.replayable) == ([], ["notes"], False)
    options["adapter"] = Adapter(volatile={"notes.id"})
    assert (await check(f"{mcp_url()}/ids", **options)).replayable is True
    assert (await check(f"{mcp_url()}/dice", **options)).replayable is False
