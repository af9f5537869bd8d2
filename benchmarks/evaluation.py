"""The CPU for an episode of five turns in an evaluation, beside verifiers and Inspect.

Every tool plays the same game against the same stand-in model, and stores its results on disk.
CPU is the user and system time of all of a tool's processes, ended ones included. An episode's
share is the difference between a large run and a small one, and the rest is start-up. The
machine's CPU checks that count: it adds the kernel's own threads, so read it on an idle machine.

The peers need different versions of `openai`, so give each an environment of its own:

    python -m venv verifiers-env && verifiers-env/bin/pip install verifiers
    python -m venv inspect-env && inspect-env/bin/pip install inspect-ai openai
    export VERIFIERS_PYTHON=verifiers-env/bin/python INSPECT_PYTHON=inspect-env/bin/python
"""

import argparse
import ctypes
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from urllib.request import urlopen

import psutil

from .evaluation_game import RULES, TURNS, Game
from .evaluation_model import move
from .table import at_most, show

ROOT = Path(__file__).parents[1]
# Each large run takes about ten seconds of CPU, so that start-up's own variation matters little.
AT_ONCE, SMALL, LARGE, LARGE_HOSTED, LARGE_PACKED = 32, 32, 282, 632, 3_032
PEERS = {"verifiers": "verifiers", "Inspect": "inspect-ai"}
GAMES = {
    "a plain class": "local:benchmarks.evaluation_game:Game",
    "an openenv app": "local:benchmarks.evaluation_openenv:app",
}
BARE_FORKS = """
import gc, importlib, os, sys
importlib.import_module(sys.argv[1])
gc.freeze()
before = sum(os.times()[:4])
for _ in range(200):
    os.waitpid(os.fork() or os._exit(0), 0)
print((sum(os.times()[:4]) - before) * 1000 / 200)
"""
PR_SET_CHILD_SUBREAPER = 36
Command = Callable[[str, int], list[str]]  # from the model's URL and the number of episodes


def rollout(game: str, pack: bool, url: str, episodes: int) -> list[str]:
    command = [sys.executable, "-m", "rollout", "run", game, "--model=stand-in", "--json"]
    command += [f"--base-url={url}", f"--instructions={RULES}", "--observations=text"]
    command += [f"--episodes={episodes}", f"--concurrency={AT_ONCE}", "--out=../run"]
    return command + ["--pack"] * pack


def peer(python: str, name: str, url: str, episodes: int) -> list[str]:
    return [python, "-m", f"benchmarks.evaluation_{name.lower()}", url, str(episodes), str(AT_ONCE)]


def version(python: str, package: str) -> str:
    code = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def right_score(seed: int) -> float:
    game, total = Game(), 0.0
    chat = game.reset(seed)["text"]
    for _ in range(TURNS):
        observation, reward, _ = game.step({"move": move(chat.encode())})
        chat, total = chat + observation["text"], total + reward
    return total


def counters(model: psutil.Process, url: str) -> list[float]:
    """The CPU seconds of ended processes, the machine and the model; the time; and the calls."""
    machine, models = psutil.cpu_times(), sum(model.cpu_times()[:2])
    busy = machine.user + machine.nice + machine.system + machine.irq + machine.softirq
    with urlopen(f"{url}/calls", timeout=10) as reply:
        return [sum(os.times()[2:4]), busy - models, models, time.monotonic(), json.load(reply)]


def wait_for_orphans(model: psutil.Process) -> None:
    """A process's CPU is counted once it is waited for, and a tool may not wait for its own."""
    while orphans := [each for each in psutil.Process().children() if each != model]:
        _, alive = psutil.wait_procs(orphans, timeout=30)
        assert not alive, f"these outlived their tool: {alive}"


def run(command: Command, episodes: int, model: psutil.Process, url: str) -> list[float]:
    """Check one run, and return the seconds that it added to the counters."""
    with tempfile.TemporaryDirectory() as home:
        (folder := Path(home, "work")).mkdir()
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        before = counters(model, url)
        done = subprocess.run(
            command(url, episodes),
            cwd=folder,
            env={**os.environ, "HOME": home, "PYTHONPATH": paths},
            capture_output=True,
            text=True,
            timeout=300,
        )
        wait_for_orphans(model)
        *spent, calls = (now - then for now, then in zip(counters(model, url), before, strict=True))
    assert done.returncode == 0, done.stdout + done.stderr
    assert calls == TURNS * episodes, f"{done.args} made {calls} calls"
    score, right = json.loads(done.stdout)["mean_reward"], fmean(map(right_score, range(episodes)))
    assert math.isclose(score, right), f"{done.args} scored {score}, and not {right}"
    return spent


def measure(command: Command, large: int, model: psutil.Process, url: str) -> list[float]:
    """The milliseconds of each counter for an episode, and the CPU seconds of start-up."""
    few, many = (run(command, episodes, model, url) for episodes in (SMALL, large))
    each = [(more - less) / (large - SMALL) for more, less in zip(many, few, strict=True)]
    return [*(1000 * seconds for seconds in each), few[0] - SMALL * each[0]]


def bare_fork(game: str) -> list[float]:
    """The milliseconds of CPU for a fork that has imported the game, and ends at once."""
    module = game.split(":")[1]
    return [float(subprocess.check_output([sys.executable, "-c", BARE_FORKS, module], cwd=ROOT))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="measure rollout's rows that contain this")
    options = parser.parse_args()
    tools: dict[str, tuple[Command, int]] = {}
    for name, package in PEERS.items():
        variable = f"{name.upper()}_PYTHON"
        if not (python := shutil.which(os.environ.get(variable, ""))):
            parser.error(f"{variable} names no Python; --help says how to install {name}")
        python = os.path.abspath(python)
        tools[f"{name} {version(python, package)}"] = partial(peer, python, name), LARGE
    peers, targets = list(tools), {}
    for pack, how, large, target in (
        (False, "default", LARGE_HOSTED, 0.5),
        (True, "packed", LARGE_PACKED, 0.1),
    ):
        for kind, game in GAMES.items():
            if options.only in (name := f"rollout, {how}, {kind}"):
                tools[name], targets[name] = (partial(rollout, game, pack), large), target

    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    serve = [sys.executable, "-m", "benchmarks.evaluation_model"]
    with subprocess.Popen(serve, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            model, url = psutil.Process(server.pid), server.stdout.readline().strip()
            rounds = [
                {name: measure(*tool, model, url) for name, tool in tools.items()}
                | {f"only a fork and its exit, {it}": bare_fork(GAMES[it]) for it in GAMES}
                for _ in range(options.rounds)
            ]
        finally:
            server.kill()

    rows = []
    for name in rounds[0]:
        figures = zip(*(each[name] for each in rounds), strict=True)
        ratio = median(each[name][0] / min(each[it][0] for it in peers) for each in rounds)
        cells = [f"{median(each):.1f}" for each in figures]
        verdict = at_most(ratio, targets[name]) if name in targets else ""
        rows.append([name, *cells, *[""] * (5 - len(cells)), f"{ratio:.3f}x", verdict])
    header = ["tool", "CPU", "the machine's CPU", "the stand-in's CPU", "wall", "start-up, CPU s"]
    show(
        f"Milliseconds for an episode of {TURNS} turns, {AT_ONCE} at once",
        [*header, "over the better peer", ""],
        rows,
    )


if __name__ == "__main__":
    main()
