"""Running a command as it is, as a plain user, or with namespaces denied.

Each of these works on every machine, so no test is skipped. Where the tests already run as a plain
user, or namespaces are already denied, a setting may change nothing: ask `has_namespaces`.

`python machines.py SETTING COMMAND` becomes the command, so this file imports nothing of ours.
"""

import ctypes
import errno
import functools
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

AS_IS, PLAIN_USER, DENIED = SETTINGS = ("as_is", "plain_user", "denied")
USER = 4242  # not nobody, whose number a user namespace also shows for every owner it cannot name

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_UNSHARE_AND_MOUNT = {"x86_64": (272, 165), "aarch64": (97, 40)}


def python(setting, *folders):
    """The start of a command line that does what `python` does, in this setting.

    The folders, with all that they hold now, become the plain user's. Take them from the
    `open_path` fixture, since only its owner may enter a `tmp_path`.
    """
    if setting == PLAIN_USER and os.geteuid() == 0:
        for folder in folders:
            for path in (folder, *Path(folder).rglob("*")):
                os.chown(path, USER, USER, follow_symlinks=False)
    wrapper = [] if setting == AS_IS else [sys.executable, "-P", __file__, setting]
    return [*wrapper, sys.executable]


@functools.cache
def has_namespaces(setting):
    """Whether a process in this setting may mount an overlay in a namespace of its own."""
    command = [*python(setting), "-P", __file__, "--try-overlay"]
    return subprocess.run(command, capture_output=True).returncode == 0


def enter(setting):
    """Put this process, which must have one thread, in the setting for good."""
    if sys.platform == "linux":
        {AS_IS: lambda: None, PLAIN_USER: _become_plain_user, DENIED: _deny_namespaces}[setting]()


def _call(function, *arguments):
    words = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    if function(*words):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source, target, kind=None, flags=0, options=None):
    _call(_libc.mount, os.fsencode(source), os.fsencode(target), kind, flags, options)


def _deny_namespaces():
    """With a seccomp filter, as a default Docker container has. Children inherit it."""
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF0000, 0x50000 | errno.EPERM
    steps = [(load_number, 0, 0, 0)]
    for number in _UNSHARE_AND_MOUNT[platform.machine()]:
        steps += [(jump_if_equal, 0, 1, number), (answer, 0, 0, refuse)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    _call(_libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_libc.prctl, _PR_SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)))


def _become_plain_user():
    if os.geteuid() != 0:
        return
    try:
        _show_the_code()
    except PermissionError:
        return  # root in a container that allows no mount, and no other user could run Python
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
    _call(_libc.prctl, _PR_SET_DUMPABLE, 1, 0, 0, 0)  # or its own files in /proc stay root's
    os.environ.update(USER="tester", LOGNAME="tester", HOME="/nonexistent")


def _show_the_code():
    """Where Python or the checkout is in a closed folder, such as /root, put an open one over it.

    That is done in a mount namespace of this process's own, so the machine does not change.
    """
    wanted = [sys.prefix, sys.base_prefix, Path(__file__).parents[2], *sys.path]
    paths = {Path(each).resolve() for each in wanted if os.path.isdir(each)}
    outermost = [path for path in paths if paths.isdisjoint(path.parents)]
    closed = {
        path: folders[-1]
        for path in outermost
        if (folders := [each for each in path.parents if not each.stat().st_mode & 0o001])
    }
    if not closed:
        return
    _call(_libc.unshare, _CLONE_NEWNS)
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
    handles = {path: os.open(path, os.O_PATH) for path in closed}
    for folder in set(closed.values()):
        _mount("tmpfs", folder, b"tmpfs", options=b"mode=755")
    mask = os.umask(0o022)
    for path, handle in handles.items():
        path.mkdir(parents=True)
        _mount(f"/proc/self/fd/{handle}", path, flags=_MS_BIND | _MS_REC)
        os.close(handle)
    os.umask(mask)


def _try_overlay():
    user, group = os.geteuid(), os.getegid()
    try:
        _call(_libc.unshare, _CLONE_NEWNS)
    except PermissionError:
        _call(_libc.unshare, _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
    _mount("tmpfs", "/tmp", b"tmpfs")
    os.chdir("/tmp")
    for name in ("lower", "upper", "work"):
        os.mkdir(name)
    _mount("overlay", "lower", b"overlay", options=b"lowerdir=lower,upperdir=upper,workdir=work")


if __name__ == "__main__":
    if sys.argv[1] == "--try-overlay":
        _try_overlay()
    else:
        enter(sys.argv[1])
        os.execvp(sys.argv[2], sys.argv[2:])
