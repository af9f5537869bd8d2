"""Captures a launched server's output, to quote in errors and to copy to our stderr."""

import contextlib
import math
import os
import re
import sys
import tempfile
from collections import deque
from collections.abc import Iterable
from time import monotonic

from .auth import mask_secrets
from .redaction import remembered

TAIL_LINES = 20
_MAX_READ = 256 * 1024  # older output is skipped, so a flood cannot block our event loop
_MAX_ON_DISK = 4 * 2**20
_MAX_HELD_LINES = 1000
_MAX_LINE_LENGTH = 4000
_HELD_FOR = 3
_ANSI_STYLE = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Output:
    """One server's stdout and stderr, with secrets and control characters removed.

    The server writes to `file`; call `collect` often to read it. With `echoes`, lines are copied to
    our stderr. Until `release` they are held back briefly, since a start-up error may quote them.
    """

    def __init__(self, secrets: Iterable[str], *, echoes: bool) -> None:
        # A file, since a full pipe would stall the server whenever our loop is busy.
        # It appends, so that the server writes at the start again once we have emptied it.
        with tempfile.NamedTemporaryFile() as named:
            self.file = open(named.name, "a+b", buffering=0)  # noqa: SIM115
        self._secrets = {line for each in secrets for line in each.splitlines()}
        self._echoes = echoes
        self._lag = _HELD_FOR
        self._offset = 0
        self._unfinished = b""
        self._last: deque[str] = deque(maxlen=TAIL_LINES)
        self._held: deque[tuple[float, str]] = deque()

    def collect(self) -> None:
        data = self._read()
        lines = (self._unfinished + data).splitlines(keepends=True)
        # A final \r may be half of a \r\n.
        whole = not lines or lines[-1].endswith(b"\n")
        self._unfinished = b"" if whole else lines.pop()[:_MAX_READ]
        self._add(lines)
        self._echo(written_by=monotonic() - self._lag, keep=_MAX_HELD_LINES)

    def tail(self, count: int = TAIL_LINES) -> str:
        lines = [*self._last, *self._cleaned([self._unfinished] if self._unfinished else [])]
        return "\n".join(line[:500] for line in lines[-count:]).strip()

    def release(self) -> None:
        """Stop holding lines back, now that the server is healthy."""
        self._lag = 0
        self.collect()

    def close(self) -> None:
        """Echo the remaining lines. If the server never came up, its error quotes the last ones."""
        self.collect()
        self._add(self._unfinished.splitlines())
        self._unfinished = b""
        self._echo(written_by=-math.inf, keep=TAIL_LINES if self._lag else 0)
        self.file.close()

    def _read(self) -> bytes:
        file = self.file.fileno()
        size = os.fstat(file).st_size
        # A shell's `>/dev/stderr` empties the file too.
        offset = self._offset if self._offset <= size else 0
        start = max(offset, size - _MAX_READ)
        data = os.pread(file, 2 * _MAX_READ, start)
        self._offset = start + len(data)
        if size > _MAX_ON_DISK:
            os.ftruncate(file, 0)
            self._offset = 0
        if start == offset:
            return data
        self._unfinished = b""  # the lines at both ends of the gap may hold part of a secret
        cut, _, rest = data.partition(b"\n")
        return b"[%d bytes of output skipped]\n%s" % (start - offset + len(cut), rest)

    def _add(self, lines: list[bytes]) -> None:
        cleaned, now = self._cleaned(lines if self._echoes else lines[-TAIL_LINES:]), monotonic()
        self._last.extend(cleaned)
        if self._echoes:
            self._held.extend((now, line) for line in cleaned)

    def _cleaned(self, lines: list[bytes]) -> list[str]:
        text = b"".join(line.rstrip(b"\r\n") + b"\n" for line in lines).decode(errors="replace")
        text = _CONTROL.sub(
            "\ufffd", mask_secrets(_ANSI_STYLE.sub("", text), {*self._secrets, *remembered()})
        )
        return [line[:_MAX_LINE_LENGTH] for line in text.split("\n")[:-1]]

    def _echo(self, *, written_by: float, keep: int) -> None:
        due = []
        while self._held and (len(self._held) > keep or self._held[0][0] <= written_by):
            due.append(self._held.popleft()[1] + "\n")
        if due and sys.stderr:
            with contextlib.suppress(OSError, ValueError):  # a closed stderr must not end the run
                sys.stderr.write("".join(due))
                sys.stderr.flush()
