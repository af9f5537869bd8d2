"""What an episode has written: sent to its client in pages, or hashed to check a replay.

The pages join to an archive. For each entry it has a line of JSON, and then a file's bytes.
The last page says why the archive is `incomplete`, if it is.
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
_CHUNK = 2**20
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
# These record the times and inodes of other files, which are compared themselves.
_STAMPED = re.compile(r"(^|/)(\.git/(.*/)?(index$|logs/)|__pycache__/.*\.pyc$)")
_WAL_HEAD, _FRAME_HEAD = 32, 24
# A log, its index, and a journal after and before it is synced.
_SQLITE_STARTS = b"\x37\x7f\x06", (3007000).to_bytes(4, sys.byteorder), b"\xd9\xd5\x05", bytes(12)

_Listing = list[tuple[dict[str, Any], Path | None]]
_pages: Iterator[dict[str, Any]] = iter(())  # a process has one client


class _Request(BaseModel, strict=True):
    page: NonNegativeInt = 0
    page_bytes: PositiveInt = _CHUNK
    limit: NonNegativeInt
    """The most bytes of files to send."""
    preview: NonNegativeInt = 0
    """How many to send if they do not all fit."""


def answer(disk: Disk, data: dict[str, Any]) -> Frame:
    """Answer a `files` frame. Page 0 begins the archive, and any other goes on with it."""
    global _pages
    try:
        asked = _Request.model_validate(data)
        if asked.page == 0:
            _pages = _paged(disk, asked)
        with keeping_locks():
            return {"type": "files", "data": next(_pages)}
    except ValidationError as error:
        return error_frame("VALIDATION_ERROR", describe(error))
    except StopIteration:
        return error_frame("VALIDATION_ERROR", "there are no more pages; begin with page 0")
    except OSError as error:
        return error_frame("EXECUTION_ERROR", str(error))


def named_apart(entries: Iterable[tuple[str, Path | None]]) -> dict[str, Path | None]:
    """Put `./` before a name that is taken, as by `./tmp/a` and `/tmp/a`. Folders are merged."""
    found: dict[str, Path | None] = {}
    for name, path in entries:
        while name in found and {_describe(it)["kind"] for it in (path, found[name])} != {"folder"}:
            name = f"./{name}"
        found[name] = path
    return found


@keeping_locks()
def digests(disk: Disk) -> dict[str, str]:
    """Return a hash of each written entry's kind and content. Times are no part of it."""
    found = {}
    for entry, path in _listing(disk):
        content = ""
        if not _STAMPED.search(entry["name"]) and (file := _open(entry, path)):
            with file:
                content = _digest(file, path)
        found[entry["name"]] = hashlib.sha256(_line(entry) + content.encode()).hexdigest()
    return found


def _digest(file: BufferedReader, path: Path | None) -> str:
    """SQLite salts the files beside a database. Only the pages in its log hold new content."""
    database, _, kind = str(path).rpartition("-")
    if kind not in ("wal", "shm", "journal") or not os.path.isfile(database):
        return hashlib.file_digest(file, "sha256").hexdigest()
    head, pages = file.read(_WAL_HEAD), hashlib.sha256()
    if not head.startswith(_SQLITE_STARTS):
        return hashlib.file_digest(file, lambda: hashlib.sha256(head)).hexdigest()
    while kind == "wal" and (frame := file.read(_FRAME_HEAD + int.from_bytes(head[9:12]))):
        pages.update(frame[:8] + frame[_FRAME_HEAD:])
    return pages.hexdigest()


def _paged(disk: Disk, asked: _Request) -> Iterator[dict[str, Any]]:
    listing, room, problem = _listing(disk), asked.limit, None
    total = sum(entry.get("size", 0) for entry, _ in listing)
    if total > asked.limit:
        problem = f"the episode wrote {total:,} bytes, and the limit is {asked.limit:,} bytes"
    elif len(listing) > MOST_ENTRIES:
        problem = f"the episode wrote more than {MOST_ENTRIES:,} files and folders"
    if problem:
        listing, room = listing[:MOST_ENTRIES], asked.preview
    held, size = bytearray(), min(asked.page_bytes, _CHUNK)
    for chunk in _archive(listing, room):
        held += chunk
        while len(held) > size:
            yield {"base64": b64encode(held[:size]).decode(), "more": True}
            del held[:size]
    gaps = (f"{it['name'][:60]!a}: {it['left_out']}" for it, _ in listing if "left_out" in it)
    if twice := next((it["name"][2:62] for it, _ in listing if it["name"].startswith("./")), None):
        problem = problem or f"files in two of the episode's folders are both named {twice!a}"
    problem = problem or next(gaps, None)
    yield {"base64": b64encode(held).decode(), "more": False, "incomplete": problem}


def _archive(listing: _Listing, room: int) -> Iterator[bytes]:
    for entry, path in listing:
        if entry.get("size", 0) > room:
            entry["left_out"] = "it is over the size limit"
        file = _open(entry, path)
        if file is None:
            yield _line(entry)
            continue
        with file:
            yield _line(entry)
            left = entry["size"]  # a log may still grow
            room -= left
            while left:
                if not (chunk := file.read(min(left, _CHUNK))):
                    raise OSError(f"{entry['name'][:60]!a} was shortened while it was being read")
                left -= len(chunk)
                yield chunk


def _listing(disk: Disk) -> _Listing:
    """The shallow and the small come first, since they are kept if not all can be."""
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
    """Open the entry if it is a file to be read, or else note in it why that failed."""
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


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"  # which escapes a name that is not UTF-8
