"""The files that an episode wrote: as a folder for scorers, and as JSON for its row."""

import io
import json
import os
import re
import threading
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NotRequired

from pydantic import Field, NonNegativeInt, TypeAdapter
from typing_extensions import TypedDict

from rollout_transports.auth import mask_secrets

from .temp_folders import folder_for

MOST_BYTES = 256 * 2**20
STORED_BYTES = 2 * 2**20
STORED_ENTRIES = 2000
IN_MEMORY = 2**16
_CHUNK = 2**20
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_SECRET_FILE = re.compile(
    r"""(^|/)(
        \.env[^/]* | [^/]*\.(env|pem|key|p12|pfx|jks|keystore|ppk|token|secret|tfvars)
        | [._]netrc | \.(git-credentials|npmrc|pypirc|pgpass|htpasswd)
        | \.(aws|docker|kube)/config(\.json)? | \.(ssh|gnupg)/.*
        | id_(rsa|dsa|ecdsa|ed25519)[^/]* | \.?credentials[^/]* | service[-_]account[^/]*\.json
        | ([^/]*[-_.])?(token|secrets?|api[-_]?keys?)(\.(txt|json|toml|ya?ml|ini))? | stored_tokens
    )$""",
    re.IGNORECASE | re.VERBOSE,
)
_GIT_CONFIG = re.compile(r"(^|/)\.git/(modules/.*/)?config$")
_CREDENTIAL = re.compile(rb"://[^/\s]*@|extraheader|token|passw|credential", re.IGNORECASE)


class Entry(TypedDict):
    """One file, folder or link. A file's content is in `text` or `base64`, unless `left_out`."""

    name: str
    kind: Literal["file", "folder", "link", "deleted", "special"]
    size: NotRequired[NonNegativeInt]
    executable: NotRequired[bool]
    target: NotRequired[str]
    left_out: NotRequired[str]
    text: NotRequired[str]
    base64: NotRequired[Annotated[str, Field(pattern=_BASE64)]]


class StoredFiles(TypedDict):
    """An episode's files as its row holds them. `incomplete` says why some are missing."""

    entries: list[Entry]
    incomplete: NotRequired[str]


_ENTRY = TypeAdapter(Entry)


class EpisodeFiles:
    """The files of a stored episode, which are unpacked only when the folder is asked for."""

    def __init__(self, stored: StoredFiles) -> None:
        self.problem = stored.get("incomplete")
        """Why the files are incomplete, if they are."""
        self._stored = stored
        self._folder: Path | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeFiles, (self._stored,)

    def folder(self) -> Path | None:
        """Return a temporary folder with the files, or `None` if they are incomplete."""
        with self._lock:
            if self._folder is None and self.problem is None:
                try:
                    self._folder = self._unpack()
                except (OSError, ValueError) as error:
                    self.problem = f"they could not be put in a temporary folder ({error})"
        return self._folder

    def stored(self) -> StoredFiles:
        return self._stored

    def _entries(self) -> Iterator[tuple[Entry, Iterable[bytes]]]:
        return ((entry, [_content(entry)]) for entry in self._stored["entries"])

    def _unpack(self) -> Path:
        root, links = folder_for(self).resolve(), {}
        for entry, chunks in self._entries():
            if not (path := root / entry["name"]).is_relative_to(root) or ".." in path.parts:
                raise ValueError(f"the name {entry['name'][:200]!r} leads out of it")
            if entry["kind"] in ("file", "folder", "link"):
                (path if entry["kind"] == "folder" else path.parent).mkdir(0o700, True, True)
            if entry["kind"] == "link":
                links[path] = entry.get("target", "")
            elif entry["kind"] == "file":
                path.touch(0o700 if entry.get("executable") else 0o600, exist_ok=False)
                with path.open("wb") as file:
                    file.writelines(chunks)
        for path, target in links.items():  # last, so that nothing is written through one
            path.symlink_to(target)
        for path in [each for each in links if not _resolves_within(root, each)]:
            path.unlink()
        return root


