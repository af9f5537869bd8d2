"""A host in a process of its own, as `rollout serve` runs one."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from tests.support.processes import ROOT
from tests.support.runs import started

ENVS = "tests.support.hosted_envs"
DICE = f"local:{ENVS}:Dice"


@dataclass
class Host:
    url: str
    process: object

    def workers(self):
        """The processes that serve a client, without the templates."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [each for each in family if is_running(each) and name_of(each) == "env-episode"]


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None


def is_running(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def hosting(spec, *flags, env=(), cwd=ROOT, **options):
    shared = ("--share", os.environ["HOSTED_LOG"]) if "HOSTED_LOG" in os.environ else ()
    arguments = ("serve", spec, "--port", 0, "--json", *shared, *flags)
    with started(*arguments, env=env, cwd=cwd, **options) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield Host(json.loads(line)["url"], process)


def lines_of(log, word):
    lines = log.read_text().splitlines() if log.exists() else []
    return [line for line in lines if line.startswith(word)]
