"""A disk made of overlay mounts, in a mount namespace for each process.

Each private folder is covered by an overlay whose bottom layer is the real folder. A process writes
to a layer of its own, above those of its ancestors, which ends with the last process that sees it.
The layers are in the "store", a small tmpfs that lies hidden under the first overlay:

    real/PATH     the private folder PATH, as the rest of the machine sees it
    bottomN       a link to the real folder of the N-th mount point
    D/            the layer at depth D, a tmpfs with a size limit
    D/upper/N     what has been written to the N-th mount point at that depth
    D/work/N      the kernel's work folder for that overlay
    D/frozen/N    hard links to `upper`, which deeper layers use as a lower layer
    D/start/N     a read-only overlay of the layers below, for finding what has changed
"""

import errno
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

from rollout_transports.errors import how_to_set

from .. import memory
from ..audit import FileListener, WriteKind, auditor
from ..settings import HostSettings
from . import namespaces
from .archive import with_unique_names
from .base import DEFAULT_MAX_DISK, MB, Disk, DiskFull, SharedFile
from .bytecode import share_bytecode
from .conflicts import ConflictDetector
from .copying import copy_entry, copy_tree, copy_with_same_access
from .namespaces import BIND, REMOUNT, UNBINDABLE, detach, mount, privileged
from .open_files import OpenFiles, keeping_locks
from .overlay_diff import changed_paths, fingerprint
from .paths import file_type, innermost, is_under, size_on_disk, try_lstat
from .renames import allow_renames
from .special_files import SpecialFiles, unix_sockets

_BYTES_PER_FILE = 4096  # a layer may hold one file for each so many bytes of its limit
_LOW_MEMORY_LIMIT = 16 * MB  # what an episode may hold when the machine is short of memory
_FASTEST_WRITES = 2**15 * MB  # bytes a second, over ten times what one core can put in a layer
_MAX_MOUNTED_FILE = 64 * MB
_FIFO_OR_SOCKET = stat.S_IFIFO, stat.S_IFSOCK
_GONE = FileNotFoundError, NotADirectoryError


