"""Plays an agent on the history env under cuts, and checks the run against its model server."""

import json
import shlex
import sys
import threading
from collections import Counter
from functools import partial

import anyio
import psutil

import rollout
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode
from rollout.testing import FaultRelay
from tests.support import real_agents, runs
from tests.support.chat_server import chat_server, completion
from tests.support.history import is_genuine
from tests.support.processes import until

OPENAI_LOOP = shlex.join([sys.executable, f"{real_agents.__path__[0]}/openai_loop.py"])


class HistoryModel:
    """Plays the history env through a tool. Each reply's text has the number of its request."""

    def __init__(self, length):
        self.length, self.sent = length, {}

    def __call__(self, body):
        self.sent[text := f"Reply {len(self.sent)}."] = body
        content = body["messages"][-1]["content"]
        content = content if isinstance(content, str) else content[0]["text"]
        seen, _ = json.JSONDecoder().raw_decode(content)
        if seen["turn"] == self.length or not body.get("tools"):
            return text
        step = {"name": "step", "arguments": json.dumps({"add": int(seen["chain"][-1], 16)})}
        calls = [{"id": f"call_{len(self.sent)}", "type": "function", "function": step}]
        return completion(
            text, message={"tool_calls": calls}, choice={"finish_reason": "tool_calls"}
        )


def started_in(folder):
    """Return the processes whose temporary files are within the folder, whoever their parent is."""
    everyone = psutil.process_iter(["environ"])
    return [it for it in everyone if str(folder) in (it.info["environ"] or {}).get("TMPDIR", "")]


def _own_threads():
    """Leave out the pools of asyncio and anyio, whose idle threads end with the event loop."""
    return {it for it in threading.enumerate() if not it.name.startswith(("asyncio_", "AnyIO"))}


async def play_under_cuts(agent, env_url, folder, *, episodes, length, side_calls=0):
    """Check a run of the agent, and return its counts. A command is run from the command line."""
    model, out, threads = HistoryModel(length), folder / "run", _own_threads()
    async with chat_server(model) as server, FaultRelay(env_url, rate=0.02, seed=1) as relay:
        if callable(agent):
            harness = rollout.Harness(agent, "m", base_url=server.url)
            options = {"episodes": episodes, "reset": {"length": length}, "concurrency": 4}
            await rollout.run(relay.url, harness, out=out, **options)
        else:
            flags = ["--harness-command", agent, "--model", "m", "--base-url", server.url]
            flags += ["--episodes", episodes, "--reset", json.dumps({"length": length})]
            flags += ["--concurrency", 4, "--out", out]
            command = partial(runs.rollout, "run", relay.url, *flags, env={"TMPDIR": str(folder)})
            await anyio.to_thread.run_sync(command)
    await until(lambda: _own_threads() <= threads and not started_in(folder))

    played = [to_episode(row) for row in read_rows(out)]
    assert [(each.outcome, each.error) for each in played] == [("done", None)] * episodes
    for episode in played:
        assert is_genuine(episode, seeded="unseeded" not in env_url)
        assert (len(episode.steps), len(episode.turns)) == (length, length + 1 + side_calls)
        assert episode.answer == episode.turns[-1].text
        # The calls of an attempt that was lost are counted, though its turns are gone.
        assert episode.attempts > 1 or episode.requests["sent"] == len(episode.turns)
        for turn in episode.turns:
            body = model.sent.pop(turn.text)
            assert (body["model"], body["messages"]) == ("m", list(turn.messages))
    assert sum(each.requests["sent"] for each in played) == len(server.bodies)
    assert relay.injected.total() > 0

    exported = runs.rollout("export", out, "--format", "chat", "--out", chats := folder / "chats")
    assert exported.returncode == 0, exported.stderr
    lines = chats.read_text().splitlines()
    said = [it["content"] for line in lines for it in json.loads(line)["messages"] if _is_reply(it)]
    assert sorted(said) == sorted(turn.text for each in played for turn in each.turns)
    reported = runs.rollout("report", out)
    assert played[0].answer in (out / "report.html").read_text(), reported.stderr
    return Counter(
        seen=len(server.bodies),
        recorded=len(server.bodies) - len(model.sent),
        restarts=sum(each.attempts - 1 for each in played),
        env_requests=relay.requests,
        cuts=relay.injected.total(),
    )


def _is_reply(message):
    return message["role"] == "assistant"
