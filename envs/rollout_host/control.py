"""The line between the master and one worker. It carries short messages, and sockets.

macOS may destroy a socket that is on its way if the sender closes its copy. So there, as in
`multiprocessing`, the sender keeps a copy until the receiver has acknowledged it. The receiver does
so by closing a pipe that came with the message, which also happens if it dies.
"""

import json
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
"""The fields that were sent, and the `descriptors`."""

ACKNOWLEDGE = sys.platform == "darwin"
_SIZE = 256
_MOST_DESCRIPTORS = 4
_unacknowledged: dict[int, list[int]] = {}
"""The copies of what was sent, by the pipe that ends when it has arrived."""


def new_line() -> tuple[socket.socket, socket.socket]:
    """The master's end, which never blocks, and the worker's."""
    masters, workers = socket.socketpair()
    masters.setblocking(False)
    workers.setblocking(True)
    return masters, workers


def send(line: socket.socket, descriptors: Sequence[int] = (), **fields: Any) -> bool:
    """Whether it went. If not, the other end has gone or has stopped reading.

    The caller may close the descriptors at once. Only a line that blocks waits for the receiver.
    """
    data = json.dumps(fields).encode().ljust(_SIZE)
    assert len(data) == _SIZE and len(descriptors) <= _MOST_DESCRIPTORS
    with suppress(OSError):
        if not (descriptors and ACKNOWLEDGE):
            return socket.send_fds(line, [data], descriptors) > 0
        waiting, receipt = os.pipe()
        os.set_blocking(waiting, line.getblocking())
        copies = _unacknowledged[waiting] = []
        try:
            copies.extend(map(os.dup, descriptors))
            return socket.send_fds(line, [data], [*descriptors, receipt]) > 0
        finally:
            os.close(receipt)
            close_acknowledged()
    return False


def receive(line: socket.socket) -> Message | None:
    """`None` if the other end has gone."""
    with suppress(OSError, ValueError):
        data, descriptors, *_ = socket.recv_fds(line, _SIZE, _MOST_DESCRIPTORS + 1)
        if descriptors and ACKNOWLEDGE:
            os.close(descriptors.pop())
        for each in descriptors:
            os.set_inheritable(each, False)
        return {**json.loads(data), "descriptors": descriptors}
    return None


def close_acknowledged() -> None:
    """Close the copies of what has arrived. The master, which never waits, calls this each tick."""
    for waiting in list(_unacknowledged):
        with suppress(BlockingIOError):
            os.read(waiting, 1)
            _close_copies(waiting)


def _close_copies(*pipes: int) -> None:
    for waiting in pipes:
        for each in waiting, *_unacknowledged.pop(waiting):
            os.close(each)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _close_copies(*_unacknowledged))


def as_socket(descriptor: int) -> socket.socket:
    adopted = socket.socket(fileno=descriptor)
    adopted.setblocking(True)  # whatever default timeout the env has set
    return adopted
