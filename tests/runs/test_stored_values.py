"""What a run keeps of its program, its server and its tasks must not mislead a later job."""

import json
from argparse import Namespace
from functools import partial

import pytest

from rollout.runs.code_digests import digests_of
from rollout.runs.code_sources import describe_code_change
from tests.support import runs

APP = """
from fastapi import FastAPI
from pydantic import BaseModel
app, held = FastAPI(), {}
class Task(BaseModel):
    seed: int
class Action(BaseModel):
    word: str
@app.post("/reset")
def reset(task: Task):
    held["seed"] = task.seed
    return {"observation": {"seed": task.seed, "done": False}, "reward": None, "done": False}
@app.post("/step")
def step(action: Action):
    return {"observation": {"done": True}, "reward": held["seed"] % 2 or None, "done": True}
"""
MINE = """
import signal, time
class Env:
    def reset(self, seed=None):
        return {"seed": seed}
    def step(self, action):
        return {}, 0.0, True
def act(episode):
    return {"word": "apple"}
def by_index(episode):
    return float(episode.steps[0].action["word"] == episode.meta["password"])
def by_get(episode):
    return float(episode.steps[0].action["word"] == episode.meta.get("password"))
def by_another(episode):
    return float(episode.steps[0].action["word"] == episode.meta["word"])
def ring(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, ring)
def timed(episode):
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(30)
    except TimeoutError:
        return 0.25
"""


@pytest.fixture
def rollout(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return partial(runs.rollout, cwd=tmp_path)


def test_processes_whose_first_steps_differ_in_pay_are_one_server(rollout, tmp_path):
    (tmp_path / "world").mkdir()
    (tmp_path / "world/app.py").write_text(APP)
    given = "--policy mine:act --episodes 4 --no-reuse --out run"
    done = rollout("run", "./world", *given.split())
    assert done.returncode == 0, done.stderr
    assert [row["reward"] for row in runs.rows(tmp_path / "run")] == [None, 1, None, 1]


def test_a_rescore_never_compares_an_answer_with_a_redacted_value(rollout, tmp_path):
    task = {"seed": 1, "password": "apple", "word": "apple"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    given = "--tasks tasks.jsonl --meta password --meta word --score mine:by_index --out run"
    rollout(*f"run local:mine:Env --policy mine:act {given}".split())
    assert runs.rows(tmp_path / "run")[0]["reward"] == 1
    given = "--score mine:by_index --metric got=mine:by_get --metric other=mine:by_another"
    done = rollout(*f"rescore run {given} --out again".split())
    [row] = runs.rows(tmp_path / "again")
    assert (done.returncode, row["reward"], row["metrics"]) == (1, None, {"got": None, "other": 1})
    assert "password is named like a secret" in row["score_errors"]["reward"]


def test_a_scorers_alarm_reaches_it_though_its_handler_was_set_at_import(rollout, tmp_path):
    given = "--policy mine:act --episodes 2 --score mine:timed --out run"
    assert rollout("run", "local:mine:Env", *given.split()).returncode == 0
    assert [row["reward"] for row in runs.rows(tmp_path / "run")] == [0.25, 0.25]


def act(given, episode):
    return {"n": given.level}


@pytest.mark.parametrize(
    ("one", "other", "differ"),
    [
        ({"a"}, {"b"}, True),
        ({0, 8}, {8, 0}, False),
        (Namespace(level=0), Namespace(level=1), True),
        (Namespace(level=0, episodes=5), Namespace(level=0, episodes=9), False),
    ],
)
def test_a_set_counts_and_so_do_the_parsed_arguments_that_are_read(one, other, differ):
    assert (
        bool(describe_code_change(*(digests_of(partial(act, each)) for each in (one, other))))
        == differ
    )


def test_a_report_gives_a_metric_as_a_range_where_its_mean_is_one(rollout, tmp_path):
    with (tmp_path / "mine.py").open("a") as file:
        file.write("def flaky(episode):\n    return {'n': 1 // (episode.task_index % 2)}\n")
        file.write("def two(episode):\n    return 2\n")
    given = "--policy mine:flaky --episodes 4 --metric two=mine:two --out run"
    rollout("run", "local:mine:Env", *given.split())
    assert "1.000 to 2.000" in rollout("report", "run").stdout
    assert "1.000 to 2.000" in (tmp_path / "run/report.html").read_text()