class FetchedFiles(EpisodeFiles):
    """The files as the archive that the host sent. A large one is kept in a temporary file."""

    def __init__(self, archive: bytes = b"", problem: str | None = None) -> None:
        super().__init__({"entries": []})
        self.problem, self.size = problem, 0
        self._small = b""
        self._file: Path | None = None
        self.add(archive)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._open() as archive:
            return FetchedFiles, (archive.read(), self.problem)

    def add(self, page: bytes) -> None:
        self.size += len(page)
        if self.size <= IN_MEMORY:
            self._small += page
            return
        self._file = self._file or folder_for(self) / "archive"
        with self._file.open("ab") as file:
            file.writelines([self._small, page])
        self._small = b""

    def stored(self) -> StoredFiles:
        """Return the files for a row, from the archive, as a scorer may have changed the folder."""
        entries, room, problem = list[Entry](), STORED_BYTES, None
        try:
            for entry, chunks in self._entries():
                if len(entries) == STORED_ENTRIES:
                    problem = f"only the first {STORED_ENTRIES:,} files and folders were stored"
                    break
                entries.append(entry)
                if entry["kind"] != "file" or "left_out" in entry:
                    continue
                if entry.get("size", 0) > room:
                    entry["left_out"] = "it is over the size limit"
                    problem = f"at most {STORED_BYTES:,} bytes of an episode's files are stored"
                elif _may_be_secret(entry["name"], content := b"".join(chunks)):
                    entry["left_out"] = "it is named like a file of secrets"
                    problem = f"{entry['name'][-60:]!a} was not stored, since it may hold a secret"
                else:
                    room -= len(content)
                    _set_content(entry, content)
        except (OSError, ValueError) as error:
            problem = f"they could not be read ({error})"
        problem = self.problem or problem
        return {"entries": entries, "incomplete": problem} if problem else {"entries": entries}

    def _open(self) -> BinaryIO:
        return self._file.open("rb") if self._file else io.BytesIO(self._small)

    def _entries(self) -> Iterator[tuple[Entry, Iterable[bytes]]]:
        with self._open() as archive:
            while line := archive.readline(_CHUNK):
                entry = _ENTRY.validate_python(json.loads(line), strict=True)
                size = entry.get("size", 0) if "left_out" not in entry else 0
                if (end := archive.tell() + size) > self.size:
                    raise ValueError("the host sent only a part of a file")
                starts = range(archive.tell(), end, _CHUNK)
                yield entry, (archive.read(min(_CHUNK, end - start)) for start in starts)
                archive.seek(end)


class ScorerFiles(EpisodeFiles):
    """A private copy of the files for one call of a scorer, which may change them."""

    def __init__(self, source: EpisodeFiles) -> None:
        super().__init__({"entries": []})
        self._source, self.problem = source, source.problem
        self.was_asked_for = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.__reduce__()

    def folder(self) -> Path | None:
        self.was_asked_for = True
        return super().folder()

    def stored(self) -> StoredFiles:
        return self._source.stored()

    def _entries(self) -> Iterator[tuple[Entry, Iterable[bytes]]]:
        return self._source._entries()


def without_secrets_in_files(files: StoredFiles, secrets: set[str]) -> StoredFiles:
    """Return the files with secrets blanked out. If any changed, they are marked incomplete."""
    entries = [entry.copy() for entry in files["entries"]]
    for entry in entries:
        entry["name"] = mask_secrets(entry["name"], secrets)
        if "target" in entry:
            entry["target"] = mask_secrets(entry["target"], secrets)
        content = _content(entry).decode(errors="surrogateescape")
        if (cleaned := mask_secrets(content, secrets)) != content:
            _set_content(entry, cleaned.encode(errors="surrogateescape"))
    problem = files.get("incomplete", "a secret was taken out of them when they were stored")
    if entries == files["entries"] and "incomplete" not in files:
        return files
    return {"entries": entries, "incomplete": mask_secrets(problem, secrets)}


def _may_be_secret(name: str, content: bytes) -> bool:
    if _GIT_CONFIG.search(name):  # every repository has one, and few hold a secret
        return bool(_CREDENTIAL.search(content))
    return bool(content and _SECRET_FILE.search(name))


def _content(entry: Entry) -> bytes:
    text = entry.get("text", "").encode(errors="replace")
    return b64decode(entry["base64"]) if "base64" in entry else text


def _set_content(entry: Entry, content: bytes) -> None:
    """Put the content in the entry: as text, which can be searched, or else in base64."""
    text = content.decode(errors="replace")
    if "base64" in entry or "\0" in text or "\ufffd" in text:
        entry["base64"] = b64encode(content).decode()
    else:
        entry["text"] = text


def _resolves_within(root: Path, link: Path) -> bool:
    try:
        return Path(os.path.realpath(link, strict=True)).is_relative_to(root)
    except OSError:
        return False
