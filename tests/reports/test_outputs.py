import csv
import json
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout import UsageError, report
from rollout.cli.report_tables import show_scores
from rollout.pages.charts import Axis
from rollout.reports import transcript_sample as sample
from tests.support import forks
from tests.support.run_folders import row, rows_of, varied_run, write_run


def cli(*arguments, cwd=None):
    command = [*forks.python(), "-m", "rollout", "report", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=120)


def page_of(folder):
    report(folder).write_html(folder / "report.html")
    page = (folder / "report.html").read_text(encoding="utf-8")
    return page, json.loads(re.search('id="data">(.*?)</script>', page, re.S)[1])["episodes"]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_command_prints_tables_and_writes_the_page(tmp_path):
    done = cli(varied_run(tmp_path), "--max-unknown", "0.05")
    assert done.returncode == 0, done.stderr
    assert re.search(r"large-32b +0.654\? +0.575 to 0.733 +65.4% +94.7% +237 +3 lost", done.stdout)
    assert "large-32b vs medium-8b: no verdict: the unknown episodes of medium-8b" in done.stdout
    assert "large-32b vs small-1b: large-32b is better" in done.stdout
    assert "9 of 1,440 episodes still missing" in done.stdout
    assert done.stderr == f"Wrote {tmp_path}/report.html\n"


def test_json_and_csv_hold_the_same_figures(tmp_path):
    run = varied_run(tmp_path / "run")
    files = ["--csv", "s.csv", "--episodes-csv", "new/e.csv"]
    printed = json.loads(cli(run, "--json", "--no-html", *files, cwd=tmp_path).stdout)
    assert printed == json.loads(json.dumps(report(run).to_dict())) | {"breaches": []}
    assert not list(tmp_path.rglob("*.html"))
    episodes = read_csv(tmp_path / "new/e.csv")
    for cell, line in zip(printed["cells"], read_csv(tmp_path / "s.csv"), strict=True):
        assert [float(line["interval_low"]), float(line["interval_high"])] == cell["interval"]
        assert float(line["pass@4"]) == cell["pass_at"]["4"]
        own = [e["reward"] for e in episodes if f"{e['env']}/{e['policy']}" == cell["id"]]
        assert own.count("") == int(line["lost"]) == cell["unscored"]["lost"]
        assert sum(map(float, filter(None, own))) / cell["scored"] == pytest.approx(cell["mean"])


