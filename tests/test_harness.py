"""The helpers that other tests take on trust."""

import os
import socket
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.conftest import pytest_xdist_auto_num_workers
from tests.support import forks
from tests.support.processes import ROOT, free_port, wait_until


@pytest.mark.parametrize("more", [{}, {"PYTHONOPTIMIZE": "1"}], ids=["forked", "started anew"])
def test_a_fork_acts_as_python_does(tmp_path, more):
    (tmp_path / "echo.py").write_text(
        "import atexit, os, sys\n"
        "atexit.register(print, 'bye', file=sys.stderr)\n"
        "print(sys.argv[1:], input(), os.environ['WORD'], __debug__, 'rollout' in sys.modules)\n"
        "sys.exit(3)\n"
    )
    env = {**os.environ, "WORD": "set", **more}
    command = [*forks.python(), "-m", "echo", "a b"]
    done = subprocess.run(command, input=b"typed", env=env, cwd=tmp_path, capture_output=True)
    assert done.stdout.decode() == f"['a b'] typed set {not more} False\n"
    assert (done.returncode, done.stderr) == (3, b"bye\n")


def test_a_fork_ends_with_the_process_that_stands_for_it(tmp_path):
    script = tmp_path / "idle.py"
    script.write_text("import os, signal\nprint(os.getpid(), flush=True)\nsignal.pause()\n")
    with subprocess.Popen([*forks.python(), script], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.kill()
    wait_until(lambda: not psutil.pid_exists(pid))


def test_a_free_port_refuses_until_it_is_listened_on():
    address = ("127.0.0.1", free_port())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.create_server(address):
        socket.create_connection(address).close()


@pytest.mark.parametrize(
    ("folder", "paths", "parallel"),
    [
        (".", ["tests"], True),
        (".", ["tests/pool", "tests/test_docs.py"], True),
        (".", ["tests/test_docs.py::test_examples_run"], False),
        (".", ["tests/pool", "tests/heavy/"], False),
        ("tests/heavy", ["test_ray.py", "test_trl.py::test_it"], False),
    ],
)
def test_heavy_tests_and_single_files_get_no_workers(folder, paths, parallel):
    config = SimpleNamespace(args=paths, invocation_params=SimpleNamespace(dir=ROOT / folder))
    assert bool(pytest_xdist_auto_num_workers(config)) == parallel
