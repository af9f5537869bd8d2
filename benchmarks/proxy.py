"""The CPU of a call through a harness's proxy, beside that of a `ModelPolicy`'s own call.

The agents' HTTP clients and the model run in other processes, and the env is a constant in this
one. So this process's CPU time is all rollout's, with each episode's start and end.
"""

import asyncio
import json
import statistics
import sys
import time
from typing import Any

import aiohttp

from .table import at_most, show

EPISODES, CALLS, ROUNDS = 256, 10, 11
SCHEMA = {"action": {"type": "object", "properties": {"guess": {"type": "integer"}}}}
SEEN = {"hint": "the number is higher than that", "low": 1, "high": 100, "turns_left": 7}
INSTRUCTIONS = f"Reply with one JSON object in this schema:\n{json.dumps(SCHEMA['action'])}"


async def chat(session: aiohttp.ClientSession, order: dict[str, Any]) -> None:
    """Make one episode's calls, each with the whole history, as an agent does."""
    path, stream, headers = order["path"], order["stream"], {"x-api-key": order["key"]}
    messages = [{"role": "user", "content": f"{INSTRUCTIONS}\n\n{json.dumps(SEEN)}"}]
    for _ in range(CALLS):
        body = {"model": "m", "stream": stream, "max_tokens": 100}
        body["input" if path == "responses" else "messages"] = messages
        async with session.post(f"{order['url']}/{path}", json=body, headers=headers) as reply:
            assert reply.status == 200 and b"halve" in await reply.read(), await reply.text()
        messages.append({"role": "assistant", "content": order["reply"]})
        messages.append({"role": "user", "content": json.dumps(SEEN)})


async def be_the_clients() -> None:
    """Read an order from each line of stdin, and print its key once its calls are made."""

    async def serve(order: dict[str, Any]) -> None:
        async with aiohttp.ClientSession() as session:
            await chat(session, order)
        print(order["key"], flush=True)

    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async with asyncio.TaskGroup() as tasks:
        async for line in lines:
            tasks.create_task(serve(json.loads(line)))


async def seconds_a_call(policy: Any) -> float:
    import rollout
    from rollout.episodes.loop import EpisodeLoop
    from rollout.episodes.rules import Rules

    class Env:
        steps = 0

        async def reset(self) -> rollout.StepResult:
            return rollout.StepResult(SEEN)

        async def step(self, action: Any) -> rollout.StepResult:
            self.steps += 1
            return rollout.StepResult(SEEN, 0.0, self.steps == CALLS)

    async with policy:
        loop = EpisodeLoop(policy, Rules())
        for _ in range(2):  # the first opens the connections to the model
            episodes = [rollout.Episode({}) for _ in range(EPISODES)]
            began = time.process_time()
            await asyncio.gather(*(loop.play(Env(), each) for each in episodes))
            seconds = time.process_time() - began
    assert all(each.outcome == "done" and len(each.turns) == CALLS for each in episodes)
    return seconds / EPISODES / CALLS


async def compare(url: str, path: str, stream: bool, **options: Any) -> tuple[float, float]:
    """Return the seconds a call of a `ModelPolicy`, and of a `Harness`."""
    import rollout

    from .agent_cost import REPLY

    pipes: Any = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    command = [sys.executable, "-m", "benchmarks.proxy", "--clients"]
    clients: Any = await asyncio.create_subprocess_exec(*command, **pipes)
    waiting: dict[str, asyncio.Future[None]] = {}

    async def listen() -> None:
        async for key in clients.stdout:
            waiting.pop(key.decode().strip()).set_result(None)
        assert not waiting, "the clients failed"

    async def agent(context: Any) -> None:
        order = {"url": context.base_url, "key": context.api_key, "path": path, "stream": stream}
        waiting[context.api_key] = called = asyncio.get_running_loop().create_future()
        clients.stdin.write(json.dumps(order | {"reply": REPLY}).encode() + b"\n")
        await called
        while not context.done:
            await context.step({"guess": 50})

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(listen())
        options |= {"base_url": url, "schema": SCHEMA}
        own = await seconds_a_call(rollout.ModelPolicy("m", **options))
        proxied = await seconds_a_call(rollout.Harness(agent, "m", **options))
        clients.stdin.close()
    await clients.wait()
    return own, proxied


def main() -> None:
    from tests.support.model_server import MODEL
    from tests.support.processes import Server

    cases: dict[str, tuple[str, bool, dict[str, Any]]] = {
        "Chat Completions": ("chat/completions", False, {}),
        "Chat Completions, streamed": ("chat/completions", True, {}),
        "Responses": ("responses", False, {}),
        "Responses, streamed": ("responses", True, {}),
        "Anthropic Messages": ("messages", False, {}),
        "Anthropic Messages, streamed": ("messages", True, {}),
        "Chat Completions, with a tokenizer": ("chat/completions", False, {"tokenizer": MODEL}),
    }
    rounds, rows = 1 if "--quick" in sys.argv else ROUNDS, []
    with Server("benchmarks.agent_cost:stand_in", "--backlog", "4096") as server:
        for name, (path, stream, more) in cases.items():
            pairs = [asyncio.run(compare(server.url, path, stream, **more)) for _ in range(rounds)]
            own, proxied = (
                f"{statistics.median(each) * 1e6:.0f}" for each in zip(*pairs, strict=True)
            )
            ratio = statistics.median(proxied / own for own, proxied in pairs)
            rows.append([name, own, proxied, f"{ratio:.2f}x", at_most(ratio, 2)])
    header = ["the agent calls", "ModelPolicy, µs", "Harness, µs", "ratio", ""]
    show(f"The CPU of a call and its step, at {EPISODES} episodes", header, rows)


if __name__ == "__main__":
    asyncio.run(be_the_clients()) if "--clients" in sys.argv else main()
