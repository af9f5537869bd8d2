"""What `check` says of rewards and scores, and the actions that it draws."""

import json

import pytest
from click.testing import CliRunner

from rollout import Adapter, check
from rollout.cli import check as cli
from rollout.inspection.rewards import RewardTrace, judge_rewards, score_candidates
from tests.support.named_server import named_url
from tests.support.processes import Server, http_get
from tests.support.runs import rollout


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
    return RewardTrace(rewards, fields, ended)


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
    options = ["--policy", "random", "--max-sessions", "1"]
    done = CliRunner().invoke(cli.command, [f"{url}/total", *options])
    findings, settings = done.stdout.split("Settings for Python:")
    python, flags = settings.split("Settings for rollout run:")
    exec(python, {})
    assert "score='last'" in python
    assert flags.split() == ["--concurrency", "1", "--score", "last"]
    for words in ("Drawn actions", "a running total", "state.total_reward = 8"):
        assert words in findings
    assert "repeating the episode, run 2" in done.stderr


async def test_fields_and_urls_are_candidates_and_no_url_is_asked(url):
    report = await checked(f"{url}/graded", actions=[{"move": 1}])
    assert (report.rewards, report.settings, report.drawn_actions) == ("last_step", {"size": 1}, [])
    assert report.to_dict()["score_candidates"] == {
        "observation.info.final_score": 0.5,
        "state.scores.0": 8,
        "state.scores.1": 0,
        "/grade": None,
        "/evaluate": None,
        "/score/{task}": None,
    }
    assert json.loads(http_get(f"{url}/graded/asked")) == []


async def test_the_longer_episode_is_bounded(url):
    report = await checked(f"{url}/endless", policy="random")
    assert report.rewards is None
    assert "with no end" in report.notes["rewards"]


async def test_a_failure_in_the_longer_episode_is_only_a_note(url):
    report = await checked(f"{url}/tiring", actions=[{"move": 1}])
    assert (report.replayable, report.rewards) == (True, "each_step")
    assert "then it failed" in report.notes["rewards"]


class Eager(Adapter):
    default_action = {"move": 1}  # noqa: RUF012


async def test_no_step_is_taken_unless_an_action_or_a_policy_is_given(url):
    done = rollout("check", f"{url}/counting", "--max-sessions", 2)
    assert (done.returncode, "--policy" in done.stdout) == (0, True)
    report = await checked(f"{url}/counting", adapter=Eager(), task={"level": 1})
    assert (report.replayable, report.rewards, report.drawn_actions) == (None, None, [])
    assert json.loads(http_get(f"{url}/counting/steps")) == []

    report = await checked(f"{url}/counting", policy="random")
    assert (report.replayable, len(report.drawn_actions)) == (True, 5)
    assert json.loads(http_get(f"{url}/counting/steps"))


async def test_drawn_actions_that_all_fail_are_a_problem(url):
    report = await check(f"{url}/refusing", policy="random", max_sessions=1)
    assert "took none of the actions" in report.problem


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_no_tool_is_called_unasked(transport):
    report = await checked(f"{named_url()}/tools", transport=transport)
    assert "step" not in report.latency
