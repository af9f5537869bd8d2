"""Kills the workers' process groups when the master has gone, however it went.

It is run as a script, and reads a group's id when it starts and the negative when it ends.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    groups = set()
    for group in map(int, sys.stdin):
        groups.add(group) if group > 0 else groups.discard(-group)
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
