"""Files in memory, by which the host's processes pass each other more than a short message."""

import os
import pickle
import tempfile
from typing import IO, Any

_REAL_TEMP = tempfile.gettempdir()  # before an episode is given its own


def nameless_file() -> IO[bytes]:
    """Open a file that is no part of any episode's disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rollout"), "w+b")
    return tempfile.TemporaryFile(dir=_REAL_TEMP)


def pack(value: object) -> IO[bytes]:
    """Return a file to send the descriptor of. The caller closes it."""
    file = nameless_file()
    pickle.dump(value, file)
    file.seek(0)
    return file


def unpack(descriptor: int) -> Any:
    with open(descriptor, "rb") as file:
        return pickle.load(file)
