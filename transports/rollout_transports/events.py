"""Structured events, which never configure logging and never print to stdout unasked."""

import logging
from typing import Any


def log(**context: Any) -> Any:
    """A bound logger: the application's structlog if it set one up, or else `logging`."""
    import structlog  # it loads rich, which would be a fifth of our import time

    if structlog.is_configured():
        return structlog.get_logger("rollout").bind(**context)
    render = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.stdlib.BoundLogger(
        logging.getLogger("rollout"), [structlog.stdlib.filter_by_level, render], context
    )
