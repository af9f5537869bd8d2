"""Gives each episode a private view of the env's folder and of the temporary folders.

`base.Disk` is the interface. `overlay` implements it with Linux's overlay mounts, and `copies` with
a copy of the folder where those are denied. With either, `conflicts` watches the files that stay
common to all episodes, and `archive` sends what an episode wrote to its client.
Only the envs of a vector env have the `real` files.
"""

import os
import sys
import tempfile

from rollout_transports.errors import UsageError

from ..loading import require_present
from ..settings import HostSettings
from .base import Disk, env_folders, temporary_folders
from .copies import CopiesDisk
from .namespaces import NamespaceDenied
from .overlay import OverlayDisk
from .real import RealDisk
from .special_files import SpecialFiles


def open_disk(settings: HostSettings) -> Disk:
    """Return an overlay disk if the system allows one, and otherwise a disk of copies.

    Call this before the env is imported, while the process has one thread. Files that are open by
    then stay common to all forks. Raises `UsageError` if the env or a shared path is missing.
    """
    require_present(settings.spec, settings.spec)
    for path in settings.shared:
        if not os.path.exists(path):
            raise UsageError(f"there is no {path} to share; make it first, or check the path")
    if settings.real_files:
        return RealDisk(settings)
    if sys.platform == "linux":
        folder, script_folder = env_folders(settings.spec)
        of_script = {script_folder: script_folder[1:]} if script_folder else {}
        own = _mountable(of_script | {folder: ""})
        temporary = _mountable(temporary_folders(os.environ.get("TMPDIR") or "/tmp"))
        special = SpecialFiles(list(own), list(temporary))
        if _overlay_works(settings, temporary | own, special):
            try:
                return OverlayDisk(settings, temporary | own, special)
            except NamespaceDenied:  # a process with a second thread is refused, unlike its fork
                pass
            except OSError as error:  # some mounts may be in place, so copies would be wrong too
                raise UsageError(f"cannot give episodes their own {folder}: {error}") from None
    return CopiesDisk(settings)


def _mountable(folders: dict[str, str]) -> dict[str, str]:
    return {path: name for path, name in folders.items() if path != "/" and os.path.isdir(path)}


def _overlay_works(settings: HostSettings, folders: dict[str, str], special: SpecialFiles) -> bool:
    """Try an overlay in a fork. Some kernels mount one, and then cannot replace a folder in it."""
    if not (child := os.fork()):
        try:
            disk = OverlayDisk(settings, folders, special)
            disk.add_layer(is_trial=True)
            top = next(it for it in folders if disk.is_private(it) and os.access(it, os.W_OK))
            outer = tempfile.mkdtemp(dir=top)
            os.mkdir(f"{outer}/inner")
            disk.add_layer()
            os.rmdir(f"{outer}/inner")
            os.rmdir(outer)
            os.mkdir(outer)
            disk.copy_layer()
            os._exit(len(os.listdir(outer)))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
