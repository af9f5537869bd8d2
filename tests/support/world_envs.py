"""Envs that keep their state outside the instance. `worlds.py` copies this file into a folder."""

import asyncio
import os
import random
import shutil
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

PROBLEMS = 100
TOTAL, SEEN, LEAKED = 0, set(), []
FIXED_SEED = random.Random(42)


def note(*words):
    """Append to a log, which the test shares."""
    with open(os.environ["WORLD_LOG"], "a") as log:
        log.write(" ".join(map(str, words)) + "\n")


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


class Sum:
    """Pays the sum of the episode's numbers. No reset clears them, so a leak changes the reward."""

    def reset(self, seed=None):
        return {}

    def step(self, action: dict):
        if "add" in action:
            self.add(action["add"])
        total = self.total()
        return {"total": total}, float(total) if "end" in action else 0.0, "end" in action


def numbers_of(task_index):
    return [1000 * (task_index + 1), 7]


async def add_up(episode):
    await asyncio.sleep(0.005)  # so that other episodes step in between
    numbers = numbers_of(episode.task_index)[len(episode.steps) :]
    return {"add": numbers[0]} if numbers else {"end": True}


class Global(Sum):
    def add(self, number):
        global TOTAL
        TOTAL += number

    def total(self):
        return TOTAL


class ClassAttribute(Sum):
    numbers = []  # noqa: RUF012

    def add(self, number):
        self.numbers.append(number)

    def total(self):
        return sum(self.numbers)


class RelativeFile(Sum):
    """Appends to a file that the env's folder comes with."""

    def path(self):
        return Path("data/numbers.txt")

    def add(self, number):
        with self.path().open("a") as file:
            print(number, file=file)

    def total(self):
        return sum(map(int, self.path().read_text().split())) if self.path().exists() else 0


class FileBesideTheCode(RelativeFile):
    PATH = Path(__file__).resolve().parent / "data/numbers.txt"

    def path(self):
        return self.PATH


class TemporaryFile(RelativeFile):
    def path(self):
        return Path(tempfile.gettempdir(), "numbers.txt")


class FixedPath(RelativeFile):
    def path(self):
        return Path(os.environ["WORLD_FIXED_PATH"])


class SQLite(Sum):
    """Keeps open a database that the env's folder comes with."""

    JOURNAL = "DELETE"

    def __init__(self):
        self.database = sqlite3.connect("data/numbers.db", isolation_level=None)
        self.database.execute(f"PRAGMA journal_mode = {self.JOURNAL}")
        self.database.execute("PRAGMA synchronous = OFF")

    def add(self, number):
        self.database.execute("INSERT INTO numbers VALUES (?)", [number])

    def total(self):
        return int(self.database.execute("SELECT total(number) FROM numbers").fetchone()[0])


class SQLiteWAL(SQLite):
    JOURNAL = "WAL"


class FixedSQLite(SQLite):
    def __init__(self):
        self.database = None

    def reset(self, seed=None):
        self.database = sqlite3.connect(os.environ["WORLD_FIXED_PATH"], isolation_level=None)
        self.database.execute("CREATE TABLE IF NOT EXISTS numbers (number)")
        return {}


class Subprocess(Sum):
    PATH = "answer.txt"

    def add(self, number):
        shell(f"echo {number} >> {self.PATH}")

    def total(self):
        return sum(map(int, shell(f"cat {self.PATH} || true").split()))


class SubprocessFixedPath(Subprocess):
    PATH = "$WORLD_FIXED_PATH"


