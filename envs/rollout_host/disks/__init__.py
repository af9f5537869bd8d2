"""Chooses how episodes get their own files: by overlay where that works, and else by copies."""

import os
import sys
import tempfile
from pathlib import Path

from rollout_transports.errors import UsageError

from ..loading import require_present, split_spec
from ..settings import HostSettings
from .base import Disk
from .copies import Copies
from .namespaces import Denied
from .overlay import Overlay
from .special_files import Survey

_TEMPORARY = {"/dev/shm": "dev/shm", "/var/tmp": "var/tmp", "/tmp": "tmp"}


def open_disk(settings: HostSettings) -> Disk:
    """Call this before the import, with one thread. What is open by then is left as it is."""
    require_present(settings.spec, settings.spec)
    for path in settings.shared:
        if not os.path.exists(path):
            raise UsageError(f"there is no {path} to share; make it first, or check the path")
    where, name = split_spec(settings.spec)
    named = Path(where).expanduser().resolve()
    folder = named if name is None else Path.cwd()
    if sys.platform == "linux":
        of_file = {str(named.parent): str(named.parent)[1:]} if where.endswith(".py") else {}
        temporary = _real(_TEMPORARY | {os.environ.get("TMPDIR") or "/tmp": "tmp"})
        own = _real(of_file | {str(folder): ""})
        survey = Survey(list(own), list(temporary))
        if _overlay_works(settings, temporary | own, survey):
            try:
                return Overlay(settings, temporary | own, survey)
            except Denied:  # a process with a second thread is refused, though its fork is not
                pass
            except OSError as error:  # some mounts may be in place, so copies would be wrong too
                raise UsageError(f"cannot give episodes their own {folder}: {error}") from None
    return Copies(settings, folder)


def _real(names: dict[str, str]) -> dict[str, str]:
    resolved = {os.path.realpath(path): name for path, name in names.items()}
    return {path: name for path, name in resolved.items() if path != "/" and os.path.isdir(path)}


def _overlay_works(settings: HostSettings, names: dict[str, str], survey: Survey) -> bool:
    """Try it in a fork. Some kernels mount an overlay, and then cannot replace a folder in it."""
    if not (trial := os.fork()):
        try:
            disk = Overlay(settings, names, survey)
            disk.add_layer(shares=False)
            top = next(it for it in names if disk.is_private(it) and os.access(it, os.W_OK))
            os.mkdir(inner := os.path.join(outer := tempfile.mkdtemp(dir=top), "inner"))
            disk.add_layer()
            os.rmdir(inner)
            os.rmdir(outer)
            os.mkdir(outer)
            disk.copy_layer()
            os._exit(len(os.listdir(outer)))
        finally:
            os._exit(1)
    return os.waitpid(trial, 0)[1] == 0
