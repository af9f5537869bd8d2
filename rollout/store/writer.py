"""The one writer of a run directory. A kill or a full disk at any moment loses no stored row."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from time import monotonic
from typing import BinaryIO, Self

import filelock

from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.redaction import distinctive_secrets, known_secrets, secrets_in

from ..pages.files import atomic_write
from .format import ALWAYS_STORED, EPISODES, LOCK, MANIFEST, RETRIED, SPENT, Manifest, Row
from .reader import read_lines
from .rows import without_secrets

_SYNC_EVERY = 1.0  # seconds; a power cut can lose the rows of this long
_EMPTY: tuple[object, ...] = (None, {}, [])
_encode = json.JSONEncoder(separators=(",", ":")).encode


class RunWriter:
    """Writes a run directory. Entering locks it, and the lock is freed if the process dies."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stack = ExitStack()
        self._file: BinaryIO | None = None
        self._spent: BinaryIO | None = None
        self._spent_lock = threading.Lock()
        self._size = 0
        self._synced = 0.0
        self._secrets = {
            each: json.dumps(each)[1:-1] for each in distinctive_secrets(known_secrets())
        }
        """Each secret as JSON escapes it, since a line is quicker to search than a row."""

    def __enter__(self) -> Self:
        if file := next(filter(Path.is_file, [self._directory, *self._directory.parents]), None):
            raise UsageError(f"{file} is a file; give a directory for the results")
        with self._writing():
            self._directory.mkdir(parents=True, exist_ok=True)
            try:
                self._stack.enter_context(filelock.FileLock(self._directory / LOCK, timeout=0))
            except filelock.Timeout:
                raise UsageError(
                    f"another run is writing to {self._directory}; "
                    "wait for it, stop it, or choose another directory"
                ) from None
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._stack, self._writing():
            if self._file is not None:
                os.fsync(self._file.fileno())

    def write_manifest(self, manifest: Manifest) -> None:
        with self._writing(), self._replacing(MANIFEST) as file:
            file.write(json.dumps(manifest.model_dump(), indent=2).encode() + b"\n")

    def set_aside(self, unwanted: Callable[[Row], bool]) -> None:
        """Move rows to `retried.jsonl`, so that their episodes are missing again."""
        with (
            self._writing(),
            self._replacing(EPISODES) as kept,
            (self._directory / RETRIED).open("ab") as aside,
        ):
            for row, line in read_lines(self._directory):
                if row is not None:
                    (aside if unwanted(row) else kept).write(line.rstrip(b"\n") + b"\n")

    def start(self, intact: int | None) -> None:
        """Get ready to append, after cutting off whatever follows the first `intact` bytes."""
        with self._writing():
            path = self._directory / EPISODES
            file = self._file = self._stack.enter_context(path.open("a+b", buffering=0))
            if intact is not None:
                file.truncate(intact)
            self._size = file.seek(0, os.SEEK_END)
            file.seek(max(self._size - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                self._append(b"\n")

    def append(self, row: Row) -> None:
        """Store the row, without its secrets."""
        line = _line(row)
        encoded = row.files and any("base64" in each for each in row.files["entries"])
        shown = any(each in line for each in self._secrets.values())
        if shown or encoded or secrets_in([row.task, row.meta]):
            line = _line(without_secrets(row, set(self._secrets)))
        with self._writing():
            self._append(line.encode() + b"\n")

    def note_spent(self, dollars: float) -> None:
        """Keep the dollars spent so far. One write in place is quick, and no kill can split it."""
        # The next row reports a disk that is full, and a judge's thread may outlast the run.
        with self._spent_lock, suppress(OSError, ValueError):
            if self._spent is None:
                flags = os.O_WRONLY | os.O_CREAT  # `open` would empty it first
                file = FileIO(os.open(self._directory / SPENT, flags, 0o666), "w")
                self._spent = self._stack.enter_context(file)
            self._spent.seek(0)
            self._spent.write(f"{dollars!r:<31}\n".encode())

    def _append(self, data: bytes) -> None:
        file, written = self._file, 0
        assert file is not None
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            file.truncate(self._size)  # a later, shorter row must not be joined to this one's half
            raise
        self._size += written
        if monotonic() - self._synced > _SYNC_EVERY:
            os.fsync(file.fileno())
            self._synced = monotonic()

    @contextmanager
    def _replacing(self, name: str) -> Iterator[BinaryIO]:
        with atomic_write(self._directory / name) as draft, draft.open("wb") as file:
            yield file

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RolloutError(
                f"cannot write to {self._directory} ({error.strerror}); free some space or fix "
                "the path, and run the same command again. No stored episode is lost"
            ) from None


def _line(row: Row) -> str:
    fields = {**vars(row), "tokens": row.tokens and row.tokens.counts()}
    if row.judges:
        fields["judges"] = {k: it.model_dump(exclude_none=True) for k, it in row.judges.items()}
    kept = {k: v for k, v in fields.items() if v or v not in _EMPTY or k in ALWAYS_STORED}
    return _encode(kept)
