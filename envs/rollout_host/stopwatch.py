"""How long a step has taken, less the time that it waited for a core behind other sessions."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .orphans import family, threads_of

_SAMPLE_EVERY = 0.5


class Stopwatch:
    """Only Linux says how long a process has waited."""

    def __init__(self) -> None:
        self._wall = self._waited = self._next_sample = 0.0
        self._delays: dict[Path, float] | None = None

    def is_past(self, limit: float, pid: int, elapsed: float) -> bool:
        """`elapsed` is the time since it was last asked."""
        self._wall += elapsed
        if self._wall >= min(self._next_sample, limit + self._waited):
            self._next_sample = self._wall + _SAMPLE_EVERY
            before, self._delays = self._delays, dict(_delays_under(pid))
            if before is not None:
                grown = (delay - before.get(each, 0) for each, delay in self._delays.items())
                self._waited += max(grown, default=0)
        return self._wall - self._waited >= limit


def _delays_under(pid: int) -> Iterator[tuple[Path, float]]:
    """For each thread of the process and of its descendants, its seconds in the run queue."""
    for process in family(pid):
        for thread in threads_of(process):
            with suppress(OSError):
                yield thread, int((thread / "schedstat").read_bytes().split()[1]) / 1e9
