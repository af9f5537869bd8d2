"""Opens a user's file, which may be a pipe or compressed, as bytes or as UTF-8 text."""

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

_MODULE_BY_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",  # from Python 3.14
}


@contextmanager
def explain_read_errors(source: object, fix: str) -> Iterator[None]:
    """Turn any error of a reading library into a `UsageError` that suggests `fix`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {source} ({cause}); {fix}") from error


@contextmanager
def open_seekable(path: Path, limit: int) -> Iterator[IO[bytes]]:
    """Open a file of at most `limit` bytes. A pipe is copied to disk, so it can be read twice."""
    with ExitStack() as stack:
        with explain_read_errors(path, "check the path"):
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not path.is_file():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while file.tell() <= limit and (chunk := pipe.read(2**20)):
                    file.write(chunk)
            if file.seek(0, io.SEEK_END) > limit:
                raise UsageError(f"{path} is over {limit // 2**20:,} MiB; split it up")
        file.seek(0)
        yield file


def first_bytes(file: IO[bytes]) -> bytes:
    start = file.read(4096)
    file.seek(0)
    return start


def decompress(file: IO[bytes], path: Path) -> tuple[IO[bytes], str]:
    """Return a stream of the decompressed contents, and the suffix of the file inside."""
    start = first_bytes(file)
    for magic, module in _MODULE_BY_MAGIC.items():
        if start.startswith(magic):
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
    """Return a UTF-8 file of at most `limit` bytes. Raises `UsageError` for any other."""
    with open_seekable(path, limit) as file, as_text(file) as text:
        return require_utf8(text.read(), path, 1)


def as_text(file: IO[bytes]) -> IO[str]:
    """Decode as UTF-8, keeping invalid bytes so that `require_utf8` can name their line."""
    return io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape", newline="")


def require_utf8(text: str, path: Path, line: int) -> str:
    """Return the text, which starts on `line`. Raises `UsageError` if it had invalid bytes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UsageError(f"{path} line {line} is not UTF-8; save the file as UTF-8") from None
    return text


def read_lines(text: IO[str], path: Path) -> Iterator[str]:
    """Yield every line from the start of the file, with its line ending."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_TASK_CHARS + 1), ""), 1):
        if len(line) > MAX_TASK_CHARS:
            raise UsageError(f"{path} line {number} {TOO_LONG}")
        yield require_utf8(line, path, number).removeprefix("\ufeff")  # from joined files
