import re
import subprocess
import sys
from collections import Counter

import pytest

from rollout import report
from rollout.store.reader import read_rows
from tests.support.processes import ROOT, wait_until


def command(example, *arguments):
    return [sys.executable, ROOT / "examples" / example, *map(str, arguments)]


def final_rewards(out):
    return {each.env: each.points[-3].mean for each in report(out).curves}


def test_the_async_loop_is_killed_half_way_and_ends_where_an_undisturbed_one_does(tmp_path):
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    subprocess.run(command("grpo_async.py", calm), check=True, timeout=200)
    with subprocess.Popen(
        command("grpo_async.py", killed), stdout=subprocess.PIPE, text=True
    ) as job:
        assert any(line.startswith("step 20:") for line in job.stdout)
        wait_until(lambda: any(row.policy_version >= 21 for row in read_rows(killed)))
        job.kill()
    again = subprocess.check_output(command("grpo_async.py", killed), text=True, timeout=200)
    assert "step 20:" not in again

    for name, reward in final_rewards(calm).items():
        assert reward > 0.9
        assert abs(final_rewards(killed)[name] - reward) < 0.1
    assert all(each.points[0].mean < 0.5 for each in report(killed).curves)
    times = Counter((row.cell, row.task["seed"]) for row in read_rows(killed))
    assert set(times.values()) == {8}
    assert len(times) == 60 * 8
    assert all((env, seed) in times for env in ("add", "repeat") for seed in range(220))


@pytest.mark.timeout(900)
def test_a_pretrained_model_steps_its_env_and_gets_a_gradient(tmp_path):
    said = subprocess.check_output(
        command("grpo_smollm.py", "--steps", 2, "--held-out", 16, "--out", tmp_path), text=True
    )
    norms = [float(each) for each in re.findall(r"'grad_norm': '?([\d.e+-]+)", said)]
    assert len(norms) == 2
    assert min(norms) > 0
    trained = [row for row in read_rows(tmp_path) if row.cell == "training"]
    assert [len(row.steps) for row in trained] == [3] * 32


@pytest.mark.timeout(900)
def test_a_tiny_model_learns_through_an_agent_on_the_openai_sdk():
    said = subprocess.check_output(command("grpo_harness.py"), text=True)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", said).groups())
    assert before < 0.3 and after > 0.85


@pytest.mark.timeout(900)
def test_a_tiny_model_learns_a_sparse_reward_from_trees():
    said = subprocess.check_output(command("grpo_tree.py"), text=True)
    scores = [int(each) for each in re.findall(r"(\d+)% of held-out", said)]
    assert scores[0] < 5 and scores[-1] >= 90
