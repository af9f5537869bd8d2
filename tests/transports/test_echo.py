"""A launched server's output, on our stderr."""

import os
import sys

import pytest

from rollout import Command, ConnectFailed
from rollout_transports import output
from rollout_transports.replicas import running
from tests.support.processes import until, wait_until
from tests.transports.test_launchers import SECRET, health

SERVE = """
import http.server, os, pathlib, signal, sys, threading, time
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def log_message(self, *args):
        pass
def serve():
    server = http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Health)
    threading.Thread(target=server.serve_forever).start()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def script(folder, text, **env):
    return Command([sys.executable, "-c", SERVE + text], cwd=folder, env=env)


def launched(command, echoes=True):
    command.echoes = echoes
    return running(command, timeout=60, connect_timeout=10)


@pytest.fixture
def stderr(capsys):
    seen = []
    return lambda: seen.append(capsys.readouterr().err) or "".join(seen)


async def test_lines_come_as_they_are_written_and_can_do_no_harm(tmp_path, stderr):
    text = r"""
signal.signal(signal.SIGTERM, lambda *_: (print("bye", end=""), os._exit(0)))
print("early")
serve()
print("key", os.environ["API_KEY"][:4], end="")
wait_for("go")
print(os.environ["API_KEY"][4:], "\x1b[31mred\x1b[0m \x1b]0;title\x07", file=sys.stderr)
print(*os.environ["PEM_KEY"].split(), sep="\n> ")
"""
    async with launched(script(tmp_path, text, API_KEY=SECRET, PEM_KEY="first-half\nsecond-half")):
        assert stderr() == "early\n"
        (tmp_path / "go").touch()
        await until(lambda: stderr().count("\n") == 4)
    assert stderr() == "early\nkey *** red \ufffd]0;title\ufffd\n***\n> ***\nbye\n"


async def test_nothing_is_echoed_unasked(tmp_path, stderr):
    async with launched(Command(health(tmp_path)), echoes=False):
        pass
    assert not stderr()


async def test_a_failed_start_shows_each_line_once(tmp_path, stderr):
    with pytest.raises(ConnectFailed, match="no GPU found") as caught:
        await launched(Command(health(tmp_path, "crash"))).__aenter__()
    shown = stderr().splitlines() + str(caught.value).splitlines()[1:]
    assert shown[1:] == [*(f"line {number}" for number in range(5000)), "no GPU found"]


async def test_a_slow_start_is_echoed_before_it_ends(tmp_path, monkeypatch):
    class Stderr:
        def write(self, text):
            (tmp_path / text.strip()).touch()

        def flush(self):
            pass

    monkeypatch.setattr(output, "_HELD_FOR", 0.1)
    monkeypatch.setattr(sys, "stderr", Stderr())
    async with launched(script(tmp_path, "print('loading'); wait_for('loading'); serve()")):
        pass


async def test_a_flood_stalls_nobody_and_is_not_kept(tmp_path, stderr):
    text = """
serve()
pathlib.Path("pid").write_text(str(os.getpid()))
wait_for("go")
sys.stdout.write(("x" * 99 + "\\n") * 200_000 + "end\\n")
pathlib.Path("done").touch()
wait_for("again")
print("more")
"""
    async with launched(script(tmp_path, text)):
        (tmp_path / "go").touch()
        wait_until((tmp_path / "done").exists)  # with our loop blocked
        await until(lambda: stderr().endswith("end\n"))
        (tmp_path / "again").touch()
        await until(lambda: stderr().endswith("end\nmore\n"))
        assert os.stat(f"/proc/{(tmp_path / 'pid').read_text()}/fd/1").st_size == len("more\n")
    assert "bytes of output skipped" in stderr() and len(stderr()) < 2**20
