"""Picks the examples of the released manual that today's manual does not already run.

They are kept in released_examples.md, so that a clone without git history can run them.
"""

import re
from pathlib import Path

from tests.support.doc_pages import examples_by_page, examples_in

RELEASED = Path(__file__).with_name("released_examples.md").read_text(encoding="utf-8")

# Each break that touches an example: the released text, its upgrade, and the changelog's words.
BREAKS = [
    (
        "rollout check ./sorter\n",
        "rollout check ./sorter --policy random\n",
        "`check` takes no step unless it is given an action or a policy",
    ),
    ("scored  no reward", "scored  no score", "`no reward` is now `no score`"),
    ("[0], max_tokens=512)", "[0], episode_tokens=512)", "`flatten`, `max_tokens` is now"),
]


def examples_to_run(*, heavy):
    """Return each released page's examples that differ from today's, after the upgrade steps."""
    text = RELEASED
    for old, new, _ in BREAKS:
        text = text.replace(old, new)
    todays = [_content(each) for page in examples_by_page(heavy=heavy).values() for each in page]
    pages = {}
    for name, page in re.findall(r"^## (\S+)\.md$(.*?)(?=^## |\Z)", text, re.M | re.S):
        chosen = []
        for example in reversed(examples_in(page, heavy=heavy)):
            if _content(example) not in todays or _prepares(example, chosen):
                chosen.insert(0, example)
        if chosen:
            pages[name] = chosen
    return pages


def _content(example):
    """Return what decides an example's result: its code, its output and the files that it names."""
    files = {name: text for name, text in example.files.items() if _module(name) in example.code}
    return example.code, example.prints.replace("─", "").split(), files


def _module(path):
    return re.split(r"[./]", path)[0]


def _prepares(example, later):
    """Return whether the example writes a run directory that one of the later examples names."""
    folders = re.findall(r"""(?:--out |out=")([\w/-]+)""", example.code)
    return any(folder in each.code for folder in folders for each in later)
