"""The soak, with its faults close together, and its audit shown episodes that are wrong."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.soak.audit import HARM_AT, PENALTY, Lane, steps_run_twice, verdict_on
from benchmarks.soak.envs import LENGTH, Chain
from rollout import Decision, Episode, Step, StepResult
from tests.support.processes import ROOT

HARM = Decision({"add": 1, "fail": "!"})


def test_a_short_soak_finds_nothing():
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds", "45", "--pace", "12"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "stopped client" in done.stdout and "| all | 0 |" not in done.stdout


def played(seed, steps, **ending):
    env = Chain()
    episode = Episode({"seed": seed}, first=StepResult(env.start(seed)), **ending)
    episode.steps = [Step({"add": 1}, *env.play({"add": 1})) for _ in range(steps)]
    return episode


@pytest.mark.parametrize(
    ("episode", "verdict"),
    [
        (played(0, HARM_AT, outcome="timeout", reward=PENALTY), "wrongly penalised"),
        (played(1, 3, outcome="env_error", reward=PENALTY), "wrongly penalised"),
        (played(1, HARM_AT, outcome="env_error", reward=PENALTY, last_decision=HARM), "penalised"),
        (played(1, HARM_AT, outcome="env_error", last_decision=HARM), "wrong"),
        (played(1, 7, outcome="timeout", reward=PENALTY, last_decision=HARM), "wrongly penalised"),
        (played(0, 3, outcome="lost", reward=0), "wrongly penalised"),
        (played(0, LENGTH, outcome="done", reward=-1), "wrong"),
        (replace(played(0, 3, outcome="lost"), steps=played(2, 3).steps), "wrong"),
    ],
)
def test_the_audit_sees_a_wrong_score(episode, verdict):
    assert verdict_on(Lane("", [], 1, {("fail", "!"): 10}), episode) == verdict


def test_a_killed_process_excuses_only_its_last_episode():
    assert steps_run_twice(["7 1", "7 2", "7 2", "8 3"], killed={(7, 2)}) == 2
