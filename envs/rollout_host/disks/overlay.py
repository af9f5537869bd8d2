"""A disk of overlay mounts, in a mount namespace for each process.

The host's store is a small tmpfs that lies hidden under one of the overlays. Its folder `real` has
the private folders as the machine has them, and the layer at depth D is mounted on its folder `D`.
A layer is a tmpfs with `upper/N` for the N-th overlay. It ends with the last process that sees it.
"""

import errno
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollout_transports.errors import how_to_set

from .. import memory
from ..settings import HostSettings
from . import namespaces
from .archive import named_apart
from .base import DEFAULT_MAX_DISK, Disk, DiskFull, SharedFile
from .bytecode import share_bytecode
from .copy_ups import CopyUps, largest_file
from .copying import copy_as_ours, copy_attributes, copy_tree, innermost, is_under, kind_of
from .namespaces import BIND, REMOUNT, UNBINDABLE, detach, mount, privileged
from .open_files import OpenFiles, keeping_locks
from .overlay_diff import changes, stamp
from .renames import allow_renames
from .special_files import Survey, sockets

_MB, _PAGE = 2**20, 4096
_FEW_BYTES, _MOST_MOUNTED_FILE = 16 * _MB, 64 * _MB
_CHANNELS = stat.S_IFIFO, stat.S_IFSOCK
_GONE = FileNotFoundError, NotADirectoryError


