"""Wherever an env keeps its state, each episode gets the reward that the env's author means."""

import json

import pytest
from openenv.core.generic_client import GenericEnvClient

from rollout_transports.concurrency import run_concurrently
from tests.support import machines, runs
from tests.support.hosts import lines_of
from tests.support.world_envs import PROBLEMS, numbers_of
from tests.support.worlds import POLICIES, drawn, slow_in_other_settings, world


def sums(episodes):
    return [sum(numbers_of(index)) for index in range(episodes)]


def counted(episodes):
    return [index % PROBLEMS for index in range(episodes)]


def ones(episodes):
    return [1] * episodes


# Each env, with its policy and the rewards that its tasks must get.
FIXED_PATHS = ["FixedPath", "FixedSQLite", "SubprocessFixedPath"]
SUMS = ["Global", "ClassAttribute", "RelativeFile", "FileBesideTheCode", "TemporaryFile"]
SUMS += ["SQLite", "SQLiteWAL", "Subprocess", "LiveSubprocess", *FIXED_PATHS]
KINDS = {
    **dict.fromkeys(SUMS, ("add_up", sums)),
    **dict.fromkeys(["ClassCounter", "InstanceCounter", "FileCounter"], ("submit", counted)),
    **dict.fromkeys(["Generator", "InstanceGenerator", "GlobalSeed"], ("submit", drawn)),
    "HiddenCounter": ("submit", counted),
    "SlowCounter": ("submit", lambda episodes: [each // 10 for each in counted(episodes)]),
    "Terminal": ("answer", ones),
    "Novelty": ("submit", ones),
}
MAIN_KINDS = ["Global", "ClassAttribute", "ClassCounter", "Generator", "RelativeFile"]
MAIN_KINDS += ["FixedPath", "TemporaryFile", "SQLite", "Subprocess"]


def play(path, kind, setting, episodes, at_once):
    policy, meant = KINDS[kind]
    with world(path, kind, setting) as made:
        ran = made.run(policy, episodes, at_once=at_once)
        rewards = {row["task_index"]: row["reward"] for row in runs.rows(made.out)}
        fixed = dict.fromkeys(FIXED_PATHS, made.fixed_path)
        fixed["FileBesideTheCode"] = made.folder / "data/numbers.txt"
        if kind in fixed and not machines.has_namespaces(setting):
            assert ran.returncode != 0 and str(fixed[kind]) in ran.stderr
            assert all(reward in (None, meant(episodes)[i]) for i, reward in rewards.items())
        else:
            assert ran.returncode == 0, ran.stdout + ran.stderr
            assert rewards == dict(enumerate(meant(episodes)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_200_episodes_at_32_at_once(open_path, kind, setting):
    play(open_path, kind, setting, episodes=200, at_once=32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [each for each in KINDS if each not in MAIN_KINDS])
def test_other_kinds_of_state(open_path, kind, setting):
    play(open_path, kind, setting, episodes=24, at_once=8)


@pytest.mark.parametrize("kind", ["Terminal", "FixedPath"])
def test_files_are_private_in_each_setting(open_path, kind, setting):
    play(open_path, kind, setting, episodes=12, at_once=4)


def test_with_import_each_a_file_beside_the_code_is_private_in_each_setting(open_path, setting):
    with world(open_path, "FileBesideTheCode", setting) as made:
        assert made.rewards("add_up", 6, "--import-each", at_once=3) == sums(6)


@pytest.mark.parametrize("kind", ["Novelty", "LiveSubprocess", "Generator", "HiddenCounter"])
def test_memory_starts_as_its_author_means(open_path, kind):
    play(open_path, kind, machines.AS_IS, episodes=12, at_once=4)


def test_check_finds_a_terminal_env_isolated_only_while_it_is(open_path):
    actions = [{"command": "echo WORD >> answer.txt"}, {"command": "head answer.txt"}]
    flags = [word for each in actions for word in ("--action", json.dumps(each))]
    with world(open_path, "Terminal") as made:
        private = made.command("check", "./env", *flags, "--max-sessions", 4, "--json")
        flags = [each.replace("answer.txt", "$WORLD_LOG") for each in flags]
        flags += ["--share", made.log]
        shared = made.command("check", "./env", *flags, "--max-sessions", 4, "--json")
    assert json.loads(private.stdout)["isolated"] is True
    assert json.loads(shared.stdout)["isolated"] is not True


@slow_in_other_settings
def test_samples_of_one_start_each_have_the_scratch_folder(open_path, setting):
    with world(open_path, "Scratch", setting) as made:
        rewards = made.rewards("add_up", 3, "--samples", 4, "--same-start", "--strict", at_once=8)
    assert rewards == [each for each in sums(3) for _ in range(4)]


@pytest.mark.parametrize("flags", [(), ("--no-reuse",), ("--same-start",)])
def test_the_samples_of_a_task_get_its_problem(open_path, flags):
    with world(open_path, "ClassCounter") as made:
        rewards = made.rewards("submit", 10, "--samples", 3, *flags, at_once=8)
    assert rewards == [each for each in counted(10) for _ in range(3)]


def test_a_task_gets_its_problem_when_it_is_retried_or_resumed(open_path):
    with world(open_path, "Generator") as made:
        command = ("run", "./env", "--policy", f"{POLICIES}:submit", "--episodes", 8)
        failing = made.variables | {"WORLD_FAIL": "2 5"}
        with runs.started(*command, "--out", made.out, cwd=open_path, env=failing) as run:
            assert "asked to fail" in run.communicate()[1]
        failed = [row["task_index"] for row in runs.rows(made.out) if row["outcome"] != "done"]
        assert failed == [2, 5]
        resumed = made.run("submit", 14, "--retry-failed", at_once=4)
        assert resumed.returncode == 0, resumed.stdout + resumed.stderr
        assert "2 went on" in resumed.stdout
        done = [row for row in runs.rows(made.out) if row["outcome"] == "done"]
    assert [row["reward"] for row in done] == drawn(14)


def test_a_seeded_choice_from_a_set_of_strings_repeats_between_runs(open_path):
    with world(open_path, "StringSet") as made:
        first = made.rewards("submit", 20, at_once=4)
        made.out = open_path / "again"
        assert made.rewards("submit", 20, at_once=4) == first
    assert len(set(first)) > 10


def test_a_leak_does_not_build_up(open_path):
    with world(open_path, "Leaky") as made:
        megabytes = made.rewards("submit", 30, at_once=2)
    assert max(megabytes) - min(megabytes) < 8  # what one episode leaks


def test_reuse_keeps_what_earlier_episodes_left(open_path):
    with world(open_path, "RelativeFile") as made:
        rewards = made.rewards("add_up", 3, "--reuse", at_once=1)
    assert rewards == [sum(sums(count)) for count in (1, 2, 3)]


@slow_in_other_settings
def test_a_slow_constructor_runs_once(open_path, setting):
    with world(open_path, "SlowToBuild", setting) as made:
        assert made.rewards("add_up", 12, "--share", made.log, at_once=4) == sums(12)
    assert lines_of(made.log, "built") == ["built"]


def test_a_constructor_that_draws_runs_for_each_episode(open_path):
    with world(open_path, "DrawsWhenBuilt") as made:
        assert len(set(made.rewards("submit", 12, at_once=4))) == 12


@slow_in_other_settings
def test_a_shared_log_has_each_step_once(open_path, setting):
    with world(open_path, "Logging", setting) as made:
        assert made.rewards("add_up", 8, "--share", made.log, at_once=4) == sums(8)
    added = [f"added {number}" for index in range(8) for number in numbers_of(index)]
    assert sorted(lines_of(made.log, "added")) == sorted(added)


@slow_in_other_settings
async def test_the_stock_client_gets_a_new_world_at_each_reset(open_path, setting):
    async def one_socket():
        rewards = []
        async with GenericEnvClient(base_url=host.url) as client:
            for index in range(10):
                await client.reset()
                for number in numbers_of(index):
                    await client.step({"add": number})
                rewards.append((await client.step({"end": True})).reward)
        return rewards

    with world(open_path, "RelativeFile", setting) as made, made.serve() as host:
        assert await run_concurrently(one_socket() for _ in range(3)) == [sums(10)] * 3


async def test_the_stock_client_gets_the_problems_in_order(open_path):
    with world(open_path, "Generator") as made, made.serve() as host:
        async with GenericEnvClient(base_url=host.url) as client:
            problems = [(await client.reset()).observation["problem"] for _ in range(30)]
    assert problems == drawn(30)
