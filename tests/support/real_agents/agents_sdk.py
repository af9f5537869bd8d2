"""An agent of the OpenAI Agents SDK, with its own MCP client and its default Responses API."""

import json

from agents import Agent, OpenAIProvider, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


async def agent(context):
    async with (
        AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client,
        MCPServerStreamableHttp({"url": context.mcp_url}, client_session_timeout_seconds=60) as env,
    ):
        player = Agent("player", instructions="Use the tools.", mcp_servers=[env])
        config = RunConfig(
            model=context.model,
            model_provider=OpenAIProvider(openai_client=client),
            tracing_disabled=True,
        )
        task = json.dumps(context.observation)
        return (await Runner.run(player, task, run_config=config, max_turns=100)).final_output
