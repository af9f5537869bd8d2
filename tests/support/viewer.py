"""The real `rollout view`, and a run with everything that a transcript can show."""

import base64
import json
import struct
import urllib.parse
import urllib.request
import zlib
from contextlib import contextmanager

import anyio

import rollout
from tests.support import forks, runs
from tests.support.chat_server import chat_server, completion


@contextmanager
def viewing(*arguments):
    with runs.started("view", *arguments, python=forks.python()) as process:
        url = process.stdout.readline().strip()
        assert url, process.stderr.read()
        yield url


def ask(url, path, headers=(), **query):
    request = urllib.request.Request(
        f"{url}{path}?{urllib.parse.urlencode(query)}", headers=dict(headers)
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        text = response.read().decode()
    return json.loads(text) if path else text


def png():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    pixels = b"".join(b"\0" + bytes([y * 4, 90, 200]) * 96 for y in range(64))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 96, 64, 8, 2, 0, 0, 0))
    whole = (
        b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")
    )
    return base64.b64encode(whole).decode()


class Picture:
    def reset(self):
        self.turn = 0
        return {"question": "What colour is it?", "screen": png()}

    def step(self, colour: str):
        self.turn += 1
        return {"said": colour}, 0.5, self.turn == 2


def chat_run(out, **options):
    """A model that thinks, slips once, and then answers twice."""

    def answer(body):
        if len(body["messages"]) == 2:
            return completion("Hmm.", message={"reasoning": "It may be <b>blue</b>."})
        return '<think>Surely blue.</think>{"action": "blue"}'

    async def play():
        async with chat_server(answer) as server:
            policy = rollout.ModelPolicy(
                "m", base_url=server.url, reprompts=1, images=True, system="Look hard.", **options
            )
            await rollout.run(rollout.Local(Picture), policy, episodes=2, out=out)

    anyio.run(play)
    return out
