"""An env server that starts at once and dies on request: `mortal_server.py FOLDER PORT`.

Its nth start in FOLDER leaves its id in `n.life`, and follows the nth word of `LIVES`, or the last:
`serve`; `gated`, which first waits for the file `go`; `fail`, which does too and then exits;
`brief`, which exits 0.1 s after its first `/health`; `fragile`, which a reset kills.
It holds one env over HTTP, and one for each WebSocket. An action may have `exit` and `sleep`.
"""

import itertools
import json
import os
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


def die(why):
    print(why, flush=True)
    os._exit(3)


class Env:
    seed = None
    total = 0

    def answer(self, kind, data):
        if kind == "reset":
            if life == "fragile":
                die("the reset crashed")
            self.seed, self.total = data.get("seed"), 0
        elif kind == "step":
            if data.get("exit"):
                die("the action crashed")
            time.sleep(data.get("sleep", 0))
            self.total += 1
        seen = {"seed": self.seed, "total": self.total}
        return {"observation": seen, "reward": float(kind == "step"), "done": self.total >= 2}


def converse(socket):
    env = Env()
    with suppress(ConnectionClosed):
        while (message := json.loads(socket.recv()))["type"] != "close":
            kind = "state" if message["type"] == "state" else "observation"
            data = env.answer(message["type"], message.get("data", {}))
            socket.send(json.dumps({"type": kind, "data": data}))


def route(socket, request):
    if life == "brief" and request.path == "/health":
        threading.Timer(0.1, die, ["out of memory"]).start()
    if request.path == "/schema":
        return socket.respond(200, json.dumps({"action": {"properties": {}}}))
    if request.path != "/ws":
        return socket.respond(200 if request.path == "/health" else 404, "{}")


class OverHttp(BaseHTTPRequestHandler):
    env = Env()

    def do_GET(self):
        self.reply(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        data = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(200, self.env.answer(self.path[1:], data.get("action", data)))

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def take_number(folder):
    (mine := folder / f"{os.getpid()}.new").write_text(str(os.getpid()))
    for number in itertools.count():
        with suppress(FileExistsError):
            os.link(mine, folder / f"{number}.life")
            return number


if __name__ == "__main__":
    folder, port = Path(sys.argv[1]), int(sys.argv[2])
    lives = os.environ.get("LIVES", "serve").split()
    life = lives[min(take_number(folder), len(lives) - 1)]
    print("loading", flush=True)
    while life in ("gated", "fail") and not (folder / "go").exists():
        time.sleep(0.01)
    if life == "fail":
        die("no GPU found")
    if os.environ.get("TRANSPORT") == "http":
        ThreadingHTTPServer(("127.0.0.1", port), OverHttp).serve_forever()
    serve(converse, "127.0.0.1", port, process_request=route).serve_forever()
