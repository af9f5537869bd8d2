"""The control channel between the master and one process, which carries messages and sockets.

macOS may destroy a socket in transit if the sender closes its copy. So on macOS, as in
`multiprocessing`, the sender keeps a copy until the receiver has acknowledged it. The receiver does
so by closing a pipe that came with the message, which also happens if it dies.
"""

import json
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, TypeAlias

Message: TypeAlias = dict[str, Any]
"""The fields that were sent, the `descriptors`, and the `attachment` if there was one."""

ACKNOWLEDGE = sys.platform == "darwin"
_MESSAGE_BYTES = 256
_MAX_DESCRIPTORS = 4
_DESCRIPTOR_ROOM = 64  # bytes for those and their header
_REAL_TEMP = tempfile.gettempdir()  # read before an episode is given its own
_unacknowledged: dict[int, list[int]] = {}
"""Our copies of the descriptors in transit, by the pipe that closes when they have arrived."""


def new_channel() -> tuple[socket.socket, socket.socket]:
    """Return the master's end of a new channel, which never blocks, and the other process's."""
    master_end, worker_end = socket.socketpair()
    master_end.setblocking(False)
    worker_end.setblocking(True)
    return master_end, worker_end


def send(
    channel: socket.socket, descriptors: Sequence[int] = (), attachment: Any = None, **fields: Any
) -> bool:
    """Send a message. Return false if the other end has closed or has stopped reading.

    The caller may close the `descriptors` at once. The `fields` must be short JSON, while the
    `attachment` may be anything that pickles. Raises `OSError` if there is no room to store it.
    """
    if attachment is not None:
        with anonymous_file() as file:
            pickle.dump(attachment, file)
            file.seek(0)
            return send(channel, [file.fileno(), *descriptors], has_attachment=True, **fields)
    data = json.dumps(fields).encode().ljust(_MESSAGE_BYTES)
    assert len(data) == _MESSAGE_BYTES and len(descriptors) <= _MAX_DESCRIPTORS
    with suppress(OSError):
        if not (descriptors and ACKNOWLEDGE):
            return socket.send_fds(channel, [data], descriptors) > 0
        receipt_reader, receipt_writer = os.pipe()
        os.set_blocking(receipt_reader, channel.getblocking())
        copies = _unacknowledged[receipt_reader] = []
        try:
            copies.extend(map(os.dup, descriptors))
            return socket.send_fds(channel, [data], [*descriptors, receipt_writer]) > 0
        finally:
            os.close(receipt_writer)
            close_acknowledged()
    return False


def receive(channel: socket.socket) -> Message | None:
    """Return the next message, or `None` if the other end has closed."""
    with suppress(OSError, ValueError):
        data, descriptors, *_ = socket.recv_fds(channel, _MESSAGE_BYTES, _MAX_DESCRIPTORS + 1)
        if descriptors and ACKNOWLEDGE:
            os.close(descriptors.pop())
        for each in descriptors:
            os.set_inheritable(each, False)
        message: Message = json.loads(data) | {"descriptors": descriptors}
        if "has_attachment" in message and descriptors:
            with open(descriptors.pop(0), "rb") as file:
                message["attachment"] = pickle.load(file)
        return message
    return None


def receive_fork(channel: socket.socket) -> int | None:
    """In a template, return the descriptor of a `fork` message, or `None` for any other.

    It exits if the master has closed the channel. It does what `receive` would, with less code.
    """
    data, attached = b"", list[tuple[int, int, bytes]]()
    with suppress(OSError):
        data, attached, _, _ = channel.recvmsg(_MESSAGE_BYTES, _DESCRIPTOR_ROOM)
    if not data:
        os._exit(0)
    descriptors = memoryview(attached[0][2]).cast("i").tolist() if attached else []
    wanted = descriptors.pop(0) if descriptors and data.startswith(b'{"fork"') else None
    for each in descriptors:
        os.close(each)
    return wanted


def report_exits(channel: socket.socket) -> None:
    """In a template, tell the master of each child that has ended."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            fields = b'{"exited":%d,"code":%d}' % (ended[0], os.waitstatus_to_exitcode(ended[1]))
            channel.sendall(fields.ljust(_MESSAGE_BYTES))
    except OSError:
        pass  # there are no children, or the master has gone


def close_acknowledged() -> None:
    """Close our copies of the descriptors that have arrived. The master calls this at each tick."""
    for receipt_reader in list(_unacknowledged):
        with suppress(BlockingIOError):
            os.read(receipt_reader, 1)
            _close_copies(receipt_reader)


def _close_copies(*pipes: int) -> None:
    for receipt_reader in pipes:
        for each in receipt_reader, *_unacknowledged.pop(receipt_reader):
            os.close(each)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _close_copies(*_unacknowledged))


def as_socket(descriptor: int) -> socket.socket:
    """Wrap a received descriptor in a blocking socket, whatever default timeout the env has set."""
    received = socket.socket(fileno=descriptor)
    received.setblocking(True)
    received.set_inheritable(False)
    return received


def anonymous_file() -> IO[bytes]:
    """Open a file that has no name and is not on any episode's disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rollout"), "w+b")
    return tempfile.TemporaryFile(dir=_REAL_TEMP)
