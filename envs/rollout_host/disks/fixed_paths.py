"""Without namespaces, stops the run if an episode writes where an overlay would be private.

Python's writes are refused before they happen. Those of a subprocess or a C library are found
afterwards, at the paths that the env's source, its commands and its requests name.
"""

import errno
import inspect
import mmap
import os
import re
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any

from ..janitor import remove
from . import paths as listings
from .base import SharedFile
from .conflicts import NO_STATE, WORD, Meetings
from .copying import innermost, is_under

_MOST_NAMED, _MOST_BELOW, _MOST_TEXT = 256, 200, 2**18
_SCRIPTS = (".sh", ".bash", ".py", ".js", ".rb", ".pl", ".sql")
_ID = re.compile(r"[0-9a-f]{8,}")
_DATE = re.compile(r"20[0-4]\d(0[1-9]|1[0-2])[0-3]\d+")
BY_PRODUCTS = re.compile(r"__pycache__|-shm$")
"""Finds the files that even a program that only reads will make."""
_OVERLAYS = (
    "allow overlays, which need user namespaces (in Docker, `--security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined`) and, without root, no mount inside the env's folder or a "
    "temporary folder"
)


class FixedPaths(Meetings):
    """The fixed paths are those in `temps`, in the user's `folders` and in others' copies."""

    _EVENTS = Meetings._EVENTS | {"exec", "tempfile.mkstemp", "tempfile.mkdtemp"}

    def __init__(
        self,
        is_private: Callable[[str], bool],
        shared: Sequence[str],
        *,
        temps: Sequence[str],
        folders: Sequence[str],
        scratch: str,
        imported: str,
        on_read: Callable[[str], None],
    ) -> None:
        """The first of `folders` is the one that is copied, and `imported` is the master's copy."""
        self._temps, self._folders, self._scratch = temps, folders, scratch
        self._imported, self._tell_read = imported, on_read
        # Libraries' caches stay real, even if the folder is the home directory.
        caches = os.path.realpath(os.path.expanduser("~/.cache"))
        self._roots = *temps, *folders, scratch, imported, caches
        self.has_run_commands = False
        self.owner = os.getpid()
        """The process whose copy this is."""
        self.unique: set[str] = set()
        """New temporary paths with names of their own."""
        self.too_large: Callable[[], str] | None = None
        """If the folder was linked because of its size, this says what is large in it."""
        self.logs: dict[str, str] = {}
        """The logs, caches and locks that this process has been let write, and who asked."""
        self._named: dict[str, listings.Listing] = {}
        self._drawn = deque[str](maxlen=100)  # the latest names from `tempfile` and `uuid4`
        self._read: set[str] = set()
        self._refusal = mmap.mmap(-1, mmap.PAGESIZE)
        self._began = self._bytes_written = 0
        uuid4 = uuid.uuid4

        @wraps(uuid4)
        def noted() -> uuid.UUID:
            self._drawn.append((drawn := uuid4()).hex[:8])
            return drawn

        uuid.uuid4 = noted
        super().__init__(is_private, shared)

    def begin(self) -> None:
        super().begin()
        self.unique = set()
        self._drawn.clear()
        # The env's own forks report here too. What the import or constructor was refused stands.
        earlier, self._refusal = self._refusal, mmap.mmap(-1, mmap.PAGESIZE)
        self._refusal[:] = earlier[:]
        self._named = {path: self._list(path) for path in self._named}
        self._began, self._bytes_written = time.time_ns(), _bytes_written()

    def release(self, pid: int) -> None:
        """Remove the temporary paths that an ended process had claimed."""
        for name in os.listdir(self._scratch):
            if name.startswith(f"{pid}-"):
                remove(os.readlink(link := f"{self._scratch}/{name}"))
                os.unlink(link)

    def check(self, request: bytes) -> None:
        if self._refusal[0]:
            raise SharedFile(os.fsdecode(self._refusal[:].partition(b"\0")[0]))
        if b"/" in request:
            before = set(self._named)
            self._scan_text(request[:_MOST_TEXT].decode(errors="replace").replace("\\n", " "))
            for path in self._named.keys() - before:  # the step has run, so only the time can tell
                since = self._began - listings.TICK_NS
                self._named[path] = {
                    name: it for name, it in self._named[path].items() if it[listings.CTIME] < since
                }
        if self._named and self.may_have_written():
            for path, was in list(self._named.items()):
                for name in listings.differences(was, self._list(path)):
                    if self._is_fixed(name) and not self.is_log(name):
                        raise SharedFile(self.explain(name, is_done=True))
        super().check(request)

    def may_have_written(self) -> bool:
        """Say whether the episode can have changed any file. Only Linux can say that it has not."""
        written = _bytes_written()
        return self.has_run_commands or not written or written != self._bytes_written

    def is_log(self, path: str) -> bool:
        """Say whether any episode has been let write it as a log, a cache or a lock."""
        return os.path.exists(self._mark_of(path))

    def refuse(self, why: str) -> None:
        """Fail the present call, and `check` too, since the env may catch the error."""
        if not self._refusal[0]:
            said = os.fsencode(why)[: mmap.PAGESIZE]
            self._refusal[: len(said)] = said
        raise PermissionError(errno.EACCES, why)

    def explain(self, path: str, *, is_done: bool = False) -> str:
        """Say why the env may not write there. `is_done` says that it has done so."""
        if self._is_linked(path):
            return self._explain_links(f"writes {path}")
        fixes = f"use a relative path or `tempfile`; give --share {path} if all may write it"
        done = " The real file has already been changed, so check it." if is_done else ""
        if is_under(path, self._scratch):
            done, path = "", "/".join(Path(path).relative_to(self._scratch).parts[1:])
            if path.startswith("env/"):
                path = os.path.normpath(f"{self._folders[0]}/../../{path.split('/', 2)[2]}")
            fixes = (
                "give --import-each, since the path comes from `__file__` or was made at import; "
                "use a relative path, or call `tempfile` in `reset`; give --share PATH if all may "
                "write it"
            )
        return (
            f"the env writes {path}, which all episodes would share, because this system allows no "
            f"overlay.{done} Do one of these: {fixes}; or {_OVERLAYS}"
        )

    def _explain_links(self, act: str) -> str:
        assert self.too_large
        return (
            f"the env {act}, which could change your real files, because this system allows no "
            f"overlay and {self.too_large()}. Do one of these: host the env as a folder, such "
            "as ./my_env; run from a smaller directory; give --share for the large entries, which "
            f"then stay real and do not count; or {_OVERLAYS}"
        )

    def _root_of(self, path: str) -> str:
        """The innermost folder around it that has rules of its own, or else an empty string."""
        return innermost(path, self._roots)

    def _is_users(self, path: str) -> bool:
        return self._root_of(path) in self._folders

    def _is_temp(self, path: str) -> bool:
        root = self._root_of(path)
        return root in self._temps and root not in self._folders

    def _is_linked(self, path: str) -> bool:
        is_in_folder = self._root_of(path) == self._folders[0]
        return bool(self.too_large) and is_in_folder and not self._is_free(path)

    def _is_fixed(self, path: str) -> bool:
        return (
            self._root_of(path) in (*self._temps, *self._folders, self._scratch, self._imported)
            and not self._is_free(path)
            and not is_under(path, *self.unique)
            and path not in self.logs
        )

    def _has_no_state(self, path: str) -> bool:
        """Say whether it is named as a log, a cache or a lock. The user's files never count."""
        words = BY_PRODUCTS if self._is_users(path) else NO_STATE
        return bool(words.search(path.removeprefix(self._root_of(path))))

    def _mark_of(self, log: str) -> str:
        return f"{self._scratch}/logs/{hash(log)}"

    def _on_write(self, path: str, *, appends: bool = False) -> None:
        if not self._began and is_under(path, self._scratch) and self.asker() == "logging":
            self._allow_log(path, "logging")  # the import opens it in the master's copy
        elif self._is_fixed(path) and path not in self._temps:
            asker, is_temp = self.asker(), self._is_temp(path)
            if self._is_users(path):
                if "__pycache__" in path:  # an import goes on without it
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
                self.refuse(self.explain(path))
            elif asker == "logging" or (
                self._has_no_state(path) and (asker == "library" or (appends and is_temp))
            ):
                self._allow_log(path, asker)
            elif not self._began or (is_temp and self._claim(path, is_made=True)):
                pass  # an import in the master has no other episode to meet
            # A library may keep a file of its own there, until two episodes both write it.
            elif asker == "env" or not is_temp or is_under(path, *self._named):
                self.refuse(self.explain(path))
        super()._on_write(path, appends=appends)

    def _allow_log(self, path: str, asker: str) -> None:
        self.logs[path] = asker
        with self.paused(), suppress(OSError):
            Path(self._mark_of(path)).touch()

    def _claim(self, path: str, *, is_made: bool) -> bool:
        """Take a new temporary path as this episode's, if its name has an id in it."""
        new = [str(each) for each in (Path(path), *Path(path).parents) if not os.path.lexists(each)]
        name = os.path.basename(new[-1]) if new else ""
        is_drawn = any(each in name for each in self._drawn)
        has_id = any(not _DATE.fullmatch(each) for each in _ID.findall(name))
        if not (is_drawn or has_id or str(os.getpid()) in re.findall(r"\d+", name)):
            return False
        self.unique.add(new[-1])
        # Any other name in a command may be one that another program is about to make.
        if is_made or is_drawn:  # `release` and the janitor remove what these lead to
            with self.paused(), suppress(OSError):
                os.symlink(new[-1], f"{self._scratch}/{self.owner}-{time.monotonic_ns()}")
        return True

    def _on_read(self, name: str) -> None:
        super()._on_read(name)
        self._tell_read(name)
        if "env" in self.logs.values() and self.logs.get(path := os.path.realpath(name)) == "env":
            self.refuse(self.explain(path, is_done=True))  # what it reads back is no mere log

    def _on_database(self, path: str, *, is_read_only: bool) -> None:
        if self._is_linked(path) and not is_read_only:
            self.refuse(self._explain_links(f"opens {path} with SQLite, and without mode=ro"))
        super()._on_database(path, is_read_only=is_read_only)

    def _on_mention(self, path: str) -> None:
        super()._on_mention(path)
        self._tell_read(path)
        if self._is_fixed(path) and not (self._is_temp(path) and self._claim(path, is_made=False)):
            self._watch(path)

    def _on_command(self, command: str, folder: str) -> None:
        if self.too_large and (self.asker() == "env" or (self._began and not _is_importing())):
            self.refuse(self._explain_links("starts a subprocess"))
        self.has_run_commands |= bool(self._began)
        super()._on_command(command, folder)
        self._scan_text(command, folder)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith("tempfile."):
            self._drawn.append(os.path.basename(os.fsdecode(arguments[0])))
        elif event != "exec":
            super()._note(event, arguments)
        elif (file := getattr(arguments[0], "co_filename", "")) not in self._read:
            self._read.add(file)
            if self._is_envs(file):
                self._scan_file(file)

    def _scan_file(self, file: str) -> None:
        with self.paused(), suppress(OSError), open(file, errors="replace") as source:
            self._scan_text(source.read(_MOST_TEXT))

    def _scan_text(self, text: str, folder: str | None = None) -> None:
        """Watch the fixed paths that it names. A command has a `folder`, and may name scripts."""
        words = dict.fromkeys(WORD.findall(text))
        bare = [each for each in self._temps if folder and {each, f"{each}/"} & {*words, folder}]
        for word in words:
            if word.isupper() and word not in ("HOME", "PWD", "OLDPWD"):
                word = os.environ.get(word, "")
            if word.startswith("/"):
                self._watch(os.path.realpath(word))
            elif bare:  # as in `cd /tmp && touch name`
                self._watch(os.path.normpath(f"{bare[0]}/{word}"))
            if folder and word.endswith(_SCRIPTS) and os.path.isfile(os.path.join(folder, word)):
                self._scan_file(os.path.join(folder, word))

    def _watch(self, path: str) -> None:
        crowded = self._roots  # other programs write in these too
        if self._is_fixed(path) and not any(is_under(each, path) for each in crowded):
            if path not in self._named:
                self._named[path] = self._list(path)
            if len(self._named) > _MOST_NAMED:  # those of the source came first, and stay
                self._named.pop(list(self._named)[_MOST_NAMED // 2], None)

    def _list(self, path: str) -> listings.Listing:
        def skips(name: str) -> bool:
            return name != path and self._has_no_state(name)

        found = dict(islice(listings.walk("", [path], skips), _MOST_BELOW))
        if (log := listings.stamp(f"{path}-wal")) and log[listings.SIZE]:
            found[f"{path}-wal"] = log
        return found


def _is_importing() -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in stack)


def _bytes_written() -> int:
    """Return one more than the bytes that this process has written, or 0 if that is unknown."""
    with suppress(OSError, IndexError):
        descriptor = os.open("/proc/self/io", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 100).split()[3]) + 1
        finally:
            os.close(descriptor)
    return 0
