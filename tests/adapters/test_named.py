"""Each named adapter against a real server with its fields, with the link being cut."""

import pickle

import pytest
from pydantic import BaseModel

from rollout import EpisodeLost, InvalidAction, Pool, collect
from rollout.adapters import (
    CallTool,
    CodeFixerAction,
    KernelAction,
    KernelState,
    ListTools,
    ToolsAdapter,
)
from rollout.testing import FaultRelay
from tests.support.codesensei import codesensei
from tests.support.history import advance, origin, seeds
from tests.support.named_server import named_url

EPISODES = 24


async def play_under_cuts(url, adapter, reply, *, max_steps=None, episodes=EPISODES, **options):
    """`reply` stands for a model: it gets the rendered observation and returns text."""
    async with (
        FaultRelay(url, rate=0.08, seed=3) as relay,
        Pool(relay.url, size=6, adapter=adapter, **options) as pool,
    ):

        async def policy(episode):
            text = pool.adapter.render(episode.observation)
            return pool.adapter.parse(reply(text, len(episode.steps)))

        tasks = seeds(episodes)
        async with collect(pool, policy, tasks, max_steps=max_steps, restarts=30) as groups:
            played = [episode async for group in groups for episode in group.episodes]
        assert len(played) == episodes
        assert relay.injected.total() >= 3
        return played, pool.stats()


def assert_genuine(episodes, field, *, seeded=True, chain_of=lambda seen: seen.chain):
    for episode in episodes:
        chain = origin(episode.task["seed"] if seeded else None)
        assert episode.first.observation.chain == chain
        for step in episode.steps:
            chain = advance(chain, field(step.action))
            assert chain_of(step.observation) == chain


async def test_kernel_restarts_a_cut_episode_and_never_replays():
    episodes, stats = await play_under_cuts(
        f"{named_url()}/kernel", "kernel", lambda text, turn: f"Try:\n```python\nv = {turn}\n```"
    )
    assert_genuine(episodes, lambda action: action.code)
    assert {(each.outcome, len(each.steps)) for each in episodes} == {("done", 4)}
    assert stats.replays == 0 < stats.lost
    last = episodes[0].observation
    assert last.kernel_ms == pytest.approx(1 / last.speedup)


async def test_kernel_takes_its_reset_arguments_and_never_sends_metadata():
    class TheirAction(BaseModel):
        code: str
        metadata: dict = {}

    async with (
        Pool(f"{named_url()}/kernel", size=1, adapter="kernel") as pool,
        pool.session() as env,
    ):
        first = await env.reset(seed=1, task_id="level2/1_Conv", split="eval")
        assert pool.adapter.render(first.observation) == "Speed up level2/1_Conv."
        ours, plain = KernelAction(code="a"), {"code": "b", "metadata": {"x": 1}}
        for action in (ours, plain, TheirAction(code="c", metadata={"x": 1})):
            assert (await env.step(action)).observation.correct
        with pytest.raises(InvalidAction, match="code"):
            await env.step({"source": "d"})
        state = await env.state()
    assert isinstance(state, KernelState)
    assert (state.task_id, state.step_count, state.best_speedup) == ("level2/1_Conv", 3, 1.5)


async def test_an_infrastructure_fault_is_lost_and_not_scored():
    async def policy(episode):
        return {"code": "break the GPU" if episode.steps else "fine"}

    async with (
        Pool(f"{named_url()}/kernel", size=1, adapter="kernel") as pool,
        collect(pool, policy, seeds(1), restarts=1, penalty=-1) as groups,
    ):
        [episode] = (await anext(groups)).episodes
    assert (episode.outcome, episode.reward, episode.attempts) == ("lost", None, 2)
    assert "no GPU" in str(episode.error)


async def test_benchmark_replays_although_its_ids_and_clock_change():
    episodes, stats = await play_under_cuts(
        f"{named_url()}/benchmark",
        "benchmark",
        lambda text, turn: f'{{"wait_seconds": 0.00{turn}}}',
        max_steps=5,
    )
    assert_genuine(episodes, lambda action: action.wait_seconds)
    assert {(each.outcome, each.reward) for each in episodes} == {("truncated", None)}
    assert stats.lost == 0 < stats.replays


async def test_benchmark_over_stock_http():
    url = f"{named_url()}/benchmark"
    async with Pool(url, size=1, adapter="benchmark", transport="http") as pool:  # noqa: SIM117
        async with pool.session() as env:
            await env.reset()
            assert (await env.step({"wait_seconds": 0.5})).observation.waited_seconds == 0.5


async def test_code_fixer_finds_done_and_reward_inside_the_observation():
    episodes, stats = await play_under_cuts(
        f"{named_url()}/code_fixer", "code_fixer", lambda text, turn: '{"type": "run_tests"}'
    )
    assert_genuine(episodes, lambda action: action.type, seeded=False)
    assert {(each.outcome, each.reward) for each in episodes} == {("done", 1.0)}
    assert stats.lost == 0 < stats.replays


