import itertools
import math
import random

import numpy as np
import pytest
import scipy  # loads scipy.stats on first use

from rollout import UsageError, report
from rollout.reports import estimates
from rollout.runs import intervals
from tests.support.run_folders import row, rows_of, write_run


def correlated(draw, tasks, samples, *, shift=0.0, lose=0.0):
    return [
        [None if draw.random() < lose else level + draw.gauss(shift, 0.5) for _ in range(samples)]
        for level in (math.sin(task) for task in range(tasks))
    ]


def report_of(folder, **rewards):
    rows = [each for name in rewards for each in rows_of(name, rewards[name])]
    return report(write_run(folder, rows))


@pytest.mark.parametrize("degrees", [1, 2, 3, 7, 29, 200, 5000, 1_000_000])
def test_the_t_distribution_agrees_with_scipy(degrees):
    assert intervals.t_critical(degrees) == pytest.approx(
        scipy.stats.t.ppf(0.975, degrees), rel=1e-8
    )
    for t in (0, 1e-9, 0.3, 1, 1.7, 1.96, -2.5, 6, 30, 1e200):
        expected = 2 * scipy.stats.t.sf(abs(t), degrees)
        assert intervals.t_p_value(t, degrees) == pytest.approx(expected, rel=1e-7, abs=1e-100)


@pytest.mark.parametrize(("tasks", "samples", "lose"), [(2, 3, 0), (40, 1, 0), (25, 6, 0.3)])
def test_the_mean_and_its_interval_agree_with_statsmodels(tmp_path, tasks, samples, lose):
    import statsmodels.api as sm

    rewards = correlated(random.Random(1), tasks, samples, lose=lose)
    scored = [(task, each) for task, some in enumerate(rewards) for each in some if each]
    groups, values = map(np.array, zip(*scored, strict=True))
    fit = sm.OLS(values, np.ones(len(values))).fit(
        cov_type="cluster", cov_kwds={"groups": groups}, use_t=True
    )
    (cell,) = report_of(tmp_path, a=rewards).cells
    assert cell.mean == pytest.approx(fit.params[0])
    assert cell.stderr == pytest.approx(fit.bse[0])
    assert cell.interval == pytest.approx(tuple(fit.conf_int()[0]))
    assert cell.scored + cell.unscored.get("lost", 0) == tasks * samples


def test_paired_differences_agree_with_scipy_and_statsmodels(tmp_path):
    from statsmodels.stats.multitest import multipletests

    draw = random.Random(2)
    shifts = {"a": 0.5, "b": 0.45, "c": 0.3, "d": 0}
    rewards = {name: correlated(draw, 30, 3, shift=shift) for name, shift in shifts.items()}
    pairs = report_of(tmp_path, **rewards).comparisons
    assert len(pairs) == 6
    for pair in pairs:
        a, b = (np.mean(rewards[name], axis=1) for name in (pair.a, pair.b))
        expected = scipy.stats.ttest_rel(a, b)
        assert pair.difference == pytest.approx(np.mean(a - b))
        assert pair.p_value == pytest.approx(expected.pvalue)
        assert pair.interval == pytest.approx(tuple(expected.confidence_interval()))
        assert (pair.wins, pair.losses) == (sum(a > b), sum(a < b))
    rejected, adjusted, *_ = multipletests([pair.p_value for pair in pairs], method="holm")
    assert [pair.adjusted_p_value for pair in pairs] == pytest.approx(list(adjusted))
    assert [pair.better is not None for pair in pairs] == list(rejected)
    assert 0 < sum(rejected) < 6


def continuous_task(draw):
    level = draw.gauss(0.5, 1)
    return [draw.gauss(level, 0.5) for _ in range(8)]


def binary_task(draw):
    chance = draw.betavariate(0.5, 0.5)
    return [draw.random() < chance for _ in range(8)]


def ragged_task(draw):
    return binary_task(draw)[: draw.randint(4, 8)]


@pytest.mark.parametrize(
    ("task", "tasks"), [(continuous_task, 10), (binary_task, 40), (ragged_task, 40)]
)
def test_the_interval_covers_the_truth_95_times_in_100(task, tasks):
    draw, trials, clustered, naive = random.Random(3), 3000, 0, 0
    for _ in range(trials):
        rewards = [task(draw) for _ in range(tasks)]
        low, high = intervals.clustered_mean([(len(each), sum(each)) for each in rewards]).interval
        clustered += low <= 0.5 <= high
        low, high = intervals.clustered_mean([(1, r) for each in rewards for r in each]).interval
        naive += low <= 0.5 <= high
    print(f"coverage {clustered / trials:.3f}, and {naive / trials:.3f} without clustering")
    assert 0.935 < clustered / trials < 0.965
    assert naive / trials < 0.75  # so the samples really are correlated


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    for samples, successes, k in itertools.product(range(1, 8), range(8), range(1, 8)):
        if max(successes, k) <= samples:
            subsets = list(itertools.combinations(range(samples), k))
            expected = sum(min(subset) < successes for subset in subsets) / len(subsets)
            assert estimates.pass_at(k, samples, successes) == pytest.approx(expected)


def test_pass_at_k_uses_only_tasks_with_k_scored_samples(tmp_path):
    result = report_of(tmp_path, a=[[1, 0, 0], [0, 0, 0], [1, None, None]])
    assert result.cells[0].pass_at == pytest.approx({1: 4 / 9, 2: 1 / 3, 3: 1 / 2})
    chosen = report(tmp_path, k=[2, 5])
    assert list(chosen.cells[0].pass_at) == [2]
    assert "pass@5 needs" in chosen.notes[-1]


