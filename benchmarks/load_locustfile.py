"""The episodes of `rollout load`, as a Locust user. Run by `benchmarks.load_locust`."""

import json
import os
import time

import websocket
from locust import User, events, task

STEPS = int(os.environ["STEPS"])
REUSE = bool(os.environ["REUSE"])
RESET = json.dumps({"type": "reset", "data": {}})
STEP = json.dumps({"type": "step", "data": {"add": 1}})
CLOSE = json.dumps({"type": "close"})


class Episodes(User):
    socket = None

    @task
    def episode(self):
        started = time.perf_counter()
        if (socket := self.socket) is None:
            # Its UTF-8 check is pure Python, and a lock is needless here: both are off to be fair.
            socket = websocket.create_connection(
                self.host, skip_utf8_validation=True, enable_multithread=False, http_no_proxy=["*"]
            )
            self.record("connect", started)
        self.ask(socket, "reset", RESET)
        for _ in range(STEPS):
            self.ask(socket, "step", STEP)
        self.record("episode", started)
        if REUSE:
            self.socket = socket
        else:
            self.leave(socket)

    def on_stop(self):
        if self.socket is not None:
            self.leave(self.socket)

    def leave(self, socket):
        socket.send(CLOSE)
        socket.recv()  # the server's close frame, which says that the slot is free
        socket.shutdown()

    def ask(self, socket, name, message):
        started = time.perf_counter()
        socket.send(message)
        reply = json.loads(socket.recv())
        assert reply["type"] == "observation"
        self.record(name, started)

    def record(self, name, started):
        elapsed = 1000 * (time.perf_counter() - started)
        events.request.fire(request_type="ws", name=name, response_time=elapsed, response_length=0)


@events.test_start.add_listener
def start(environment, **_):
    environment.cpu_before = time.process_time()  # imports are not counted on either side


@events.test_stop.add_listener
def stop(environment, **_):
    cpu_seconds = time.process_time() - environment.cpu_before
    steps = environment.stats.get("step", "ws").num_requests
    print(json.dumps({"steps": steps, "cpu_seconds": cpu_seconds}), flush=True)
