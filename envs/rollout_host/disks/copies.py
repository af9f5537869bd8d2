"""Where namespaces are denied: for each process, a copy of the env's folder and its own TMPDIR.

A copy is `scratch/PID`, and the master's is `scratch/base`. Each holds `tmp`, and the folder two
levels below `env`, among links to its siblings and to those of its parent.
"""

import errno
import marshal
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from itertools import islice
from pathlib import Path

from rollout_transports.errors import UsageError

from ..janitor import remove
from ..loading import split_spec
from ..settings import HostSettings
from . import paths as listings
from .archive import named_apart
from .base import DEFAULT_MAX_DISK, Disk, DiskFull, SharedFile
from .conflicts import NO_STATE
from .copying import is_under
from .fixed_paths import BY_PRODUCTS, FixedPaths
from .open_files import OpenFiles, descriptors
from .paths import INODE, MODE, SIZE, Listing

MOST_OF_AN_ENV = 50_000, 500 * 2**20
MOST_OF_A_PROJECT = 2_000, 20 * 2**20
"""The entries and bytes past which a folder's contents are linked, and not copied."""

_MOST_SIBLINGS = 500
_LEAST_FREE = 2**20
_SCAN_SHARE = 0.02  # of an episode's time, for changes that a C library makes in the master's copy
_PARTS = ("env", "tmp")


