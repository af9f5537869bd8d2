"""Servers in processes of their own, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import deque
from pathlib import Path

import anyio

from tests.support import forks

ROOT = Path(__file__).parents[2]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_reserved = deque()


def free_port():
    """A port that refuses connections until the test listens on it."""
    probe = socket.socket()
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
    if sys.platform == "linux" and "PYTEST_XDIST_WORKER" in os.environ:
        # While it stays bound, Linux gives it to no other worker, yet lets a server ask for it.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        _reserved.append(probe)
        if len(_reserved) > 64:
            _reserved.popleft().close()
    else:
        probe.close()
    return port


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


async def until(condition, timeout=60):
    with anyio.fail_after(timeout):
        while not condition():
            await anyio.sleep(0.005)


def http_get(url):
    with _direct.open(url, timeout=10) as response:
        return response.read()


class Server:
    """`app` is `module:factory`, run by uvicorn. It can be killed and started on the same port."""

    def __init__(self, app, *uvicorn_args, env=None, python=sys.executable, health="/health"):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [python, "-m", "uvicorn", "--factory", app, "--port", str(self.port)]
        self._command += ["--log-level", "warning", *uvicorn_args]
        self._env = {**os.environ, **(env or {})}
        self._health = health
        self.process = None

    def start(self):
        with tempfile.TemporaryFile() as log:
            self.process = self._spawn(log)
            try:
                wait_until(lambda: self.process.poll() is not None or self._healthy(), 180)
                log.seek(0)
                assert self.process.poll() is None, log.read().decode()
            except BaseException:
                self.stop()
                raise
        return self

    def stop(self, how=signal.SIGKILL):
        if self.process.poll() is None:
            os.killpg(self.process.pid, how)
        self.process.wait(60)

    def _spawn(self, log):
        program, *arguments = self._command
        where = {"cwd": ROOT, "env": self._env}
        if forks.available() and program == sys.executable:
            return forks.Fork("server", arguments, streams=[0, log.fileno(), log.fileno()], **where)
        return subprocess.Popen(self._command, stdout=log, stderr=log, process_group=0, **where)

    def _healthy(self):
        try:
            return bool(http_get(self.url + self._health))
        except OSError:
            return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.stop()
