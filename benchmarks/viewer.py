"""`rollout view` on 100,000 episodes, beside `rollout report` on the same directory."""

import argparse
import json
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import psutil

from benchmarks.table import at_most, show
from tests.support import runs
from tests.support.browser import chromium, visit
from tests.support.processes import wait_until
from tests.support.run_folders import row, write_run
from tests.support.viewer import ask

STEPS = [{"action": {"guess": 1}, "observation": {"text": "x" * 200}, "reward": 0}] * 6


def episode(number):
    reward = float(number % 7 < 3)
    return row(f"policy{number % 4}", number // 16, number // 4 % 4, reward, steps=STEPS)


def timed(call, *arguments, **options):
    began = perf_counter()
    call(*arguments, **options)
    return perf_counter() - began


def report(folder):
    with runs.started("report", folder) as process:
        process.communicate()


def until_shown(browser, folder, number):
    with (folder / "episodes.jsonl").open("a") as file:
        print(json.dumps(episode(number)), file=file)
    count = "return document.getElementById('matches').textContent"
    wait_until(lambda: browser.execute_script(count) == f"{number + 1:,} episodes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the episodes")
    count = 10_000 if parser.parse_args().quick else 100_000
    with tempfile.TemporaryDirectory() as name:
        folder = write_run(Path(name), map(episode, range(count)))
        static, began = timed(report, folder), perf_counter()
        with runs.started("view", folder) as process, ExitStack() as stack:
            ask(url := process.stdout.readline().strip(), "")
            ask(url, "episodes")
            first = perf_counter() - began
            chosen = map(episode, random.Random(0).sample(range(count), 200))
            names = [f"{it['cell']}:{it['task_index']}.{it['sample']}" for it in chosen]
            opening = max(timed(ask, url, "episode", id=each) for each in names)
            visit(browser := stack.enter_context(chromium()), url)
            showing = max(timed(until_shown, browser, folder, count + n) for n in range(5))
            ask(url, "episodes", cell="policy0", versus="policy1")
            memory = psutil.Process(process.pid).memory_info().rss / 1e6
    rows = [
        [
            "first page",
            f"{first:.1f} s, and {static:.1f} s for the report",
            at_most(first / static, 1.2),
        ],
        [
            "slowest of 200 episodes",
            f"{opening * 1000:.0f} ms",
            at_most(opening * 1000, 200, " ms"),
        ],
        ["slowest of 5 new ones, in Chromium", f"{showing:.2f} s", at_most(showing, 2, " s")],
        ["the server's memory", f"{memory:.0f} MB", at_most(memory, 200, " MB")],
    ]
    show(f"The viewer, on {count:,} episodes", ["", "measured", "target"], rows)


if __name__ == "__main__":
    main()