@pytest.mark.parametrize("text", ["=cmd()", "+1+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_formulas_stay_text_in_csv(tmp_path, text):
    rows = [row("a", 0, 0, -1.5, error=text), row("a", 1, 0, -1.5, error="x;=1\ud800")]
    result = report(write_run(tmp_path, rows, a={"env": text, "policy": text}))
    result.write_csv(tmp_path / "s.csv")
    result.write_episodes_csv(tmp_path / "e.csv")
    (score,), (episode, _) = read_csv(tmp_path / "s.csv"), read_csv(tmp_path / "e.csv")
    assert {score["env"], score["label"], episode["policy"], episode["error"]} == {f"'{text}"}
    assert score["mean"] == episode["reward"] == "-1.5"
    assert b'"x;=1\\ud800"' in (tmp_path / "e.csv").read_bytes()


def test_escape_codes_and_markup_stay_text_in_the_terminal(tmp_path):
    name = "\x1b[2J[red]x[/]\n\x9b"
    rows = rows_of("a", [[1], [0]]) + rows_of("b", [[0], [0]])
    write_run(tmp_path, rows, a={"env": name, "policy": name}, b={"env": name})
    shown = cli(tmp_path, "--no-html").stdout
    assert not {"\x1b", "\x9b"} & set(shown)
    assert shown.startswith(r"\x1b[2J[red]x[/]\n\x9b")
    assert r"\x1b[2J[red]x[/]\n\x9b vs b" in shown


def test_a_narrow_terminal_loses_no_figure(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = rows_of("a", [[-1234.5, 20], [-900, 1]])
    rows += [row("a", 2, 0, None, outcome="policy_error")]
    write_run(tmp_path, rows, a={"policy": name, "params": {"temperature": 0.7}})
    shown = cli(tmp_path, "--no-html", "--max-unknown", "0.2").stdout
    assert "…" not in shown
    for whole in (name, "1 policy_error", "-1,531 to 473.83"):
        assert whole in shown
    assert "-669.60 to -418.70" in cli(tmp_path, "--no-html").stdout


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["missing"], 2, "give a directory that --out made"),
        ([".", "--csv", "episodes.jsonl", "--no-html"], 2, "a run's own data"),
        ([".", "--csv", "x", "--html", "./x"], 2, "same path"),
        ([".", "--html", "run.json/page.html"], 1, "give --html another path"),
    ],
)
def test_mistakes_get_a_message_and_harm_nothing(tmp_path, arguments, code, words):
    write_run(tmp_path, rows_of("a", [[1]]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (
        code,
        True,
        False,
    )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_list_of_directories_is_explained():
    with pytest.raises(UsageError, match="one or more run directories"):
        report(["a", "b"])


@pytest.mark.parametrize(
    "rewards", [[], [[None]], [[0]], [[1e100], [-1e100]], [[1e-320], [0]], [[1e9], [1e9 + 0.01]]]
)
def test_every_output_copes_with_odd_runs(tmp_path, capsys, rewards):
    write_run(tmp_path, rows_of("a", rewards) + rows_of("b", rewards[::-1]), a={"episodes": 5})
    show_scores(result := report(tmp_path))
    assert "still missing" in capsys.readouterr().out
    result.write_csv(tmp_path / "s.csv")
    json.dumps(result.to_dict(), allow_nan=False)
    assert len(page_of(tmp_path)[1]) == 2 * len(rewards)


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=3))
def test_an_axis_holds_its_values(values):
    axis = Axis.over(values)
    assert 2 <= len(axis.ticks) <= 7
    assert all(0 <= axis.at(value) <= 100 for value in values)


def test_a_large_run_is_sampled_says_so_and_keeps_its_rare_failures(tmp_path):
    rewards = [[None if task % 1000 == 0 else task % 2] for task in range(5000)]
    page, shown = page_of(write_run(tmp_path, rows_of("a", rewards) + rows_of("b", rewards)))
    assert "A sample of 2,000 of the 10,000 episodes" in page
    assert sum(each["result"] == "lost" for each in shown) == 10
    a, b = ({each["task"] for each in shown if each["cell"] == cell} for cell in "ab")
    assert len(a & b) >= 999


def test_huge_transcripts_are_cut_and_the_page_stays_small(tmp_path):
    step = {"action": "go", "observation": "start" + "<" * 6000 + "end", "reward": 0}
    rows = [row("a", task, 0, 0.0, steps=[step] * 20) for task in range(120)]
    page, shown = page_of(write_run(tmp_path, rows))
    assert len(page.encode()) < sample.MOST_BYTES + 100_000
    assert f"A sample of {len(shown)} of the 120 episodes" in page
    assert len(shown) >= sample.MOST_BYTES // sample.MOST_BYTES_EACH
    steps = shown[0]["sections"]
    assert "1" in steps and "20" in steps and "10" not in steps
    assert re.fullmatch(
        r"start<+\n.*2,008 characters left out.*\n<+end", dict(steps["1"]["parts"])["observation"]
    )


def test_failures_that_differ_only_in_numbers_are_one_cause(tmp_path):
    rows = [row("a", task, 0, None, error=f"step {task} differed") for task in range(30)]
    rows += [row("a", task, 1, None, error="x" * (task + 1)) for task in range(30)]
    page, _ = page_of(write_run(tmp_path, rows))
    causes = re.findall(r'(\d+) lost</span> <span class="name">.*?<pre.*?>(.*?)</pre>', page, re.S)
    assert causes[:2] == [("30", "step 0 differed"), ("11", "other messages")]
    assert sum(int(count) for count, _ in causes) == 60
