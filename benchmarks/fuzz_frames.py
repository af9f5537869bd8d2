"""Fuzzes the frame decoders for `--seconds`. An untyped error stops it and names its seed."""

import argparse
import asyncio
import itertools
import random
import time
from collections import Counter

from tests.support.fuzz_frames import fuzz_once

from .table import show


async def fuzz(seconds: float) -> Counter[str]:
    seen, deadline = Counter[str](), time.monotonic() + seconds
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        try:
            seen[fuzz_once(random.Random(seed)).__name__] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        await asyncio.sleep(0)  # lets the loop discard cancelled timers
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    seen = asyncio.run(fuzz(parser.parse_args().seconds))
    show(f"{seen.total():,} fuzzed frames", ["outcome", "cases"], seen.most_common())
