"""The overlay disk by itself, as the user who runs the tests and as a plain one."""

import os
import socket
import subprocess

import pytest

from rollout_host.disks import copying, open_disk, special_files
from rollout_host.settings import HostSettings
from rollout_transports.errors import UsageError
from tests.support import machines, overlay_cases

KIND = """
from rollout_host import disks, cleanup, settings
disk = disks.open_disk(settings.HostSettings(spec="."))
print(disk.kind)
disk.scratch and cleanup.remove(str(disk.scratch))
"""


@pytest.fixture
def folder(open_path):
    (open_path / overlay_cases.ENV).mkdir()
    return open_path / overlay_cases.ENV


def kind_of_disk(python, folder):
    return subprocess.check_output([*python, "-c", KIND], cwd=folder, text=True).strip()


@pytest.fixture(params=[machines.AS_IS, machines.PLAIN_USER])
def run(request, folder):
    def run(name, *arguments, prepare=lambda: None):
        python = machines.python(request.param, folder.parent)
        prepare()
        if not machines.has_namespaces(request.param):
            assert kind_of_disk(python, folder) == "copies"
            return
        command = [*python, "-P", overlay_cases.__file__, name, folder.parent, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr

    return run


def test_the_overlay_is_used_wherever_it_is_allowed(setting, folder):
    expected = "overlay" if machines.has_namespaces(setting) else "copies"
    assert kind_of_disk(machines.python(setting, folder.parent), folder) == expected


def test_a_shared_path_must_exist(tmp_path):
    with pytest.raises(UsageError, match=r"there is no .*missing to share"):
        open_disk(HostSettings(spec=str(tmp_path), shared=(str(tmp_path / "missing"),)))


@pytest.mark.parametrize(
    "case",
    [
        "private_folders",
        "written",
        "attributes",
        "open_files add_layer",
        "open_files copy_layer",
        "locks_outlast_reading",
        "salts_are_not_compared wal",
        "salts_are_not_compared delete",
        "shared",
        "shared_root folder",
        "shared_root temporary",
        "sockets",
        "shared_is_removed",
        "full",
        "past_the_limit",
        "one_name_twice",
        "short_of_memory",
        "root_directory",
        "renames",
        "obstacles",
        "bytecode",
        "submounts",
        "inherited_mount",
        "removed_mounts",
        "replaced fifo file",
        "replaced fifo folder",
        "replaced read_only folder",
        "replaced mount folder",
        "replaced mount file",
        "failing_disk os statvfs",
        "failing_disk copying copy_entry",
        "random_edits 1",
        "random_edits 2",
    ],
)
def test_case(run, case):
    run(*case.split())


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize(
    "case", ["new copy", "folder copy", "new add", "folder add", "folder in_transaction"]
)
def test_sqlite_goes_on_working_in_each_generation(run, journal, case):
    run("database", journal, *case.split())


def test_entries_of_other_owners_are_as_writable_as_they_were(run, folder):
    for name in ("group", "open", "closed/ours"):
        (folder / name).mkdir(parents=True)
    (folder / "group/file").write_text("old")

    def give_away():
        if os.geteuid() == 0:
            for name in ("group", "group/file"):
                os.chown(folder / name, machines.USER, 77)
            for name, mode in ("open", 0o777), ("closed", 0o755):
                os.chown(folder / name, 0, 0)
                os.chmod(folder / name, mode)

    run("permissions", prepare=give_away)
    assert (folder / "group/file").read_text() == "old"


def test_folders_of_other_owners_may_go_while_the_host_starts(run, folder):
    (folder / "moved/inner").mkdir(parents=True)
    (folder / "moved/inner/file").touch()

    def give_away():
        if os.geteuid() == 0:
            for name in ("moved", "moved/inner", "moved/inner/file"):
                os.chown(folder / name, 0, 0)
                os.chmod(folder / name, 0o777)

    run("removed_folders", prepare=give_away)


def test_a_link_may_go_while_a_sockets_path_is_resolved(open_path, monkeypatch):
    (link := open_path / "link").symlink_to(open_path)
    read_link = os.readlink

    def remove_and_read(path):
        if path == str(link):
            link.unlink()
        return read_link(path)

    with socket.socket(socket.AF_UNIX) as linked, socket.socket(socket.AF_UNIX) as plain:
        linked.bind(f"{link}/linked")
        plain.bind(f"{open_path}/plain")
        monkeypatch.setattr(os, "readlink", remove_and_read)
        found = special_files.unix_sockets([str(open_path)], str, open_path / "notes")
    assert found == ([f"{open_path}/plain"] if os.path.exists("/proc/net/unix") else [])


def test_a_file_may_be_emptied_while_it_is_copied(tmp_path, monkeypatch):
    (source := tmp_path / "source").write_text("content")
    seek = os.lseek
    monkeypatch.setattr(os, "lseek", lambda *given: (seek(*given), os.truncate(source, 0))[0])
    copying.copy_with_same_access(str(source), str(tmp_path / "copy"))
    assert (tmp_path / "copy").is_file()
