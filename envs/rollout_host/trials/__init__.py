"""Runs the env in a throwaway fork, to find out how it behaves."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from typing import TypeVar

from .. import orphans
from ..forking import flush_output
from ..instance import Instance

T = TypeVar("T")

_TO_CLOSE = 5  # seconds
_TO_GO_ON = 10  # seconds, since a second reset may wait for a step that no trial takes


def in_a_fork(start: Callable[[], Instance], play: Callable[[Instance], Iterable[T]]) -> T | None:
    """Return the last that `play` yields before it ends, fails, crashes or hangs."""
    flush_output()
    reading, writing = Pipe(duplex=False)
    with reading, writing:
        if not (child := os.fork()):
            try:
                os.setpgid(0, 0)
                orphans.adopt()
                os.register_at_fork(after_in_child=writing.close)  # or a crash would go unnoticed
                env = start()
                with suppress(Exception):  # the episode's own reset will report it
                    for each in play(env):
                        writing.send(each)
                writing.send(None)
                env.close()
            finally:
                orphans.kill_children()
                os._exit(0)
        writing.close()
        last = sent = patience = None
        began = time.monotonic()
        try:
            with suppress(EOFError, OSError):
                while reading.poll(patience) and (sent := reading.recv()) is not None:
                    last, patience = sent, patience or _TO_GO_ON + 10 * (time.monotonic() - began)
                reading.poll(_TO_CLOSE if sent is None else 0)
        finally:
            orphans.kill_tree(child)
            os.waitpid(child, 0)
    return last
