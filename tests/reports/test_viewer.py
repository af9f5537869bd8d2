import json
import shutil
from urllib.error import HTTPError

import pytest

from tests.support import runs
from tests.support.processes import ROOT
from tests.support.run_folders import row, rows_of, write_run
from tests.support.viewer import ask, chat_run, png, viewing


def every(url, **query):
    page, found = {"next": 0}, []
    while True:
        page = ask(url, "episodes", start=page["next"], **query)
        found += page["items"]
        if not page["next"]:
            return found


def ids(items):
    return [each["episodes"][0]["id"] for each in items]


def test_every_episode_is_reached_and_searched(tmp_path):
    rows = rows_of("a", [[task % 2] for task in range(2100)])
    rows[7] |= {"outcome": "truncated", "first": {"observation": "Ça va\nbien"}}
    with viewing(write_run(tmp_path, rows)) as url:
        assert ids(every(url)) == [f"a:{task}.0" for task in reversed(range(2100))]
        assert ask(url, "episodes", result="success")["total"] == 1050
        assert ids(every(url, q="seed 1")) == ["a:1.0"]
        assert len(every(url, q='"guess": 50', result="miss")) == 1050
        assert every(url, q="guess 5") == every(url, q="attempts") == []
        for words in "truncated", "çA va bien":
            assert ids(every(url, q=words)) == ["a:7.0"]
        assert ids([ask(url, "episodes", episode="a:3.0")["open"]]) == ["a:3.0"]


def test_it_follows_a_run_through_a_torn_line_a_new_cell_and_a_retry(tmp_path):
    write_run(tmp_path, rows_of("a", [[1]]))
    line = json.dumps(row("a", 1, 0, 0.0))
    with viewing(tmp_path) as url, (tmp_path / "episodes.jsonl").open("a", buffering=1) as file:
        before = ask(url, "revision")
        print(line[:40], end="", file=file, flush=True)
        assert ask(url, "revision") == before
        print(line[40:], file=file)
        assert ask(url, "revision") > before
        assert ids(every(url)) == ["a:1.0", "a:0.0"]
        assert "0.500" in ask(url, "")

        other = write_run(tmp_path / "new", rows_of("b", [[1]]) + rows_of("a", [[0], [0], [0]]))
        for name in "run.json", "episodes.jsonl":
            (other / name).replace(tmp_path / name)
        ask(url, "revision")
        assert ids(every(url)) == ["a:2.0", "a:1.0", "a:0.0", "b:0.0"]

        with (tmp_path / "episodes.jsonl").open("a") as again:
            print("nonsense", file=again)
        with pytest.raises(HTTPError) as refusal:
            ask(url, "revision")
        assert b"line 5 is damaged" in refusal.value.read()


def test_the_tasks_that_two_policies_disagree_on_come_widest_first(tmp_path):
    a = write_run(tmp_path / "a", rows_of("run", [[1, 0], [1, 1], [0, 1], [0, 0], [None, None]]))
    b = write_run(tmp_path / "b", rows_of("run", [[0, 1], [0, 0], [0, 0], [0.5, 1], [1, 1]]))
    with viewing(a, b) as url:
        items = every(url, cell=f"{a}:run", versus=f"{b}:run")
    got = [(it["means"], [each["reward"] for each in it["episodes"]]) for it in items]
    assert got == [([1, 0], [1, 0]), ([0, 0.75], [0, 1]), ([0.5, 0], [1, 0])]


def test_it_serves_no_file_and_no_other_host(tmp_path):
    with viewing(write_run(tmp_path, rows_of("a", [[1]]))) as url:
        for path, headers, status in [
            ("", {"Host": "example.com"}, 403),
            ("revision", {"Host": "localhost.example.com"}, 403),
            ("revision", {"Origin": "http://example.com"}, 403),
            ("run.json", {}, 404),
            ("../run.json", {}, 404),
        ]:
            with pytest.raises(HTTPError) as refusal:
                ask(url, path, headers)
            assert refusal.value.code == status
        assert ask(url, "revision", {"Host": "localhost:9999"}) > 0
        for path in "", "revision", "episodes", "episode", "guessed/":
            with pytest.raises(HTTPError, match="404"):
                ask(url.rsplit("/", 2)[0] + "/", path)


def test_a_transcript_is_the_chat_as_it_was_sent(tmp_path):
    done = runs.rollout("view", chat_run(tmp_path), "--episode", "1", "--json")
    sections = json.loads(done.stdout)["sections"]
    assert [[kind for kind, _ in each["parts"]] for each in sections.values()] == [
        ["raw observation"],
        [
            *("system", "user", "image", "reasoning", "model", "refused"),
            *("user", "reasoning", "model", "action", "raw observation"),
        ],
        ["user", "reasoning", "model", "action", "observation"],
    ]
    first = sections["1"]["parts"]
    assert first[0][1].startswith("Look hard.")
    assert first[2][1] == f"data:image/png;base64,{png()}"
    assert [text for kind, text in first if kind == "reasoning"][1] == "Surely blue."
    shown = runs.rollout("view", tmp_path, "--episode", "run:1.0").stdout
    assert "Step 2, reward 0.5" in shown and png() not in shown


def test_the_terminal_shows_a_released_run_and_names_a_wrong_id(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "old")
    shown = runs.rollout("view", old, "--episode", "guess/best/max_steps=3:0.0").stdout
    assert "hint: correct" in shown
    wrong = runs.rollout("view", old, "--episode", "0")
    assert (wrong.returncode, "such as guess/best/max_steps=3:0.0" in wrong.stderr) == (2, True)
    write_run(tmp_path, [row("a", 0, 0, 1.0, steps=[{"action": "\x1b[2J\nStep 9"}])])
    shown = runs.rollout("view", tmp_path, "--episode", "0").stdout
    assert "\x1b" not in shown and "\nStep 9" not in shown
