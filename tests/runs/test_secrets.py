"""A key reaches no stored file and no message, and ordinary data is left as it is."""

import json

import pytest

from rollout import Endpoint, Pool, UsageError, collect, run
from rollout_transports.redaction import redacted_text
from tests.support import runs

IN_RESET, IN_VARIABLE = "r3set-Key-0123456789", "var1able/Key+0123456789"
DOOR = f"""
class Door:
    def reset(self, seed=None, api_key=None, secret=None, token=None):
        if api_key != {IN_RESET!r}:
            raise ValueError("the key is wrong")
        self.word = secret
        return {{"observation": {{"said": "welcome, " + api_key}}}}

    def step(self, action):
        return {{"observation": {{"was": self.word}}, "reward": 1.0, "done": True}}
"""
POLICY = """
import os

def act(episode):
    if episode.task_index == 1:
        raise OSError(f"{os.environ['SERVICE_TOKEN']} and {episode.task['api_key']} were refused")
    return {"word": "banana"}

def score(episode):
    return float(episode.steps[0].action["word"] == episode.task["secret"])

def broken(episode):
    raise OSError(os.environ["SERVICE_TOKEN"])
"""
RESET = {"api_key": IN_RESET, "secret": "banana", "token": 1234567}


def test_a_key_is_stored_and_shown_nowhere_and_the_run_can_be_used_without_it(tmp_path):
    def rollout(*arguments):
        with runs.started(*arguments, cwd=tmp_path, env={"SERVICE_TOKEN": IN_VARIABLE}) as process:
            said.append("".join(process.communicate(timeout=200)))
        return process.returncode

    (tmp_path / "door.py").write_text(DOOR)
    (tmp_path / "mine.py").write_text(POLICY)
    said, door, reset = [], "local:door.py:Door", ["--reset", json.dumps(RESET)]
    play = ["run", door, "--policy", "mine:act", "--episodes", 3, *reset, "--out", "out/run"]
    play += ["--metric", "broken=mine:broken"]
    rollout("-v", *play)
    assert "Traceback" in said[0] and "*** and *** were refused" in said[0]
    rollout(*play, "--retry-failed", "--json")
    rollout("report", "out/run")
    rollout("rescore", "out/run", "--score", "mine:score", "--out", "out/rescored")
    assert [row["reward"] for row in runs.rows(tmp_path / "out/rescored")] == [1, None, 1]
    assert runs.rows(tmp_path / "out/run")[0]["task"] == RESET | {"seed": 0, "api_key": "***"}

    assert rollout("replay", "out/run", door) == 2
    assert """--reset '{"api_key": "..."}'""" in said[-1]
    assert rollout("replay", "out/run", door, *reset) == 2
    again = ["--reset", json.dumps({"api_key": IN_RESET})]
    assert rollout("replay", "out/run", door, *again, "--out", "out/replayed") == 0, said[-1]

    files = [each for each in (tmp_path / "out").rglob("*") if each.is_file()]
    assert {"retried.jsonl", "report.html", "run.json"} <= {each.name for each in files}
    for text in said + [each.read_text() for each in files]:
        assert "0123456789" not in text


async def test_a_key_in_the_reset_may_be_replaced_and_a_secret_word_may_not(tmp_path):
    await run(episodes=1, samples=2, reset={"api_key": "first", "secret": "pear"}, out=tmp_path)
    await run(episodes=2, samples=2, reset={"api_key": "other", "secret": "pear"}, out=tmp_path)
    with pytest.raises(UsageError, match=r"reset was .*pear.* and is now .*plum"):
        await run(episodes=3, samples=2, reset={"api_key": "other", "secret": "plum"}, out=tmp_path)


async def test_a_training_record_keeps_no_key_of_a_task_or_an_endpoint(tmp_path):
    def policy(episode):
        raise OSError(f"refused {episode.task['login']} with hEader-0123456789")

    Endpoint("http://127.0.0.1:1", headers={"X-Api-Key": "hEader-0123456789"})
    tasks = [{"seed": 1, "login": {"user": "ann", "password": "swordfish"}}]
    async with (
        Pool("builtin:guess", size=1) as pool,
        collect(pool, policy, tasks, out=tmp_path) as groups,
    ):
        [group] = [each async for each in groups]
    [row] = runs.rows(tmp_path)
    assert row["task"]["login"] == {"user": "ann", "password": "***"}
    assert "refused {'user': 'ann', 'password': '***'} with ***" in row["error"]
    assert group.episodes[0].task["login"]["password"] == "swordfish"


async def test_ordinary_data_is_stored_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("MAX_TOKENS", "100000")
    task = {"seed": 1, "token": "hello", "secret": 123456, "max_tokens": "100000", "db": "postgres"}
    task |= {"answer_key": "gsm8k-test-0000012", "key": "0f3a9c2e-77aa-4b1c", "text": "*** a ***"}
    await run(tasks=[task], out=tmp_path)
    assert runs.rows(tmp_path)[0]["task"] == task


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ValueError: api_key=abc123xyz is bad", "ValueError: api_key=*** is bad"),
        ("{'Authorization': 'Bearer abcdefg12345'}", "{'Authorization': 'Bearer ***'}"),
        ("postgres://ann:hunter22@db/x", "postgres://ann:***@db/x"),
        ("Incorrect key: sk-proj-abcd1234efgh", "Incorrect key: ***"),
        ("GET /y?token=abcdef0123456789abcd&z=1", "GET /y?token=***&z=1"),
        ("api_key: Field required", None),
        ("max_tokens=100000, token: 12345678, risk-assessment-2024", None),
    ],
)
def test_a_key_that_nobody_named_is_known_by_the_text_around_it(text, shown):
    assert redacted_text(text) == (shown or text)


@pytest.mark.parametrize(
    "command",
    [
        ["run", "--episodes", 2, "--reset"],
        ["check", "--reset"],
        ["load", "--burst", "--html", "page.html", "--task"],
    ],
)
def test_a_key_that_a_hosted_env_quotes_in_its_error_is_not_shown(command, tmp_path):
    (tmp_path / "door.py").write_text(DOOR.replace('"the key is wrong"', '"wrong: " + api_key'))
    flags = [
        json.dumps({"api_key": IN_VARIABLE}),
        "--policy",
        "tests.support.runs:adding",
        "--json",
    ]
    with runs.started(*command, *flags, "local:door.py:Door", cwd=tmp_path) as process:
        said = "".join(process.communicate(timeout=200))
    said += "".join(each.read_text() for each in tmp_path.glob("*.html"))
    assert ("wrong: ***" in said, IN_VARIABLE in said) == (True, False), said
