"""Damages a run directory at random and reads it. Only a `UsageError` may come out.

python -m benchmarks.fuzz_runs [--seconds 120] [--first-seed 0]
"""

import argparse
import json
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.table import show
from rollout import UsageError, report
from rollout.store.reader import read_rows

SEED_RUN = Path(__file__).parents[1] / "tests/fixtures/format1"

_FILES = {name: (SEED_RUN / name).read_bytes() for name in ("run.json", "episodes.jsonl")}
_BYTES = [
    b"\0",
    b"\n",
    b"\r",
    b"\xff",
    b"\xef\xbb\xbf",
    b'"',
    b"\\",
    b"{",
    b"[" * 2000,
    b"9" * 5000,
]
_VALUES = [
    *(None, True, 0, -1, 0.5, 2**62, 2**63, 10**400, 1.7e308, -1.7e308, 5e-324),
    *(float("nan"), float("inf"), "", "lost", "\ud800", "\0", "</script>", "x" * 5000),
    *([], [None], [[]], [{}], {}, {"\ud800": 1}, {"prompt": 2**62}, {"info": 1}),
    {"info": {"text": [], "tool_calls": 1}},
    json.loads("[" * 400 + "]" * 400),
]


def damage(folder: Path, draw: random.Random) -> None:
    """Write the sample run into `folder`, with up to four injuries."""
    files = dict(_FILES)
    injure = draw.choice([_bytes, _values, _values])
    for _ in range(draw.randint(1, 4)):
        name = "run.json" if draw.random() < 0.2 else "episodes.jsonl"
        files[name] = injure(files[name], draw)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def exercise(folder: Path, *, whole_report: bool = False) -> str:
    try:
        keys = [(row.cell, row.task_index, row.sample) for row in read_rows(folder)]
        assert len(keys) == len(set(keys))
        if whole_report:
            scores = report(folder)
            json.dumps(scores.to_dict(), allow_nan=False)
            scores.write_html(folder / "page.html")
            scores.write_csv(folder / "cells.csv")
            scores.write_episodes_csv(folder / "episodes.csv")
    except UsageError:
        return "refused"
    return "read"


def _bytes(data: bytes, draw: random.Random) -> bytes:
    start, other = draw.randint(0, len(data)), draw.randint(0, len(data))
    patch = draw.choice([*_BYTES, b"", draw.randbytes(3), data[other : other + 2000]])
    return data[:start] + patch + data[start + draw.choice([0, 1, 20, len(data)]) :]


def _values(data: bytes, draw: random.Random) -> bytes:
    """Still JSON, with one value of the wrong kind or one key gone."""
    whole = data.startswith(b"{\n")
    parts = [data] if whole else data.split(b"\n")
    index = draw.randrange(max(len(parts) - 1, 1))
    node: Any = (document := json.loads(parts[index]))
    while node:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if node[key] and isinstance(node[key], dict | list) and draw.random() < 0.8:
            node = node[key]
            continue
        node[key] = draw.choice(_VALUES)
        if draw.random() < 0.15:
            del node[key]
        break
    parts[index] = json.dumps(document).encode()
    return b"{\n" + parts[0][1:] if whole else b"\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--quick", action="store_const", dest="seconds", const=5)
    options = parser.parse_args()
    verdicts: Counter[str] = Counter()
    escapes: dict[str, int] = {}
    seed, deadline = options.first_seed, time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < deadline:
            damage(Path(folder), random.Random(seed))
            try:
                verdicts[exercise(Path(folder), whole_report=seed % 3 == 0)] += 1
            except Exception as error:
                verdicts["untyped"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                ours = [frame for frame in frames if "site-packages" not in frame.filename][-1]
                place = f"{Path(ours.filename).name}:{ours.lineno}"
                escapes.setdefault(f"{type(error).__name__} at {place}", seed)
            seed += 1
    counts = [verdicts[name] for name in ("read", "refused", "untyped")]
    show(
        "Damaged run directories",
        ["tried", "read", "refused with a typed error", "other errors", "target"],
        [[verdicts.total(), *counts, f"0: {'MISSED' if escapes else 'met'}"]],
    )
    for escape, seed in escapes.items():
        print(f"seed {seed}: {escape}")
    sys.exit(bool(escapes))


if __name__ == "__main__":
    main()
