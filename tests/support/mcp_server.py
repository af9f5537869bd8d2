"""One server of the MCP envs for the whole test run, and a model that works in its office."""

import atexit
import functools
import json

from tests.support.chat_server import completion
from tests.support.processes import Server, http_get

OFFICE_TOOLS = {"send", "lookup", "report"}
WORK = [("send", {"word": "hi"}), ("lookup", {}), ("report", {"findings": [{"line": 3}]})]


@functools.cache
def mcp_url():
    server = Server("tests.support.mcp_envs:app").start()
    atexit.register(server.stop)
    return server.url


def seen_by_server(what):
    return json.loads(http_get(f"{mcp_url()}/{what}"))


def calling(name, arguments):
    call = {"id": "c", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return completion(None, message={"tool_calls": [call]})


def working(body):
    """Makes the calls of `WORK`, for a reward of 2, if it has been offered the tools."""
    if {tool["function"]["name"] for tool in body.get("tools", ())} != OFFICE_TOOLS:
        return "I have no tools."
    return calling(*WORK[sum(each["role"] == "tool" for each in body["messages"])])


async def blundering(episode):
    """Does `WORK` after a mistake of its own, which is no error of a tool's."""
    name, arguments = [("no_such_tool", {}), *WORK][len(episode.steps)]
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}
