"""Python processes that start at once, as forks of one that has imported the slow libraries.

A fork has its own arguments, folder, variables, streams and exit code, and imports our modules
itself. It does not get its caller's signals or limits: a test of those starts Python anew.

`python forks.py KIND ARGUMENTS` stands in for `python ARGUMENTS`, so this file imports little.
"""

import json
import os
import select
import socket
import sys
from contextlib import contextmanager, suppress

FOLDER = "ROLLOUT_TEST_FORKS"
LIBRARIES = {
    "client": "aiohttp.web anyio._backends._asyncio click ddsketch filelock jinja2 pydantic.fields "
    "pydantic.main pydantic.type_adapter pydantic.types rich.console rich.live rich.progress "
    "rich.table structlog tenacity websockets.asyncio.client websockets.asyncio.server",
    "server": "openenv.core.env_server uvicorn uvicorn.lifespan.on uvicorn.loops.auto "
    "uvicorn.protocols.http.auto uvicorn.protocols.websockets.auto",
}


def available():
    return FOLDER in os.environ


def python(kind="client"):
    """The start of a command line that does what `python` does with a script or with `-m`."""
    return [sys.executable, "-IS", __file__, kind] if available() else [sys.executable]


class Fork:
    """The part of `Popen` that `Server` needs. It leads a process group, and dies with us."""

    def __init__(self, kind, arguments, *, cwd, env, streams):
        self.returncode = None
        self._line = socket.socket(socket.AF_UNIX)
        self._line.connect(os.path.join(os.environ[FOLDER], kind))
        socket.send_fds(self._line, [b"."], streams)
        self._line.sendall(json.dumps([arguments, str(cwd), env]).encode() + b"\n")
        self.pid = self._number()

    def poll(self, timeout=0):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._line, select.POLLIN)
            if waiting.poll(None if timeout is None else timeout * 1000):
                self.returncode = self._number()
                self._line.close()
        return self.returncode

    def wait(self, timeout=None):
        assert self.poll(timeout) is not None, f"process {self.pid} is still running"
        return self.returncode

    def _number(self):
        return int(self._line.recv(12, socket.MSG_WAITALL))


@contextmanager
def parents():
    """Makes forks available to this process and its children. Nothing is imported until asked."""
    import subprocess
    import tempfile
    from contextlib import ExitStack

    with tempfile.TemporaryDirectory(prefix="forks") as folder, ExitStack() as stack:
        for kind in LIBRARIES:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(os.path.join(folder, kind))
                listener.listen(128)
                command = [sys.executable, "-P", __file__, "--parent", kind, str(listener.fileno())]
                parent = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,  # it ends when this closes
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    process_group=0,
                )
                stack.enter_context(parent)
        os.environ[FOLDER] = folder
        stack.callback(os.environ.pop, FOLDER)
        yield


def _serve(kind, listener):
    """Returns only in a fork, with the line to the process that asked for it."""
    import gc
    import importlib
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    libraries = LIBRARIES[kind].split()
    sys.modules["gradio"] = None  # as in this package's __init__
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        while libraries:
            with suppress(ImportError):
                importlib.import_module(libraries.pop(0))
        gc.freeze()
        line, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return line
        line.close()
    os._exit(0)


def _supervise(line):
    """Forks again, to tell the caller how it ends. Returns the request, in the new process."""
    import signal
    import threading

    _, streams, _, _ = socket.recv_fds(line, 1, 3)
    with line.makefile("rb") as reader:
        request = json.loads(reader.readline())
    if not (pid := os.fork()):
        os.setpgid(0, 0)
        line.sendall(b"%12d" % os.getpid())
        line.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return request

    def kill_when_abandoned():
        with suppress(OSError):
            line.recv(1)
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    try:
        for stream in streams:
            os.close(stream)
        threading.Thread(target=kill_when_abandoned).start()
        line.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(arguments, cwd, env):
    import runpy

    def read_at_start(variables):
        names = (name for name in variables if name.startswith(("PYTHON", "SSL_", "LC_", "LANG")))
        return {name: variables[name] for name in names if name != "PYTHONPATH"}

    os.chdir(cwd)
    as_module = arguments[0] == "-m"
    if read_at_start(env) != read_at_start(os.environ) or (arguments[0][0] == "-") != as_module:
        os.execve(sys.executable, [sys.executable, *arguments], env)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = arguments[as_module:]
    if as_module:
        sys.path.insert(0, cwd)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--parent":
        _become(*_supervise(_serve(sys.argv[2], socket.socket(fileno=int(sys.argv[3])))))
    else:
        here = {"cwd": os.getcwd(), "env": dict(os.environ), "streams": [0, 1, 2]}
        code = Fork(sys.argv[1], sys.argv[2:], **here).wait()
        sys.exit(code if code >= 0 else 128 - code)
