"""Agents on the vendors' own SDKs are recorded call for call, while the env's links are cut."""

from tests.support.agent_runs import OPENAI_LOOP, play_under_cuts


async def test_a_program_on_the_openai_sdk(openenv_url, tmp_path):
    counts = await play_under_cuts(
        OPENAI_LOOP, openenv_url, tmp_path, episodes=2, length=30, side_calls=1
    )
    assert counts["recorded"] == counts["seen"] == 64


async def test_a_streaming_loop_on_the_anthropic_sdk(openenv_url, tmp_path):
    from tests.support.real_agents.anthropic_loop import agent  # slow to import

    counts = await play_under_cuts(agent, openenv_url, tmp_path, episodes=8, length=8)
    assert counts["recorded"] == counts["seen"] == 72


async def test_the_calls_of_a_lost_attempt_are_counted(openenv_url, tmp_path):
    from tests.support.real_agents.anthropic_loop import agent

    counts = await play_under_cuts(agent, f"{openenv_url}/unseeded", tmp_path, episodes=8, length=8)
    assert counts["restarts"] and counts["seen"] > counts["recorded"] == 72
