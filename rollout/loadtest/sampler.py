"""Fills in a level's timeline and the generator's own load, away from the path of a step."""

import asyncio
from time import monotonic, process_time

from .measurement import Measurement
from .timeline import Interval, bucketed

_TICK = 0.05


class Sampler:
    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._counted = (0, 0, 0, 0)

    def __enter__(self) -> None:
        self._started, self._cpu_before = monotonic(), process_time()
        self._schedule()

    def __exit__(self, *exc_info: object) -> None:
        self._timer.cancel()
        self._sample()

    def _schedule(self) -> None:
        # Ticks keep to a grid, so that each interval of the timeline gets as many as the next.
        now = monotonic()
        wait = _TICK - (now - self._started) % _TICK
        self._due = now + wait
        self._timer = asyncio.get_running_loop().call_later(wait, self._tick)

    def _tick(self) -> None:
        self._sample()
        self._schedule()

    def _sample(self) -> None:
        measured, now = self._measurement, monotonic()
        if (lag := now - self._due) >= 0:
            # A long stall is one late tick, but it stands for every tick that it kept from firing.
            measured.loop_lag.add(lag, weight=1 + lag // _TICK)
        measured.seconds = now - self._started
        measured.cpu_seconds = process_time() - self._cpu_before
        measured.cpu = measured.cpu_seconds / max(measured.seconds, _TICK)

        counts = (measured.steps, measured.succeeded, measured.refused, measured.failed)
        steps, succeeded, refused, failed = map(int.__sub__, counts, self._counted)
        slowest, waits = max(measured.waits, default=0), bucketed(measured.waits)
        interval = Interval(steps, succeeded, refused, failed, measured.fullest, slowest, waits)
        measured.timeline.add(max(measured.seconds - _TICK / 2, 0), interval)
        self._counted, measured.fullest, measured.waits = counts, measured.open, []
