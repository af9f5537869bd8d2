"""Sends the files that an episode wrote to its client, or hashes them to check a replay.

The files travel as an archive that is cut into pages. For each entry the archive has a line of
JSON, followed by the content if it is a file. The last page says why it is `incomplete`, if it is.
"""

import hashlib
import json
import os
import re
import stat
import sys
from base64 import b64encode
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from rollout_envs.frames import Frame, error_frame
from rollout_transports.errors import describe

from .base import Disk
from .open_files import keeping_locks

MOST_ENTRIES = 100_000
NO_FILES: Frame = {"type": "files", "data": {"base64": "", "more": False, "incomplete": None}}
_CHUNK = 2**20
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
# These files record the times and inodes of others, so their content differs in every replay.
_HOLDS_TIMESTAMPS = re.compile(r"(^|/)(\.git/(.*/)?(index$|logs/)|__pycache__/.*\.pyc$)")
_WAL_HEADER, _FRAME_HEADER = 32, 24
# How SQLite's side files begin: a write-ahead log, its index, and a journal, synced or not.
_SQLITE_MAGIC = b"\x37\x7f\x06", (3007000).to_bytes(4, sys.byteorder), b"\xd9\xd5\x05", bytes(12)

_Entries = list[tuple[dict[str, Any], Path | None]]
_pages: Iterator[dict[str, Any]] = iter(())  # the archive that this process's one client reads


class _Request(BaseModel, strict=True):
    page: NonNegativeInt = 0
    page_bytes: PositiveInt = _CHUNK
    limit: NonNegativeInt
    """The most bytes of files to send."""
    preview: NonNegativeInt = 0
    """How many bytes to send instead if the files are over `limit`."""


def answer(disk: Disk, data: dict[str, Any]) -> Frame:
    """Return the reply to a `files` frame. Page 0 starts an archive, and any other continues it."""
    global _pages
    try:
        request = _Request.model_validate(data)
        if request.page == 0 and disk.is_unwritten():
            return NO_FILES
        with keeping_locks():  # dropping an unfinished archive closes a file too
            if request.page == 0:
                _pages = _make_pages(disk, request)
            return {"type": "files", "data": next(_pages)}
    except ValidationError as error:
        return error_frame("VALIDATION_ERROR", describe(error))
    except StopIteration:
        return error_frame("VALIDATION_ERROR", "there are no more pages; begin with page 0")
    except OSError as error:
        return error_frame("EXECUTION_ERROR", str(error))


def with_unique_names(entries: Iterable[tuple[str, Path | None]]) -> dict[str, Path | None]:
    """Return the entries as a dict, with `./` before any name that an earlier entry has taken.

    That happens if an episode writes both `./tmp/a` and `/tmp/a`. Two folders share their name.
    """
    found: dict[str, Path | None] = {}
    for name, path in entries:
        while name in found and {_describe(it)["kind"] for it in (path, found[name])} != {"folder"}:
            name = f"./{name}"
        found[name] = path
    return found


@keeping_locks()
def digests(disk: Disk) -> dict[str, str]:
    """Return a hash of the type and content of each entry that the episode wrote, by its name."""
    found = {}
    for entry, path in _list_written(disk):
        content = ""
        if not _HOLDS_TIMESTAMPS.search(entry["name"]) and (file := _open(entry, path)):
            with file:
                content = _digest(file, path)
        found[entry["name"]] = hashlib.sha256(_json_line(entry) + content.encode()).hexdigest()
    return found


def _digest(file: BufferedReader, path: Path | None) -> str:
    """Hash a file, without the random salts that SQLite puts in the files beside a database."""
    database, _, kind = str(path).rpartition("-")
    if kind not in ("wal", "shm", "journal") or not os.path.isfile(database):
        return hashlib.file_digest(file, "sha256").hexdigest()
    head, pages = file.read(_WAL_HEADER), hashlib.sha256()
    if not head.startswith(_SQLITE_MAGIC):
        return hashlib.file_digest(file, lambda: hashlib.sha256(head)).hexdigest()
    while kind == "wal" and (frame := file.read(_FRAME_HEADER + int.from_bytes(head[9:12]))):
        pages.update(frame[:8] + frame[_FRAME_HEADER:])
    return pages.hexdigest()


def _make_pages(disk: Disk, request: _Request) -> Iterator[dict[str, Any]]:
    listing, room, problem = _list_written(disk), request.limit, None
    total = sum(entry.get("size", 0) for entry, _ in listing)
    if total > request.limit:
        problem = f"the episode wrote {total:,} bytes, and the limit is {request.limit:,} bytes"
    elif len(listing) > MOST_ENTRIES:
        problem = f"the episode wrote more than {MOST_ENTRIES:,} files and folders"
    if problem:
        listing, room = listing[:MOST_ENTRIES], request.preview
    buffer, size = bytearray(), min(request.page_bytes, _CHUNK)
    for chunk in _archive(listing, room):
        buffer += chunk
        while len(buffer) > size:
            yield {"base64": b64encode(buffer[:size]).decode(), "more": True}
            del buffer[:size]
    problem = problem or next(_describe_problems(listing), None)
    yield {"base64": b64encode(buffer).decode(), "more": False, "incomplete": problem}


def _describe_problems(listing: _Entries) -> Iterator[str]:
    """Describe each entry that had to be renamed, and then each that was left out."""
    for entry, _ in listing:
        if entry["name"].startswith("./"):
            yield f"files in two of the episode's folders are both named {entry['name'][2:62]!a}"
    for entry, _ in listing:
        if "left_out" in entry:
            yield f"{entry['name'][:60]!a}: {entry['left_out']}"


def _archive(listing: _Entries, room: int) -> Iterator[bytes]:
    for entry, path in listing:
        if entry.get("size", 0) > room:
            entry["left_out"] = "it is over the size limit"
        file = _open(entry, path)
        if file is None:
            yield _json_line(entry)
            continue
        with file:
            yield _json_line(entry)
            left = entry["size"]  # a log may still grow
            room -= left
            while left:
                if not (chunk := file.read(min(left, _CHUNK))):
                    raise OSError(f"{entry['name'][:60]!a} was shortened while it was being read")
                left -= len(chunk)
                yield chunk


def _list_written(disk: Disk) -> _Entries:
    """List the shallow and small entries first, since those are kept if not all fit."""
    found = [({"name": name, **_describe(path)}, path) for name, path in disk.written().items()]
    return sorted(found, key=lambda it: (it[0]["name"].count("/"), it[0].get("size", 0)))


def _describe(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {"kind": "deleted"}
    try:
        status = path.lstat()
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "special")
        if kind == "file":
            executable = bool(status.st_mode & stat.S_IXUSR)
            return {"kind": kind, "size": status.st_size, "executable": executable}
        return {"kind": kind, "target": os.readlink(path)} if kind == "link" else {"kind": kind}
    except OSError as error:
        return {"kind": "special", "left_out": f"it cannot be read ({error.strerror})"}


def _open(entry: dict[str, Any], path: Path | None) -> BufferedReader | None:
    """Open an entry if it is a file to be sent. If that fails, note the reason in the entry."""
    if path is None or entry["kind"] != "file" or "left_out" in entry:
        return None
    try:
        # A process of the env's may have put a link or a FIFO there since it was listed.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        entry["left_out"] = f"it cannot be read ({error.strerror})"
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return open(descriptor, "rb")
    os.close(descriptor)
    entry["left_out"] = "it is no longer a file"
    return None


def _json_line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"  # which escapes a name that is not UTF-8
