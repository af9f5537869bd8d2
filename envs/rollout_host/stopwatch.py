"""Times a step, leaving out the time that it waited for a core behind other sessions."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .process_tree import family, threads_of

_SAMPLE_EVERY = 0.5


class Stopwatch:
    """Times one step of a process. Only Linux reports the waiting, so elsewhere it counts too."""

    def __init__(self) -> None:
        self._wall = self._waited = self._next_sample = 0.0
        self._delays: dict[Path, float] | None = None

    def is_past(self, limit: float, pid: int, elapsed: float) -> bool:
        """Add `elapsed` seconds, and return whether the step has now taken `limit` seconds."""
        self._wall += elapsed
        if self._wall >= min(self._next_sample, limit + self._waited):
            self._next_sample = self._wall + _SAMPLE_EVERY
            before, self._delays = self._delays, dict(_run_queue_delays(pid))
            if before is not None:
                grown = (delay - before.get(each, 0) for each, delay in self._delays.items())
                self._waited += max(grown, default=0)
        return self._wall - self._waited >= limit


def _run_queue_delays(pid: int) -> Iterator[tuple[Path, float]]:
    """Yield each thread of a process and of its descendants, with its seconds in the run queue."""
    for process in family(pid):
        for thread in threads_of(process):
            with suppress(OSError):
                yield thread, int((thread / "schedstat").read_bytes().split()[1]) / 1e9