class Overlay(Disk):
    """Raises `OSError` if the system refuses, and may then have changed this process's mounts."""

    kind = "overlay"

    def __init__(self, settings: HostSettings, names: dict[str, str], survey: Survey) -> None:
        """`names` has each private folder, and what `written` calls it."""
        super().__init__(settings)
        self._names, self._fifos = names, survey.fifos
        self._shared_files = list(filter(os.path.isfile, self._shared))
        default = int(min(DEFAULT_MAX_DISK * _MB, memory.total() / 8))
        self._limit = (settings.max_disk or 0) * _MB or default
        self._slack = int(max(min(4 * self._limit, memory.total() / 4) - self._limit, 0))
        """Room past the limit. A refused write leaves no trace, but `check` finds one made here."""
        self._refusal: DiskFull | None = None
        self._most = int(memory.total() / 2) + self._limit + self._slack
        """The room for an import or a constructor, which may unpack a data set."""
        wanted = dict.fromkeys([*names, *filter(os.path.isdir, self._shared)])
        wanted.pop("/", None)
        self._roots = [it for it in wanted if not is_under(it, *wanted.keys() - {it})]
        # An overlay does not show the mounts in its layers, so each is mounted again.
        inner = {it for it in namespaces.mount_points() if is_under(it, *self._roots)}
        # A single file takes no overlay.
        copied = {it for it in inner if _is_small_file(it) and not is_under(it, *self._shared)}
        self._places = sorted({*self._roots, *filter(os.path.exists, inner - copied)})
        self._lowers = {
            place: [f"bottom{index}"]
            for index, place in enumerate(self._places)
            if _takes_overlay(place)
        }
        self._depth, self._shares = 0, True
        self._layer_number: int | None = None
        """A descriptor of the layer, since looking up its path would slow every step."""
        self._marks: dict[str, object] = {}
        self._is_overlay: dict[str, bool] = {}
        directory, has_one_user = os.getcwd(), namespaces.enter()
        self._meetings = CopyUps(self._is_ours, self._shared, self._before_copy)
        self._files = OpenFiles()  # after that, since all episodes share its counters
        with privileged(), self._meetings.paused():
            self._make_store()
            self._new_layer()
            os.mkdir(f"{self._layer}/upper")
            for place in self._lowers:
                if not self._copy_to_layer(place, upper := self._in_layer("upper", place)):
                    os.mkdir(upper)  # every later layer expects one
            for path in sorted(copied | survey.foreign if has_one_user else copied):
                self._take_over(path)
            self._mount_all()
        os.chdir(directory if "" in names.values() else self._stand_in_for_root(directory))
        allow_renames(lambda path: is_under(path, *self._roots), self._files)
        share_bytecode(lambda: f"{self._store}/bytecode")

    def add_layer(self, *, shares: bool = True) -> None:
        with self._moving():
            self._shares &= shares
            below = f"{self._depth}/{self._freeze() if shares else 'upper'}"
            self._depth += 1
            self._new_layer()
            os.mkdir(f"{self._layer}/upper")
            for place, lowers in self._lowers.items():
                lower = f"{below}/{self._places.index(place)}"
                old, new = f"{self._store}/{lower}", self._in_layer("upper", place)
                os.mkdir(new)
                copy_attributes(old, new, os.stat(old))
                if os.listdir(old):
                    lowers.insert(0, lower)
        self._marks = {}
        self._meetings.begin()

    def copy_layer(self) -> None:
        room = os.statvfs(self._layer)
        with self._moving():
            parents = os.open(self._layer, os.O_PATH)
            try:
                detach(self._layer)
                self._new_layer()
                copy_tree(f"/proc/self/fd/{parents}/upper", f"{self._layer}/upper")
            finally:
                os.close(parents)
        self._allow(room.f_bavail * room.f_frsize, room.f_favail)

    def obstacle(self) -> str | None:
        return self._files.obstacle(lambda it: self._is_ours(it) or is_under(it, *self._shared))

    def is_private(self, path: str) -> bool:
        return self._is_ours(os.path.realpath(path))

    def check(self, request: bytes) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal
        size, files = self._room()
        if size <= 0:
            raise self._full(*max(map(self._largest_file, self._lowers), default=(0, "")))
        if files < 2:  # a file may take a second one as it is made
            raise self._full()
        written = self._limit - size
        if written > _FEW_BYTES and memory.spare() < 0:
            raise DiskFull(
                f"memory has run out, and this episode keeps {written // _MB} MB of files in it; "
                "play fewer episodes at once, or have a folder written for real with --share"
            )
        for path in self._shared_files:
            if os.path.exists(log := f"{path}-wal") and self._is_ours(log) != self._is_ours(path):
                raise SharedFile(
                    f"{path} is shared, but SQLite keeps its changes in a file beside it, which is "
                    "not; put the database in a folder of its own, and share that folder"
                )
        self._meetings.check(request)

    def written(self) -> dict[str, Path | None]:
        with privileged(), self._meetings.paused(), keeping_locks():
            changed = self._changes()
            paths = {it for it in changed if it not in self._marks} | {
                path for path, was in self._marks.items() if was != stamp(path)
            }
            return named_apart(
                (self._name(it), Path(it) if kind_of(it) else None) for it in sorted(paths)
            )

    def mark_start(self) -> None:
        with privileged(), self._meetings.paused():
            self._allow(self._limit + self._slack, (self._limit + self._slack) // _PAGE)
            self._marks = {}
            if any(os.listdir(self._in_layer("upper", place)) for place in self._lowers):
                with keeping_locks():
                    self._marks = {path: stamp(path) for path in self._changes()}

    @property
    def _store(self) -> str:
        return f"/proc/self/fd/{self._store_number}"

    @property
    def _layer(self) -> str:
        return f"{self._store}/{self._depth}"

    def _in_layer(self, part: str, place: str) -> str:
        return f"{self._layer}/{part}/{self._places.index(place)}"

    def _upper(self, path: str) -> str | None:
        place = innermost(path, self._places)
        if place not in self._lowers:
            return None
        return self._in_layer("upper", place) + path.removeprefix(place)

    def _real(self, path: str) -> str:
        return f"{self._store}/real{path}"

    def _is_ours(self, path: str) -> bool:
        mounts = (it for it in reversed(self._is_overlay) if is_under(path, it))
        return self._is_overlay.get(next(mounts, ""), False)

    def _name(self, path: str) -> str:
        folder = innermost(path, self._names) or "/"
        return os.path.join(self._names.get(folder, ""), os.path.relpath(path, folder))

    def _make_store(self) -> None:
        handles = {root: os.open(root, os.O_PATH) for root in self._roots}
        mount("rollout", self._roots[0], "tmpfs", f"size={256 * _MB},mode=700")
        mount("none", self._roots[0], flags=UNBINDABLE)  # or it would be part of its own `real`
        self._store_number = os.open(self._roots[0], os.O_PATH)
        self._files.leave(self._store_number)
        os.mkdir(f"{self._store}/bytecode")
        for root, handle in handles.items():
            os.makedirs(self._real(root))
            mount(f"/proc/self/fd/{handle}", self._real(root), flags=BIND)
            os.close(handle)
        # With these no mount option needs escaping. A `..` in one would lead into an overlay.
        for index, place in enumerate(self._places):
            os.symlink(f"real{place}", f"{self._store}/bottom{index}")
        try:
            os.setxattr(self._store, "trusted.rollout", b"")
            self._options = "redirect_dir=on,index=off,metacopy=off,xino=off"
        except PermissionError:
            self._options = "userxattr,index=off,xino=off"

    def _take_over(self, path: str) -> None:
        """Put in the layer what the kernel will not: another owner's entry, or a mounted file."""
        upper = None if is_under(path, *self._shared) else self._upper(path)
        if upper and not kind_of(upper):
            self._take_over(os.path.dirname(path))
            self._copy_to_layer(path, upper)

    def _copy_to_layer(self, path: str, upper: str) -> bool:
        """Copy a real entry. Return false if another program has removed or closed it meanwhile."""
        try:
            copy_as_ours(self._real(path), upper)
        except (*_GONE, IsADirectoryError, PermissionError):
            if kind_of(upper):
                raise
            return False
        return True

    def _stand_in_for_root(self, directory: str) -> str:
        """`/` takes no overlay, so an env that would work there gets a folder of links instead."""
        private = [it for it in self._roots if self._is_ours(it) and os.access(it, os.W_OK)]
        if directory != "/" or not private:
            return directory
        folder = tempfile.mkdtemp(prefix="root-", dir=private[-1])
        for name in os.listdir("/"):
            os.symlink(f"/{name}", f"{folder}/{name}")
        self._names = self._names | {folder: ""}
        return folder

    @contextmanager
    def _moving(self) -> Iterator[None]:
        """Take down the parent's mounts, and put up our own on the layer that the block makes."""
        moving = self._files.moving(
            lambda path: path if self._is_ours(path) else None, lambda: self._layer
        )
        try:
            with privileged(), self._meetings.paused(), moving:
                namespaces.unshare_mounts()
                for root in self._roots:
                    detach(root)
                store = os.open(self._roots[0], os.O_PATH)
                os.dup2(store, self._store_number, inheritable=False)
                os.close(store)
                yield
                self._mount_all()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise DiskFull(f"there is no room for an episode's files: {error}") from None
            raise

    def _freeze(self) -> str:
        """Return the part of the parent's layer to build on.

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

    def _new_layer(self) -> None:
        os.makedirs(self._layer, exist_ok=True)
        mount("rollout", self._layer, "tmpfs", f"size={self._most},nr_inodes={self._most // _PAGE}")
        if self._layer_number is not None:
            os.close(self._layer_number)
        self._layer_number = os.open(self._layer, os.O_PATH)
        self._files.leave(self._layer_number)

    def _allow(self, size: int, files: int) -> None:
        """Leave this much room beside what the layer holds."""
        room = os.statvfs(self._layer)
        size = min(size + (room.f_blocks - room.f_bfree) * room.f_frsize, self._most)
        files += room.f_files - room.f_ffree
        with privileged():
            mount("none", self._layer, options=f"size={size},nr_inodes={files}", flags=REMOUNT)

    def _room(self) -> tuple[int, int]:
        """The bytes and the files that are left below the limit."""
        room = os.statvfs(self._layer_number or self._layer)
        return room.f_bavail * room.f_frsize - self._slack, room.f_favail - self._slack // _PAGE

    def _before_copy(self, name: str, size: int) -> None:
        """Refuse a copy that would pass the limit. `check` says so, whatever the env then does."""
        if size > self._room()[0] and self._is_ours(path := os.path.realpath(name)):
            upper = self._upper(path)
            if upper and not kind_of(upper) and os.access(path, os.W_OK):
                self._refusal = self._full(size, path)
                raise self._refusal

    def _largest_file(self, place: str) -> tuple[int, str]:
        size, path = largest_file(upper := self._in_layer("upper", place))
        return size, place + path.removeprefix(upper)

    def _full(self, size: int = 0, path: str = "") -> DiskFull:
        cause = (
            f". {path} takes {size / _MB:,.1f} MB, and opening a file for writing counts all of "
            "it: if the env only reads it, open it read-only (in SQLite, with mode=ro)"
        )
        return DiskFull(
            f"the env needs more than the {self._limit // _MB} MB, or the {self._limit // _PAGE} "
            "files, that an episode may write; allow more with "
            f"{how_to_set('max_disk', 'max_disk=MB')}, or have a folder written for real with "
            f"--share{cause if size else ''}"
        )

    def _mount_all(self) -> None:
        self._is_overlay = {}
        os.mkdir(f"{self._layer}/work")
        for place in self._places:
            try:
                # The parent may have moved the folder above it.
                if os.path.exists(place) and self._is_mounted(place):
                    self._mount_place(place)
            except OSError:
                if self._is_mounted(place):
                    raise
        for path in self._shared if self._shares else ():
            if self._is_ours(path):
                self._bind(path)
        for path in {*self._fifos, *sockets(self._roots, self._real, Path(self._store, "sockets"))}:
            # If a file has taken its name since, binding that would have episodes write it.
            if self._is_ours(path) and kind_of(path) == kind_of(self._real(path)) in _CHANNELS:
                with suppress(OSError):  # it has just gone
                    mount(self._real(path), path, flags=BIND)

    def _is_mounted(self, place: str) -> bool:
        """Once another program has removed a mount, the overlay around it covers its path."""
        return place in self._roots or namespaces.is_mount_point(self._real(place))

    def _mount_place(self, place: str) -> None:
        is_shared = is_under(place, *self._shared)
        if place in self._lowers and not (is_shared and self._shares):
            os.mkdir(work := self._in_layer("work", place))
            writing = f"upperdir={self._in_layer('upper', place)},workdir={work}"
            # A shared folder may be of a kind that takes no overlay.
            with suppress(*[OSError] * is_shared):
                self._mount_overlay(place, self._lowers[place], writing)
                self._is_overlay[place] = True
                return
        self._bind(place)

    def _mount_overlay(self, target: str, lowers: list[str], *options: str) -> None:
        lower = ":".join(f"{self._store}/{each}" for each in lowers)
        mount(
            "rollout", target, "overlay", ",".join([f"lowerdir={lower}", *options, self._options])
        )

    def _bind(self, path: str) -> None:
        try:
            mount(self._real(path), path, flags=BIND)
        except FileNotFoundError:
            if path in self._shared and not kind_of(self._real(path)):  # its writes would be lost
                raise SharedFile(f"{path} was removed during the run; make it again") from None
        else:  # unless the parent has moved the folder above it
            self._is_overlay[path] = False

    def _changes(self) -> set[str]:
        found: set[str] = set()
        for place, lowers in self._lowers.items():
            upper, start = self._in_layer("upper", place), self._in_layer("start", place)
            if self._is_overlay.get(place) and os.listdir(upper):
                if len(lowers) == 1:
                    start = f"{self._store}/{lowers[0]}/"
                elif not os.path.isdir(start):
                    os.makedirs(start)
                    self._mount_overlay(start, lowers)
                found.update(filter(self._is_ours, changes(upper, place, start)))
        return found


def _takes_overlay(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.stat(path).st_mode) and not os.statvfs(path).f_flag & os.ST_RDONLY
    except _GONE:
        return True  # if it came back, it would otherwise be written for real


def _is_small_file(path: str) -> bool:
    with suppress(*_GONE):
        is_writable = os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)
        return is_writable and os.path.getsize(path) <= _MOST_MOUNTED_FILE
    return False
