"""A user's file, which may be a pipe or compressed, as bytes or as UTF-8 text."""

import importlib
import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from rollout_transports.errors import UsageError

MAX_TASK_CHARS = 16 * 2**20
TOO_LONG = f"is over {MAX_TASK_CHARS // 2**20} MiB; give the env a path or an id for large data"

_COMPRESSED = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",  # from Python 3.14
}


@contextmanager
def reading(source: object, fix: str) -> Iterator[None]:
    """Turn a library's failure into a message. Their errors share no base class."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {source} ({cause}); {fix}") from error


@contextmanager
def opened(path: Path, limit: int) -> Iterator[IO[bytes]]:
    """The file, which can be read more than once: a pipe is copied to disk first."""
    with ExitStack() as stack:
        with reading(path, "check the path"):
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not path.is_file():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while file.tell() <= limit and (chunk := pipe.read(2**20)):
                    file.write(chunk)
            if file.seek(0, io.SEEK_END) > limit:
                raise UsageError(f"{path} is over {limit // 2**20:,} MiB; split it up")
        file.seek(0)
        yield file


def start_of(file: IO[bytes]) -> bytes:
    start = file.read(4096)
    file.seek(0)
    return start


def unpacked(file: IO[bytes], path: Path) -> tuple[IO[bytes], str]:
    """The contents, which are decompressed as they are read, and their suffix."""
    start = start_of(file)
    for mark, module in _COMPRESSED.items():
        if start.startswith(mark):
            return importlib.import_module(module).open(file), Path(path.stem).suffix or path.suffix
    if not start.startswith(b"PK\x03\x04"):
        return file, path.suffix
    archive = zipfile.ZipFile(file)
    members = [each for each in archive.infolist() if not each.is_dir()]
    match [each for each in members if not each.filename.startswith("__MACOSX/")]:
        # With any other method, zipfile may decompress a whole file in one read.
        case [only] if only.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return archive.open(only), Path(only.filename).suffix
    raise UsageError(
        f"{path} is a workbook, or is not a plain zip of one file; save the sheet as CSV UTF-8, "
        "or unpack it"
    )


def read_text(path: Path, limit: int) -> str:
    with opened(path, limit) as file, decoded(file) as text:
        return checked_text(text.read(), path, 1)


def decoded(file: IO[bytes]) -> IO[str]:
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
