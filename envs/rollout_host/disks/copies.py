"""A disk for systems that deny namespaces: each process has a copy of the folder and its TMPDIR.

All the copies are in one scratch folder:

    base/          the master's copy, from which the env is imported
    PID/           the copy of one process
    PID/env/A/B/C  the env's folder, among links to its siblings and to those of its parent
    PID/tmp        the process's TMPDIR
    PID/stamps     a listing of the copy as it was made, so that it can be recycled
    PID/idle       a mark that no process works in the copy any more
    free/          copies that wait to be recycled
"""

import errno
import heapq
import marshal
import os
import stat
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from itertools import islice
from pathlib import Path

from rollout_transports.errors import UsageError, how_to_set

from ..audit import auditor
from ..cleanup import remove
from ..loading import split_spec
from ..process_tree import bytes_written_with_descendants
from ..settings import HostSettings
from .archive import with_unique_names
from .base import DEFAULT_MAX_DISK, MB, Disk, DiskFull, SharedFile, env_folders
from .conflicts import CACHE_LOG_OR_LOCK
from .copying import copy_listed
from .fixed_paths import MADE_BY_READERS, FixedPathGuard
from .open_files import OpenFiles, descriptors
from .paths import (
    INODE,
    SIZE,
    Listing,
    differences,
    is_under,
    size_on_disk,
    stamp,
    try_lstat,
    wait_for_tick,
    walk,
)

# The entries and the bytes past which a folder's contents are linked, and not copied.
_ENV_FOLDER_LIMITS, _CWD_LIMITS = (50_000, 500 * MB), (2_000, 20 * MB)
_MAX_SIBLINGS = 500
_MIN_FREE_BYTES = MB
_SCAN_TIME_SHARE = 0.02  # of an episode's time, to look for writes that nothing else shows
_COPIED_FOLDERS = ("env", "tmp")


