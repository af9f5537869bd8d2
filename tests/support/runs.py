"""Running the command, reading what it stored, and policies that it can import."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import anyio

from tests.support import forks, history
from tests.support.processes import ROOT

HISTORY = "tests.support.history:policy"


@contextmanager
def started(*arguments, env=(), python=(sys.executable,), **options):
    """The command in a new interpreter, to be watched and signalled."""
    command = [*python, "-m", "rollout", *map(str, arguments)]
    # All three, or in a second checkout it would run the installed one's envs and transports.
    path = os.pathsep.join(str(ROOT / folder) for folder in ("", "envs", "transports"))
    variables = {**os.environ, "PYTHONPATH": path, "COLUMNS": "120", **dict(env)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def rollout(*arguments, **options):
    """The command, run to its end. It is a fork, unless `options` holds more than a fork can."""
    if options.keys() <= {"cwd", "env", "stdin"}:
        options["python"] = forks.python()
    with started(*arguments, **options) as process:
        stdout, stderr = process.communicate(timeout=200)
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def stored(directory):
    path = Path(directory, "episodes.jsonl")
    return path.read_bytes() if path.exists() else b""


def rows(directory):
    """Every line, in a fixed order and without what is a matter of timing. No reader of ours."""
    parsed = [json.loads(line) for line in stored(directory).splitlines()]
    for row in parsed:
        del row["seconds"]
        row.pop("timing", None)
    return sorted(parsed, key=lambda row: (row["cell"], row["task_index"], row["sample"]))


def _held(episode):
    return episode.task_index >= int(os.environ.get("HOLD_FROM", 2**62))


async def held(episode):
    """The history policy, which never answers from the task that `HOLD_FROM` names."""
    if _held(episode):
        await anyio.sleep_forever()
    return await history.policy(episode)


def blocked(episode):
    if _held(episode):
        threading.Event().wait()
    return {"add": 1}


async def adding(episode, *, add=1):
    return {"add": add}


async def broken(episode):
    raise KeyError("\x1b[31m[bold]red")
