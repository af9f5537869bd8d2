"""Fuzzes each reader of outside input for `--seconds`, with 1 GiB of memory.

It exits 1 on any untyped error, and prints the first of each kind with its seed.
"""

import argparse
import asyncio
import random
import resource
import sys
import time
import traceback
from collections import Counter

from tests.support.fuzz import FUZZERS

from .table import show


async def fuzz(name: str, seconds: float) -> list[object]:
    seen, faults, slowest = Counter[str](), Counter[str](), 0.0
    async with FUZZERS[name]() as once:
        deadline, seed = time.monotonic() + seconds, 0
        while (began := time.monotonic()) < deadline:
            try:
                seen[await once(random.Random(seed))] += 1
            except Exception as error:
                faults[kind := repr(error)[:40]] += 1
                if faults[kind] == 1:
                    print(f"{name}, seed {seed}:", traceback.format_exc(-4))
            seed, slowest = seed + 1, max(slowest, time.monotonic() - began)
            await asyncio.sleep(0)  # lets the loop discard cancelled timers
    return [name, f"{seed:,}", faults.total(), f"{slowest * 1000:.0f}", ", ".join(sorted(seen))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--only", action="append", choices=list(FUZZERS))
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    rows = [asyncio.run(fuzz(name, options.seconds)) for name in options.only or FUZZERS]
    show("Fuzzing", ["input", "cases", "untyped errors", "slowest, ms", "outcomes"], rows)
    sys.exit(any(row[2] for row in rows))
