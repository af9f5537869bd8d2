"""The two ways to fork a process: as its own child, or as a clone with a copy of its files."""

import os
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from . import control, process_tree
from .disks.base import Disk, DiskFull

_MAX_ERROR_BYTES = 4000


def flush_output() -> None:
    """Write out what is buffered, which a fork would otherwise print again."""
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()


def exit_process(code: int) -> NoReturn:
    """Kill this process's descendants, and exit without Python's own clean-up."""
    try:
        process_tree.kill_descendants()
        flush_output()
    finally:
        os._exit(code)


def fork_child(channel: socket.socket) -> bool:
    """Fork, and return true in the child, which reports its pid to the master on `channel`."""
    flush_output()
    if os.fork():
        return False
    begin_child(channel, "env-episode")
    return True


def begin_child(channel: socket.socket, name: str) -> None:
    os.setpgid(0, 0)
    control.send(channel, pid=os.getpid())
    process_tree.adopt()
    process_tree.name_process(name)


def fork_clone(channel: socket.socket, disk: Disk) -> bool:
    """Fork with a copy of the files, and return true in the clone.

    The clone becomes the master's child, so that the env never finds it among its own. Raises
    `DiskFull` if the files cannot be copied, and `OSError` if the fork fails.
    """
    flush_output()
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "wb", buffering=0) as writer:
        process_tree.adopt(False)
        if not (intermediate := os.fork()):
            try:
                if fork_child(channel):
                    disk.copy_layer()
                    writer.write(b"\n")
                    return True
            except BaseException as error:
                writer.write(str(error).encode(errors="replace")[:_MAX_ERROR_BYTES])
            os._exit(0)
        os.waitpid(intermediate, 0)
        process_tree.adopt()
        writer.close()
        if (report := reader.read(_MAX_ERROR_BYTES)) != b"\n":
            raise DiskFull(report.decode(errors="replace")) if report else OSError("a fork died")
    return False
