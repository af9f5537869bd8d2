"""The disk for systems with no namespaces, and the check that episodes do not write one file.

Each scenario runs as the master in a new interpreter, since a disk takes over its process.
"""

import hashlib
import os
import sqlite3
import subprocess
import textwrap
from contextlib import closing

import pytest

from tests.support import machines

PRELUDE = """
import ctypes, os, pickle, sqlite3, subprocess, sys, tempfile, traceback
from pathlib import Path
from rollout_host.audit import auditor
from rollout_host.disks.copies import CopiesDisk
from rollout_host.disks.base import DiskFull, SharedFile
from rollout_host.cleanup import CleanupProcess
from rollout_host.loading import load
from rollout_host.settings import HostSettings

ROOT = Path(sys.argv[1])
FOLDER, TEMP = ROOT / "envs" / "my_env", ROOT / "tmp"

def host(spec=str(FOLDER), **settings):
    global disk, cleaner
    disk = CopiesDisk(HostSettings(spec=spec, **settings))
    cleaner = CleanupProcess(disk.scratch)
    located = disk.locate(spec)
    loaded = None if settings.get("import_each") else load(located)
    disk.mark_imported()
    return loaded

def episode(play, clone=False):
    '''What `play` returns in a fork with its own layer, or else the disk's error.'''
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            disk.copy_layer() if clone else disk.add_layer()
            try:
                result = play()
            finally:
                disk.check(b"{}")
        except (DiskFull, SharedFile) as error:
            result = f"{type(error).__name__}: {error.message}"
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os.write(writing, pickle.dumps(result))
        disk.mark_reusable()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    disk.release(pid)
    return pickle.loads(os.read(reading, 2**16))

def sh(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

def write_in_c(path):
    libc = ctypes.CDLL(None)
    return libc.write(libc.creat(os.fsencode(path), 0o644), b"x", 1)

def stops(result, *words):
    assert str(result).startswith("SharedFile") and all(str(w) in result for w in words), result
"""


