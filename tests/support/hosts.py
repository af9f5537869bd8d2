"""A host in a process of its own, as `rollout serve` runs one."""

import json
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
        children = psutil.Process(self.process.pid).children()
        return [each for each in children if is_running(each) and not is_janitor(each)]


def is_janitor(process):
    try:
        return "janitor" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False


def is_running(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def hosting(spec, *flags, env=(), cwd=ROOT):
    with started("serve", spec, "--port", 0, "--json", *flags, env=env, cwd=cwd) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield Host(json.loads(line)["url"], process)


def lines_of(log, word):
    lines = log.read_text().splitlines() if log.exists() else []
    return [line for line in lines if line.startswith(word)]