async def test_code_fixer_goes_on_after_an_idle_drop_with_1011():
    async with (
        FaultRelay(f"{named_url()}/code_fixer") as relay,
        Pool(relay.url, size=1, adapter="code_fixer") as pool,
        pool.session() as env,
    ):
        await env.reset()
        await env.step({"type": "run_tests"})
        relay.cut(1011)
        seen = (await env.step(CodeFixerAction(type="edit", payload="x = 2"))).observation
        assert (seen.steps, seen.code, pool.stats().replays) == (2, "x = 2", 1)


async def test_math_keeps_every_field():
    episodes, stats = await play_under_cuts(
        f"{named_url()}/math",
        "math",
        lambda text, turn: rf'\frac{{8}}{{2}}: {{"answer": "{turn}"}}',
    )
    assert_genuine(episodes, lambda action: action.answer)
    assert {(each.outcome, each.reward) for each in episodes} == {("done", 1.0)}
    assert episodes[0].first.observation.question == "2 + 2?"
    assert episodes[0].steps[0].metadata == {"grader": "exact"}
    assert stats.lost == 0 < stats.replays


async def test_math_dumps_a_model_whole_and_describes_the_servers_action():
    class Answer(BaseModel):
        answer: str
        unit: str | None = None

    async with Pool(f"{named_url()}/math", size=1, adapter="math") as pool, pool.session() as env:
        await env.reset()
        assert (await env.step(Answer(answer="4"))).observation.sent == ["answer", "unit"]
        told = pool.adapter.instructions(await pool.schema())
    assert '"answer"' in told
    assert "metadata" not in told


def mend(text, turn):
    assert "test_add: expected 3, got -1" in text
    return f"```py\ndef add(a, b):\n    return {'a + b' if turn == 3 else turn}\n```"


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_codesensei(transport):
    async with codesensei() as server:
        episodes, stats = await play_under_cuts(server.url, "codesensei", mend, transport=transport)
    assert_genuine(episodes, lambda action: action.proposed_fix, seeded=False)
    assert {(each.outcome, each.reward) for each in episodes} == {("done", 0.5)}
    assert all(fix.endswith("a + b" if turn == 3 else str(turn)) for _, turn, fix in server.fixes)
    assert stats.replays > 0 if transport == "ws" else stats.lost > 0


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_codesensei_adopts_the_servers_session_id(transport):
    async with (
        codesensei() as server,
        Pool(server.url, size=1, adapter="codesensei", transport=transport) as pool,
        pool.session() as env,
    ):
        first = await env.reset()
        await env.step({"proposed_fix": "pass"})
        state = await env.state()
    assert [state.session_id] == [first.observation.session_id] == list(server.sessions)
    assert state.attempt == 1


def push(text, turn):
    return f'<tool_call>{{"name": "push", "arguments": {{"word": "w{turn}"}}}}</tool_call>'


@pytest.mark.parametrize("replayable", [None, True])
async def test_tools_replay_only_when_allowed(replayable):
    adapter = pickle.loads(pickle.dumps(ToolsAdapter(replayable=replayable)))
    episodes, stats = await play_under_cuts(
        f"{named_url()}/tools", adapter, push, max_steps=4, episodes=16
    )
    assert_genuine(episodes, lambda action: action.arguments["word"], chain_of=adapter.render)
    assert {(each.outcome, len(each.steps)) for each in episodes} == {("truncated", 4)}
    assert (stats.replays > 0, stats.lost > 0) == (bool(replayable), not replayable)


async def test_tools_are_listed_and_called_in_openais_terms():
    async with Pool(f"{named_url()}/tools", size=1, adapter="tools") as pool, pool.session() as env:
        await env.reset(seed=1)
        listing = (await env.step(ListTools())).observation
        call = {"id": "1", "function": {"name": "push", "arguments": '{"word": "a"}'}}
        pushed = await env.step(call)
        failed = await env.step(CallTool(tool_name="explode"))
    schemas = {each["function"]["name"]: each["function"] for each in listing.openai_tools()}
    assert schemas["push"]["description"] == "Add a word to the chain."
    assert schemas["push"]["parameters"]["required"] == ["word"]
    assert schemas["explode"]["parameters"]["properties"] == {}
    assert pool.adapter.render(pushed.observation) == advance(origin(1), "a")
    assert "it blew up" in pool.adapter.render(failed.observation)
    assert "Add a word" in pool.adapter.render(listing)


async def test_a_lost_tool_call_is_not_sent_again():
    async with (
        FaultRelay(f"{named_url()}/tools") as relay,
        Pool(relay.url, size=1, adapter="tools") as pool,
        pool.session() as env,
    ):
        await env.reset()
        relay.plan("after")
        sent = relay.requests
        with pytest.raises(EpisodeLost):
            await env.step({"tool_name": "push", "arguments": {"word": "once"}})
        assert relay.requests == sent + 1