class LiveSubprocess(Sum):
    """Its constructor starts a shell, which holds the sum in a variable and copies it to a file."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.shell = subprocess.Popen("sh", text=True, bufsize=1, **pipes)

    def add(self, number):
        print(f"total=$((total + {number})); echo $total > total.txt", file=self.shell.stdin)

    def total(self):
        print("cat total.txt 2>/dev/null || echo 0", file=self.shell.stdin)
        return int(self.shell.stdout.readline())


class Scratch(RelativeFile):
    """Works in a folder that its reset makes and its `close` removes."""

    folder = None

    def reset(self, seed=None):
        self.folder = tempfile.mkdtemp()
        return {}

    def path(self):
        return Path(self.folder, "numbers.txt")

    def close(self):
        if self.folder:
            shutil.rmtree(self.folder)


class Terminal:
    """Runs commands, and pays for the right word in `answer.txt`."""

    def reset(self, seed=0):
        self.word = f"word{seed}"
        return {"word": self.word}

    def step(self, action: dict):
        output = shell(f"({action['command'].replace('WORD', self.word)}) 2>&1 || true")
        ended = action["command"].startswith("cat")
        return {"output": output}, float(output.strip() == self.word), ended


async def answer(episode):
    await asyncio.sleep(0.005)
    return {"command": "cat answer.txt" if episode.steps else "echo WORD > answer.txt"}


class Novelty:
    """Pays for a word that it has not seen."""

    def reset(self, seed=None):
        return {}

    def step(self, action: dict):
        reward = float("word" not in SEEN)
        SEEN.add("word")
        return {}, reward, True


class Dealer:
    """Pays the number of the problem that its reset chose."""

    def reset(self, seed=None):
        self.problem = self.choose()
        return {"problem": self.problem}

    def step(self, action: dict):
        if action.get("fail") and "WORLD_FAIL" in os.environ:
            raise RuntimeError("asked to fail")
        return {"problem": self.problem}, float(self.problem), True


class ClassCounter(Dealer):
    resets = 0

    def choose(self):
        ClassCounter.resets += 1
        return (ClassCounter.resets - 1) % PROBLEMS


class InstanceCounter(Dealer):
    def __init__(self):
        self.problems = iter(range(10**6))

    def choose(self):
        return next(self.problems) % PROBLEMS


class FileCounter(Dealer):
    def choose(self):
        with open("resets.txt", "ab") as file:
            file.write(b".")
            return (file.tell() - 1) % PROBLEMS


class HiddenCounter(ClassCounter):
    """Every reset gives the same reply, so only a step shows the problem."""

    def reset(self, seed=None):
        super().reset()
        return {}


class SlowCounter(ClassCounter):
    """Moves to the next problem at every tenth reset, so its first resets all look alike."""

    def choose(self):
        return super().choose() // 10


class Generator(Dealer):
    def choose(self):
        return FIXED_SEED.randrange(PROBLEMS)


class InstanceGenerator(Dealer):
    def __init__(self):
        self.random = random.Random(42)

    def choose(self):
        return self.random.randrange(PROBLEMS)


class GlobalSeed(Dealer):
    def __init__(self):
        random.seed(42)

    def choose(self):
        return random.randrange(PROBLEMS)


async def submit(episode):
    return {"fail": str(episode.task_index) in os.environ.get("WORLD_FAIL", "").split()}


class StringSet(Dealer):
    def choose(self):
        return int(random.choice(list({f"problem {each}" for each in range(PROBLEMS)})).split()[1])


class Leaky(Dealer):
    """Keeps 4 MB from each reset and step, and pays the megabytes that its process holds."""

    def reset(self, seed=None):
        LEAKED.append(b"x" * 2**22)
        return {}

    def step(self, action: dict):
        LEAKED.append(b"x" * 2**22)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {}, pages * os.sysconf("SC_PAGE_SIZE") / 2**20, True


class SlowToBuild(Global):
    def __init__(self):
        note("built")
        time.sleep(0.3)


class DrawsWhenBuilt(Dealer):
    def __init__(self):
        self.secret = random.getrandbits(48)

    def choose(self):
        return self.secret


class Logging(RelativeFile):
    def add(self, number):
        note("added", number)
        super().add(number)


class Troublemaker(RelativeFile):
    def step(self, action: dict):
        if "spawn" in action:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            daemon = shell("setsid sleep 600 >/dev/null 2>&1 & echo $!")
            Path(tempfile.mkdtemp(), "litter").write_text("litter")
            return {"children": [child.pid, int(daemon)]}, 0.0, False
        if "fill" in action:
            # A shell's exit code is easily ignored, so the host itself must notice.
            shell(f"head -c {action['fill']} /dev/zero > large.bin || true")
            return {}, 0.0, False
        return super().step(action)


async def every_third_fills(episode):
    if episode.task_index % 3 == 0 and not episode.steps:
        return {"fill": 2**24}
    return await add_up(episode)


class Files:
    """Edits its folder and its temporary folder as it is told, and shows all that they hold."""

    def reset(self, seed=None):
        self.roots = {"tree": Path("tree"), "scratch": Path(tempfile.mkdtemp())}
        self.log = open("tree/open.log", "ab", buffering=0)  # noqa: SIM115
        return self.look()

    def step(self, action: dict):
        paths = [self.find(each) for each in action.get("paths", ())]
        getattr(self, action["do"])(action.get("text"), *paths)
        return self.look(), 0.0, False

    def find(self, name):
        root, _, rest = name.partition("/")
        return self.roots[root] / rest

    def look(self):
        return {
            "files": {
                f"{name}/{path.relative_to(root)}": None if path.is_dir() else path.read_text()
                for name, root in self.roots.items()
                for path in root.rglob("*")
            }
        }

    def nothing(self, text):
        pass

    def write(self, text, path):
        path.write_text(text)

    def append(self, text, path):
        shell(f"printf {text} >> {path}")

    def write_open_file(self, text):
        self.log.write(text.encode())

    def mkdir(self, text, path):
        path.mkdir()

    def delete(self, text, path):
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    def rename(self, text, path, target):
        if self.roots["tree"] in path.parents and self.roots["tree"] in target.parents:
            path.rename(target)
        else:
            shutil.move(path, target)  # the two may be on different file systems