class OverlayDisk(Disk, FileListener):
    """Makes the given folders private, whoever writes to them, by mounting overlays on them.

    `folders` maps each real path to its name in `written`. The constructor raises `OSError` if the
    system refuses, and may by then have changed this process's mounts.
    """

    kind = "overlay"

    def __init__(
        self, settings: HostSettings, folders: dict[str, str], special: SpecialFiles
    ) -> None:
        super().__init__(settings)
        self._folder_names, self._fifos = folders, special.fifos
        self._shared_files = list(filter(os.path.isfile, self._shared))

        default = int(min(DEFAULT_MAX_DISK * MB, memory.total() / 8))
        self._limit = (settings.max_disk or 0) * MB or default
        # A write that the kernel refuses leaves no trace, so a layer has some room past the limit,
        # where `check` can find it. Before an episode starts, there is room to unpack a data set.
        self._slack = int(max(min(4 * self._limit, memory.total() / 4) - self._limit, 0))
        self._max_layer_size = int(memory.total() / 2) + self._limit + self._slack
        self._pending_error: DiskFull | None = None

        wanted = dict.fromkeys([*folders, *filter(os.path.isdir, self._shared)])
        wanted.pop("/", None)
        self._roots = [path for path in wanted if not is_under(path, *wanted.keys() - {path})]
        # An overlay hides the mounts inside its layers, so each of them is mounted again. A mounted
        # file cannot have an overlay, and is copied instead.
        inner = {path for path in namespaces.mount_points() if is_under(path, *self._roots)}
        to_copy = {it for it in inner if _is_small_file(it) and not is_under(it, *self._shared)}
        self._mount_points = sorted({*self._roots, *filter(os.path.exists, inner - to_copy)})
        self._lower_layers = {
            point: [f"bottom{index}"]
            for index, point in enumerate(self._mount_points)
            if _can_have_overlay(point)
        }
        self._is_overlay: dict[str, bool] = {}  # for each of our mounts, in the order of mounting
        self._depth, self._is_trial = 0, False
        self._layer_fd = -1  # looking up the layer's path would slow every step
        self._start_fingerprints: dict[str, object] = {}

        directory = os.getcwd()
        if namespaces.enter():
            to_copy |= special.foreign
        self._conflicts = ConflictDetector(self.may_write)
        self._open_files = OpenFiles()  # after the detector, whose counters must stay shared
        with privileged(), auditor().paused():
            self._make_store()
            self._mount_new_layer()
            os.mkdir(f"{self._layer}/upper")
            for point in self._lower_layers:
                if not self._copy_real(point, upper := self._in_layer("upper", point)):
                    os.mkdir(upper)  # every later layer expects one
            for path in sorted(to_copy):
                self._copy_up(path)
            self._mount_all()
        auditor().listeners.append(self)
        os.chdir(directory if "" in folders.values() else self._replace_root_directory(directory))
        allow_renames(lambda path: is_under(path, *self._roots), self._open_files)
        share_bytecode(lambda: f"{self._store}/bytecode")

    def add_layer(self, *, is_trial: bool = False) -> None:
        with self._remounting():
            self._is_trial |= is_trial
            below = f"{self._depth}/{'upper' if is_trial else self._freeze_layer()}"
            self._depth += 1
            self._mount_new_layer()
            os.mkdir(f"{self._layer}/upper")
            for point, lowers in self._lower_layers.items():
                lower = f"{below}/{self._mount_points.index(point)}"
                old = f"{self._store}/{lower}"
                copy_entry(old, self._in_layer("upper", point), os.stat(old))
                if os.listdir(old):
                    lowers.insert(0, lower)
        self._start_fingerprints = {}
        self._conflicts.begin_episode()

    def copy_layer(self) -> None:
        usage = os.statvfs(self._layer)
        with self._remounting():
            parent_layer = os.open(self._layer, os.O_PATH)
            try:
                detach(self._layer)
                self._mount_new_layer()
                copy_tree(f"/proc/self/fd/{parent_layer}/upper", f"{self._layer}/upper")
            finally:
                os.close(parent_layer)
        self._set_free_space(usage.f_bavail * usage.f_frsize, usage.f_favail)

    def fork_obstacle(self) -> str | None:
        return self._open_files.fork_obstacle(self.may_write)

    def is_private(self, path: str) -> bool:
        return self._is_in_overlay(os.path.realpath(path))

    def may_write(self, path: str) -> bool:
        return is_under(path, *self._shared) or self._is_in_overlay(path)  # without slow realpath

    def check(self, request: bytes) -> None:
        error, self._pending_error = self._pending_error, None
        if error:
            raise error
        now, (free_bytes, free_files) = monotonic(), self._free_space()
        if free_bytes <= 0:
            raise self._over_limit(*max(self._file_sizes(), default=(0, "")))
        if free_files < 2:  # making a file may take a second inode for a moment
            raise self._over_limit()
        written = self._limit - free_bytes
        if written > _LOW_MEMORY_LIMIT and memory.spare() < 0:
            raise DiskFull(
                f"memory has run out, and this episode keeps {written // MB} MB of files in it; "
                "play fewer episodes at once, or have a folder written for real with --share"
            )
        for path in self._shared_files:
            log = f"{path}-wal"
            if os.path.exists(log) and self._is_in_overlay(log) != self._is_in_overlay(path):
                raise SharedFile(
                    f"{path} is shared, but SQLite keeps its changes in a file beside it, which is "
                    "not; put the database in a folder of its own, and share that folder"
                )
        self._conflicts.check_conflicts()
        # Measuring the layer costs a tenth of a quick step, and an unused one cannot fill at once.
        if free_bytes >= self._limit and not (self._shared_files or self._conflicts.uses):
            self.check_due = now + min(self._limit, DEFAULT_MAX_DISK * MB) / _FASTEST_WRITES

    def written(self) -> dict[str, Path | None]:
        with privileged(), auditor().paused():
            start = self._start_fingerprints
            paths = self._changed_paths() - start.keys()
            paths |= {path for path in start if start[path] != fingerprint(path)}
            return with_unique_names(
                (self._name_of(path), Path(path) if file_type(path) else None)
                for path in sorted(paths)
            )

    def is_unwritten(self) -> bool:
        with suppress(OSError):  # a folder may be closed to us until we are privileged
            uppers = (self._in_layer("upper", point) for point in self._lower_layers)
            return not (self._start_fingerprints or any(map(os.listdir, uppers)))
        return False

    def mark_start(self) -> None:
        with privileged(), auditor().paused():
            size = self._limit + self._slack
            self._set_free_space(size, size // _BYTES_PER_FILE)
            self._start_fingerprints = {}
            if not self.is_unwritten():
                with keeping_locks():
                    self._start_fingerprints = {it: fingerprint(it) for it in self._changed_paths()}

    def on_write(self, path: str, kind: WriteKind) -> None:
        """Refuse to open a lower layer's file for writing, if its copy would pass the limit.

        `check` raises the error again, since the env may catch it.
        """
        self.check_due = 0
        if kind not in ("append", "update"):
            return
        with suppress(OSError):  # the file is new
            size = size_on_disk(os.stat(path))
            if size > self._free_space()[0] and self._is_in_overlay(path):
                upper = self._upper_path(path)
                if upper and not file_type(upper) and os.access(path, os.W_OK):
                    self._pending_error = self._over_limit(size, path)
                    raise self._pending_error

    def on_database(self, path: str, *, is_read_only: bool) -> None:
        self.check_due = 0
        super().on_database(path, is_read_only=is_read_only)

    def on_command(self, command: str, folder: str) -> None:
        self.check_due = 0

    @property
    def _store(self) -> str:
        return f"/proc/self/fd/{self._store_fd}"

    @property
    def _layer(self) -> str:
        return f"{self._store}/{self._depth}"

    def _in_layer(self, part: str, point: str) -> str:
        return f"{self._layer}/{part}/{self._mount_points.index(point)}"

    def _upper_path(self, path: str) -> str | None:
        point = innermost(path, self._mount_points)
        if point not in self._lower_layers:
            return None
        return self._in_layer("upper", point) + path.removeprefix(point)

    def _real(self, path: str) -> str:
        return f"{self._store}/real{path}"

    def _is_in_overlay(self, path: str) -> bool:
        mounts = (point for point in reversed(self._is_overlay) if is_under(path, point))
        return self._is_overlay.get(next(mounts, ""), False)

    def _name_of(self, path: str) -> str:
        folder = innermost(path, self._folder_names) or "/"
        return os.path.join(self._folder_names.get(folder, ""), os.path.relpath(path, folder))

    def _make_store(self) -> None:
        handles = {root: os.open(root, os.O_PATH) for root in self._roots}
        mount("rollout", self._roots[0], "tmpfs", f"size={256 * MB},mode=700")
        mount("none", self._roots[0], flags=UNBINDABLE)  # or it would be part of its own `real`
        self._store_fd = os.open(self._roots[0], os.O_PATH)
        self._open_files.ignore(self._store_fd)
        os.mkdir(f"{self._store}/bytecode")
        for root, handle in handles.items():
            os.makedirs(self._real(root))
            mount(f"/proc/self/fd/{handle}", self._real(root), flags=BIND)
            os.close(handle)
        # These links spare us from escaping paths in mount options. They have no `..`, which would
        # lead into an overlay.
        for index, point in enumerate(self._mount_points):
            os.symlink(f"real{point}", f"{self._store}/bottom{index}")
        try:
            os.setxattr(self._store, "trusted.rollout", b"")
            self._mount_options = "redirect_dir=on,index=off,metacopy=off,xino=off"
        except PermissionError:
            self._mount_options = "userxattr,index=off,xino=off"

    def _copy_up(self, path: str) -> None:
        """Copy to the layer what the kernel will not: another user's entry, or a mounted file."""
        upper = None if is_under(path, *self._shared) else self._upper_path(path)
        if upper and not file_type(upper):
            self._copy_up(os.path.dirname(path))
            self._copy_real(path, upper)

    def _copy_real(self, path: str, upper: str) -> bool:
        """Copy a real entry. Return false if another program has just removed or protected it."""
        try:
            copy_with_same_access(self._real(path), upper)
        except (*_GONE, IsADirectoryError, PermissionError):
            if file_type(upper):
                raise
            return False
        return True

    def _replace_root_directory(self, directory: str) -> str:
        """Return the directory to work in. `/` has no overlay, so a folder of links replaces it."""
        private = [it for it in self._roots if self._is_in_overlay(it) and os.access(it, os.W_OK)]
        if directory != "/" or not private:
            return directory
        folder = tempfile.mkdtemp(prefix="root-", dir=private[-1])
        for name in os.listdir("/"):
            os.symlink(f"/{name}", f"{folder}/{name}")
        self._folder_names = self._folder_names | {folder: ""}
        return folder

    @contextmanager
    def _remounting(self) -> Iterator[None]:
        """Detach the parent's overlays, and mount our own on the layer that the block makes."""
        reopening = self._open_files.reopening(self._is_in_overlay, lambda: self._layer)
        try:
            with privileged(), auditor().paused(), reopening:
                namespaces.unshare_mounts()
                for root in self._roots:
                    detach(root)
                store = os.open(self._roots[0], os.O_PATH)
                os.dup2(store, self._store_fd, inheritable=False)
                os.close(store)
                yield
                self._mount_all()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise DiskFull(f"there is no room for an episode's files: {error}") from None
            raise

    def _freeze_layer(self) -> str:
        """Return the name of the folder in the parent's layer to use as a lower layer.

        The kernel logs a warning at each mount on a folder that another overlay writes to. So the
        first fork makes a second tree, of hard links, for all to use.
        """
        frozen, draft = f"{self._layer}/frozen", f"{self._layer}/draft"
        if not os.path.isdir(frozen):
            with open(f"{self._store}/lock", "wb") as lock, suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not os.path.isdir(frozen):
                    copy_tree(f"{self._layer}/upper", draft, link=True)
                    os.rename(draft, frozen)
        return "frozen" if os.path.isdir(frozen) else "upper"

    def _mount_new_layer(self) -> None:
        os.makedirs(self._layer, exist_ok=True)
        size = self._max_layer_size
        mount("rollout", self._layer, "tmpfs", f"size={size},nr_inodes={size // _BYTES_PER_FILE}")
        if self._layer_fd >= 0:
            os.close(self._layer_fd)
        self._layer_fd = os.open(self._layer, os.O_PATH)
        self._open_files.ignore(self._layer_fd)

    def _set_free_space(self, size: int, files: int) -> None:
        """Resize the layer so that it has room for this much beside what it holds."""
        usage = os.statvfs(self._layer)
        size = min(size + (usage.f_blocks - usage.f_bfree) * usage.f_frsize, self._max_layer_size)
        files += usage.f_files - usage.f_ffree
        with privileged():
            mount("none", self._layer, options=f"size={size},nr_inodes={files}", flags=REMOUNT)

    def _free_space(self) -> tuple[int, int]:
        """Return how many bytes and files are left below the limit."""
        usage = os.fstatvfs(self._layer_fd)
        free_bytes = usage.f_bavail * usage.f_frsize - self._slack
        return free_bytes, usage.f_favail - self._slack // _BYTES_PER_FILE

    def _file_sizes(self) -> Iterator[tuple[int, str]]:
        """Yield the size of each file in the layer, with its path as the env sees it."""
        for point in self._lower_layers:
            for top, _, names in os.walk(upper := self._in_layer("upper", point)):
                for name in names:
                    if status := try_lstat(path := f"{top}/{name}"):
                        yield size_on_disk(status), point + path.removeprefix(upper)

    def _over_limit(self, size: int = 0, path: str = "") -> DiskFull:
        cause = (
            f". {path} takes {size / MB:,.1f} MB, and opening a file for writing counts all of "
            "it: if the env only reads it, open it read-only (in SQLite, with mode=ro)"
        )
        return DiskFull(
            f"the env needs more than the {self._limit // MB} MB, or the "
            f"{self._limit // _BYTES_PER_FILE} files, that an episode may write; allow more with "
            f"{how_to_set('max_disk', 'max_disk=MB')}, or have a folder written for real with "
            f"--share{cause if size else ''}"
        )

    def _mount_all(self) -> None:
        """Mount the overlays, and then the real shared paths, FIFOs and sockets on top of them."""
        self._is_overlay = {}
        os.mkdir(f"{self._layer}/work")
        for point in self._mount_points:
            try:
                # The parent process may have moved the folder above the mount point.
                if os.path.exists(point) and self._is_still_mounted(point):
                    self._mount_private(point)
            except OSError:
                if self._is_still_mounted(point):
                    raise
        for path in () if self._is_trial else self._shared:
            if self._is_in_overlay(path):
                self._bind_real(path)
        sockets = unix_sockets(self._roots, self._real, f"{self._store}/sockets")
        for path in filter(self._is_in_overlay, {*self._fifos, *sockets}):
            # If a regular file has since taken the name, binding it would let episodes write it.
            if file_type(path) == file_type(self._real(path)) in _FIFO_OR_SOCKET:
                with suppress(OSError):  # it has just gone
                    mount(self._real(path), path, flags=BIND)

    def _is_still_mounted(self, point: str) -> bool:
        """Return whether a real mount is still there. If not, the outer overlay covers its path."""
        return point in self._roots or namespaces.is_mount_point(self._real(point))

    def _mount_private(self, point: str) -> None:
        """Mount an overlay on a mount point, or the real folder if it is shared or read-only."""
        is_shared = is_under(point, *self._shared)
        if point in self._lower_layers and (self._is_trial or not is_shared):
            os.mkdir(work := self._in_layer("work", point))
            writable = f"upperdir={self._in_layer('upper', point)},workdir={work}"
            try:
                self._mount_overlay(point, self._lower_layers[point], writable)
                self._is_overlay[point] = True
                return
            except OSError:
                if not is_shared:  # a shared folder may be on a file system that allows no overlay
                    raise
        self._bind_real(point)

    def _mount_overlay(self, target: str, lowers: list[str], *options: str) -> None:
        lower = "lowerdir=" + ":".join(f"{self._store}/{each}" for each in lowers)
        mount("rollout", target, "overlay", ",".join([lower, *options, self._mount_options]))

    def _bind_real(self, path: str) -> None:
        try:
            mount(self._real(path), path, flags=BIND)
            self._is_overlay[path] = False
        except FileNotFoundError:
            # It is no error if the parent process has moved the folder above it.
            if path in self._shared and not file_type(self._real(path)):
                raise SharedFile(f"{path} was removed during the run; make it again") from None

    def _changed_paths(self) -> set[str]:
        found: set[str] = set()
        for point, lowers in self._lower_layers.items():
            upper, start = self._in_layer("upper", point), self._in_layer("start", point)
            if self._is_overlay.get(point) and os.listdir(upper):
                if len(lowers) == 1:
                    start = f"{self._store}/{lowers[0]}/"
                elif not os.path.isdir(start):
                    os.makedirs(start)
                    self._mount_overlay(start, lowers)
                found.update(filter(self._is_in_overlay, changed_paths(upper, point, start)))
        return found


def _can_have_overlay(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.stat(path).st_mode) and not os.statvfs(path).f_flag & os.ST_RDONLY
    except _GONE:
        return True  # without one, writes would be real if the folder came back


def _is_small_file(path: str) -> bool:
    with suppress(*_GONE):
        is_writable = os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)
        return is_writable and os.path.getsize(path) <= _MAX_MOUNTED_FILE
    return False