def test_unknown_episodes_are_beside_the_score_and_not_in_it(tmp_path):
    outcomes = ["lost", "timeout", "env_error", "policy_error", "done"]
    rows = [row("a", task, 0, None, outcome=each, seconds=99) for task, each in enumerate(outcomes)]
    rows += [
        row("a", 5, 0, 1.0, seconds=1, tokens={"prompt": 7, "completion": 2}, attempts=2),
        row("a", 6, 0, -1.0, seconds=2, outcome="timeout"),
        row("a", 7, 0, 0.0, seconds=4, outcome="truncated", steps=[], last_decision={"info": {}}),
    ]
    rows[0]["tokens"] = {"prompt": 1, "completion": 1}
    result = report(write_run(tmp_path, rows, a={"episodes": 10}))
    (cell,) = result.cells
    assert (cell.mean, cell.scored, cell.success_rate) == (0, 3, 1 / 3)
    assert cell.unscored == dict.fromkeys([*outcomes[:-1], "forfeited"], 1)
    assert (cell.unknown, cell.mean_range) == (6, (-0.9, 0.7))
    assert (cell.episodes, cell.owed, cell.forfeited, cell.restarted) == (8, 2, 1, 1)
    assert (cell.prompt_tokens, cell.completion_tokens, cell.mean_steps) == (8, 3, 1)
    assert [cell.seconds_p50, cell.seconds_p95] == pytest.approx(
        np.percentile([1, 2, 99], [50, 95])
    )
    assert "2 of 10 episodes still missing" in result.notes[0]
    assert "6 of 8 episodes are unknown" in cell.problem


def test_a_cell_with_nothing_scored_has_no_score_and_ranks_last(tmp_path):
    result = report_of(tmp_path, down=[[None], [None]], poor=[[-5], [-7]])
    assert [(cell.label, cell.mean) for cell in result.cells] == [("poor", -6), ("down", None)]
    assert result.comparisons == []


def test_results_that_never_vary_claim_no_certainty(tmp_path):
    result = report_of(tmp_path, all=[[1]] * 3, tenth=[[0.1] * 3] * 3, none=[[0]] * 3)
    best, tenth, worst = result.cells
    for cell, successes in ((best, 3), (worst, 0)):
        assert cell.interval == pytest.approx(
            tuple(scipy.stats.binomtest(successes, 3).proportion_ci())
        )
    assert tenth.interval is None
    for pair in result.comparisons:
        assert (pair.interval, pair.better) == (None, None)
        assert pair.p_value == scipy.stats.binomtest(3, 3).pvalue
    assert report_of(tmp_path, a=[[1]] * 10, b=[[0]] * 10).comparisons[0].better == "a"


def test_one_task_gives_no_interval_however_often_it_is_listed(tmp_path):
    rows = [{**row("a", index, 0, index % 2), "task": {"level": 1}} for index in range(50)]
    result = report(write_run(tmp_path, rows))
    assert (result.cells[0].tasks, result.cells[0].interval) == (1, None)
    assert "one task" in result.notes[0]


def test_rounding_neither_hides_a_success_nor_breaks_a_tie(tmp_path):
    result = report_of(tmp_path, a=[[0.1, 0.2, 0.3]] * 9, b=[[0.3, 0.2, 0.1]] * 9, c=[[1 - 1e-16]])
    assert result.cells[0].success_rate == 1
    assert (result.comparisons[-1].ties, result.comparisons[-1].better) == (9, None)
    assert report(tmp_path, success_at=0.2).cells[1].success_rate == pytest.approx(2 / 3)


def test_runs_are_paired_on_identical_tasks_of_the_same_env(tmp_path):
    def run(name, env, seeds, reward):
        rows = [
            {**row("p", index, 0, seed + reward), "task": dict(sorted(task, reverse=reward > 0))}
            for index, seed in enumerate(seeds)
            for task in [[("seed", seed), ("level", 2)]]
        ]
        return write_run(tmp_path / name, rows, p={"env": env})

    old, new = run("old", "guess", range(10), 0), run("new", "guess", range(14, 3, -1), 1)
    result = report(old, new, run("other", "maze", range(10), 0), tmp_path / "new/../old")
    assert [cell.label for cell in result.cells] == [f"p ({new})", f"p ({old})", "p"]
    (pair,) = result.comparisons
    assert (pair.env, pair.tasks, pair.difference) == ("guess", 6, 1)
    assert any("not all scored on the same tasks" in note for note in result.notes)
    assert report(old, run("apart", "guess", range(20, 30), 0)).comparisons == []


def test_one_name_for_two_addresses_is_pointed_out(tmp_path):
    rows = rows_of("a", [[1]])
    runs = [write_run(tmp_path / at, rows, a={"settings": {"env": [at]}}) for at in ("x", "y")]
    assert "different addresses" in report(*runs).notes[-1]


def test_a_large_grid_is_compared_with_its_leader_and_pays_for_every_pair(tmp_path):
    draw = random.Random(4)
    result = report_of(tmp_path, **{f"p{n}": correlated(draw, 8, 1, shift=n) for n in range(20)})
    assert [pair.a for pair in result.comparisons] == [result.cells[0].label] * 19
    clearest = min(result.comparisons, key=lambda pair: pair.p_value)
    assert clearest.adjusted_p_value == pytest.approx(190 * clearest.p_value, abs=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"success_at": math.nan}, "finite"), ({"k": 4}, r"write \[4\]"), ({"k": [0]}, "1 or more")],
)
def test_bad_options_are_named(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        report(write_run(tmp_path, []), **options)


def test_rewards_too_large_to_sum_are_refused(tmp_path):
    with pytest.raises(UsageError, match="task 1 has the reward"):
        report_of(tmp_path, a=[[1], [-1.7e308], [-1.7e308]])
