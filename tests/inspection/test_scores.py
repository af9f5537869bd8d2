"""What `check` says of rewards and scores, and the actions that it draws."""

import json
import random
from typing import Any, Literal

import pytest
from click.testing import CliRunner
from pydantic import BaseModel, Field

from rollout import Adapter, CheckReport, check
from rollout.cli import check as cli
from rollout.episodes.random_actions import drawing
from rollout.inspection.drawn import NoActions, draw_actions
from rollout.inspection.rewards import Payments, judge_rewards, score_candidates
from tests.support.named_server import named_url
from tests.support.processes import Server, http_get


@pytest.fixture(scope="module")
def url():
    with Server("tests.support.paying_envs:app") as server:
        yield server.url


async def checked(url, **options):
    report = await check(url, max_sessions=1, **options)
    assert report.problem is None
    return report


def payments(rewards, ended=True, columns=None):
    fields = [{k: each[i] for k, each in (columns or {}).items()} for i in range(len(rewards))]
    return Payments(rewards, fields, ended)


@pytest.mark.parametrize(
    ("rewards", "ended", "kind", "rules"),
    [
        ([], False, None, []),
        ([1], True, None, []),
        ([0, 0, 0], True, None, []),
        ([None, None], False, None, []),
        ([0, 0, 1], False, None, []),
        ([None, None], True, "none", []),
        ([None, 0, -1], True, "last_step", []),
        ([-0.1, -0.1, 1], True, "each_step", []),
        ([1, 2, 3, 4], True, "each_step", ["last"]),
        ([0.4, 0.9, 0.4], True, "each_step", ["last", "mean", "max"]),
    ],
)
def test_rewards_alone(rewards, ended, kind, rules):
    seen = payments(rewards, ended)
    assert (judge_rewards(seen)[0], list(score_candidates(seen))) == (kind, rules)


@pytest.mark.parametrize(
    ("rewards", "path", "values", "kind"),
    [
        ([1, 3, 2], "observation.cumulativeReward", [1, 3, 2], "running_total"),
        ([1, 3, 2], "metadata.step_reward", [1, 2, -1], "running_total"),
        ([1, 3, 2], "observation.cumulative_reward", [1, 4, 6], "each_step"),
        ([1, 2, 3], "observation.reward_parts.total", [1, 2, 3], "each_step"),
        ([1, 1, 1], "state.total_reward", [1, 1, 1], "each_step"),
    ],
)
def test_a_running_total_needs_proof(rewards, path, values, kind):
    assert judge_rewards(payments(rewards, columns={path: values}))[0] == kind


def test_a_copy_of_the_reward_is_no_candidate():
    columns = {"observation.reward_hint": [-1, 2], "observation.score": [0, 7]}
    assert score_candidates(payments([-1, 2], columns=columns)) == {"observation.score": 7}


def test_the_command_advises_last_for_a_running_total(url, monkeypatch):
    monkeypatch.setattr(cli, "_LINE_EVERY", 0.2)
    done = CliRunner().invoke(cli.command, [f"{url}/total", "--max-sessions", "1"])
    findings, settings = done.stdout.split("Settings for Python:")
    python, flags = settings.split("Settings for rollout run:")
    exec(python, {})
    assert "score='last'" in python
    assert flags.split() == ["--concurrency", "1", "--score", "last"]
    for words in ("Drawn actions", "a running total", "state.total_reward = 8"):
        assert words in findings
    assert "repeating the episode, run 2" in done.stderr


async def test_fields_and_urls_are_candidates_and_only_a_grader_is_asked(url):
    report = await checked(f"{url}/graded", actions=[{"move": 1}])
    assert (report.rewards, report.settings, report.drawn_actions) == ("last_step", {"size": 1}, [])
    assert report.to_dict()["score_candidates"] == {
        "observation.info.final_score": 0.5,
        "state.scores.0": 8,
        "state.scores.1": 0,
        "/grade#result.score": 0.75,
        "/evaluate": None,
        "/score/{task}": None,
    }
    assert json.loads(http_get(f"{url}/graded/asked")) == ["/grade"]


async def test_the_longer_episode_is_bounded(url):
    report = await checked(f"{url}/endless")
    assert report.rewards is None
    assert "with no end" in report.notes["rewards"]


async def test_a_failure_in_the_longer_episode_is_only_a_note(url):
    report = await checked(f"{url}/tiring", actions=[{"move": 1}])
    assert (report.replayable, report.rewards) == (True, "each_step")
    assert "then it failed" in report.notes["rewards"]


async def test_only_drawn_actions_that_the_env_takes_are_kept(url):
    report = await checked(f"{url}/choosy")
    assert {each["move"] for each in report.drawn_actions} == {1, 3}
    assert (report.replayable, report.rewards) == (True, "each_step")


@pytest.mark.parametrize("name", ["refusing", "quitting"])
async def test_drawn_actions_that_all_fail_are_only_a_note(url, name):
    report = await checked(f"{url}/{name}")
    assert (report.drawn_actions, report.replayable, report.rewards) == ([], None, None)
    assert "give --action" in report.notes["drawn_actions"]


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_no_tool_is_drawn(transport):
    report = await checked(f"{named_url()}/tools", transport=transport)
    assert "step" not in report.latency
    assert "no tool is called" in report.notes["drawn_actions"]


@pytest.mark.parametrize(
    ("adapter", "action"),
    [
        (Adapter(replayable=False), {"properties": {"x": {"type": "integer"}}}),
        (Adapter(), None),
        (Adapter(), {"properties": {"x": {"type": "string", "minLength": "long"}}}),
        (Adapter(), {"properties": 5}),
    ],
)
def test_nothing_is_drawn(adapter, action):
    with pytest.raises(NoActions):
        draw_actions(adapter, CheckReport(endpoint="", schema={"action": action}))


class Place(BaseModel):
    row: int = Field(gt=10)
    depth: float = Field(lt=-5)


class Order(BaseModel):
    kind: Literal["order"] = "order"
    side: Literal["buy", "sell"]
    places: list[Place]
    code: str = Field(min_length=8)
    city: str = Field(examples=["Oslo"])
    amount: int | None
    options: dict[str, Any]
    anything: Any
    force: bool = False


def test_lenient_draws_fit_their_schema_and_leave_switches_alone():
    draw, generator = drawing(Order.model_json_schema(), lenient=True), random.Random(0)
    orders = [Order.model_validate(draw(generator)) for _ in range(50)]
    assert {(each.city, each.force) for each in orders} == {("Oslo", False)}
    assert {each.amount for each in orders} == {0, 1, 2, 3}
    assert {each.side for each in orders} == {"buy", "sell"}
