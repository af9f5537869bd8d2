"""The line between the master and one worker. It carries short messages, and sockets."""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
"""The fields that were sent, and the `descriptors`."""

_SIZE = 256


def new_line() -> tuple[socket.socket, socket.socket]:
    """The master's end, which never blocks, and the worker's."""
    masters, workers = socket.socketpair()
    masters.setblocking(False)
    workers.setblocking(True)
    return masters, workers


def send(line: socket.socket, descriptors: Sequence[int] = (), **fields: Any) -> bool:
    """Whether it went. If not, the other end has gone or has stopped reading."""
    with suppress(OSError):
        return socket.send_fds(line, [json.dumps(fields).encode().ljust(_SIZE)], descriptors) > 0
    return False


def receive(line: socket.socket) -> Message | None:
    """`None` if the other end has gone."""
    with suppress(OSError, ValueError):
        data, descriptors, *_ = socket.recv_fds(line, _SIZE, 2)
        for each in descriptors:
            os.set_inheritable(each, False)
        return {**json.loads(data), "descriptors": descriptors}
    return None


def as_socket(descriptor: int) -> socket.socket:
    adopted = socket.socket(fileno=descriptor)
    adopted.setblocking(True)  # whatever default timeout the env has set
    return adopted
