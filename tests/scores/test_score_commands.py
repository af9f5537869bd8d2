import csv
import json
import shutil

import anyio
import pytest

from rollout import Decision, EndEpisode, UsageError, report, run
from tests.support.chat_server import chat_server
from tests.support.run_folders import row, write_run
from tests.support.runs import rollout, rows, stored
from tests.support.scorers import answer, pay_as_asked

SCORERS = "tests.support.scorers"
TRIES = [{"pays": [1]}, {"pays": [0.5] * 5}]


@pytest.fixture
def quiz(url, tmp_path):
    """The policy always answers 1, which is right for all of one category and half the other."""
    lines = ["level,category,answer", "1,easy,1", "2,easy,1", "3,<b>hard,1", "4,<b>hard,2"]
    (tmp_path / "tasks.csv").write_text("\n".join(lines))
    arguments = ["run", url, "--policy", f"{SCORERS}:answer", "--tasks", tmp_path / "tasks.csv"]
    arguments += ["--meta", "category", "--meta", "answer", "--score", f"{SCORERS}:is_right"]
    return [*arguments, "--metric", "turns=observation.turn", "--out", tmp_path / "run"]


def test_a_dataset_is_scored_by_category(quiz, tmp_path):
    printed = json.loads(rollout(*quiz, "--json").stdout)
    assert (printed["mean_reward"], printed["metrics"]) == (0.75, {"turns": 1})
    first = rows(tmp_path / "run")[0]
    assert (first["first"]["observation"]["given"], first["meta"]["answer"]) == ({"level": 1}, 1)

    sheet = tmp_path / "scores.csv"
    done = rollout("report", tmp_path / "run", "--by", "category", "--csv", sheet)
    assert ["<b>hard", "0.500"] in [line.split()[:2] for line in done.stdout.splitlines()]
    with sheet.open(encoding="utf-8-sig") as file:
        lines = [(each["part"], float(each["mean"])) for each in csv.DictReader(file)]
    assert lines == [("", 0.75), ("<b>hard", 0.5), ("easy", 1)]
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;hard" in page
    assert "<b>hard" not in page
    with pytest.raises(UsageError, match="they have answer, category, level"):
        report(tmp_path / "run", by="kind")


@pytest.mark.parametrize(
    ("bound", "code", "words"),
    [
        ("mean >= 0.75", 0, ""),
        ("mean>0.75", 1, "mean>0.75 (was 0.75)"),
        ("turns>-1", 0, ""),
        ("success_rate>=80%", 1, "(was 0.75)"),
        ("failure_rate<1%", 0, ""),
        ("trns>1", 2, "use mean, success_rate, failure_rate, turns"),
        ("mean=1", 2, "cannot read the threshold"),
    ],
)
def test_a_threshold_gates_a_run_and_its_report(quiz, tmp_path, bound, code, words):
    done = rollout(*quiz, "--threshold", bound)
    assert (done.returncode, words in done.stderr) == (code, True)
    if code < 2:
        done = rollout("report", tmp_path / "run", "--no-html", "--threshold", bound)
        assert (done.returncode, words in done.stderr) == (code, True)


def test_a_doubt_is_shown_everywhere_and_fails_only_under_strict(url, tmp_path):
    (tmp_path / "sweep.toml").write_text(
        f'episodes = 10\nscore = "observation.turn"\n[envs]\ne = "{url}/onequestion"\n'
        f'[policies]\na = "{SCORERS}:answer"\nb = "{SCORERS}:answer"\n'
    )
    out = tmp_path / "out"
    alone = ["run", f"{url}/onequestion", "--policy", f"{SCORERS}:answer", "--episodes", 10]
    alone += ["--score", "observation.turn"]
    for command in (alone, ["sweep", tmp_path / "sweep.toml", "--out", out], ["report", out]):
        done = rollout(*command)
        assert (done.returncode, "identical_tasks" in done.stdout) == (0, True)
        done = rollout(*command, "--strict", "--json")
        printed = json.loads(done.stdout)
        assert (done.returncode, bool(printed["breaches"])) == (1, True)
        assert printed.get("cells", [printed])[0]["doubts"][0].keys() == {"kind", "message"}
    assert "no verdict: identical_tasks" in (out / "report.html").read_text()


