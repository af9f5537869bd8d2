"""Programs that use an overlay disk as the host does. Each runs in a process of its own.

`python overlay_cases.py NAME FOLDER ARGUMENT...` runs one in the folder `FOLDER/env`.
"""

# ruff: noqa: SIM115  # files stay open across forks on purpose

import contextlib
import ctypes
import errno
import fcntl
import importlib
import itertools
import mmap
import multiprocessing
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from rollout_host import memory
from rollout_host.disks import archive, copying, namespaces, open_disk, special_files
from rollout_host.disks.base import DiskFull, SharedFile
from rollout_host.settings import HostSettings

ENV = "the env, a:b\\c"


def opened(**settings):
    disk = open_disk(HostSettings(spec=os.getcwd(), **settings))
    assert disk.kind == "overlay"
    return disk


def forked(begin, run):
    """Run a function in a fork, to its end."""
    if not (pid := os.fork()):
        try:
            begin()
            run()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind}")


def sh(command):
    return subprocess.check_output(command, shell=True, text=True)


def write(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def tree(top="."):
    return {
        str(it.relative_to(top)): None if it.is_dir() else it.read_text()
        for it in Path(top).rglob("*")
    }


def private_folders(top):
    os.mkdir(temporary := f"{top}/tmpdir")
    os.environ["TMPDIR"] = temporary
    name = os.path.basename(top)
    paths = [f"{it}/{name}.txt" for it in (".", "/tmp", "/var/tmp", "/dev/shm", temporary)]
    real = os.open(".", os.O_RDONLY)
    disk = opened()
    write({"imported": "once"})

    def episode():
        for path in paths:
            assert disk.is_private(os.path.abspath(path)) and not os.path.exists(path)
            sh(f"echo mine > {path}")
        assert Path("imported").read_text() == "once" and not disk.is_private("/etc/passwd")
        names = {f"{it}{name}.txt" for it in ("", "tmp/", "var/tmp/", "dev/shm/")}
        assert disk.written().keys() == names | {f"./tmp/{name}.txt"}
        os.remove("imported")
        disk.check(b"")

    forked(disk.add_layer, episode)
    forked(disk.add_layer, episode)
    assert os.listdir(real) == []


def random_edits(top, seed):
    """Each branch does the same to a dict, and must find its files equal to that."""
    write({f"d{i % 3}/e{i % 2}/f{i}": str(i) for i in range(12)})
    model = tree()
    disk, draw = opened(), random.Random(seed)

    def edit():
        folders = ["", *(f"{it}/" for it in model if model[it] is None)]
        new = f"{draw.choice(folders)}n{draw.randrange(4)}"
        old = draw.choice([*model] or [new])
        below = [it for it in model if f"{it}/".startswith(f"{old}/")]
        what = draw.choice(["write", "append", "mkdir", "remove", "remake", "rename", "rename"])
        if what == "write" and new not in model:
            model[new] = str(draw.random())
            write({new: model[new]})
        elif what == "append" and model.get(old):
            model[old] += "+"
            write({old: model[old]})
        elif what == "mkdir" and new not in model:
            os.mkdir(new)
            model[new] = None
        elif what in ("remove", "remake") and below:
            (os.remove if model[old] else shutil.rmtree)(old)
            for each in below:
                del model[each]
            if what == "remake":
                os.mkdir(old)
                model[old] = None
        elif what == "rename" and below and new not in model and not new.startswith(f"{old}/"):
            os.rename(old, new)
            model.update({new + each.removeprefix(old): model.pop(each) for each in below})

    def branch(depth, start):
        for _ in range(2):
            for _ in range(5):
                edit()
            if depth:
                forked(disk.copy_layer, lambda: branch(depth - 1, start))
            assert tree() == model
        written = disk.written()
        differing = {name for name, _ in start.items() ^ model.items()}
        assert differing <= written.keys() <= {*start, *model}
        assert all((it is None) == (name not in model) for name, it in written.items())
        if depth:
            forked(disk.add_layer, lambda: branch(depth - 1, dict(model)))

    branch_start = dict(model)
    forked(disk.add_layer, lambda: branch(3, branch_start))
    assert tree() == branch_start


def written(top):
    write({"kept": "1", "opened": "2", "gone/a": "3", "edited/b": "4", "x": "5", "y": "6"})
    for name in "xy":
        os.utime(name, (1, 1))
    disk = opened()
    disk.add_layer()
    write({"built": "1", "rebuilt": "1", "dropped": "1"})
    disk.mark_start()
    assert disk.written() == {}
    write({"rebuilt": "2", "edited/b": "7", "new/c": "8", "new/__pycache__/c.pyc": ""})
    open("opened", "r+").close()
    sh("rm -r dropped gone; mv x z; mv y x; mv z y; ln -s /etc link")
    names = ["rebuilt", "edited/b", "new", "new/c", "x", "y", "link"]
    expected = {it: Path(it).absolute() for it in names}
    expected |= dict.fromkeys(["dropped", "gone", "gone/a"])

    def compare():
        assert disk.written() == expected, disk.written()

    compare()
    forked(disk.copy_layer, compare)


def attributes(top):
    disk = opened()
    disk.add_layer()
    sh("echo 1 > a; ln a b; ln -s a c; mkfifo d; mkdir e; echo 2 > e/f; chmod 0 e; chmod 750 a")
    sh("truncate -s 10G sparse; echo 3 >> sparse; truncate -s 11G sparse; touch -d 2001-01-01 a e")

    def described():
        found = map(os.lstat, ["a", "b", "c", "d", "e", "sparse"])
        return [(it.st_mode, it.st_mtime_ns, it.st_nlink, it.st_size, it.st_blocks) for it in found]

    def clone():
        assert described() == before
        assert sh("echo 4 >> a; cat b; chmod 700 e; cat e/f") == "1\n4\n2\n"

    before = described()
    forked(disk.copy_layer, clone)
    assert described() == before


def open_files(top, how):
    write({"data": "abcdef", "sub/mapped": "12345678"})
    hosts = open(f"{top}/hosts.log", "w", buffering=1)
    disk = opened()
    disk.add_layer()
    os.chdir("sub")
    reading, outside = os.open("../data", os.O_RDONLY), os.open(os.__file__, os.O_RDONLY)
    writing = os.open("out", os.O_WRONLY | os.O_CREAT)
    twin, log, folder = os.dup(writing), open("log", "ab", 0), os.open(".", os.O_RDONLY)
    nameless = tempfile.TemporaryFile(buffering=0)
    with open("mapped", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    anonymous, value = mmap.mmap(-1, 8), multiprocessing.Value("i", 5)
    os.set_inheritable(writing, True)
    fcntl.flock(log, fcntl.LOCK_EX)
    fcntl.lockf(writing, fcntl.LOCK_EX)
    assert disk.fork_obstacle() is None

    def play(turn):
        assert os.read(reading, 1) == b"abcdef"[turn : turn + 1]
        assert os.lseek(outside, 1, os.SEEK_CUR) == turn + 1
        for number in (writing, twin, log.fileno(), nameless.fileno()):
            os.write(number, b"%d" % turn)
        os.mkdir(str(turn), dir_fd=folder)
        mapped[turn] += 1
        anonymous[0] += 1
        value.value += 1
        assert (anonymous[0], value.value) == (turn + 1, turn + 6)
        assert os.pread(nameless.fileno(), 9, 0) == b"012"[: turn + 1]
        assert os.get_inheritable(writing) and not os.get_inheritable(twin)
        tries = "import fcntl; fcntl.lockf(open('out', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert subprocess.run([sys.executable, "-Sc", tries], capture_output=True).returncode
        with open("log") as again, raises(BlockingIOError):
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
        hosts.write("x\n")
        if turn < 2:
            for _ in range(2):
                forked(getattr(disk, how), lambda: play(turn + 1))
        assert sh("cat out log") == "001122"[: 2 * turn + 2] + "012"[: turn + 1]
        assert sh("cat mapped") == "234"[: turn + 1] + "12345678"[turn + 1 :]

    play(0)
    assert os.fstat(hosts.fileno()).st_size == 2 * 7


def database(top, journal, origin, how):
    def connect():
        connection = sqlite3.connect("the.db", timeout=0)
        connection.execute(f"pragma journal_mode={journal}")
        connection.execute("create table if not exists t (n)")
        return connection

    def rows(connection):
        return [n for (n,) in connection.execute("select n from t")]

    if origin == "folder":
        connect().close()
    disk = opened()
    first = connect()  # as by the import

    def play(turn):
        if how == "in_transaction" and turn:
            with raises(sqlite3.OperationalError, "locked"):
                sqlite3.connect("the.db", timeout=0).execute("insert into t values (9)")
            first.commit()
        assert rows(first) == [*range(2 * turn)]
        with contextlib.closing(connect()) as second, second:
            second.execute("insert into t values (?)", [2 * turn])
        first.execute("insert into t values (?)", [2 * turn + 1])
        if how != "in_transaction":
            first.commit()
        assert disk.fork_obstacle() is None
        for _ in range(2 if turn < 3 else 0):
            forked(disk.add_layer if how == "add" else disk.copy_layer, lambda: play(turn + 1))
        first.commit()
        count = "import sqlite3; print(*sqlite3.connect('the.db').execute('select sum(1) from t'))"
        assert rows(first) == rows(connect()) == [*range(2 * turn + 2)]
        if turn == 1:
            assert subprocess.check_output([sys.executable, "-Sc", count]) == b"(4,)\n"
        assert first.execute("pragma integrity_check").fetchone() == ("ok",)

    for _ in range(2):
        forked(disk.add_layer, lambda: play(0))


def locks_outlast_reading(top):
    disk = opened()
    connection = sqlite3.connect("the.db", isolation_level=None)
    connection.executescript("pragma journal_mode=wal; create table t (n)")
    disk.add_layer()
    count = "print(*(c := sqlite3.connect('the.db')).execute('select count(*) from t')); c.close()"

    def read_all():
        archive.answer(disk, {"limit": 2**20})

    def abandon_an_archive():
        connection.execute("pragma wal_checkpoint")
        for page in range(2):  # which stops in the middle of the database
            archive.answer(disk, {"limit": 2**20, "page": page, "page_bytes": 1000})
        read_all()

    reads = read_all, abandon_an_archive, disk.mark_start, lambda: archive.digests(disk)
    for rows, read in enumerate([*reads, read_all, int], 1):
        connection.execute("insert into t values (1)")
        read()
        said = subprocess.check_output([sys.executable, "-Sc", f"import sqlite3; {count}"])
        assert said == b"(%d,)\n" % rows and os.path.exists("the.db-wal")


def salts_are_not_compared(top, journal):
    disk = opened()

    def digests(value):
        reading, writing = os.pipe()

        def play():
            connection = sqlite3.connect("the.db")
            connection.executescript(f"pragma journal_mode={journal}; create table t (n)")
            connection.execute("insert into t values (?)", [value])
            connection.commit()
            connection.execute("insert into t values (0)")
            os.write(writing, repr(archive.digests(disk)).encode())

        forked(disk.add_layer, play)
        return os.read(reading, 9999)

    assert b"the.db-" in digests(5) and digests(5) == digests(5) != digests(6)


def shared(top):
    write({"log": "", "cache/old": "1", "data.db": ""})
    real = os.open(".", os.O_RDONLY)
    disk = opened(shared=tuple(map(os.path.abspath, ["log", "cache", "data.db"])))
    log = open("log", "w", buffering=1)

    def episode():
        log.write("line\n")
        sh("echo x >> cache/new; echo x > own")
        assert disk.fork_obstacle() is None

    def listed():
        episode()
        assert [*disk.written()] == ["own"] and not disk.is_private(os.path.abspath("cache/new"))
        forked(disk.copy_layer, episode)

    forked(disk.add_layer, listed)
    forked(lambda: disk.add_layer(is_trial=True), lambda: forked(disk.copy_layer, episode))
    assert sh("cat log cache/new") == "line\nline\nx\nx\n"
    assert sorted(os.listdir(real)) == ["cache", "data.db", "log"]
    disk.add_layer()
    connection = sqlite3.connect("data.db")
    connection.executescript("pragma journal_mode=wal; create table t (n)")
    with raises(SharedFile, "share that folder"):
        disk.check(b"")


def shared_root(top, which):
    real = os.open(".", os.O_RDONLY)
    disk = opened(shared=(os.getcwd() if which == "folder" else tempfile.gettempdir(),))
    forked(lambda: disk.add_layer(is_trial=True), lambda: write({"trial": ""}))
    forked(disk.add_layer, lambda: write({"episode": ""}))
    assert os.listdir(real) == ["episode"]


def sockets(top):
    special_files._MAX_UNCACHED_BYTES = (
        sys.maxsize
    )  # or a busy machine's list would be kept, without ours
    os.mkfifo("fifo")
    fifo, real = os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), os.open(top, os.O_RDONLY)
    listener, (ours, theirs) = socket.socket(socket.AF_UNIX), socket.socketpair()
    if not os.fork():  # a server outside the namespace, which starts after the host
        ours.close()
        if theirs.recv(1):
            listener.bind(f"{top}/sock")
            listener.listen()
            theirs.send(b"!")
            theirs.recv(1)
        os._exit(0)
    disk = opened()
    ours.send(b"!")
    ours.recv(1)

    def episode():
        connects = f"import socket; socket.socket(socket.AF_UNIX).connect('{top}/sock')"
        subprocess.run([sys.executable, "-Sc", connects], check=True)
        os.write(os.open("fifo", os.O_WRONLY | os.O_NONBLOCK), b"hello")
        assert disk.written() == {}

    forked(disk.add_layer, episode)
    assert os.read(fifo, 9) == b"hello" and "sock" in os.listdir(real)


def full(top):
    disk = opened(max_disk=1)
    Path("data").write_bytes(bytes(3 * 2**20))
    disk.add_layer()
    Path("built").write_bytes(bytes(3 * 2**20))
    disk.mark_start()

    def begin():
        disk.add_layer()
        disk.mark_start()

    def fill(command):
        Path("some").write_bytes(bytes(2**19))
        disk.check(b"")
        subprocess.run(command, shell=True, capture_output=True)
        with raises(DiskFull, "--max-disk"):
            disk.check(b"")

    forked(disk.copy_layer, lambda: fill("head -c 600000 /dev/zero > more"))
    forked(begin, lambda: fill("head -c 600000 /dev/zero > /tmp/more"))
    forked(begin, lambda: fill("touch $(seq 300)"))
    disk.check(b"")


def past_the_limit(top):
    for name, megabytes in ("large.db", 2), ("huge.db", 5):
        with contextlib.closing(sqlite3.connect(name)) as database:
            database.execute(f"create table t as select randomblob({megabytes * 2**20})")
    disk = opened(max_disk=1)

    def begin():
        disk.add_layer()
        disk.mark_start()

    def fails(name, opens):
        with contextlib.suppress(Exception):
            opens(name)
        for text in f"{os.path.abspath(name)} takes", "--max-disk", "read-only", "--share":
            forked(int, lambda text=text: is_full(text))

    def is_full(text):
        with raises(DiskFull, text):
            disk.check(b"")

    def passes():
        sqlite3.connect("file:huge.db?mode=ro", uri=True).execute("select 1 from t")
        sh("head -c 3M /dev/zero > build && rm build")
        Path("huge.db").write_text("replaced")
        disk.check(b"")

    def runs_away():
        fails("endless", lambda name: sh(f"yes 2>&- | head -c 9M 2>&- > {name}"))
        assert os.path.getsize("endless") <= 4 * 2**20

    forked(begin, lambda: fails("large.db", lambda name: sh(f"echo >> {name}")))
    forked(begin, lambda: fails("huge.db", sqlite3.connect))
    forked(begin, lambda: fails("huge.db", lambda name: open(name, "a")))
    forked(begin, passes)
    forked(begin, runs_away)


def one_name_twice(top):
    disk, name = opened(), f"tmp/{os.path.basename(top)}.txt"
    disk.add_layer()
    write({name: "in the folder", f"/{name}": "temporary"})
    assert disk.written().keys() == {"tmp", name, f"./{name}"}


def short_of_memory(top):
    disk = opened()
    disk.add_layer()
    disk.mark_start()
    Path("data").write_bytes(bytes(17 * 2**20))
    disk.check(b"")
    memory.spare = lambda: -1
    with raises(DiskFull, "fewer episodes at once"):
        disk.check(b"")
    os.remove("data")
    disk.check(b"")


def root_directory(top):
    os.chdir("/")
    disk, name = open_disk(HostSettings(spec="json:loads")), os.path.basename(top)

    def episode():
        assert os.path.samefile("etc", "/etc") and not os.path.exists(name)
        sh(f"echo 1 > {name}")
        assert [*disk.written()] == [name]

    forked(disk.add_layer, episode)
    forked(disk.add_layer, episode)


def shared_is_removed(top):
    write({"log": ""})
    real = os.open(".", os.O_RDONLY)
    asks, go = os.pipe()
    if not (outside := os.fork()):
        os.read(asks, 1)
        os.remove("log", dir_fd=real)
        os._exit(0)
    disk = opened(shared=(os.path.abspath("log"),))
    os.write(go, b"!")
    os.waitpid(outside, 0)
    with raises(SharedFile, "was removed"):
        disk.add_layer()


def renames(top):
    write({"a/b/c": "1", "full/d": "2", "state": "old"})
    disk = opened()
    disk.add_layer()
    with raises(OSError, os.strerror(errno.ENOTEMPTY)):
        os.rename("a", "full")
    here = os.getcwd()
    os.chdir("a/b")
    Path(here, "a").rename(f"{here}/moved")
    assert os.getcwd() == f"{here}/moved/b"
    os.chdir(here)
    with tempfile.NamedTemporaryFile("w", dir="/dev/shm", delete=False) as file:
        file.write("new")
        os.replace(file.name, "state")
    assert not os.path.exists(file.name)
    folders = dict.fromkeys(["full", "moved", "moved/b"])
    assert tree() == {"moved/b/c": "1", "full/d": "2", "state": "new"} | folders


def obstacles(top):
    disk = opened()
    disk.add_layer()
    with open("/proc/self/comm", "w"):
        assert "open for writing (/proc/" in disk.fork_obstacle()
    with open(os.open("/proc/self/comm", os.O_WRONLY | os.O_APPEND), "w"):
        assert disk.fork_obstacle() is None
    sqlite3.connect("a.db").execute("create table t (n)").connection.close()
    with open("a.db", "r+b"):  # as another build of SQLite would have it
        assert "SQLite database" in disk.fork_obstacle()
    segment = namespaces.libc.shmget(0, 4096, 0o600)
    namespaces.libc.shmat(segment, None, 0)
    namespaces.libc.shmctl(segment, 0, None)
    assert "shared memory" in disk.fork_obstacle()


def bytecode(top):
    write({"lazy.py": "VALUE = 1"})
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = False
    disk, compiled = opened(), []
    sys.addaudithook(lambda event, given: event == "compile" and compiled.append(given[1]))

    def episode(value, compiles):
        if value != 1:
            write({"lazy.py": f"VALUE = {value}"})
        assert value == importlib.import_module("lazy").VALUE
        assert len(compiled) == compiles and len(disk.written()) == (value != 1)

    for each in [(1, 1), (1, 0), (2, 1), (3, 1), (1, 0)]:
        forked(disk.add_layer, lambda each=each: episode(*each))


def permissions(top):
    """The test has given `group` and `open` to another owner, if it could."""
    closed = os.access("closed", os.W_OK), os.access("/etc", os.W_OK)
    disk = opened()
    disk.add_layer()
    assert (os.access("closed", os.W_OK), os.access("/etc", os.W_OK)) == closed
    write({"group/file": "new", "open/more": "new", "closed/ours/file": "new"})
    assert [*disk.written()] == ["closed/ours/file", "group/file", "open/more"]
    os.chmod("group/file", 0)
    if os.geteuid():
        with raises(PermissionError):
            open("group/file")


def submounts(top):
    write({"mounted/hidden": "", "file": "hidden", "../outer": "shown"})
    namespaces.enter()
    with namespaces.privileged():
        namespaces.mount("none", "mounted", "tmpfs")
        namespaces.mount("../outer", "file", flags=namespaces.BIND)
        write({"mounted/data": "1"})
        disk = opened()

    def episode():
        assert tree() == {"mounted": None, "mounted/data": "1", "file": "shown"}
        write({"mounted/data": "2"})
        write({"file": "changed"})
        assert [*disk.written()] == ["file", "mounted/data"]

    forked(disk.add_layer, episode)
    forked(disk.add_layer, episode)


def inherited_mount(top):
    """Without root, the kernel mounts no overlay on a folder around an outer namespace's mount."""
    os.mkdir("mounted")
    namespaces.enter()
    with namespaces.privileged():
        namespaces.mount("none", "mounted", "tmpfs")
    write({"mounted/data": "1"})

    def host():
        disk = open_disk(HostSettings(spec=os.getcwd()))
        assert disk.kind == ("copies" if os.geteuid() else "overlay")
        disk.mark_imported()
        disk.add_layer()
        assert tree() == {"mounted": None, "mounted/data": "1"}
        write({"mounted/data": "2"})

    os.mkdir(temporary := f"{top}/tmpdir")
    tempfile.tempdir = temporary  # so that the copies go with the test's folder
    forked(lambda: None, host)
    assert Path("mounted/data").read_text() == "1"


def removed_at_each_moment(make, remove, rights=contextlib.nullcontext):
    """Start a disk again and again, and call `remove` one look at `passing` later each time."""
    special_files._MAX_TEMPORARY_ENTRIES = 0  # the machine's own files would only slow each start

    def play(looks, line):
        def counting(call):
            def counted(*arguments, **options):
                try:
                    return call(*arguments, **options)
                finally:
                    looks.value -= (is_look := "/passing" in str(arguments))
                    if is_look and looks.value == 0:
                        line.send(b"!")
                        line.recv(1)

            return counted

        for name in ("stat", "lstat", "access", "statvfs", "mkdir"):
            setattr(os, name, counting(getattr(os, name)))
        with rights():
            disk = opened()
        disk.add_layer()
        write({"answer": ""})
        assert [*disk.written()] == ["answer"]
        assert not os.path.exists("passing") or os.access("passing", os.R_OK | os.X_OK)

    for count in itertools.count(1):
        with rights():
            make()
        ours, theirs = socket.socketpair()
        looks = ctypes.c_int.from_buffer(mmap.mmap(-1, 4))  # shared with the trial, which is a fork
        looks.value = count
        player = multiprocessing.get_context("fork").Process(target=play, args=(looks, theirs))
        player.start()
        theirs.close()
        with ours, rights():
            was_reached = ours.recv(1)
            remove()
            if was_reached:
                ours.send(b"!")
            player.join()
        assert player.exitcode == 0 and not os.path.exists("answer"), count
        if not was_reached:
            break
    assert count > 3


def removed_folders(top):
    """The test has given `moved` to another owner, if it could."""
    removed_at_each_moment(
        lambda: os.rename("moved", "passing"), lambda: os.rename("passing", "moved")
    )


def removed_mounts(top):
    folders = {"passing": 0, "passing-read-only": 1}

    def make():
        for name, flags in folders.items():
            os.mkdir(name)
            namespaces.mount("none", name, "tmpfs", flags=flags)
        write({"passing-file": "", "../outer": ""})
        namespaces.mount("../outer", "passing-file", flags=namespaces.BIND)

    def remove():
        for name in [*folders, "passing-file"]:
            namespaces.detach(name)
            (os.rmdir if name in folders else os.unlink)(name)

    namespaces.enter()
    removed_at_each_moment(make, remove, namespaces.privileged)


def replaced(top, old, new):
    """While the host runs, another program puts something else under a name that it has noted."""
    namespaces.enter()
    with namespaces.privileged():
        if old == "fifo":
            os.mkfifo("name")
        else:
            os.mkdir("name")
            namespaces.mount("none", "name", "tmpfs", flags=int(old == "read_only"))
    path = "name" if new == "file" else "name/file"
    ours, theirs = socket.socketpair()
    if not os.fork():  # that program, outside the host's namespace
        ours.close()
        theirs.recv(1)
        if old == "fifo":
            os.unlink("name")
        else:
            with namespaces.privileged():
                namespaces.detach("name")
            os.rmdir("name")
        write({path: "real"})
        theirs.send(b"!")
        theirs.recv(1)
        theirs.send(Path(path).read_bytes())
        os._exit(0)
    theirs.close()
    with namespaces.privileged():
        disk = opened()
    ours.send(b"!")
    ours.recv(1)

    def episode():
        write({path: "the episode's"})
        assert [*disk.written()] == [path]

    forked(disk.add_layer, episode)
    ours.send(b"!")
    assert ours.recv(99) == b"real"


def failing_disk(top, module, call):
    """An error in reading a mount is not taken to mean that it is read-only, or has gone."""
    write({"folder/hidden": "", "file": "hidden", "../outer": "shown"})
    namespaces.enter()
    owner = {"os": os, "copying": copying}[module]
    works = getattr(owner, call)

    def fail(path, *more):
        if str(path).endswith(("/folder", "/file")):
            raise OSError(errno.EIO, "Input/output error")
        return works(path, *more)

    with namespaces.privileged():
        namespaces.mount("none", "folder", "tmpfs")
        namespaces.mount("../outer", "file", flags=namespaces.BIND)
        setattr(owner, call, fail)
        tempfile.tempdir = top  # so that the copies go with the test's folder
        assert open_disk(HostSettings(spec=os.getcwd())).kind == "copies"


if __name__ == "__main__":
    os.chdir(os.path.join(sys.argv[2], ENV))
    globals()[sys.argv[1]](*sys.argv[2:])
