"""Finds out at start-up how an env behaves, mostly by running it in forks that are thrown away.

`construction` decides whether the constructor can run once for all episodes. `counting` decides
whether each reset depends on the earlier ones, by comparing `snapshots` of the env's variables.
`lazy_imports` finds the packages that a reset imports.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from typing import TypeVar

from .. import process_tree
from ..forking import flush_output
from ..instance import Instance

T = TypeVar("T")

_CLEANUP_TIMEOUT = 5  # seconds
_MIN_RESULT_TIMEOUT = 10  # seconds, since a second reset may wait for a step that no trial takes


def try_env(start: Callable[[], Instance], play: Callable[[Instance], Iterable[T]]) -> T | None:
    """In a fork, start an env, play it and close it. Return the last result that `play` yields."""

    def results() -> Iterator[T | None]:
        env = start()
        with suppress(Exception):  # the episode's own reset will report the error
            yield from play(env)
        yield None
        env.close()

    return run_in_fork(results)


def run_in_fork(
    work: Callable[[], Iterable[T | None]], on_exit: Callable[[int], None] | None = None
) -> T | None:
    """Return the last result that `work` yields in a fork before it ends, fails, crashes or hangs.

    `work` may yield `None` to say that only its cleanup is left. The fork and its descendants are
    killed at the end, and `on_exit` is then called with the fork's process id.
    """
    flush_output()
    reading, writing = Pipe(duplex=False)
    with reading, writing:
        if not (child := os.fork()):
            try:
                os.setpgid(0, 0)
                process_tree.adopt()
                os.register_at_fork(after_in_child=writing.close)  # or a crash would go unnoticed
                for result in work():
                    writing.send(result)
            finally:
                process_tree.kill_descendants()
                os._exit(0)
        writing.close()
        last = result = timeout = None
        began = time.monotonic()
        try:
            with suppress(EOFError, OSError):
                while reading.poll(timeout) and (result := reading.recv()) is not None:
                    last = result
                    timeout = timeout or _MIN_RESULT_TIMEOUT + 10 * (time.monotonic() - began)
                reading.poll(_CLEANUP_TIMEOUT if result is None else 0)
        finally:
            process_tree.kill_tree(child)
            os.waitpid(child, 0)
            if on_exit:
                on_exit(child)
    return last