def test_an_unfinished_run_passes_no_gate(tmp_path):
    write_run(tmp_path, [row("a", 0, 0, 1)], a={"episodes": 5})
    done = rollout("report", tmp_path, "--threshold", "mean>0")
    assert (done.returncode, "4 episodes are still missing" in done.stderr) == (1, True)


def test_a_full_server_is_said_to_hold_the_run_back(url):
    done = rollout("run", f"{url}/slots2", "--policy", f"{SCORERS}:answer", "--episodes", 40)
    assert "2 of 32 sessions" in done.stderr


def test_success_can_be_a_metric(tmp_path):
    lines = [
        row("a", 0, 0, -3, metrics={"won": 1}),
        row("a", 1, 0, 9, metrics={"won": 0}),
        row("a", 2, 0, 9, metrics={"won": None}, score_errors={"won": "the judge was down"}),
        row("a", 3, 0, -1, outcome="timeout"),
        row("a", 4, 0, None),
    ]
    result = report(write_run(tmp_path, lines), success="won")
    [cell] = result.cells
    assert (cell.success_rate, cell.pass_at, cell.metrics) == (1 / 3, {1: 1 / 3}, {"won": 0.5})
    assert any("the judge was down" in note for note in result.notes)
    with pytest.raises(UsageError, match="use won"):
        report(tmp_path, success="wins")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "other", [{}, {"score": "last"}, {"score": "max", "missing_reward": 0}, {"score": len}]
)
async def test_a_resume_refuses_another_rule(url, tmp_path, other):
    await run(url, pay_as_asked, tasks=TRIES, score="max", out=tmp_path)
    with pytest.raises(UsageError, match="rollout rescore"):
        await run(url, pay_as_asked, tasks=TRIES, out=tmp_path, **other)


@pytest.mark.anyio
async def test_a_resume_refuses_another_rubric(url, tmp_path):
    async with chat_server(lambda body: '{"score": 1}') as model:
        judge = {"model": "m", "base_url": model.url, "rubric": "Is it right?"}
        for _ in range(2):
            await run(url, answer, episodes=2, score=judge, out=tmp_path)
        with pytest.raises(UsageError, match="Is it kind"):
            await run(
                url, answer, episodes=2, score=judge | {"rubric": "Is it kind?"}, out=tmp_path
            )
    assert len(model.bodies) == 2


@pytest.mark.anyio
@pytest.mark.parametrize("has_bonus", [True, False])
async def test_rescoring_gives_the_rows_of_a_run_with_that_rule(url, tmp_path, has_bonus):
    async def policy(episode):
        if episode.task_index == 1 and len(episode.steps) == 3:
            raise EndEpisode("gave up", Decision(None), reward=-1)
        return await pay_as_asked(episode)

    old, new, direct = (tmp_path / name for name in ("old", "new", "direct"))
    options = {"tasks": [*TRIES, {"pays": [None]}, {"pays": []}]}
    await run(url, policy, out=old, **options)
    if not has_bonus:
        (old / "episodes.jsonl").write_bytes(stored(old).replace(b',"bonus":-1.0', b""))
    before = {path.name: path.read_bytes() for path in old.iterdir()}
    flags = ["--score", "max", "--metric", "all=sum", "--missing-reward", 0, "--out", new]
    flags += ["--max-unknown", 0.25]
    assert rollout("rescore", old, *flags).returncode == 0
    assert {path.name: path.read_bytes() for path in old.iterdir()} == before

    options |= {"score": "max", "metrics": {"all": "sum"}, "missing_reward": 0}
    await run(url, policy, out=direct, **options)
    assert rows(new) == rows(direct)
    assert [each["reward"] for each in rows(new)] == [1, -0.5, 0, None]
    assert (await run(url, policy, out=new, **options)).cells[0].resumed == 4
    assert "different rules" in report(old, new).comparisons[0].withheld
    assert any("different rules" in note for note in report(old, new).notes)

    (new / "episodes.jsonl").write_bytes(stored(new)[:-30])
    assert rollout("rescore", old, *flags).returncode == 0
    assert rows(new) == rows(direct)


