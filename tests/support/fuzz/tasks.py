"""Damaged task files give tasks that can be sent, or a `UsageError`."""

import bz2
import gzip
import json
import lzma
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from rollout import UsageError
from rollout.options import TaskOptions
from rollout.tasks.task_set import choose_tasks

from .damage import damaged, spoilt_json

_TASK = {"seed": 1, "question": "Why, then?", "more": {"tags": ["a"]}}
_CELLS = ["seed", "question", "1", "1,5", "1e999", "007", "TRUE", '"a ""b""\nc"', '"', "", " ", "é"]
_CELLS += ['"{""a"": 1}"', "[" * 3000, "9" * 5000, "\0", "sep=;", "=1+1"]
_CELLS += ["Total", "3.10", "1.234,5"]
_PACKERS = [partial(gzip.compress, mtime=0), bz2.compress, lzma.compress]
_ENCODINGS = ["utf-8"] * 5 + ["utf-8-sig", "utf-16", "cp1252"]


def _table(draw):
    between, width = draw.choice(",;\t|"), draw.randrange(1, 4)
    rows = [["seed", "question", "level"][:width]] * draw.choice([0, 1, 1, 1])
    for _ in range(draw.randrange(5)):
        rows.append(draw.choices(_CELLS, k=width + (draw.random() < 0.1)))
    text = draw.choice(["\n", "\r\n", "\r"]).join(map(between.join, rows))
    return damaged(text.encode(draw.choice(_ENCODINGS)), draw)


def _lines(draw):
    return b"\n".join(spoilt_json(_TASK, draw) for _ in range(draw.randrange(4)))


@asynccontextmanager
async def fuzzer():
    with tempfile.TemporaryDirectory() as folder:

        async def once(draw):
            path = Path(folder, "tasks" + draw.choice([".csv", ".tsv", ".json", ".jsonl", ""]))
            write = draw.choice([_table, _table, _lines, lambda _: spoilt_json([_TASK] * 2, draw)])
            content = write(draw)
            if draw.random() < 0.2:
                content = damaged(draw.choice(_PACKERS)(content), draw)
            path.write_bytes(content)
            try:
                tasks = choose_tasks(TaskOptions(tasks=path))
            except UsageError:
                return "UsageError"
            assert len(json.loads(json.dumps(list(tasks), allow_nan=False))) == tasks.count
            return "tasks"

        yield once
