"""Everything that reaches the terminal. Results go to stdout, and the rest to stderr."""

import json
import logging
import os
import re
import sys
import threading
import warnings
from typing import Any, NoReturn

import click
import structlog
from rich.console import Console
from rich.text import Text
from structlog.typing import EventDict

from rollout_transports.redaction import redacted_text

INTERRUPTED = 130

# Markup is off, since envs and models write much of what is shown.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object, style: str = "") -> Text:
    """Return untrusted text in a form whose escape codes are shown, and not obeyed."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def show_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def show_note(text: str, style: str = "") -> None:
    err.print(plain(text, style), soft_wrap=True)


def show_error(error: object) -> None:
    err.print(Text("Error: ", "bold red") + plain(redacted_text(str(error))), soft_wrap=True)


def show_events(verbose: bool) -> None:
    """Print the library's events: warnings always, and the rest if `verbose`."""

    def show(logger: object, level: str, event: EventDict) -> NoReturn:
        name = str(event.pop("event")).replace("_", " ")
        traceback = event.pop("traceback", None)
        facts = ", ".join(f"{key}: {value}" for key, value in event.items() if value is not None)
        style = "dim" if level == "info" else "yellow"
        show_note(f"{name}:\n{traceback.rstrip()}" if traceback else f"{name} ({facts})", style)
        raise structlog.DropEvent

    def show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
        show_note(f"Warning: {message}", "yellow")

    warnings.showwarning = show_warning
    level = logging.INFO if verbose else logging.WARNING
    structlog.configure([show], wrapper_class=structlog.make_filtering_bound_logger(level))


def abandon_threads(code: int) -> None:
    """Exit now if a policy may be blocked on a thread, which the interpreter would wait for."""
    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
