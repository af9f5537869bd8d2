"""The two ways in which a process that has built an env is forked."""

import os
import socket
import sys
from contextlib import suppress

from . import control, orphans
from .disk import Disk, DiskFull

_MOST_SAID = 4000


def flush_output() -> None:
    """Write out what is buffered, which a fork would otherwise print again."""
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()


def name_process(name: str) -> None:
    """Set what `top` and `ps -e` call this process on Linux."""
    with suppress(OSError):
        os.write(comm := os.open("/proc/self/comm", os.O_WRONLY), name.encode())
        os.close(comm)


def fork_child(line: socket.socket) -> bool:
    """Fork, and say whether this is the child. The master hears of it on `line`."""
    flush_output()
    if os.fork():
        return False
    os.setpgid(0, 0)
    control.send(line, pid=os.getpid())
    orphans.adopt()
    name_process("env-episode")
    return True


def fork_clone(line: socket.socket, disk: Disk) -> bool:
    """Fork with a copy of the files, and say whether this is the clone. Raises if there is none.

    The clone is the master's child, so that the env never finds it among its own.
    """
    flush_output()
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as told, open(writing, "wb", buffering=0) as telling:
        orphans.adopt(False)
        if not (between := os.fork()):
            try:
                if fork_child(line):
                    disk.copy_layer()
                    telling.write(b"\n")
                    return True
            except BaseException as error:
                telling.write(str(error).encode(errors="replace")[:_MOST_SAID])
            os._exit(0)
        os.waitpid(between, 0)
        orphans.adopt()
        telling.close()
        if (said := told.read(_MOST_SAID)) != b"\n":
            raise DiskFull(said.decode(errors="replace")) if said else OSError("a fork died")
    return False
