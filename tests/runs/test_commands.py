"""The commands in processes of their own, with real signals and real limits."""

import json
import random
import resource
import signal
import time

import pytest

from tests.support import history
from tests.support.processes import wait_until
from tests.support.runs import HISTORY, rollout, rows, started, stored

HELD, BLOCKED = "tests.support.runs:held", "tests.support.runs:blocked"


def count(directory):
    return stored(directory).count(b"\n")


def test_with_no_arguments_it_prints_a_summary_and_writes_nothing(tmp_path):
    done = rollout("run", cwd=tmp_path)
    table = dict(line.strip().split("  ", 1) for line in done.stdout.splitlines())
    assert (table["outcomes"].strip(), table["mean reward"].strip()) == ("100 done", "1")
    assert {"steps per second", "reconnects", "replays", "lost"} < table.keys()
    assert (done.returncode, list(tmp_path.iterdir())) == (0, [])


def test_a_policy_in_the_current_folder_plays_a_real_server_under_chaos(openenv_url, tmp_path):
    (tmp_path / "mine.py").write_text("def act(episode):\n    print('hm')\n    return {'add': 1}\n")
    options = ["--episodes", 100, "--concurrency", 64, "--chaos", 0.02, "--out", "out", "--json"]
    done = rollout("run", openenv_url, "--policy", "mine:act", *options, cwd=tmp_path)
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["outcomes"], summary["steps"]) == (0, {"done": 100}, 1000)
    assert summary["replays"] > 0
    rewards = [row["reward"] for row in rows(tmp_path / "out")]
    assert summary["mean_reward"] == sum(rewards) / 100


def test_a_run_with_no_completed_episode_exits_1_and_its_error_stays_text():
    done = rollout("run", "--policy", "tests.support.runs:broken", "--episodes", 3)
    assert done.returncode == 1
    assert "[bold]red" in done.stderr
    assert "\x1b" not in done.stderr


def test_bad_input_exits_2(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"seed": 1}\nseed 2\n')
    done = rollout("run", "--tasks", "tasks.jsonl", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "tasks.jsonl line 2" in done.stderr


def test_a_sweep_plans_plays_and_ranks(tmp_path):
    (tmp_path / "plans").mkdir()
    (tmp_path / "plans/beside.py").write_text(
        "print('hi')\ndef one(episode):\n    return {'guess': 1}\n"
    )
    (tmp_path / "plans/game.toml").write_text(
        'episodes = 20\nenvs.g = "builtin:guess"\n[policies]\nbest = "best"\none = "beside:one"\n'
    )
    planned = rollout("sweep", "plans/game.toml", "--dry-run", cwd=tmp_path)
    assert "40 episodes to play, into runs/game" in planned.stdout
    assert not (tmp_path / "runs").exists()
    assert "best is better" in rollout("sweep", "plans/game.toml", cwd=tmp_path).stdout
    again = json.loads(rollout("sweep", "plans/game.toml", "--json", cwd=tmp_path).stdout)
    assert (again["ok"], again["resets"], len(again["report"]["cells"])) == (True, 0, 2)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_a_blocked_policy_frees_the_server_and_keeps_the_rows(
    how, openenv_url, tmp_path
):
    url = f"{openenv_url}/slots37"
    command = ["run", url, "--policy", BLOCKED, "--episodes", 30, "--out", tmp_path, "--json"]
    with started(*command, "--concurrency", 8, env={"HOLD_FROM": "12"}) as process:
        wait_until(lambda: count(tmp_path) == 12 and history.active(url) == 8)
        process.send_signal(how)
        stdout, stderr = process.communicate(timeout=60)
    summary = json.loads(stdout)
    assert (process.returncode, summary["interrupted"], summary["finished"]) == (130, True, 12)
    assert "Traceback" not in stderr
    wait_until(lambda: history.active(url) == 0)
    assert json.loads(rollout(*command).stdout)["resets"] == 18


def test_a_second_writer_is_refused_and_disturbs_nothing(openenv_url, tmp_path):
    command = ["run", openenv_url, "--policy", HELD, "--episodes", 10, "--out", tmp_path]
    with started(*command, env={"HOLD_FROM": "5"}) as first:
        wait_until(lambda: count(tmp_path) == 5)
        second = rollout(*command)
        assert (second.returncode, first.poll(), count(tmp_path)) == (2, None, 5)
        assert "another run is writing" in second.stderr


def test_a_full_disk_gives_a_clear_error_and_a_run_that_resumes(openenv_url, tmp_path):
    """The kernel's limit on a file's size gives the short write and the error of a full disk."""

    def room_for(size):
        return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}

    command = ["run", openenv_url, "--policy", HISTORY, "--episodes", 40, "--out"]
    rollout(*command, tmp_path / "calm")
    for size in (100, 20_000):  # in the manifest, then in the middle of a row
        full = rollout(*command, tmp_path / "full", **room_for(size))
        assert full.returncode == 1
        assert "cannot write to" in full.stderr and "free some space" in full.stderr
    kept = stored(tmp_path / "full")
    assert 0 < len(rows(tmp_path / "full")) < 40
    assert rollout(*command, tmp_path / "full").returncode == 0
    assert stored(tmp_path / "full").startswith(kept)
    assert rows(tmp_path / "full") == rows(tmp_path / "calm")


@pytest.mark.parametrize(
    ("kind", "kills"), [pytest.param("sweep", 20, marks=pytest.mark.slow), ("run", 3)]
)
@pytest.mark.timeout(900)  # two dozen processes, on a machine that may be loaded
def test_sigkill_at_random_moments_gives_the_rows_of_an_undisturbed_run(
    kind, kills, openenv_url, tmp_path
):
    tasks, per_task, draw, out = 5 * kills + 5, 4, random.Random(kills), tmp_path / "killed"
    (tmp_path / "sweep.toml").write_text(
        f'episodes = {tasks}\nsamples = 2\nreset.length = 3\npolicies.p = "{HELD}"\n'
        f'[envs]\nwide = "{openenv_url}"\nalso = "{openenv_url}"\n'
    )
    command = {
        "sweep": ["sweep", tmp_path / "sweep.toml"],
        "run": ["run", openenv_url, "--policy", HELD, "--episodes", tasks, "--samples", per_task],
    }[kind]
    rollout(*command, "--out", tmp_path / "calm")

    for kill in range(1, kills + 1):
        before = stored(out).rpartition(b"\n")[0]
        # Later tasks are held back, so that however slow this test is, every kill is in mid-run.
        with started(*command, "--out", out, env={"HOLD_FROM": str(5 * kill)}) as process:
            if kill % 4 == 0:
                time.sleep(draw.uniform(0, 1.5))  # anywhere in the start and the resume
            else:
                moment = draw.randint(count(out) + 1, 5 * kill * per_task)
                wait_until(lambda: count(out) >= moment)  # noqa: B023
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert stored(out).startswith(before)

    assert rollout(*command, "--out", out).returncode == 0
    assert len(rows(out)) == tasks * per_task
    assert rows(out) == rows(tmp_path / "calm")


def test_the_help_has_the_common_options_and_help_all_has_each_once():
    from rollout.cli.run import command

    def flags_in(help):
        lines = rollout("run", help).stdout.splitlines()
        return [each.split()[0].rstrip(",") for each in lines if each.startswith("  -")]

    common = flags_in("--help")
    assert common[:3] == ["--policy", "--model", "--base-url"]
    assert (len(common), common[-2:]) == (15, ["--help-all", "-h"])
    assert sorted(flags_in("--help-all")) == sorted(
        ["-h", *(each.opts[0] for each in command.params if each.name != "env")]
    )
