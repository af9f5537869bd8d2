"""For a disk of copies, stops the run if an episode writes a real file that should be private.

A "fixed path" is an absolute path into a temporary folder, the env's real folder or another
process's copy. An overlay would make it private, but a copy cannot. Python's writes there are
refused before they happen. Those of a subprocess or a C library are found afterwards, by watching
the paths that the env's source, its commands and its requests name.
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
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import NoReturn

from ..audit import WriteKind, auditor
from ..cleanup import remove
from ..process_tree import bytes_written
from .base import SharedFile, env_folders, temporary_folders
from .conflicts import CACHE_LOG_OR_LOCK, POSSIBLE_PATH, ConflictDetector
from .paths import CLOCK_TICK_NS, CTIME, Listing, differences, innermost, is_under, wal_stamp, walk

MADE_BY_READERS = re.compile(r"__pycache__|-shm$")
"""Matches the files that even a program that only reads will make."""

_MAX_WATCHED_PATHS, _MAX_ENTRIES_PER_PATH, _MAX_SCANNED_TEXT = 256, 200, 2**18
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".js", ".rb", ".pl", ".sql")
_HEX_ID = re.compile(r"[0-9a-f]{8,}")
_DATE = re.compile(r"20[0-4]\d(0[1-9]|1[0-2])[0-3]\d+")
_ALLOW_OVERLAYS = (
    "allow overlays, which need user namespaces (in Docker, `--security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined`) and, without root, no mount inside the env's folder or a "
    "temporary folder"
)


class FixedPathGuard(ConflictDetector):
    """A conflict detector that also refuses or finds an episode's writes to fixed paths.

    `scratch` holds all the copies, and `master_copy` is the one that the env is imported from.
    `on_read` is called with each path that the env may read.
    """

    def __init__(
        self,
        may_write: Callable[[str], bool],
        spec: str,
        scratch: str,
        master_copy: str,
        on_read: Callable[[str], None],
    ) -> None:
        self._scratch, self._temporary = scratch, temporary_folders(os.path.dirname(scratch))
        folder, of_script = env_folders(spec)
        self._env_folders = [folder]  # only the first is copied
        if of_script and not (is_under(of_script, folder) or of_script in self._temporary):
            self._env_folders.append(of_script)
        self._report_read = on_read
        self._fixed_roots = *self._temporary, *self._env_folders, scratch, master_copy
        # Libraries' caches stay real, even if the env's folder is the home directory.
        self._roots = *self._fixed_roots, os.path.realpath(os.path.expanduser("~/.cache"))
        self.has_run_commands = False
        self.owner_pid = os.getpid()
        """The process that the present copy was made for. The env's own forks share that copy."""
        self.claimed: set[str] = set()
        """The new paths with random names that this episode has in the real temporary folders."""
        self.why_linked: Callable[[], str] | None = None
        """If the env's folder was too large to copy and is linked, this describes the excess."""
        self.logs: dict[str, str] = {}
        """The logs, caches and locks that this process may write, each with its `caller`."""
        self._watched: dict[str, Listing] = {}
        self._random_names = deque[str](maxlen=100)  # the latest from `tempfile` and `uuid4`
        self._executed_files: set[str] = set()
        self._refusal = mmap.mmap(-1, mmap.PAGESIZE)  # a message, which the env's forks can set too
        self._episode_start_ns = self._bytes_written_at_start = 0
        uuid4 = uuid.uuid4

        @wraps(uuid4)
        def recording_uuid4() -> uuid.UUID:
            self._random_names.append((drawn := uuid4()).hex[:8])
            return drawn

        uuid.uuid4 = recording_uuid4
        super().__init__(may_write)

    def begin_episode(self) -> None:
        super().begin_episode()
        self.claimed = set()
        self._random_names.clear()
        # A refusal in the import or the constructor also fails every episode.
        earlier, self._refusal = self._refusal, mmap.mmap(-1, mmap.PAGESIZE)
        self._refusal[:] = earlier[:]
        self._watched = {path: self._list(path) for path in self._watched}
        self._episode_start_ns, self._bytes_written_at_start = time.time_ns(), bytes_written()

    def release(self, pid: int) -> None:
        """Remove the temporary paths that an ended process had claimed."""
        for name in os.listdir(self._scratch):
            if name.startswith(f"{pid}-"):
                remove(os.readlink(link := f"{self._scratch}/{name}"))
                os.unlink(link)

    def check(self, request: bytes) -> None:
        """Raise `SharedFile` if a write was refused, or if a watched path has changed."""
        if self._refusal[0]:
            raise SharedFile(os.fsdecode(self._refusal[:].partition(b"\0")[0]))
        if b"/" in request:
            before, start = set(self._watched), self._episode_start_ns - CLOCK_TICK_NS
            text = request[:_MAX_SCANNED_TEXT].decode(errors="replace")
            self._watch_paths_in(text.replace("\\n", " "))
            # The step has already run, so only an entry's time can show that the step changed it.
            for path in self._watched.keys() - before:
                entries = self._watched[path].items()
                self._watched[path] = {name: it for name, it in entries if it[CTIME] < start}
        if self._watched and self.may_have_written():
            for path, listing in list(self._watched.items()):
                for name in differences(listing, self._list(path)):
                    if self._is_fixed(name) and not self.is_log(name):
                        raise SharedFile(self.explain(name, has_happened=True))
        self.check_conflicts()

    def may_have_written(self) -> bool:
        """Return whether the episode can have changed any file. Only Linux can rule that out."""
        written = bytes_written()
        return self.has_run_commands or not written or written != self._bytes_written_at_start

    def is_log(self, path: str) -> bool:
        """Return whether any episode has been allowed to write a path as a log, cache or lock."""
        return os.path.exists(f"{self._scratch}/logs/{hash(path)}")

    def refuse(self, message: str) -> NoReturn:
        """Raise `PermissionError`, and make `check` fail too, since the env may catch the error."""
        if not self._refusal[0]:
            encoded = os.fsencode(message)[: mmap.PAGESIZE]
            self._refusal[: len(encoded)] = encoded
        raise PermissionError(errno.EACCES, message)

    def explain(self, path: str, *, has_happened: bool = False) -> str:
        """Return a message that says why the env may not write a path, and what to do instead."""
        if self._is_linked(path):
            return self._explain_linked(f"writes {path}")
        fixes = f"use a relative path or `tempfile`; give --share {path} if all may write it"
        warning = " The real file has already been changed, so check it." if has_happened else ""
        if is_under(path, self._scratch):
            warning, path = "", "/".join(Path(path).relative_to(self._scratch).parts[1:])
            if path.startswith("env/"):
                path = os.path.normpath(f"{self._env_folders[0]}/../../{path.split('/', 2)[2]}")
            fixes = (
                "give --import-each, since the path comes from `__file__` or was made at import; "
                "use a relative path, or call `tempfile` in `reset`; give --share PATH if all may "
                "write it"
            )
        return (
            f"the env writes {path}, which all episodes would share, because this system allows no "
            f"overlay.{warning} Do one of these: {fixes}; or {_ALLOW_OVERLAYS}"
        )

    def on_write(self, path: str, kind: WriteKind) -> None:
        in_episode = bool(self._episode_start_ns)
        if not in_episode and is_under(path, self._scratch) and self.caller() == "logging":
            self._allow_log(path, "logging")  # the import opens it in the master's copy
        elif self._is_fixed(path) and path not in self._temporary:
            caller, is_temporary = self.caller(), self._is_temporary(path)
            if self._root_of(path) in self._env_folders:
                if "__pycache__" in path:  # an import goes on without its cache
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
                self.refuse(self.explain(path))
            elif caller == "logging" or (
                self._looks_stateless(path)
                and (caller == "library" or (kind == "append" and is_temporary))
            ):
                self._allow_log(path, caller)
            elif not in_episode or (is_temporary and self._claim(path, is_certain=True)):
                pass  # the import runs alone, and no other episode has the same random name
            # A library may keep a temporary file of its own, until two episodes both write it.
            elif caller == "env" or not is_temporary or is_under(path, *self._watched):
                self.refuse(self.explain(path))
        super().on_write(path, kind)

    def on_read(self, name: str) -> None:
        super().on_read(name)
        self._report_read(name)
        if "env" in self.logs.values() and self.logs.get(path := os.path.realpath(name)) == "env":
            self.refuse(self.explain(path, has_happened=True))  # a log that is read back is state

    def on_database(self, path: str, *, is_read_only: bool) -> None:
        if self._is_linked(path) and not is_read_only:
            self.refuse(self._explain_linked(f"opens {path} with SQLite, and without mode=ro"))
        super().on_database(path, is_read_only=is_read_only)

    def on_command(self, command: str, folder: str) -> None:
        in_episode = bool(self._episode_start_ns)
        if self.why_linked and (self.caller() == "env" or (in_episode and not _is_importing())):
            self.refuse(self._explain_linked("starts a subprocess"))
        self.has_run_commands |= in_episode
        super().on_command(command, folder)
        self._watch_paths_in(command, folder)

    def on_exec(self, file: str) -> None:
        if file not in self._executed_files:
            self._executed_files.add(file)
            if self._is_env_code(file):
                self._watch_paths_in_file(file)

    def on_temporary(self, name: str) -> None:
        self._random_names.append(name)

    def _on_possible_write(self, path: str) -> None:
        super()._on_possible_write(path)
        self._report_read(path)
        if self._is_fixed(path) and not (
            self._is_temporary(path) and self._claim(path, is_certain=False)
        ):
            self._watch(path)

    def _explain_linked(self, action: str) -> str:
        assert self.why_linked
        return (
            f"the env {action}, which could change your real files, because this system allows no "
            f"overlay and {self.why_linked()}. Do one of these: host the env as a folder, such "
            "as ./my_env; run from a smaller directory; give --share for the large entries, which "
            f"then stay real and do not count; or {_ALLOW_OVERLAYS}"
        )

    def _root_of(self, path: str) -> str:
        return innermost(path, self._roots)

    def _is_temporary(self, path: str) -> bool:
        root = self._root_of(path)
        return root in self._temporary and root not in self._env_folders

    def _is_linked(self, path: str) -> bool:
        is_in_folder = self._root_of(path) == self._env_folders[0]
        return bool(self.why_linked) and is_in_folder and not self._is_safe_to_write(path)

    def _is_fixed(self, path: str) -> bool:
        return (
            self._root_of(path) in self._fixed_roots
            and not self._is_safe_to_write(path)
            and not is_under(path, *self.claimed)
            and path not in self.logs
        )

    def _looks_stateless(self, path: str) -> bool:
        """Return whether a path is named as a log, cache or lock. The env's own files never are."""
        root = self._root_of(path)
        pattern = MADE_BY_READERS if root in self._env_folders else CACHE_LOG_OR_LOCK
        return bool(pattern.search(path.removeprefix(root)))

    def _allow_log(self, path: str, caller: str) -> None:
        self.logs[path] = caller
        with auditor().paused(), suppress(OSError):
            Path(f"{self._scratch}/logs/{hash(path)}").touch()  # for `is_log` in other processes

    def _claim(self, path: str, *, is_certain: bool) -> bool:
        """Take a new temporary path as this episode's if its name has an id, and say if it did.

        `is_certain` says that this process is about to make the path, and does not just name it.
        """
        new = [str(each) for each in (Path(path), *Path(path).parents) if not os.path.lexists(each)]
        name = os.path.basename(new[-1]) if new else ""
        is_drawn_here = any(each in name for each in self._random_names)
        has_id = any(not _DATE.fullmatch(each) for each in _HEX_ID.findall(name))
        if not (is_drawn_here or has_id or str(os.getpid()) in re.findall(r"\d+", name)):
            return False
        self.claimed.add(new[-1])
        # What these links lead to is removed at the end. Any other name in a command may be one
        # that another program is about to make.
        if is_certain or is_drawn_here:
            with auditor().paused(), suppress(OSError):
                os.symlink(new[-1], f"{self._scratch}/{self.owner_pid}-{time.monotonic_ns()}")
        return True

    def _watch_paths_in_file(self, file: str) -> None:
        with auditor().paused(), suppress(OSError), open(file, errors="replace") as source:
            self._watch_paths_in(source.read(_MAX_SCANNED_TEXT))

    def _watch_paths_in(self, text: str, folder: str | None = None) -> None:
        """Watch the fixed paths in a text. For a command in `folder`, read its scripts too."""
        words = dict.fromkeys(POSSIBLE_PATH.findall(text))
        entered = [it for it in self._temporary if folder and {it, f"{it}/"} & {*words, folder}]
        for word in words:
            if word.isupper() and word not in ("HOME", "PWD", "OLDPWD"):
                word = os.environ.get(word, "")
            if word.startswith("/"):
                self._watch(os.path.realpath(word))
            elif entered:  # as in `cd /tmp && touch name`
                self._watch(os.path.normpath(f"{entered[-1]}/{word}"))
            is_script = word.endswith(_SCRIPT_SUFFIXES)
            if folder and is_script and os.path.isfile(script := os.path.join(folder, word)):
                self._watch_paths_in_file(script)

    def _watch(self, path: str) -> None:
        # A whole temporary folder is not watched, since other programs write in it too.
        if self._is_fixed(path) and not any(is_under(root, path) for root in self._roots):
            if path not in self._watched:
                self._watched[path] = self._list(path)
            if len(self._watched) > _MAX_WATCHED_PATHS:  # the source's paths came first, and stay
                self._watched.pop(list(self._watched)[_MAX_WATCHED_PATHS // 2], None)

    def _list(self, path: str) -> Listing:
        entries = walk("", [path], skip=lambda name: name != path and self._looks_stateless(name))
        listing = dict(islice(entries, _MAX_ENTRIES_PER_PATH))
        if log := wal_stamp(path):
            listing[f"{path}-wal"] = log
        return listing


def _is_importing() -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in stack)
