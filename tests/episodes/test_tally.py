"""The one tally of outcomes, and the one conversion to JSON."""

import math
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np

from rollout import Decision, Episode, Step, StepResult
from rollout.episodes.tally import Tally, training_metrics
from rollout_transports.json_values import to_json_value


def episode(outcome, reward, *, seen=None, **fields):
    steps = [Step({}, seen, reward, False)]
    return Episode({}, first=StepResult({}), steps=steps, outcome=outcome, reward=reward, **fields)


def test_each_episode_is_in_one_category_and_tallies_add_up():
    broken = {"tool_name": "sql", "error": {"error_type": "timeout", "message": "too slow"}}
    one, other = Tally(), Tally()
    categories = [
        one.count(episode("done", 1.0, seen=broken, metrics={"m": 4.0})),
        one.count(episode("done", None, attempts=2, metrics={"m": None})),
        one.count(episode("truncated", 0.0, last_decision=Decision({}))),
        other.count(episode("env_error", -3.0)),
        other.count(episode("lost", None)),
        other.count(Episode({}, first=StepResult({}, done=True), outcome="done")),
    ]
    assert categories == ["rewarded", "unrewarded", "forfeited", "rewarded", "failed", "no_steps"]
    assert (one.forfeited, one.errors) == (1, {"tool error": "sql: too slow"})
    assert (other.penalised, other.failures, other.completed) == (1, {"lost": 1}, 1)
    assert training_metrics([one, other]) == {
        "episodes/reward": -0.5,
        "episodes/steps": 5 / 6,
        "episodes/failed": 2 / 6,
        "episodes/unfinished": 1 / 6,
        "episodes/restarted": 1 / 6,
        "episodes/tool_errors": 1 / 6,
        "metrics/m": 4.0,
    }
    assert training_metrics([Tally()]) == {}


@dataclass
class Board:
    cells: object


def test_any_value_becomes_json_and_attributes_are_read_only_if_asked():
    endless = []
    endless.append(endless)
    value = {
        "board": Board(np.arange(2)),
        "view": MappingProxyType({"bytes": b"hi"}),
        "nan": math.nan,
        "client": SimpleNamespace(key="secret"),
    }
    expected = {"board": {"cells": [0, 1]}, "view": {"bytes": "aGk="}, "nan": "NaN"}
    assert to_json_value(value) == expected | {"client": "<SimpleNamespace>"}
    assert to_json_value(value, attributes=True) == expected | {"client": {"key": "secret"}}
    assert to_json_value({"good": 1, "bad": endless})["good"] == 1
