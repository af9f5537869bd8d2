"""`rollout report` at 10,000 and 100,000 episodes: is the time linear, and is the page small?"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.table import at_most, show
from rollout import report
from tests.support.run_folders import row, write_run


def measure(episodes: int, characters: int) -> tuple[float, float, float]:
    """CPU seconds for the report with its page, then the megabytes of the rows and of the page."""
    steps = [{"action": {"guess": 1}, "observation": {"text": "x" * characters}, "reward": 0}] * 6
    rows = (
        row(f"policy{n % 4}", n // 16, n // 4 % 4, float(n % 7 < 3), steps=steps)
        for n in range(episodes)
    )
    with tempfile.TemporaryDirectory() as name:
        folder = write_run(Path(name), rows)
        started = time.process_time()
        report(folder).write_html(folder / "report.html")
        seconds = time.process_time() - started
        stored, page = (
            (folder / f).stat().st_size / 1e6 for f in ("episodes.jsonl", "report.html")
        )
    return seconds, stored, page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the episodes")
    small = 1000 if parser.parse_args().quick else 10_000
    measure(16, 1)  # imports and templates
    rows = []
    for characters in (40, 1500):
        (before, _, _), (after, stored, page) = (
            measure(n, characters) for n in (small, small * 10)
        )
        rows.append(
            [
                f"6 steps of {characters:,} characters ({stored:,.0f} MB)",
                f"{before:.1f} s, {after:.1f} s",
                f"{after / before:.1f}x; {at_most(after / before, 12)}",
                f"{page:.1f} MB; {at_most(page, 20, ' MB')}",
            ]
        )
    header = ["episodes", f"CPU at {small:,} and {small * 10:,}", "growth", "page"]
    show("Report", header, rows)


if __name__ == "__main__":
    main()
