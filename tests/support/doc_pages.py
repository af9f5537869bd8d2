"""Runs the examples of a Markdown page as a reader would: in order, in one empty folder."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollout_transports.loop_thread import LoopThread
from tests.support import forks
from tests.support.chat_server import chat_server, completion, halving
from tests.support.processes import ROOT

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "benchmarks/README.md",
]

_BLOCK = re.compile(
    r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S
)


@dataclass
class Example:
    """A block of code to run, with the files that its page has given and the lines it prints."""

    language: str
    code: str
    files: dict[str, str]
    prints: str = ""


def examples_in(text, *, heavy):
    """Return a page's examples: those marked as heavy, or else the unmarked ones."""
    examples, files = [], {}
    for block in _BLOCK.finditer(text):
        note = block["note"] or ""
        if note.startswith("file: "):
            files[note.removeprefix("file: ")] = block["code"]
        elif note == "prints" and not heavy:
            examples[-1].prints += block["code"]
        elif block["language"] in ("python", "sh") and note == ("heavy" if heavy else ""):
            examples.append(Example(block["language"], block["code"], dict(files)))
    return examples


def examples_by_page(*, heavy):
    """Return the examples of each page of today's manual that has some."""
    found = {page: examples_in(page.read_text(encoding="utf-8"), heavy=heavy) for page in PAGES}
    return {page.stem: examples for page, examples in found.items() if examples}


def run_examples(examples, folder, url):
    """Run the examples in order, and fail if one fails or does not print what its page shows."""
    with closing(LoopThread()) as thread:
        model = thread.enter(chat_server(_guessing))
        _run_in_order(examples, folder, url, model.url)


def _guessing(body):
    """Play the guess env, through its tool if one is offered."""
    if not body.get("tools"):
        return halving(body)
    content = body["messages"][-1]["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    if "The episode is over" in text:
        return "I found it."
    seen = json.loads(text)
    step = {"name": "step", "arguments": json.dumps({"guess": (seen["low"] + seen["high"]) // 2})}
    return completion(None, message={"tool_calls": [{"function": step}]})


def _run_in_order(examples, folder, url, model_url):
    programs = Path(sys.executable).parent
    path = os.pathsep.join([str(programs), os.environ["PATH"]])
    python, bash = [sys.executable], ["bash", "-e"]
    if forks.available():
        python = forks.python()
        rollout = shlex.join([*python, str(programs / "rollout")])
        bash += ["-c", f'rollout() {{ {rollout} "$@"; }}; source "$0"']
    (folder / "examples").symlink_to(ROOT / "examples")
    for number, example in enumerate(examples):
        script = f"example_{number}"
        for name, code in {**example.files, script: example.code}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            code = code.replace("http://127.0.0.1:8080/v1", model_url)
            (folder / name).write_text(code.replace("http://127.0.0.1:8000", url), encoding="utf-8")
        done = subprocess.run(
            [*(python if example.language == "python" else bash), folder / script],
            cwd=folder,
            env={**os.environ, "PATH": path, "COLUMNS": "100"},
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert done.returncode == 0, f"{example.code}\n{done.stdout}\n{done.stderr}"
        missing = [line for line in _lines(example.prints) if line not in _lines(done.stdout)]
        assert missing == [], done.stdout


@contextmanager
def served(name):
    """Run `rollout serve NAME` on a free port, and yield its address."""
    command = [*forks.python(), "-m", "rollout", "serve", name, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip("─ ")]