def digest(folder):
    return {
        path: (
            path.lstat().st_mode,
            path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        for path in folder.rglob("*")
    }


@pytest.fixture
def run(open_path):
    """Run a scenario as a plain user, and check that it leaves nothing behind."""
    folder, temp = open_path / "envs" / "my_env", open_path / "tmp"
    (folder / "data").mkdir(parents=True)
    temp.mkdir()
    for name in "ab":
        (folder / "data" / name).write_text(name)
        os.utime(folder / "data" / name, (1, 1))

    def run(scenario, app="app = 1", leaves=(), changes=()):
        (folder / "app.py").write_text(textwrap.dedent(app))
        program = f"{PRELUDE}\n{textwrap.dedent(scenario)}\ncleaner.close()"
        python, before = machines.python(machines.PLAIN_USER, open_path), digest(folder)
        done = subprocess.run(
            [*python, "-c", program, open_path],
            env=os.environ | {"TMPDIR": str(temp)},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        changed = {path.name for path, _ in before.items() ^ digest(folder).items()}
        assert (changed, sorted(os.listdir(temp))) == (set(changes), list(leaves))

    run.folder = folder
    return run


def test_a_recycled_copy_shows_nothing_of_the_last_episode(run):
    (run.folder / "locked").mkdir()
    (run.folder / "locked" / "file").write_text("old")
    (run.folder / "locked").chmod(0o555)
    (run.folder / "link").symlink_to(run.folder / "data" / "a")
    run("""
    host()
    look = lambda: sh("find . $TMPDIR/* -printf '%p %M %l\\n' | sort; cat data/* locked/* link")
    clean = episode(look)
    for edit in [
        "echo x > new; mkdir -p d/e; echo y > $TMPDIR/t; mkfifo pipe",
        "mv data/a c; mv data/b data/a; mv c data/b",
        "printf z > data/a; touch -d @1 data/a",
        "rm -r data; ln -s locked data",
        "echo x > link",
        "echo new > locked/file",
        "mkdir d; touch d/f; chmod 0 d data",
        "ln -f data/a data/b; rm -rf $TMPDIR",
        "cd ..; chmod -R u+w my_env; rm -rf my_env",
    ]:
        assert episode(lambda: sh(edit) + look()) != clean, edit
        assert episode(look) == clean, edit
    assert len(os.listdir(disk.scratch / "free")) == 1
    """)


def test_a_recycled_copy_keeps_the_files_that_did_not_change(run):
    run("""
    host()
    def play():
        born = [os.stat(f"data/{name}").st_ctime_ns for name in "ab"]
        Path("data/b").write_text("new")
        return born
    first, second = episode(play), episode(play)
    assert first[0] == second[0] and first[1] != second[1]
    """)


def test_written_names_what_differs_from_the_start(run):
    run("""
    host()
    def play():
        sh("echo 1 > before; echo 1 > again")
        disk.mark_start()
        sh("echo 2 > again; rm data/a; mkdir d; echo 3 > $TMPDIR/t")
        return {name: path and path.is_file() for name, path in disk.written().items()}
    assert episode(play) == {"again": True, "data/a": None, "d": False, "tmp/t": True}
    """)


def test_written_keeps_a_tmp_in_the_folder_apart_from_tmpdir(run):
    run("""
    host()
    def play():
        sh("mkdir tmp; printf 1 > tmp/a; printf 2 > $TMPDIR/a")
        return sorted(path.read_text() for path in disk.written().values() if path.is_file())
    assert episode(play) == ["1", "2"]
    """)


def test_only_an_env_that_has_files_or_their_paths_cannot_be_cloned(run):
    app = """
    import os, tempfile
    open("made_at_import", "w").close()
    app = table = open("data/a")
    app.paths = {"cwd": lambda: os.path.abspath("x"), "temp": lambda: tempfile.gettempdir()}
    """
    run(
        """
        app = host()
        assert disk.fork_obstacle() is None
        def clones():
            obstacle = disk.fork_obstacle()
            return obstacle, episode(lambda: (app.read(), os.listdir("data")), clone=True)
        obstacle, (text, names) = episode(clones)
        assert (obstacle, text, sorted(names), app.read()) == (None, "a", ["a", "b"], "a")
        assert episode(lambda: os.path.exists("made_at_import"))
        assert "files" in episode(lambda: sh("touch x") or disk.fork_obstacle())
        assert "open file" in episode(lambda: (open("data/b"), disk.fork_obstacle())[1])
        for call in app.paths.values():
            assert "path" in episode(lambda: call() and disk.fork_obstacle())
        """,
        app,
    )


def test_siblings_shared_paths_and_venvs_are_reached_from_a_copy(run):
    (run.folder / "models.py").write_text("")
    (run.folder.parent / "common.py").write_text("NAME = 'common'")
    (run.folder.parent / "__init__.py").write_text("")
    (run.folder / ".venv").mkdir()
    (run.folder / ".venv" / "pyvenv.cfg").write_text("")
    run(
        """
        models = host(shared=(str(FOLDER / "data" / "a"),))
        assert Path(models.__file__).is_relative_to(disk.scratch)
        assert episode(lambda: os.path.islink(".venv"))
        assert episode(lambda: Path("../common.py").read_text()) == "NAME = 'common'"
        episode(lambda: Path("data/a").write_text("1"))
        episode(lambda: sh("printf 2 >> data/a"))
        assert (FOLDER / "data" / "a").read_text() == "12"
        """,
        "from envs import common; from envs.my_env import models as app",
        changes=["a"],
    )


def test_an_import_by_the_packages_name_leaves_the_original_alone(run):
    (run.folder / "models.py").write_text("")
    (run.folder / "late.py").write_text("")
    run(
        """
        sys.dont_write_bytecode = False
        sys.path.insert(0, str(FOLDER.parent))
        assert Path(host().__file__).is_relative_to(disk.scratch)
        sys.path.insert(0, str(FOLDER))
        assert episode(lambda: __import__("late").__file__) == str(FOLDER / "late.py")
        """,
        "from my_env import models as app",
    )


def test_a_folder_that_does_not_fit_is_a_clear_error_at_the_start(run):
    (run.folder / "big").write_bytes(bytes(2**20))
    run("""
    import resource
    from rollout_transports.errors import UsageError
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, -1))
    try:
        sys.exit(host())
    except UsageError as error:
        assert "set TMPDIR" in error.message
    """)


def test_a_shared_path_is_real_in_tmpdir_and_through_a_link(run):
    run(
        """
        (TEMP / "kept").mkdir()
        (ROOT / "link").symlink_to(FOLDER)
        host(shared=(str(TEMP / "kept"), str(ROOT / "link" / "data")))
        episode(lambda: sh("printf 1 > $TMPDIR/kept/file; printf 2 > data/a"))
        assert (TEMP / "kept/file").read_text() + (FOLDER / "data/a").read_text() == "12"
        """,
        leaves=["kept"],
        changes=["a"],
    )


def test_shared_memory_and_nameless_files_of_the_import_are_each_episodes_own(run):
    run(
        """
        value, file = host()
        def play():
            value.value += 1
            file.write(b"x")
            return value.value, file.tell()
        assert episode(play) == episode(play) == (1, 1)
        """,
        """
        import multiprocessing, tempfile
        app = multiprocessing.RawValue("i"), tempfile.TemporaryFile(buffering=0)
        """,
    )


def test_with_import_each_a_path_from_the_module_is_the_episodes_own(run):
    run(
        """
        host(import_each=True)
        def play():
            path = load(disk.locate(str(FOLDER)))
            return path.exists(), path.write_text("x"), list(disk.written())
        assert episode(play) == episode(play) == (False, 1, ["answer"])
        """,
        "import pathlib; app = pathlib.Path(__file__).with_name('answer')",
    )


@pytest.fixture
def large(run):
    with open(run.folder / "data" / "weights", "wb") as file:
        file.truncate(21 * 2**20)
    with closing(sqlite3.connect(run.folder / "db")) as database:
        database.execute("create table t (x)")


def test_a_large_working_directory_is_linked_and_never_changed(run, large):
    run(
        """
        host("app:app")
        assert sum(each.lstat().st_size for each in disk.scratch.rglob("*")) < 2**20
        assert episode(lambda: Path("new").write_text("1") and Path("data/a").read_text()) == "a"
        assert not episode(lambda: os.path.exists("new"))
        words = "2,000 entries and 20 MB", "are data, db", "./my_env", "--share", "seccomp"
        stops(episode(lambda: Path("data/a").write_text("x")), FOLDER / "data" / "a", *words)
        for start in sh, os.system:
            stops(episode(lambda: start("rm */a")), "subprocess", *words)
        stops(episode(lambda: sqlite3.connect("db").execute("drop table t")), "SQLite", *words)
        for name in "file:db?mode=ro", "file:db?immutable=true", "new":
            assert episode(lambda: bool(sqlite3.connect(name, uri=True).execute("select 1")))
        """
    )


def test_shared_entries_do_not_count_towards_the_size(run, large):
    run("""
    host("app:app", shared=(str(FOLDER / "data" / "weights"),))
    assert episode(lambda: sh("rm data/a; ls data")) == "b\\nweights\\n"
    """)


@pytest.mark.parametrize("import_each", [False, True])
def test_in_a_large_directory_only_a_librarys_import_starts_a_subprocess(run, large, import_each):
    run(
        f"""
        (library := ROOT / "site-packages").mkdir()
        (library / "probe.py").write_text("import os; run = lambda: os.system('true'); ran = run()")
        sys.path.append(str(library))
        host("app:app", import_each={import_each})
        assert episode(lambda: load("app:app").ran) == 0
        stops(episode(lambda: load("app:app").run()), "subprocess")
        """,
        "import ctypes.util, probe as app; ctypes.util.find_library('c')",
    )


def test_a_refusal_that_the_import_catches_stops_the_run(run, large):
    app = """
    import contextlib, os
    with contextlib.suppress(OSError):
        os.system("rm data/a")
    app = 1
    """
    run("host('app:app'); stops(episode(int), 'subprocess')", app)


def test_a_word_of_the_source_is_no_path(run, large):
    run(
        """
        host("app:app")
        def play():
            with auditor().paused():  # as another program would
                (FOLDER / "data" / "a").write_text("results")
        assert episode(play) is None
        """,
        "app = 'It reads data.'",
        changes=["a"],
    )


def test_the_copy_of_an_episode_that_crashed_is_not_used_again(run):
    run("""
    host()
    (go, going), (done, doing) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        disk.add_layer()
        command = "read line; touch ghost; echo"
        subprocess.Popen(command, shell=True, stdin=go, stdout=doing, start_new_session=True)
        os._exit(1)
    os.waitpid(pid, 0)
    disk.release(pid)
    def play():
        os.write(going, b"\\n")
        os.read(done, 1)
        return os.path.exists("ghost")
    assert episode(play) is False
    """)


def test_a_name_like_a_cache_excuses_no_write_to_the_folder(run):
    run("""
    (folder := ROOT / ".cache" / "env").mkdir(parents=True)
    (folder / "app.py").write_text("app = __file__")
    os.chdir(folder)
    here = Path(host(str(folder))).parent
    exec(compile("save = lambda path: open(path, 'w').close()", "/site-packages/lib.py", "exec"))
    for path in folder / "state", folder / "cache.txt", here / "state":
        stops(episode(lambda: save(path)))
        assert not path.exists()
    assert episode(lambda: save(TEMP / "cache")) is None
    (TEMP / "cache").unlink()
    stops(episode(lambda: sh(f"touch {here}/access.log")), "--import-each")
    """)


def test_an_env_may_append_to_a_log_in_a_temporary_folder(run, open_path):
    run(
        """
        log = Path(host())
        append = lambda path: open(path, "a", buffering=1).write("line\\n")
        assert episode(lambda: append(log)) == 5
        assert episode(lambda: episode(lambda: append(log))) == 5
        assert log.read_text() == "line\\n" * 2
        stops(episode(lambda: append(log) and log.read_text()), log)
        stops(episode(lambda: append(TEMP / "answer")))
        stops(episode(lambda: append(FOLDER / "env.log")))
        """,
        f"app = '{open_path}/tmp/env.log'",
        leaves=["env.log"],
    )


def test_random_names_end_with_their_episode_and_other_names_are_left(run):
    run(
        """
        import uuid
        host()
        def play():
            tempfile.mkdtemp(dir=TEMP)
            sh(f"mkdir {TEMP}/job_{uuid.uuid4().hex} {TEMP}/job_3fa9c2d1")
            return len(os.listdir(TEMP))
        assert episode(play) == 4
        assert sorted(os.listdir(TEMP)) == ["job_3fa9c2d1", disk.scratch.name]
        stops(episode((TEMP / "report_20261231").touch))
        stops(episode(lambda: sh(f"touch {TEMP}/report_20261231")), "already been changed")
        """,
        leaves=["job_3fa9c2d1", "report_20261231"],
    )


def test_the_folder_of_a_file_elsewhere_is_never_changed(run):
    run(
        """
    (ROOT / "elsewhere").mkdir()
    os.chdir(ROOT / "elsewhere")
    path = Path(host(f"{FOLDER}/app.py:app"))
    assert path == FOLDER / "app.py"
    stops(episode(lambda: path.with_name("answer").touch()), FOLDER / "answer")
    """,
        "app = __file__",
    )


def test_a_tmpdir_that_may_not_be_written_is_not_called_full(run):
    run("""
    from rollout_transports.errors import UsageError
    (locked := ROOT / "locked").mkdir(mode=0o555)
    tempfile.tempdir, cleaner = str(locked), CleanupProcess(None)
    try:
        sys.exit(host())
    except UsageError as error:
        assert "permissions" in error.message and "space" not in error.message
    """)


def test_python_is_refused_a_fixed_path_even_if_the_env_catches_it(run):
    run(
        """
        here = host()
        def caught(write, path):
            try:
                write(path)
            except PermissionError:
                return os.path.exists(path)
        for path, words in {
            TEMP / "answer": (TEMP / "answer", "tempfile", "--share", "namespaces"),
            TEMP / "app.log": (),
            FOLDER / "answer": (FOLDER / "answer",),
            here / "answer": (FOLDER / "answer", "--import-each"),
        }.items():
            for write in Path.touch, os.mkdir, sqlite3.connect, lambda to: os.rename("data/a", to):
                stops(episode(lambda: caught(write, path)), *words)
                assert not path.exists()
        stops(episode(lambda: caught(os.remove, FOLDER / "data" / "a")))
        def in_a_fork():
            if not os.fork():
                caught(Path.touch, TEMP / "answer")
                os._exit(0)
            os.wait()
        stops(episode(in_a_fork))
        assert episode(lambda: (here / "data/a").read_text()) == "a"
        stops(episode(lambda: Path("data/a").write_text("x") and (here / "data/a").read_text()))
        """,
        "import pathlib; app = pathlib.Path(__file__).parent",
    )


@pytest.mark.parametrize(
    "write",
    [
        "sh(f'echo 1 > {TEMP}/answer')",
        "sh(f'cd {TEMP} && echo 1 > answer')",
        "subprocess.run(['touch', 'answer'], cwd=TEMP)",
        "os.environ.update(OUT=f'{TEMP}/answer') or sh('echo 1 > $OUT')",
        "Path('a.sh').write_text(f'touch {TEMP}/answer') and sh('sh a.sh')",
        "write_in_c(TEMP / 'answer') and disk.check(b'{\"to\":\"%b/answer\"}' % bytes(TEMP))",
    ],
)
def test_another_programs_write_to_a_named_path_stops_the_run(run, write):
    run(f"host(); stops(episode(lambda: {write}), TEMP / 'answer')", leaves=["answer"])


def test_a_c_librarys_write_to_a_path_in_the_source_stops_the_run(run, open_path):
    scenario = "path = host(); stops(episode(lambda: write_in_c(path)), path)"
    run(scenario, f"app = '{open_path}/tmp/answer'", leaves=["answer"])


@pytest.mark.parametrize("write", ["write_in_c(path)", "sqlite3.connect(path).execute('vacuum')"])
def test_a_change_in_the_masters_copy_stops_this_episode_and_the_next(run, write):
    run(
        f"path = host(); stops(episode(lambda: {write}), '--import-each'); stops(episode(int))",
        "import os; app = os.path.abspath('db'); open(app, 'w').close()",
    )


def test_harmless_uses_of_the_real_temporary_folders_go_on(run, open_path):
    run(
        """
        import logging, multiprocessing, uuid
        named = Path(host())
        named.write_text("1")
        def libraries():
            logging.FileHandler(TEMP / "env.log").close()
            logging.error("a line")
            multiprocessing.Lock(), multiprocessing.Array("i", 10)
            return sh(f"ls {TEMP} > /dev/null; echo ok")
        def unique():
            Path(tempfile.mkdtemp(prefix="job", dir=TEMP), "f").write_text("x")
            (TEMP / f"run-{uuid.uuid4()}").write_text("x")
            return len(disk.written()), bool(disk.fork_obstacle())
        for _ in range(2):
            assert (said := episode(libraries)) == "ok\\n", said
        assert (said := episode(unique)) == (3, True), said
        named.write_text("2")  # just before an episode that only reads it
        assert episode(lambda: sh(f"cat {named}")) == "2"
        """,
        f"""
        import logging
        logging.basicConfig(filename="debug.txt")
        logging.root.addHandler(logging.FileHandler("{open_path}/tmp/events"))
        app = "{open_path}/tmp/config"
        """,
        leaves=["config", "env.log", "events"],
    )


def test_an_episode_over_its_limit_fails_alone(run):
    run("""
    host(max_disk=1)
    fill = lambda size: Path("big").write_bytes(bytes(size))
    assert "DiskFull" in (said := episode(lambda: fill(2**24))) and "--max-disk" in said
    assert not list(disk.scratch.rglob("big"))
    assert episode(lambda: fill(2**19)) == 2**19
    """)


# The disk's free space stands still, as when other episodes free as much as this one takes.
# `step` is a check long before the next periodic scan.
STILL_DISK = """
import multiprocessing
from rollout_host.disks import copies
copies._SCAN_TIME_SHARE, CopiesDisk._free_bytes = 1e-9, lambda self: 2**40
host(max_disk=1)
step = lambda: disk.check(b"{}")
fill = lambda name, size: Path(name).write_bytes(bytes(size))

def in_pieces():
    for number in range(6):
        fill(str(number), 200_000)
        number < 5 and step()

def in_c():
    libc = ctypes.CDLL(None)
    libc.write(libc.creat(b"big", 0o644), bytes(2**21), 2**21)

def played(write):
    def play():
        step()
        write()
    return episode(play)
"""


@pytest.mark.parametrize(
    "write",
    [
        "lambda: fill('big', 2**20 + 1)",
        "in_pieces",
        "in_c",
        "lambda: sh('head -c 2000000 /dev/zero > big')",
        "lambda: sqlite3.connect('db').executescript('create table t as select zeroblob(2e6)')",
    ],
)
def test_the_limit_holds_whatever_other_episodes_free(run, write):
    run(f"{STILL_DISK}\nassert '--max-disk' in str(said := played({write})), said")


def test_the_limit_holds_for_a_fork_that_lives_on(run):
    run(f"""{STILL_DISK}
def play():
    step()
    with multiprocessing.get_context("fork").Pool(1) as workers:
        workers.apply(eval, ["Path('big').write_bytes(bytes(2**21))", {{"Path": Path}}])
        try:
            step()
        except DiskFull as error:
            return error.message
assert "--max-disk" in str(said := episode(play)), said
""")


@pytest.mark.parametrize(
    "write",
    [
        "lambda: [fill('again', 2**19) and step() for _ in range(8)]",
        "lambda: sh('echo 1 >> large; mv large moved; ln moved linked')",
        "lambda: sh('truncate -s 1G sparse')",
        "lambda: os.link(ROOT / 'cached', 'mine')",
    ],
)
def test_only_the_room_that_an_episode_adds_counts(run, open_path, write):
    (open_path / "cached").write_bytes(b"x" * 2**21)
    (open_path / "cached").chmod(0o666)  # or only its owner could link to it
    (run.folder / "large").write_bytes(b"x" * 2**21)
    scan_always = "CopiesDisk._may_be_full = lambda self: True"
    run(f"{STILL_DISK}\n{scan_always}\nassert (said := played({write})) is None, said")


def test_a_file_that_grows_with_no_write_is_found_by_the_next_scan(run):
    run(f"""{STILL_DISK}
import mmap
copies._SCAN_TIME_SHARE = 1

def mapped():
    with open("big", "w+b") as file:
        file.truncate(2**21)
        with mmap.mmap(file.fileno(), 0) as memory:
            memory.write(b"x" * 2**21)
assert "--max-disk" in str(said := played(mapped)), said
""")


def test_a_step_that_writes_little_does_not_add_up_the_files(run):
    run(f"""{STILL_DISK}
def play():
    scans = []
    disk._check_size = lambda: scans.append(1)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        for _ in range(5):
            sh("echo 1 >> log")
            step()
    return scans
assert episode(play) == []
""")


def test_a_copy_that_does_not_fit_is_a_clear_error(run):
    (run.folder / "big").write_bytes(bytes(2**20))
    run("""
    import resource
    host()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, -1))
    assert "DiskFull" in (said := episode(int)) and "TMPDIR" in said
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert episode(lambda: os.path.getsize("big")) == 2**20
    """)


TWO_EPISODES = """
import logging
from rollout_host.disks.conflicts import ConflictDetector
cleaner, path = CleanupProcess(None), ROOT / {name!r}
detector = ConflictDetector(lambda path: path == str(ROOT / "shared"))
sqlite3.connect(ROOT / "db").executescript("pragma journal_mode=wal; create table t (x)").close()
def use():
    {use}
detector.begin_episode()
use()
detector.check_conflicts()
use()
detector.check_conflicts()
if not os.fork():
    detector.begin_episode()
    use()
    detector.check_conflicts()
    os._exit(0)
assert os.wait()[1] == 0
{then}
try:
    detector.check_conflicts()
except SharedFile as error:
    assert {conflicts} and f"--share {{path}}" in error.message
else:
    assert not {conflicts}
"""
WRITE, APPEND = "path.write_text('x')", "print(1, file=open(path, 'a'), flush=True)"


@pytest.mark.parametrize(
    ("name", "use", "then", "conflicts"),
    [
        ("state", WRITE, "", True),
        ("state", WRITE, WRITE, True),
        ("state", "sh(f'echo 1 > {path}')", "", True),
        ("state", "(new := ROOT / str(os.getpid())).touch(); new.replace(path)", "", True),
        ("db", "sqlite3.connect(path).executescript('insert into t values (1)')", "", True),
        ("moves", APPEND, "path.read_text()", True),
        ("moves", APPEND, "", False),
        ("db", "sqlite3.connect(path).execute('select * from t')", "", False),
        ("db", "sh(f'cat {path} > /dev/null')", "", False),
        ("own", "(ROOT / str(os.getpid())).write_text('x')", "", False),
        *[(name, WRITE, "", False) for name in ("shared", "a.log", "a.lock", ".cache")],
    ],
)
def test_two_episodes_conflict_only_in_a_file_of_state(run, name, use, then, conflicts):
    run(TWO_EPISODES.format(name=name, use=use, then=then, conflicts=conflicts))


def test_a_hosts_episodes_use_copies_again(open_path):
    (open_path / "env.py").write_text(
        textwrap.dedent("""
        import os
        class Env:
            def reset(self):
                return {}
            def step(self, action: str):
                return {}, os.stat("env.py").st_ctime_ns % 10**9, True
        """)
    )
    program = """
    import asyncio, rollout
    seen, policy = set(), lambda episode: {"action": "x"}
    score = lambda episode: seen.add(episode.reward) or 0
    asyncio.run(rollout.run("local:env:Env", policy, episodes=30, concurrency=1, score=score))
    assert 0 < len(seen) < 10, seen
    """
    python = machines.python(machines.DENIED, open_path)
    subprocess.run([*python, "-c", textwrap.dedent(program)], cwd=open_path, check=True, timeout=60)


def test_an_unnoticed_change_in_the_masters_copy_stops_the_next_episode(open_path):
    (open_path / "env.py").write_text(
        textwrap.dedent("""
        import ctypes, os, random
        class Env:
            def __init__(self):
                random.random()  # so that each episode is a fork of the master
            def reset(self):
                return {}
            def step(self, action: str):  # it writes no bytes, so its own check is skipped
                ctypes.CDLL(None).mkdir(os.fsencode(__file__ + ".made"), 0o755)
                return {}, 0, True
        """)
    )
    program = """
    import rollout
    with rollout.SyncPool("local:env:Env", size=1) as pool, pool.session() as env:
        env.reset()
        env.step({"action": "x"})
        env.reset()
    """
    command = [*machines.python(machines.DENIED, open_path), "-c", textwrap.dedent(program)]
    done = subprocess.run(command, cwd=open_path, capture_output=True, text=True, timeout=60)
    assert "env.py.made" in done.stderr and "--import-each" in done.stderr, done.stderr