class CopiesDisk(Disk):
    """Makes relative paths and TMPDIR private by copying, and guards the paths that stay common."""

    kind = "copies"

    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._settings = settings
        self._folder, _ = env_folders(settings.spec)
        try:
            self.scratch = self._scratch = Path(tempfile.mkdtemp(prefix="rollout-")).resolve()
        except OSError as error:
            raise UsageError(_cannot_store(os.environ.get("TMPDIR", "/tmp"), error)) from None
        self._copy = self._base = f"{self._scratch}/base"
        # A copy keeps the names of the two folders above, by which the env may be imported.
        folder = Path(self._folder)
        names = (each.name or "_" for each in (folder.parent.parent, folder.parent, folder))
        self._folder_in_copy = "/".join(["env", *names])
        self._base_listing: Listing = {}  # the master's copy, as the import left it
        self._as_copied: Listing = {}  # this process's copy, as it was made
        self._originals: Listing = {}  # the stamps of the entries that those were copied from
        self._at_start: Listing = {}  # this process's copy, at the start of its episode
        self._env_knows_copy_path = self._is_prepared = False
        self._next_scan, self._next_size_scan, self._last_free_bytes = 0.0, 0.0, 0
        self._limit = (settings.max_disk or DEFAULT_MAX_DISK) * MB
        self._count_at_limit = 0  # the count of bytes written that could take it past the limit
        master_copy = f"{self._base}/{self._folder_in_copy}"
        self._guard = FixedPathGuard(
            self.may_write, settings.spec, str(self._scratch), master_copy, self._check_read
        )
        self._open_files = OpenFiles()  # after the guard, whose counters must stay shared

    def locate(self, spec: str) -> str:
        where, name = split_spec(spec)
        if self._copy == self._base and not os.path.isdir(self._base):
            self._guard.env_package = where.partition(".")[0]
            self._spec_path = str(Path(where).expanduser().resolve())
            self._max_entries, self._max_bytes = _CWD_LIMITS if name else _ENV_FOLDER_LIMITS
            self._make_base()
        if name and not where.endswith(".py"):
            return spec
        path = _rebase(self._spec_path, self._folder, f"{self._copy}/{self._folder_in_copy}")
        return f"{path}:{name}" if name else path

    def mark_imported(self) -> None:
        self.locate(self._settings.spec)
        self.mark_start()
        self._base_listing = self._at_start

    def add_layer(self, *, is_trial: bool = False) -> None:
        if self._is_prepared:
            self._check_base(_list(self._base))  # only now, as an episode may have changed it
        else:
            self.copy_layer()
        self._at_start, self._is_prepared = self._as_copied, False
        self._guard.begin_episode()

    def prepare_layer(self) -> None:
        with suppress(DiskFull):  # `add_layer` tries again, and has a client to tell
            self._copy_parent(check=False)
            self._is_prepared = True

    def copy_layer(self) -> None:
        self._copy_parent(check=True)

    def _copy_parent(self, *, check: bool) -> None:
        began, parent, now = time.monotonic(), self._copy, _list(self._copy)
        self._next_size_scan = _time_of_next_scan(began)
        if check:
            self._check_base(now if parent == self._base else _list(self._base))
        copy = f"{self._scratch}/{os.getpid()}"
        self._originals = {
            name: self._originals[name] if self._as_copied.get(name) == it else it
            for name, it in now.items()
        }
        with auditor().paused():
            try:
                with self._open_files.reopening(lambda path: False, lambda: copy):
                    as_copied = self._fill_copy(copy, parent, now)
            except OSError as error:
                remove(copy)
                raise DiskFull(_cannot_store(self._scratch.parent, error)) from None
        written = set(differences(self._at_start, now))
        self._at_start = {name: it for name, it in as_copied.items() if name not in written}
        self._copy, self._as_copied, self._last_free_bytes = copy, as_copied, self._free_bytes()
        self._count_at_limit = (bytes_written_with_descendants() or 0) + self._limit
        self._guard.owner_pid = os.getpid()
        self._move_process(parent, copy)

    def fork_obstacle(self) -> str | None:
        allowed = str(self._scratch), *self._shared, *self._guard.logs, *self._guard.claimed
        obstacle = self._open_files.fork_obstacle(lambda path: is_under(path, *allowed))
        if obstacle or self._copy == self._base:
            return obstacle
        if self._settings.import_each:
            return "modules that were imported from its own copy of the folder"
        now = _list(self._copy)
        if self._guard.claimed or _changes(self._as_copied, now):
            return "files of its own, whose paths differ in each copy"
        device, inodes = os.stat(self._copy).st_dev, {it[INODE] for it in now.values()}
        if any(it.st_dev == device and it.st_ino in inodes for it in descriptors().values()):
            return "an open file in its own copy of the folder"
        return "the path of its own copy of the folder" if self._env_knows_copy_path else None

    def is_private(self, path: str) -> bool:
        return is_under(os.path.realpath(path), self._copy)

    def check(self, request: bytes) -> None:
        self._guard.check(request)
        if self._guard.has_run_commands or time.monotonic() > self._next_scan:
            began = time.monotonic()
            if self._guard.may_have_written():
                self._check_base(_list(self._base))
            self._next_scan = _time_of_next_scan(began)
        if self._may_be_full():
            self._check_size()

    def written(self) -> dict[str, Path | None]:
        now, found = _list(self._copy), list[tuple[str, Path | None]]()
        for name in _changes(self._at_start, now):
            shown = name if name.startswith("tmp/") else os.path.relpath(name, self._folder_in_copy)
            if not shown.startswith("../"):
                found.append((shown, Path(self._copy, name) if name in now else None))
        claimed = sorted(path for path, _ in walk("", self._guard.claimed))
        return with_unique_names([*found, *((path[1:], Path(path)) for path in claimed)])

    def mark_start(self) -> None:
        self._at_start = _list(self._copy)
        wait_for_tick(self._at_start)

    def mark_reusable(self) -> None:
        # Outside Linux, a subprocess may have escaped being killed.
        no_survivors = sys.platform == "linux" or not self._guard.has_run_commands
        if no_survivors and self._guard.owner_pid == os.getpid():
            with suppress(OSError):
                os.mkdir(f"{self._copy}/idle")

    def release(self, pid: int) -> None:
        copy = f"{self._scratch}/{pid}"
        with auditor().paused():
            with suppress(OSError):
                self._guard.release(pid)
            try:
                os.rmdir(f"{copy}/idle")
                os.rename(copy, f"{self._scratch}/free/{time.monotonic_ns()}")
            except OSError:  # one of its subprocesses may still be working there
                remove(copy)

    def _make_base(self) -> None:
        folder, target = Path(self._folder), Path(self._base, self._folder_in_copy)
        sys.path[:] = [each and os.path.abspath(each) for each in sys.path]
        with auditor().paused():
            try:
                for each in target.parent, self._scratch / "free", self._scratch / "logs":
                    each.mkdir(parents=True)
                self._make_tmpdir(Path(self._base, "tmp"))
                self._copy_env_folder(target)
                for real, own in zip(folder.parents[:2], target.parents, strict=False):
                    if os.access(real, os.R_OK) and len(names := os.listdir(real)) < _MAX_SIBLINGS:
                        for name in set(names) - set(os.listdir(own)):
                            (own / name).symlink_to(real / name)
                        # Otherwise an import by the folder's name would find the original.
                        sys.path[:] = [str(own) if it == str(real) else it for it in sys.path]
            except OSError as error:
                raise UsageError(_cannot_store(self._scratch.parent, error)) from None
        self._move_process(self._folder, str(target))
        os.getcwd = self._noting_env_calls(os.getcwd)
        tempfile.gettempdir = self._noting_env_calls(tempfile.gettempdir)

    def _make_tmpdir(self, target: Path) -> None:
        """Make an empty TMPDIR, with links to what is shared in the real one."""
        real = str(self._scratch.parent)
        if real in self._shared:
            return target.symlink_to(real)
        target.mkdir()
        for path in self._shared:
            if is_under(path, real) and not is_under(os.path.dirname(path), *self._shared):
                _link(target / os.path.relpath(path, real), path)

    def _copy_env_folder(self, target: Path) -> None:
        """Copy the env's folder, or link its top entries if it is over the limit."""
        folder, links = self._folder, dict[str, str]()
        if is_under(folder, *self._shared):
            return target.symlink_to(folder)

        def skip(name: str) -> bool:
            """Return whether an entry is left out of the copy, and note any link in its place."""
            path = f"{folder}/{name}"
            if (
                path in self._shared
                or os.path.islink(path)
                or os.path.exists(f"{path}/pyvenv.cfg")
                or not os.access(path, os.R_OK)
            ):
                real = os.path.realpath(path)
                is_internal = real != path and is_under(real, folder)
                links[name] = os.path.relpath(real, os.path.dirname(path)) if is_internal else real
            return name in links or path == str(self._scratch)

        names, size = os.listdir(folder), 0
        to_copy: Listing = {}
        to_link = links
        for name, it in walk(folder, names, skip):
            to_copy[name], size = it, size + it[SIZE]
            if len(to_copy) > self._max_entries or size > self._max_bytes:
                to_copy, to_link = {}, {name: os.path.join(folder, name) for name in names}
                self._guard.why_linked = partial(self._describe_excess, skip)
                sys.dont_write_bytecode = True
                break
        target.mkdir()
        for name, real in to_link.items():
            _link(target / name, real)
        copy_listed(folder, str(target), to_copy)

    def _describe_excess(self, skip: Callable[[str], bool]) -> str:
        shares = {}
        for name in os.listdir(self._folder):
            entries = islice(walk(self._folder, [name], skip), self._max_entries)
            if sizes := [it[SIZE] for _, it in entries]:
                shares[name] = max(len(sizes) / self._max_entries, sum(sizes) / self._max_bytes)
        return (
            f"{self._folder} is too large to copy for each episode. The limit is "
            f"{self._max_entries:,} entries and {self._max_bytes // MB} MB, and its largest "
            f"entries are {', '.join(heapq.nlargest(3, shares, key=shares.__getitem__))}"
        )

    def _fill_copy(self, copy: str, parent: str, wanted: Listing) -> Listing:
        """Make `copy` match `parent`, from a free copy if there is one, and return its listing."""
        for name in os.listdir(f"{self._scratch}/free"):
            with suppress(OSError):  # another process has taken it
                os.rename(f"{self._scratch}/free/{name}", copy)
                break
        try:
            as_copied, originals = marshal.loads(Path(copy, "stamps").read_bytes())
            kept: Listing = {}
            for name, it in _list(copy).items():
                is_same = as_copied.get(name) == it and originals[name] == self._originals.get(name)
                if is_same and (name in _COPIED_FOLDERS or os.path.dirname(name) in kept):
                    kept[name] = it
                else:
                    remove(f"{copy}/{name}")
                    if os.path.lexists(f"{copy}/{name}"):
                        raise PermissionError
            copy_listed(parent, copy, {name: it for name, it in wanted.items() if name not in kept})
        except (OSError, EOFError, ValueError):  # it is new, unfinished, or has read-only folders
            remove(copy)
            kept = {}
            copy_listed(parent, copy, wanted)
        stamps = ((name, kept.get(name) or stamp(f"{copy}/{name}")) for name in wanted)
        listing = {name: it for name, it in stamps if it}
        Path(copy, "stamps").write_bytes(marshal.dumps((listing, self._originals)))
        wait_for_tick(listing)
        return listing

    def _move_process(self, old: str, new: str) -> None:
        """Point the working directory, `sys.path` and TMPDIR at a new copy."""
        directory = _rebase(os.getcwd(), old, new)
        os.chdir(directory)
        os.environ["PWD"], tempfile.tempdir = directory, f"{self._copy}/tmp"
        for name in {"TMPDIR"} | {"TEMP", "TMP"} & os.environ.keys():
            os.environ[name] = tempfile.tempdir
        sys.path[:] = [_rebase(each, old, new) for each in sys.path]
        sys.path_importer_cache.pop(".", None)
        self._env_knows_copy_path = False

    def _noting_env_calls(self, get_path: Callable[[], str]) -> Callable[[], str]:
        """Wrap a function that reveals the copy's path, which would be wrong in a clone."""

        @wraps(get_path)
        def wrapper() -> str:
            self._env_knows_copy_path |= self._guard.caller() == "env"
            return get_path()

        return wrapper

    def _check_read(self, path: str) -> None:
        """Refuse to read the original of a file that this episode has changed in its copy."""
        if self._copy == self._base or not path.startswith("/") or "__pycache__" in path:
            return
        path = os.path.normpath(path)
        if is_under(path, self._copy):
            self._env_knows_copy_path = True
        elif is_under(path, self._base, self._folder):
            name = _rebase(path, self._base, "")[1:]
            if not is_under(path, str(self._scratch)):
                name = _rebase(path, self._folder, self._folder_in_copy)
            own = f"{self._copy}/{name}"
            if stamp(own) != self._as_copied.get(name) and self.is_private(own):
                self._guard.refuse(self._guard.explain(path))

    def _check_base(self, now: Listing) -> None:
        """Raise `SharedFile` if the master's copy has changed since the import."""
        for name in differences(self._base_listing, now):
            is_empty_wal = name.endswith("-wal") and not now.get(name, (0, 0))[SIZE]
            path = f"{self._base}/{name}"
            harmless = CACHE_LOG_OR_LOCK if name.startswith("tmp/") else MADE_BY_READERS
            if not (is_empty_wal or harmless.search(name) or self._guard.is_log(path)):
                raise SharedFile(self._guard.explain(path))

    def _may_be_full(self) -> bool:
        """Return whether to add up the episode's files, which is too slow for every step."""
        count, free = bytes_written_with_descendants(), self._free_bytes()
        return (
            count is None
            or count > self._count_at_limit
            # The count misses mapped files, and everything outside Linux. The free space shows
            # those, unless other episodes free as much at the same time.
            or abs(free - self._last_free_bytes) > self._limit / 8
            or free <= _MIN_FREE_BYTES
            or time.monotonic() > self._next_size_scan
        )

    def _check_size(self) -> None:
        """Raise `DiskFull` if the episode is over its limit, or the real disk is full."""
        began, count = time.monotonic(), bytes_written_with_descendants() or 0
        self._last_free_bytes = self._free_bytes()
        changed = _changes(self._as_copied, _list(self._copy))
        found = {name: it for name in changed if (it := try_lstat(f"{self._copy}/{name}"))}
        files = {name: it for name, it in found.items() if stat.S_ISREG(it.st_mode)}
        before = sum(self._as_copied[name][SIZE] for name in changed if name in self._as_copied)
        added = _room_taken(list(files.values())) - before
        self._count_at_limit = count + self._limit - added
        self._next_size_scan = _time_of_next_scan(began)
        is_full = self._last_free_bytes <= _MIN_FREE_BYTES
        if added > self._limit or (is_full and (files or self._guard.may_have_written())):
            for name in files:  # which leaves room for the other episodes
                remove(f"{self._copy}/{name}")
            if added <= self._limit:
                full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                raise DiskFull(_cannot_store(self._scratch.parent, full))
            fix = how_to_set("max_disk", "max_disk=MB")
            raise DiskFull(f"the episode wrote over {self._limit // MB} MB; allow more with {fix}")

    def _free_bytes(self) -> int:
        usage = os.statvfs(self._base)
        return usage.f_bavail * usage.f_frsize


def _list(copy: str) -> Listing:
    return dict(walk(copy, _COPIED_FOLDERS))


def _changes(before: Listing, now: Listing) -> list[str]:
    return [name for name in differences(before, now) if "__pycache__" not in name]


def _room_taken(files: list[os.stat_result]) -> int:
    """Add up the files' sizes. A hard link takes no room, whether to one of them or to another."""
    names = Counter(it.st_ino for it in files)
    sizes = {it.st_ino: size_on_disk(it) for it in files if it.st_nlink <= names[it.st_ino]}
    return sum(sizes.values())


def _time_of_next_scan(began: float) -> float:
    return began + (time.monotonic() - began) / _SCAN_TIME_SHARE


def _link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def _rebase(path: str, old: str, new: str) -> str:
    """Return the path with its prefix `old`, if it has that, replaced by `new`."""
    return new + path.removeprefix(old.rstrip("/")) if is_under(path, old) else path


def _cannot_store(folder: str | Path, error: OSError) -> str:
    fixes = "free some space there, set TMPDIR to a larger disk, or play fewer episodes at once"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fixes = f"check the permissions of {error.filename or folder}, or set TMPDIR elsewhere"
    return f"an episode's files cannot be kept in {folder} ({error.strerror}); {fixes}"
