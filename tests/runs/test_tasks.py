import itertools

import pytest

from rollout import UsageError, run
from tests.support import history
from tests.support.processes import Server
from tests.support.runs import adding, rows

TASKS = [{"seed": 1, "note": "naïve 日本語\u2028"}, {"seed": 10**30}]
ONE, TWO = '{"seed": 1, "note": "naïve 日本語\u2028"}', f'{{"seed": {10**30}}}'


@pytest.mark.parametrize(
    "text",
    [
        f"{ONE}\n{TWO}\n",
        f"{ONE}\n{TWO}",
        f"\ufeff{ONE}\r\n{TWO}\r\n",
        f"\ufeff\r\n\r\n  {ONE}  \r\n \t\r\n{TWO}\r\n\r\n",
        f"{ONE}\r{TWO}\r",
        f"[{ONE}, {TWO}]",
        f"\ufeff\r\n[\r\n  {ONE},\r\n\r\n  {TWO}\r\n]\r\n",
    ],
)
async def test_a_file_as_people_save_it_is_the_same_run_as_a_clean_list(text, tmp_path):
    (path := tmp_path / "tasks").write_bytes(text.encode())
    await run(tasks=path, out=tmp_path / "out")
    assert [row["task"] for row in rows(tmp_path / "out")] == TASKS
    assert (await run(tasks=TASKS, out=tmp_path / "out")).cells[0].resumed == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"seed": 1}\r\n\r\n{"seed": 2,}\r\n', "line 3 is not JSON"),
        (b'{"seed": 1}\n7\n', "line 2 is not an object"),
        (b'[\n{"seed": 1},\n{seed: 2}\n]', "line 3 is not JSON"),
        (b'[{"seed": 1}, "two"]', "item 2 is not an object"),
        (b'{}\n{"seed": NaN}', "line 2 cannot be sent"),
        (b'{}\n{"a": "caf\xe9"}', "line 2 is not UTF-8"),
        ('{"seed": 1}'.encode("utf-16"), "line 1 is not UTF-8"),
        (b'{"a":' * 300 + b"1" + b"}" * 300, "line 1 cannot be sent"),
        (b"[" * 100_000, "line 1 is not JSON"),
        (b"\n\n", "holds no task"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_file_is_named_with_its_line_before_any_episode(content, message, tmp_path):
    (path := tmp_path / "tasks.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=f"tasks.jsonl {message}"):
        await run(tasks=path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


async def test_episodes_takes_the_start_of_an_endless_iterable(tmp_path):
    await run(tasks=({"seed": -n} for n in itertools.count()), episodes=3, out=tmp_path)
    assert [row["task"]["seed"] for row in rows(tmp_path)] == [0, -1, -2]


@pytest.fixture(scope="module")
def task_url():
    with Server("tests.support.task_env:app") as server:
        yield server.url


async def test_a_split_is_played_by_index_and_can_be_extended(task_url, tmp_path):
    await run(task_url, adding, split="test", episodes=2, out=tmp_path)
    [cell] = (await run(task_url, adding, split="test", out=tmp_path)).cells
    assert (cell.resumed, cell.finished) == (2, 6)
    assert [(row["task"], row["first"]["observation"]["chain"]) for row in rows(tmp_path)] == [
        ({"split": "test", "index": index}, history.origin(f"test-{index}")) for index in range(6)
    ]
    with pytest.raises(UsageError, match="tasks are not the same"):
        await run(task_url, adding, split="train", out=tmp_path)


async def test_a_split_that_cannot_be_had_says_why(task_url, openenv_url):
    for env, split, message in [
        (task_url, "tset", "use one of: train, test, empty"),
        (task_url, "empty", "is empty"),
        (openenv_url, "test", "lists no tasks"),
        ("builtin:guess", "test", "lists no tasks"),
    ]:
        with pytest.raises(UsageError, match=message):
            await run(env, adding, split=split)
