"""Lines kept out of memory, for any number of readers at once."""

import tempfile
import threading
import weakref
from collections.abc import Iterator

from rollout_transports.errors import UsageError


class Spool:
    """Past 1 MiB it moves to a temporary file with no name. Write it whole, then read it."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(2**20)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, line: bytes) -> None:
        try:
            self.size += self._file.write(line + b"\n")
        except OSError as error:
            raise UsageError(
                f"cannot keep the tasks in a temporary file ({error.strerror}); "
                "set TMPDIR to a folder with room"
            ) from None

    def __iter__(self) -> Iterator[bytes]:
        offset = 0
        while offset < self.size:
            with self._lock:
                self._file.seek(offset)
                lines = self._file.readlines(2**14)
            offset += sum(map(len, lines))
            yield from lines