@pytest.mark.anyio
async def test_rescoring_mends_a_score_that_failed_and_keeps_what_is_not_named(url, tmp_path):
    first, second, third = (tmp_path / name for name in "abc")
    await run(url, answer, episodes=2, score="state.totl", out=first)
    rollout("rescore", first, "--score", "state.total", "--out", second)
    rollout("rescore", second, "--metric", "turns=observation.turn", "--out", third)
    assert [(each["reward"], each["error"], each["metrics"]) for each in rows(third)] == [
        (10, None, {"turns": 1})
    ] * 2


@pytest.mark.anyio
async def test_what_rescore_refuses(url, tmp_path):
    await run(url, answer, episodes=2, score=lambda episode: 1, out=tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    for flags, words in [
        (["--out", "new"], "nothing to change"),
        (["--score", "max", "--out", "old"], "left as it is"),
        (["--score", "max", "--out", "copy"], "holds other scores"),
        (["--score", "state.total", "--out", "new"], "was not read"),
        (["--missing-reward", 0, "--out", "new"], "give --score as well"),
    ]:
        done = rollout("rescore", "old", *flags, cwd=tmp_path)
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert stored(tmp_path / "copy") == stored(tmp_path / "old")
    assert not (tmp_path / "new").exists()


@pytest.mark.anyio
async def test_rescoring_again_asks_only_for_the_verdicts_that_failed(url, tmp_path):
    await run(url, answer, episodes=4, out=tmp_path / "old")
    replies = ['{"score": 1}'] * 3 + ["busy", '{"score": 0}']
    async with chat_server(lambda body: replies.pop(0)) as model:
        judge = json.dumps({"model": "m", "base_url": model.url, "rubric": "Is it right?"})
        command = ["rescore", tmp_path / "old", "--score", judge, "--out", tmp_path / "new"]
        for mean in (1, 0.75):
            await anyio.to_thread.run_sync(rollout, *command)
            assert report(tmp_path / "new").cells[0].mean == mean
    assert not replies


@pytest.mark.anyio
async def test_closures_of_one_name_are_different_rules(url, tmp_path):
    def scaled(factor):
        return lambda episode: factor * len(episode.steps)

    for episodes in (1, 2):
        await run(url, answer, episodes=episodes, score=scaled(1), out=tmp_path)
    with pytest.raises(UsageError, match=r"score: the value of <lambda>\.factor"):
        await run(url, answer, episodes=3, score=scaled(10), out=tmp_path)


@pytest.mark.anyio
async def test_rescoring_again_takes_up_the_episodes_that_were_retried(url, tmp_path):
    actions = [{"fault": "raise"}, *[{"pay": 1, "done": True}] * 2]
    options = {"episodes": 2, "penalty": -1, "out": tmp_path / "old"}
    for retry, mean in (([], 0), (["penalised"], 1)):
        await run(url, lambda episode: actions.pop(0), retry_episodes=retry, **options)
        rollout("rescore", tmp_path / "old", "--score", "max", "--out", tmp_path / "new")
        assert report(tmp_path / "new").cells[0].mean == mean


def test_no_verdict_across_different_penalties(tmp_path):
    paid = {"a": -1, "b": -5}
    lines = [
        row(name, task, 0, paid[name], outcome="timeout") for name in paid for task in range(9)
    ]
    cells = {name: {"settings": {"penalty": each}} for name, each in paid.items()}
    assert "penalties" in report(write_run(tmp_path, lines, **cells)).comparisons[0].withheld
