"""A user's file, which may be a pipe, as bytes or as lines of UTF-8."""

import io
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from rollout_transports.errors import UsageError

MAX_TASK_CHARS = 16 * 2**20
TOO_LONG = f"is over {MAX_TASK_CHARS // 2**20} MiB; give the env a path or an id for large data"


@contextmanager
def opened(path: Path, limit: int) -> Iterator[BinaryIO]:
    """The file, which can be read more than once: a pipe is copied to disk first."""
    try:
        with ExitStack() as stack:
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while file.tell() <= limit and (chunk := pipe.read(2**20)):
                    file.write(chunk)
                file.seek(0)
            if os.fstat(file.fileno()).st_size > limit:
                raise UsageError(f"{path} is over {limit // 2**20:,} MiB; split it up")
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the path") from None


def read_text(path: Path, limit: int) -> str:
    with opened(path, limit) as file, decoded(file) as text:
        return checked_text(text.read(), path, 1)


def count_lines(file: BinaryIO) -> int:
    count = sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    file.seek(0)
    return count


def decoded(file: BinaryIO) -> IO[str]:
    """Bad bytes are kept, for `checked_text` to name their line."""
    return io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape", newline="")


def checked_text(text: str, path: Path, line: int) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UsageError(f"{path} line {line} is not UTF-8; save the file as UTF-8") from None
    return text


def lines(text: IO[str], path: Path) -> Iterator[str]:
    """From the start of the file, with their line ends."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_TASK_CHARS + 1), ""), 1):
        if len(line) > MAX_TASK_CHARS:
            raise UsageError(f"{path} line {number} {TOO_LONG}")
        yield checked_text(line, path, number).removeprefix("\ufeff")  # files joined by cat
