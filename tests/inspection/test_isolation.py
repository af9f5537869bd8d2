"""What `check` says of envs that keep state outside the instance, hosted and on a stock server."""

import json
import random
import shutil
from contextlib import contextmanager

import pytest

from rollout import Pool, check, load
from tests.support.processes import Server
from tests.support.worlds import world

ADD = [{"add": 1}, {"end": True}]
ANSWER = [{"command": "echo WORD > answer.txt"}, {"command": "cat answer.txt"}]
LEAKING = {"Terminal": ANSWER, "FixedPath": ADD, "SQLite": ADD, "Novelty": [{}]}
COUNTING = ["ClassCounter", "HiddenCounter", "InstanceCounter", "Generator", "InstanceGenerator"]
IN_THE_QUICK_TESTS = {"Terminal", "Novelty", "ClassCounter", "InstanceCounter"}


def cases(names):
    return [
        pytest.param(name, marks=() if name in IN_THE_QUICK_TESTS else pytest.mark.slow)
        for name in names
    ]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    path = tmp_path_factory.mktemp("stock")
    with world(path, "Sum") as made:
        variables = made.variables | {
            "WORLD_FOLDER": str(shutil.copytree(made.folder, path / "copy")),
            "WORLD_NAMES": " ".join([*LEAKING, *COUNTING]),
            "WORLD_FIXED_PATH": str(path / "fixed"),
        }
        with Server("tests.support.stock_worlds:app", env=variables) as server:
            yield server.url


@contextmanager
def hosted(path, name, *flags):
    with world(path, name) as made, made.serve(*flags) as host:
        yield host.url


@pytest.mark.parametrize("name", cases(LEAKING))
async def test_a_stock_server_is_found_to_share(stock, name):
    report = await check(f"{stock}/{name}", actions=LEAKING[name], max_sessions=4)
    assert (report.isolated, report.replayable, report.private_files) == (False, False, None)
    assert "host the env's code" in report.notes["isolated"]
    assert report.settings == {"size": 1, "resume": "off"}


@pytest.mark.parametrize("name", cases(LEAKING))
async def test_the_same_env_is_isolated_on_the_host(open_path, name):
    with hosted(open_path, name) as url:
        report = await check(url, actions=LEAKING[name], max_sessions=4)
    assert (report.isolated, report.clean_reset, report.replayable) == (True, True, True)
    assert report.private_files in ("overlay", "copies")
    assert report.settings == {"size": 4}


async def test_a_policy_shows_a_file_that_each_episode_writes_anew(stock):
    def play(episode):
        return ANSWER[len(episode.steps)]

    report = await check(f"{stock}/Terminal", policy=play, max_sessions=4)
    assert report.isolated is False
    assert "another session changed output, reward" in report.notes["isolated"]


def test_a_shared_path_is_not_isolated(open_path):
    actions = [{"command": "echo WORD > $WORLD_LOG"}, {"command": "cat $WORLD_LOG"}]
    flags = [word for each in actions for word in ("--action", json.dumps(each))]
    with world(open_path, "Terminal") as made:
        ran = made.command("check", "./env", *flags, "--max-sessions", 4, "--share", made.log)
    screen = " ".join(ran.stdout.split())
    assert "Sessions isolated no (" in screen
    assert "in a shared path" in screen
    assert "--no-reuse" not in screen


@pytest.mark.parametrize("name", cases(COUNTING))
async def test_a_stock_env_that_counts_its_resets_is_not_called_leaky(stock, name):
    report = await check(f"{stock}/{name}", actions=[{}], max_sessions=4)
    assert report.isolated is (True if name.startswith("Instance") else None)
    assert (report.clean_reset, report.replayable) == (None, False)
    # A new socket for each episode would deal the first problem every time.
    assert report.settings == {"size": 4, "resume": "off"}


@pytest.mark.parametrize("name", cases(["ClassCounter", "FileCounter", "InstanceGenerator"]))
async def test_a_check_uses_up_no_problem_of_a_hosted_env_that_counts(open_path, name):
    async def problems(url):
        async with Pool(url, size=1) as pool, pool.session() as env:
            return [(await env.reset()).observation["problem"] for _ in range(4)]

    with hosted(open_path, name) as url:
        report = await check(url, actions=[{}], max_sessions=4)
        await load(url, action={}, sessions=2, burst=True)
        dealt = await problems(url)
    assert (report.isolated, report.clean_reset, report.replayable) == (True, True, True)
    assert "deals its problems in order" in report.notes["honours_seed"]
    draws = random.Random(42)
    assert dealt == [draws.randrange(100) if "Generator" in name else n for n in range(4)]
