"""Runs the examples of a Markdown page as a reader would: in order, in one empty folder."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import forks
from tests.support.processes import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S
)


def pages(*, heavy):
    return [page for page in PAGES if any(_runs(block, heavy) for block in _blocks(page))]


def run_examples(page, folder, url, *, heavy):
    """Returns how many examples ran."""
    programs = Path(sys.executable).parent
    path = os.pathsep.join([str(programs), os.environ["PATH"]])
    python, bash = [sys.executable], ["bash", "-e"]
    if forks.available():
        python = forks.python()
        rollout = shlex.join([*python, str(programs / "rollout")])
        bash += ["-c", f'rollout() {{ {rollout} "$@"; }}; source "$0"']
    (folder / "examples").symlink_to(ROOT / "examples")
    ran, printed = 0, ""
    for block in _blocks(page):
        code, note = block["code"].replace("http://127.0.0.1:8000", url), block["note"] or ""
        if note.startswith("file: "):
            (file := folder / note.removeprefix("file: ")).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code, encoding="utf-8")
        elif note == "prints":
            assert [each for each in _lines(code) if each not in _lines(printed)] == [], printed
        elif _runs(block, heavy):
            (script := folder / f"example_{ran}").write_text(code, encoding="utf-8")
            runner = python if block["language"] == "python" else bash
            done = subprocess.run(
                [*runner, script],
                cwd=folder,
                env={**os.environ, "PATH": path, "COLUMNS": "100"},
                capture_output=True,
                text=True,
                timeout=280,
            )
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
            ran, printed = ran + 1, done.stdout
    return ran


@contextmanager
def served(name):
    """`rollout serve NAME` on a free port."""
    command = [*forks.python(), "-m", "rollout", "serve", name, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip("─ ")]


def _blocks(page):
    return list(_BLOCK.finditer(page.read_text(encoding="utf-8")))


def _runs(block, heavy):
    return block["language"] in ("python", "sh") and block["note"] == ("heavy" if heavy else None)
