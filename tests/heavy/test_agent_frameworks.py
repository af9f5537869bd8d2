"""A published agent framework is recorded call for call, while the env's links are cut."""

from tests.support.agent_runs import play_under_cuts


async def test_the_openai_agents_sdk(openenv_url, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from tests.support.real_agents.agents_sdk import agent

    counts = await play_under_cuts(agent, openenv_url, tmp_path, episodes=12, length=10)
    assert counts["recorded"] == counts["seen"] == 132
