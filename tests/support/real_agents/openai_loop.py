"""A program with a tool loop on the openai SDK. Its task is on stdin, and its answer on stdout."""

import asyncio
import json
import os
import sys

from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from openai import AsyncOpenAI


async def solve(client, session, task):
    tools = [
        {"type": "function", "function": {"name": tool.name, "parameters": tool.inputSchema}}
        for tool in (await session.list_tools()).tools
    ]
    messages = [{"role": "user", "content": task}]
    plan = await client.chat.completions.create(  # a side call, which is in no later prompt
        model="gpt-5", messages=[{"role": "system", "content": "Make a plan."}, *messages]
    )
    print(plan.choices[0].message.content, file=sys.stderr)
    while True:
        reply = await client.chat.completions.create(model="gpt-5", messages=messages, tools=tools)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = await session.call_tool(
                call.function.name, json.loads(call.function.arguments)
            )
            text = "\n".join(part.text for part in result.content)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})


async def main():
    async with (
        AsyncOpenAI() as client,
        streamable_http_client(os.environ["ROLLOUT_MCP_URL"]) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        print(await solve(client, session, sys.stdin.read()))


if __name__ == "__main__":
    asyncio.run(main())
