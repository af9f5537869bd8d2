"""A tool loop on the anthropic SDK, with streamed replies."""

import json

from anthropic import AsyncAnthropic
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client


async def agent(context):
    async with (
        AsyncAnthropic(base_url=context.base_url, api_key=context.api_key) as client,
        streamable_http_client(context.mcp_url) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.inputSchema}
            for tool in (await session.list_tools()).tools
        ]
        messages = [{"role": "user", "content": json.dumps(context.observation)}]
        while True:
            async with client.messages.stream(
                model=context.model,
                max_tokens=1024,
                system="Use the tools.",
                tools=tools,
                messages=messages,
            ) as stream:
                text = "".join([each async for each in stream.text_stream])
                reply = await stream.get_final_message()
            if reply.stop_reason != "tool_use":
                return text
            results = []
            for use in (block for block in reply.content if block.type == "tool_use"):
                result = await session.call_tool(use.name, use.input)
                content = [{"type": "text", "text": part.text} for part in result.content]
                results.append({"type": "tool_result", "tool_use_id": use.id, "content": content})
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
