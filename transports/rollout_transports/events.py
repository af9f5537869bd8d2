"""Structured log events. They never configure logging, and never print to stdout unasked."""

import logging
from time import monotonic
from typing import Any


def log(**context: Any) -> Any:
    """Return a logger bound to `context`: structlog's if it is set up, or else `logging`'s."""
    import structlog  # it loads rich, which would be a fifth of our import time

    if structlog.is_configured():
        return structlog.get_logger("rollout").bind(**context)
    render = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.stdlib.BoundLogger(
        logging.getLogger("rollout"), [structlog.stdlib.filter_by_level, render], context
    )


_REPEAT_AFTER = 30


class StartupWait:
    """The deadline of a wait for a server to start, with progress events while it lasts."""

    def __init__(self, event: str, url: str, timeout: float, *, quiet_for: float = 0) -> None:
        self.timeout = timeout
        self._event = event
        self._url = url
        self._started = monotonic()
        self._quiet_for = quiet_for
        self._state: str | None = None
        self._reported = 0.0

    @property
    def elapsed(self) -> float:
        return monotonic() - self._started

    @property
    def left(self) -> float:
        return self.timeout - self.elapsed

    def report(self, state: str, **facts: object) -> None:
        """Log the `state` if it has changed, or if the last event was long ago."""
        now = self.elapsed
        if now >= self._quiet_for and (
            state != self._state or now >= self._reported + _REPEAT_AFTER
        ):
            self._state, self._reported = state, now
            waited = f"{now:.0f} of {self.timeout:g} s"
            log(endpoint=self._url).warning(self._event, state=state, waited=waited, **facts)