class Copies(Disk):
    kind = "copies"

    def __init__(self, settings: HostSettings, folder: str | Path) -> None:
        super().__init__(settings)
        self._settings, self._folder = settings, Path(folder).resolve()
        try:
            self.scratch = self._scratch = Path(tempfile.mkdtemp(prefix="rollout-")).resolve()
        except OSError as error:
            raise UsageError(_no_room(os.environ.get("TMPDIR", "/tmp"), error)) from None
        self._root = self._base = f"{self._scratch}/base"
        # With its name and those of two folders above it, by which it may be imported as a package.
        above = (self._folder.parent.parent, self._folder.parent, self._folder)
        self._inner = "/".join(["env", *(each.name or "_" for each in above)])
        self._imported: Listing = {}  # the master's copy, as the import left it
        self._layer: Listing = {}  # this copy, as it was made
        self._origins: Listing = {}  # for each of those entries, the stamp of its original
        self._start: Listing = {}
        self._knows_its_path = False
        self._next_scan, self._free = 0.0, 0
        usual = str(self._scratch.parent), "/tmp", "/var/tmp", "/dev/shm"
        temps, folders = list(dict.fromkeys(map(os.path.realpath, usual))), [str(self._folder)]
        if (where := split_spec(settings.spec)[0]).endswith(".py"):
            of_file = str(Path(where).expanduser().resolve().parent)
            if not (is_under(of_file, *folders) or of_file in temps):
                folders.append(of_file)
        self._paths = FixedPaths(
            self.is_private,
            self._shared,
            temps=temps,
            folders=folders,
            scratch=str(self._scratch),
            imported=f"{self._base}/{self._inner}",
            on_read=self._note_read,
        )
        self._files = OpenFiles()  # after that, since all episodes share its counters

    def locate(self, spec: str) -> str:
        where, name = split_spec(spec)
        if self._root == self._base and not os.path.isdir(self._base):
            self._paths.package = where.partition(".")[0]
            self._spec_path = Path(where).expanduser().resolve()
            self._make_base(MOST_OF_A_PROJECT if name else MOST_OF_AN_ENV)
        if name and not where.endswith(".py"):
            return spec
        path = _moved(str(self._spec_path), str(self._folder), f"{self._root}/{self._inner}")
        return f"{path}:{name}" if name else path

    def add_layer(self, *, shares: bool = True) -> None:
        self.copy_layer()
        self._start = self._layer
        self._paths.begin()

    def copy_layer(self) -> None:
        self.locate(self._settings.spec)
        parent, now = self._root, self._list(self._root)
        self._imported = self._imported or now
        self._check_base(now if parent == self._base else self._list(self._base))
        root = f"{self._scratch}/{os.getpid()}"
        self._origins = {
            name: self._origins[name] if self._layer.get(name) == it else it
            for name, it in now.items()
        }
        with self._paths.paused():
            try:
                with self._files.moving(lambda path: None, lambda: root):
                    layer = self._fill(root, parent, now)
            except OSError as error:
                remove(root)
                raise DiskFull(_no_room(self._scratch.parent, error)) from None
        written = set(listings.differences(self._start, now))
        self._start = {name: it for name, it in layer.items() if name not in written}
        self._root, self._layer, self._free = root, layer, self._room()
        self._paths.owner = os.getpid()
        self._enter(parent, root)

    def obstacle(self) -> str | None:
        allowed = str(self._scratch), *self._shared, *self._paths.logs, *self._paths.unique
        held = self._files.obstacle(lambda path: is_under(path, *allowed))
        if held or self._root == self._base:
            return held
        if self._settings.import_each:
            return "modules that were imported from its own copy of the folder"
        now = self._list(self._root)
        if self._paths.unique or self._changes(self._layer, now):
            return "files of its own, whose paths differ in each copy"
        device, inodes = os.stat(self._root).st_dev, {it[INODE] for it in now.values()}
        for it in descriptors().values():
            if it.st_dev == device and it.st_ino in inodes:
                return "an open file in its own copy of the folder"
        return "the path of its own copy of the folder" if self._knows_its_path else None

    def is_private(self, path: str) -> bool:
        return is_under(os.path.realpath(path), self._root)

    def check(self, request: bytes) -> None:
        self._paths.check(request)
        if self._paths.has_run_commands or time.monotonic() > self._next_scan:
            began = time.monotonic()
            if self._paths.may_have_written():
                self._check_base(self._list(self._base))
            self._next_scan = began + (time.monotonic() - began) / _SCAN_SHARE
        self._check_room()

    def written(self) -> dict[str, Path | None]:
        now, found = self._list(self._root), list[tuple[str, Path | None]]()
        for name in self._changes(self._start, now):
            shown = name if name.startswith("tmp/") else os.path.relpath(name, self._inner)
            if not shown.startswith("../"):
                found.append((shown, Path(self._root, name) if name in now else None))
        unique = sorted(path for path, _ in listings.walk("", self._paths.unique))
        return named_apart([*found, *((path[1:], Path(path)) for path in unique)])

    def mark_start(self) -> None:
        self.locate(self._settings.spec)
        self._start = listings.settle(self._list(self._root))
        if self._root == self._base:
            self._imported = self._start

    def leave(self) -> None:
        is_alone = sys.platform == "linux" or not self._paths.has_run_commands
        if is_alone and self._paths.owner == os.getpid():
            with suppress(OSError):
                os.mkdir(f"{self._root}/idle")

    def release(self, pid: int) -> None:
        root = f"{self._scratch}/{pid}"
        with self._paths.paused():
            with suppress(OSError):
                self._paths.release(pid)
            try:
                os.rmdir(f"{root}/idle")
                os.rename(root, f"{self._scratch}/free/{time.monotonic_ns()}")
            except OSError:  # a process that it started may still be working there
                remove(root)

    def _make_base(self, most: tuple[int, int]) -> None:
        folder, inner = self._folder, Path(self._base, self._inner)
        sys.path[:] = [each and os.path.abspath(each) for each in sys.path]
        with self._paths.paused():
            try:
                for each in inner.parent, self._scratch / "free", self._scratch / "logs":
                    each.mkdir(parents=True)
                self._make_temporary(Path(self._base, "tmp"))
                self._copy_folder(inner, most)
                for real, own in zip(folder.parents[:2], inner.parents, strict=False):
                    if os.access(real, os.R_OK) and len(names := os.listdir(real)) < _MOST_SIBLINGS:
                        for name in set(names) - set(os.listdir(own)):
                            (own / name).symlink_to(real / name)
                        # Or the folder, as a package, would be imported from the original.
                        sys.path[:] = [str(own) if it == str(real) else it for it in sys.path]
            except OSError as error:
                raise UsageError(_no_room(self._scratch.parent, error)) from None
        self._enter(str(folder), str(inner))
        # No audit event tells of these, and a path that the env has kept would be wrong in a fork.
        os.getcwd, tempfile.gettempdir = self._noting(os.getcwd), self._noting(tempfile.gettempdir)

    def _make_temporary(self, target: Path) -> None:
        """Make an empty TMPDIR, with links to what is shared in the real one."""
        real = str(self._scratch.parent)
        if real in self._shared:
            return target.symlink_to(real)
        target.mkdir()
        for path in self._shared:
            if is_under(path, real) and not is_under(os.path.dirname(path), *self._shared):
                link = target / os.path.relpath(path, real)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)

    def _copy_folder(self, target: Path, most: tuple[int, int]) -> None:
        folder, links = str(self._folder), dict[str, str]()
        if is_under(folder, *self._shared):
            return target.symlink_to(folder)

        def is_link(name: str) -> bool:
            path = f"{folder}/{name}"
            if (
                path in self._shared
                or os.path.islink(path)
                or os.path.exists(f"{path}/pyvenv.cfg")
                or not os.access(path, os.R_OK)
            ):
                real = os.path.realpath(path)
                stays = real != path and is_under(real, folder)
                links[name] = os.path.relpath(real, os.path.dirname(path)) if stays else real
            return name in links or path == str(self._scratch)

        names, wanted, size = os.listdir(folder), dict[str, listings.Stamp](), 0
        linked = links
        for name, it in listings.walk(folder, names, is_link):
            wanted[name], size = it, size + it[SIZE]
            if len(wanted) > most[0] or size > most[1]:
                wanted, linked = {}, {name: os.path.join(folder, name) for name in names}
                self._paths.too_large = partial(_too_large, folder, is_link, most)
                sys.dont_write_bytecode = True
                break
        target.mkdir()
        for name, real in linked.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).symlink_to(real)
        listings.copy(folder, str(target), wanted)

    def _fill(self, root: str, parent: str, wanted: Listing) -> Listing:
        """Make `root` match `parent`. If a copy has been released, only its changes are undone."""
        for name in os.listdir(f"{self._scratch}/free"):
            with suppress(OSError):  # another process has taken it
                os.rename(f"{self._scratch}/free/{name}", root)
                break
        try:
            layer, origins = marshal.loads(Path(root, "stamps").read_bytes())
            found = self._list(root)
            kept: Listing = {}
            for name, it in found.items():
                is_same = layer.get(name) == it and origins[name] == self._origins.get(name)
                if is_same and (name in _PARTS or os.path.dirname(name) in kept):
                    kept[name] = it
                else:
                    remove(f"{root}/{name}")
                    if os.path.lexists(f"{root}/{name}"):
                        raise PermissionError
            listings.copy(parent, root, {n: it for n, it in wanted.items() if n not in kept})
        except (OSError, EOFError, ValueError):  # it is new, unfinished, or has read-only folders
            remove(root)
            kept = {}
            listings.copy(parent, root, wanted)
        stamps = ((name, kept.get(name) or listings.stamp(f"{root}/{name}")) for name in wanted)
        layer = {name: it for name, it in stamps if it}
        Path(root, "stamps").write_bytes(marshal.dumps((layer, self._origins)))
        return listings.settle(layer)

    def _enter(self, old: str, new: str) -> None:
        with self._paths.paused():
            here = _moved(os.getcwd(), old, new)
        os.chdir(here)
        os.environ["PWD"], tempfile.tempdir = here, f"{self._root}/tmp"
        for name in {"TMPDIR"} | {"TEMP", "TMP"} & os.environ.keys():
            os.environ[name] = tempfile.tempdir
        sys.path[:] = [_moved(each, old, new) for each in sys.path]
        sys.path_importer_cache.pop(".", None)
        self._knows_its_path = False

    def _noting(self, call: Callable[[], str]) -> Callable[[], str]:
        @wraps(call)
        def noted() -> str:
            self._knows_its_path |= self._paths.asker() == "env"
            return call()

        return noted

    def _note_read(self, path: str) -> None:
        """Refuse to read the original of a file that this episode has changed in its copy."""
        if self._root == self._base or not path.startswith("/") or "__pycache__" in path:
            return
        path = os.path.normpath(path)
        if is_under(path, self._root):
            self._knows_its_path = True
        elif is_under(path, self._base) or is_under(path, str(self._folder)):
            name = _moved(path, self._base, "")[1:]
            if not is_under(path, str(self._scratch)):
                name = _moved(path, str(self._folder), self._inner)
            own = f"{self._root}/{name}"
            if listings.stamp(own) != self._layer.get(name) and self.is_private(own):
                self._paths.refuse(self._paths.explain(path))

    def _check_base(self, now: Listing) -> None:
        for name in listings.differences(self._imported, now):
            is_empty_log = name.endswith("-wal") and not now.get(name, (0, 0))[SIZE]
            path = f"{self._base}/{name}"
            has_no_state = (NO_STATE if name.startswith("tmp/") else BY_PRODUCTS).search(name)
            if not (is_empty_log or has_no_state or self._paths.is_log(path)):
                raise SharedFile(self._paths.explain(path))

    def _check_room(self) -> None:
        """Add up the episode's files only when the disk's free space has moved."""
        free, most = self._room(), (self._settings.max_disk or DEFAULT_MAX_DISK) * 2**20
        is_steady = abs(free - self._free) < most / 8 and free > _LEAST_FREE
        if is_steady or not self._paths.may_have_written():
            return
        self._free, now = free, self._list(self._root)
        files = [
            n for n in self._changes(self._layer, now) if n in now and stat.S_ISREG(now[n][MODE])
        ]
        is_over = sum(now[name][SIZE] for name in files) > most
        if is_over or free <= _LEAST_FREE:
            for name in files:  # which leaves room for the other episodes
                remove(f"{self._root}/{name}")
            if not is_over:
                full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                raise DiskFull(_no_room(self._scratch.parent, full))
            raise DiskFull(f"the episode wrote over {most >> 20} MB; allow more with --max-disk")

    def _room(self) -> int:
        disk = os.statvfs(self._base)
        return disk.f_bavail * disk.f_frsize

    def _list(self, root: str) -> Listing:
        return dict(listings.walk(root, _PARTS))

    def _changes(self, before: Listing, now: Listing) -> list[str]:
        return [name for name in listings.differences(before, now) if "__pycache__" not in name]


def _moved(path: str, old: str, new: str) -> str:
    return new + path.removeprefix(old.rstrip("/")) if is_under(path, old) else path


def _too_large(folder: str, skips: Callable[[str], bool], most: tuple[int, int]) -> str:
    def share(name: str) -> float:
        sizes = [it[SIZE] for _, it in islice(listings.walk(folder, [name], skips), most[0])]
        return max(len(sizes) / most[0], sum(sizes) / most[1])

    shares = {name: share(name) for name in os.listdir(folder)}
    largest = sorted(filter(shares.get, shares), key=shares.__getitem__, reverse=True)[:3]
    return (
        f"{folder} is too large to copy for each episode. The limit is {most[0]:,} entries and "
        f"{most[1] >> 20} MB, and its largest entries are {', '.join(largest)}"
    )


def _no_room(folder: str | Path, error: OSError) -> str:
    fixes = "free some space there, set TMPDIR to a larger disk, or play fewer episodes at once"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fixes = f"check the permissions of {error.filename or folder}, or set TMPDIR elsewhere"
    return f"an episode's files cannot be kept in {folder} ({error.strerror}); {fixes}"
