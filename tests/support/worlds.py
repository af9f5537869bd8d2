"""An env of `world_envs.py` in a folder of its own, to run or serve in any of the settings."""

import hashlib
import os
import random
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support import hosts, machines, runs, world_envs
from tests.support.processes import wait_until

POLICIES = world_envs.__name__
slow_in_other_settings = pytest.mark.parametrize(
    "setting",
    [machines.AS_IS, *(pytest.param(it, marks=pytest.mark.slow) for it in machines.SETTINGS[1:])],
)


def drawn(count):
    """The problems that an env with a fixed seed deals, worked out without the env."""
    generator = random.Random(42)
    return [generator.randrange(world_envs.PROBLEMS) for _ in range(count)]


def contents(folder):
    """The name, mode, time and bytes of all that a folder holds, to see whether it changes."""
    return {
        str(path.relative_to(folder)): (
            path.lstat().st_mode,
            path.lstat().st_mtime_ns,
            hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None,
        )
        for path in (folder, *folder.rglob("*"))
    }


class World:
    def __init__(self, path, name, setting, files):
        self.path, self.setting = path, setting
        self.folder, self.temporary, self.out = path / "env", path / "tmp", path / "out"
        self.log, self.fixed_path = path / "log", Path(f"/tmp/{path.name}.fixed")
        self.temporary.mkdir()
        self.log.touch()
        code = {"app.py": f"from world_envs import {name} as app\n", "data/numbers.txt": ""}
        for file, text in (code | files).items():
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / file).write_text(text)
        shutil.copy(world_envs.__file__, self.folder)
        with closing(sqlite3.connect(self.folder / "data/numbers.db")) as database:
            database.execute("CREATE TABLE numbers (number)")
        self.python = machines.python(setting, path)
        self.variables = {
            "TMPDIR": os.fspath(self.temporary),
            "WORLD_LOG": os.fspath(self.log),
            "WORLD_FIXED_PATH": os.fspath(self.fixed_path),
        }

    def command(self, *arguments, env=()):
        variables = self.variables | dict(env)
        return runs.rollout(*arguments, cwd=self.path, env=variables, python=self.python)

    def run(self, policy, episodes, *flags, at_once=32, env=()):
        flags += ("--episodes", episodes, "--concurrency", at_once, "--out", self.out)
        return self.command("run", "./env", "--policy", f"{POLICIES}:{policy}", *flags, env=env)

    def rewards(self, *arguments, **options):
        """Those of a run that must succeed, in the order of its tasks and samples."""
        ran = self.run(*arguments, **options)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return [row["reward"] for row in runs.rows(self.out)]

    def serve(self, *flags):
        return hosts.hosting("./env", *flags, cwd=self.path, env=self.variables, python=self.python)


@contextmanager
def world(path, name, setting=machines.AS_IS, files=()):
    """At its end, the env's folder must be as it was, and the temporary folder empty."""
    made = World(path, name, setting, dict(files))
    before = contents(made.folder)
    try:
        yield made
        assert contents(made.folder) == before
        wait_until(lambda: not any(made.temporary.iterdir()), 20)
        assert not (machines.has_namespaces(setting) and made.fixed_path.exists())
    finally:
        for each in made.fixed_path.parent.glob(f"{made.fixed_path.name}*"):
            each.unlink()
