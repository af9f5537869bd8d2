"""MCP envs and unions of actions in the three hooks, with real trl and a real openenv server."""

import pytest

from rollout import Adapter
from rollout.agents.action_spec import ActionSpec
from rollout.trainers.trl import Rollouts, ToolEnvs
from rollout.trainers.trl.tool_methods import tools_in
from rollout_envs.adapters.tools import CallTool, Tool, ToolsObservation
from tests.support.history import seeds
from tests.support.mcp_server import OFFICE_TOOLS, WORK, mcp_url
from tests.support.trl_async import by_async_loop
from tests.support.trl_rigs import chat_tokenizer, make_trainer, tool_call, tools_shown

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:You are using")]

SETTINGS = {
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "num_generations": 2,
    "max_completion_length": 900,
}


def in_turn(calls, seen):
    """A script that makes these calls. Each prompt joins `seen`."""

    def script(text):
        seen.append(text)
        made = text.count("<|im_start|>assistant") - 1
        return tool_call(calls[made][0], **calls[made][1]) if made < len(calls) else "done"

    return script


def train(out, env, calls, tasks=None):
    """The trainer after one step, and every prompt that its model got."""
    seen, hooks = [], {"environment_factory": env}
    if isinstance(env, Rollouts):
        hooks = {"rollout_func": env, "reward_funcs": env.reward}
    with env:
        dataset, script = env.dataset(tasks or seeds(2)), in_turn(calls, seen)
        trainer = make_trainer(
            out, dataset, tokenizer=chat_tokenizer(), script=script, settings=SETTINGS, **hooks
        )
        trainer.train()
    return trainer, seen


@pytest.mark.parametrize("hook", [Rollouts, ToolEnvs])
@pytest.mark.parametrize("adapter", [None, "tools", "tests.support.clients:ToolClient"])
def test_the_model_is_told_the_tools_and_its_calls_are_made(hook, adapter, tmp_path):
    trainer, seen = train(tmp_path, hook(f"{mcp_url()}/subclass", adapter=adapter), WORK)
    assert (trainer.logged("reward"), trainer.logged("episodes/tool_errors")) == ([2], [1])
    assert all(f'"name": "{name}"' in seen[0] for name in OFFICE_TOOLS)
    assert '"maximum": 500' in seen[0]
    assert "\nsent hi" in seen[-1] and "structured_content" not in seen[-1]


def test_trls_prompt_holds_a_tools_whole_schema(tmp_path):
    _, seen = train(tmp_path, ToolEnvs(f"{mcp_url()}/stock"), [])
    fields = tools_shown(seen[0])["report"]["parameters"]["properties"]
    finding = fields["findings"]["items"]["properties"]
    assert (fields["findings"]["maxItems"], fields["limit"]["default"]) == (3, 7)
    assert (finding["line"]["minimum"], finding["line"]["maximum"]) == (1, 500)
    assert (finding["severity"]["enum"], finding["severity"]["default"]) == (["low", "high"], "low")


def test_a_union_is_one_tool_for_each_model(tmp_path):
    calls = [("move", {"steps": 2}), ("flag", {"finding": {"line": 9}}), ("stop", {})]
    trainer, seen = train(tmp_path, ToolEnvs(f"{mcp_url()}/union"), calls)
    tools = tools_shown(seen[0])
    assert (set(tools), tools["move"]["description"]) == ({"move", "flag", "stop"}, "Walk.")
    assert list(tools["move"]["parameters"]["properties"]) == ["steps"]
    assert tools["flag"]["parameters"]["properties"]["finding"]["required"] == ["line"]
    episode = trainer.environments[0].episode
    assert [step.action for step in episode.steps] == [{"kind": k, **given} for k, given in calls]
    assert (episode.outcome, episode.reward) == ("done", 3)


def test_an_action_beside_the_tools_is_a_tool_too(tmp_path):
    trainer, seen = train(tmp_path, ToolEnvs(f"{mcp_url()}/mixed"), [("submit", {"answer": "1"})])
    assert set(tools_shown(seen[0])) == {*OFFICE_TOOLS, "submit"}
    assert trainer.logged("reward") == [5]


def test_rollouts_lists_the_tools_of_its_first_task(tmp_path):
    tasks = [{"scenario": "shop"}] * 2
    trainer, seen = train(tmp_path, Rollouts(f"{mcp_url()}/proxy"), [("search_shop", {})], tasks)
    assert "search_shop" in seen[0] and trainer.logged("reward") == [1]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("instructions", [None, "Call things."])
def test_the_async_loop_plays_with_tools(instructions, native, tmp_path):
    seen = []
    arguments = f"{mcp_url()}/subclass", tmp_path, seeds(2), in_turn(WORK, seen), 1, ()
    played = by_async_loop(*arguments, instructions=instructions, native_tools=native)
    assert played.logged("episodes/tool_errors") == [1]
    assert ("Hand in the findings." in seen[0]) == (native or instructions is None)
    assert any("\nsent hi" in each for each in seen)


async def test_awkward_names_and_schemas_become_tools():
    async def act(env, action):
        return action

    schema = {
        "properties": {"from": {"$ref": "#/$defs/tree"}, "self": True},
        "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    }
    names = ["reset", "tool_reset", "episode", "_x"]
    listing = ToolsObservation(tools=[Tool(name=name, input_schema=schema) for name in names])
    tools = tools_in(ActionSpec(Adapter(), tools=listing.openai_tools()))
    assert list(tools) == ["tool_reset", "tool_tool_reset", "tool_episode", "tool__x"]
    assert tools["tool_reset"].parameters == {"type": "object", **schema}
    arguments = {"from": [], "self": 1}
    made = await tools["tool_reset"].method("tool_reset", act)(None, **arguments)
    assert made == CallTool(tool_name="reset", arguments=arguments)
