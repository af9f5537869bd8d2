import bz2
import datetime
import gzip
import hashlib
import io
import itertools
import json
import lzma
import os
import sys
import tarfile
import threading
import tracemalloc
import zipfile
from functools import partial

import pytest

from rollout import UsageError, run
from rollout.options import TaskOptions
from rollout.tasks.task_set import choose_tasks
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
        (b'[\n{"seed": 1},\n{seed: 2}\n]', "item 2 is not JSON"),
        (b'[{"seed": 1}, "two"]', "item 2 is not an object"),
        (b'{}\n{"seed": NaN}', "line 2, column 'seed' cannot be sent"),
        (b'{}\n{"a": "caf\xe9"}', "line 2 is not UTF-8"),
        ('{"seed": 1}'.encode("utf-16"), "line 1 is not UTF-8"),
        (b'{"a":' * 300 + b"1" + b"}" * 300, "line 1, column 'a' cannot be sent"),
        (b"[" * 100_000, "item 1 is not JSON"),
        (b'[{}, {"a": ' + b"9" * 5000 + b"}]", "item 2 is not JSON"),
        (b'[{}, {"a": 1}', "item 3 is not JSON"),
        (b"[{}] [{}]", "item 2 is not JSON"),
        (b'[{},\n{"a": "caf\xe9"}]', "line 2 is not UTF-8"),
        (b"\n\n", "holds no task"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_file_is_named_with_its_line_before_any_episode(content, message, tmp_path):
    (path := tmp_path / "tasks.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=f"tasks.jsonl {message}"):
        await run(tasks=path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def chosen(tasks, meta=(), **options):
    return choose_tasks(TaskOptions(tasks=tasks, **options), meta)


def saved(tmp_path, content, name="tasks.csv"):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SHEET = [
    {"seed": 1, "id": "007", "note": 'a, "b";\nc', "weight": 0.5, "hard": True},
    {"seed": 2, "id": "12", "weight": 2, "hard": False},
]
COMMAS = 'seed,id,note,weight,hard\n1,007,"a, ""b"";\nc",0.5,TRUE\n2,12,,2,false\n'
SEMICOLONS = 'seed;id;note;weight;hard\r\n1;007;"a, ""b"";\nc";0,5;TRUE\r\n2;12;;2;FALSE\r\n'
TABS = 'seed\tid\tnote\tweight\thard\n1\t007\t"a, ""b"";\nc"\t0.5\tTRUE\n2\t12\t\t2\tFALSE'


@pytest.mark.parametrize("name", ["tasks.csv", "tasks.TSV", "tasks"])
@pytest.mark.parametrize(
    "text",
    [
        COMMAS,
        f"\ufeff\r\n{COMMAS},,,,\n\n",
        SEMICOLONS,
        f"\ufeffsep=;\r\n{SEMICOLONS}",
        TABS,
        ',seed,id,note,weight,hard\n0,1.0,007,"a, ""b"";\nc",0.5,True\n1,2.0,12,,2,False\n',
        'seed, id, note, weight, hard\n1, 007, "a, ""b"";\nc", .5, true\n2, 12, , 2, false\n',
    ],
)
def test_a_sheet_as_people_save_it_gives_the_same_tasks(text, name, tmp_path):
    assert json.dumps(list(chosen(saved(tmp_path, text, name)))) == json.dumps(SHEET)


@pytest.mark.parametrize(
    "text", [f"Tasks\n\n{COMMAS}", f"Tasks,,,,\n,,,,\n{COMMAS}", f"Tasks, May\n\n{SEMICOLONS}"]
)
def test_a_title_is_skipped_with_a_warning(text, tmp_path):
    with pytest.warns(UserWarning, match="row 3 is read as the header"):
        assert list(chosen(saved(tmp_path, text))) == SHEET


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x\n42\nParis\nRome", ["42", "Paris", "Rome"]),
        ("x:text\n1.10\n2", ["1.10", "2"]),
        (f"x\n{10**30}\n-1\nNaN", [10**30, -1, None]),
        (f"x\n98\n0.5\n2.0\n{10**19 + 1}", [98, 0.5, 2.0, 10**19 + 1]),
        ("x\n0.50\n1.25", [0.5, 1.25]),
        ("x\n0.12345678901234567891\n1e999", ["0.12345678901234567891", "1e999"]),
        ("x\n12%\n$5", ["12%", "$5"]),
        ("x\nNA\nEU\nx", ["NA", "EU", "x"]),
        ("x\n1.234\n1e3", [1.234, 1000.0]),
        ("x;y\n1,234;a\n0,5;b", [1.234, 0.5]),
        ("x\nHello; world\n  indented\nbye", ["Hello; world", "  indented", "bye"]),
        ("x\n01/02/2024\n1.2.3", ["01/02/2024", "1.2.3"]),
        ("x\n" + "a" * 200_000, ["a" * 200_000]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_column_has_one_type(text, values, tmp_path):
    assert repr([task.get("x") for task in chosen(saved(tmp_path, text))]) == repr(values)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["3.10", "2"], ["3.10", "2"]),
        (["1e5", "2"], ["1e5", "2"]),
        (["+1", "2"], ["+1", "2"]),
        (['"1,234"', "2"], ["1,234", "2"]),
        (["NaN", "2"], ["NaN", "2"]),
        (["98", "0.5", "12.0", "12345678901234567891"], [98, 0.5, 12.0, 12345678901234567891]),
        (["12", "7", "5", r"\frac{1}{2}", "99.20%"], ["12", "7", "5", r"\frac{1}{2}", "99.20%"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_meta_column_is_numbers_only_if_each_prints_back_unchanged(cells, values, tmp_path):
    tasks = chosen(saved(tmp_path, "\n".join(["Answer", *cells])), meta=["Answer"])
    assert repr([task["Answer"] for task in tasks]) == repr(values)


def test_a_mixed_column_is_text_and_a_stray_cell_among_arguments_is_named(tmp_path):
    cells = ["12", "7", "5", r"\frac{1}{2}", "99.20%"]
    with pytest.warns(UserWarning, match="row 5, column 'x'.*makes the whole column text"):
        assert [task["x"] for task in chosen(saved(tmp_path, "\n".join(["x", *cells])))] == cells


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("Level:exact,taskId\n1,a", {"Level": 1, "taskId": "a"}),
        ("name:exact,n\na,1\nTotal,1", {"name": "Total", "n": 1}),
        ("name,n\na,1\nb,2\nc,3", {"name": "c", "n": 3}),
        ("seed,note\n1,a\n2,b\n3,", {"seed": 3}),
        ("id,q,n,note\na,x,1,hm\nb,y,0,hm\nc,z,1,", {"id": "c", "q": "z", "n": 1}),
        ("word,n\nred,3\ntotal,5", {"word": "total", "n": 5}),
    ],
)
def test_what_only_resembles_a_slip_is_a_task(text, last, tmp_path):
    assert list(chosen(saved(tmp_path, text)))[-1] == last


def zipped(content, *others, name="tasks.csv"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for each in (name, f"__MACOSX/._{name}", *others):
            archive.writestr(each, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tasks.jsonl", '{"seed": 1}\n{"seed": 2}'),
        ("tasks.json", '[{"seed": 1}, {"seed": 2}]'),
        ("TASKS.CSV", "\ufeffseed\r\n1\r\n2"),
    ],
)
def test_a_compressed_file_is_read_and_a_damaged_one_is_named(name, text, tmp_path):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    for suffix, pack in (packers | {"zip": partial(zipped, name=name)}).items():
        packed = pack(text.encode())
        for named in (f"{name}.{suffix}", name):
            assert list(chosen(saved(tmp_path, packed, named))) == [{"seed": 1}, {"seed": 2}]
        with pytest.raises(UsageError, match=f"cannot read .*{name}.*check that it is whole"):
            chosen(saved(tmp_path, packed[:-5], name), episodes=1)


def test_an_archive_of_several_files_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is a workbook, or is not a plain zip of one file"):
        chosen(saved(tmp_path, zipped("seed\n1", "other.csv"), "tasks.xlsx"))
    with tarfile.open(tmp_path / "tasks.tgz", "w:gz") as archive:
        archive.add(saved(tmp_path, "seed\n1"), "tasks.csv")
    with pytest.raises(UsageError, match="is a tar archive"):
        chosen(tmp_path / "tasks.tgz")


@pytest.mark.parametrize(
    ("piece", "message"), [(b"\n", "has over 10,000,000 lines"), (b"x", "unpacks to over 1,024")]
)
def test_a_bomb_is_refused_before_it_is_parsed(piece, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        chosen(saved(tmp_path, gzip.compress(piece * 2**22) * 2**12, "tasks.jsonl.gz"))


def test_an_array_holds_the_same_values_as_lines(tmp_path):
    task = r'{"a": [1e5, 3.10, -0.0, 98, 0.1234567890123456789, 1%s], "b": "\u00e9},\n"}'
    task %= "0" * 40
    as_lines = list(chosen(saved(tmp_path, f"{task}\n{task}", "tasks.jsonl")))
    as_array = list(chosen(saved(tmp_path, f"[{task}, {task}]", "tasks.json")))
    assert repr(as_array) == repr(as_lines) == repr([json.loads(task)] * 2)


def test_one_column_may_have_a_title_or_a_blank_row(tmp_path):
    assert list(chosen(saved(tmp_path, "word\n\nred"))) == [{"word": "red"}]
    with pytest.warns(UserWarning, match="row 3 is read as the header"):
        assert list(chosen(saved(tmp_path, "My tasks\n\nword\nred"))) == [{"word": "red"}]


def test_taking_fewer_rows_changes_no_type(tmp_path):
    assert list(chosen(saved(tmp_path, "id\n12\n007"), episodes=1)) == [{"id": "12"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,"x\ny"\n\n2,y\n"1,234",z', "row 5, column 'a': '1,234' can be read.*'a:text'"),
        ("a\tb\n0,5\tx", "row 2, column 'a': '0,5' can be read in two ways"),
        ("a;b\n1.234;x", "row 2, column 'a': '1.234' can be read in two ways"),
        ("a;b\n0.5;x\n0,5;y", "row 3, column 'a': '0,5' can be read in two ways"),
        ("seed\n1\n2\n#DIV/0!", "row 4, column 'seed': '#DIV/0!' makes the whole column text"),
        ("```csv\nseed\n1\n```", "row 1 has the heading '```csv'"),
        ("a\n3.9\n3.10", "row 3, column 'a': '3.10' would lose its last zero"),
        ("seed,Level\n1,2", "row 1 has the heading 'Level'.* 'level'.*--meta.*':exact'"),
        ("seed,max steps\n1,2", "row 1 has the heading 'max steps'.* 'max_steps'"),
        ("name,note,level\na,x,7\nb,y,21\nTotal,,28", "row 4 looks like a row of totals"),
        ("name,level\na,7\nGrand Total,$7\nb,2", "row 3 looks like a row of totals"),
        ("seed,level\n1,7\n2,21\n合計,28", "row 4 looks like a row of totals"),
        ("name;level\na;0,1\nb;0,2\n;0,3", "row 4 looks like a row of totals"),
        ("a,b\n1,2\n3,4,5", "row 3, column 3 has no name"),
        ("a,b\n1,2\n3", "row 3 has 1 of the header's 2 cells"),
        ('a,b\n1,"2\n3,4', "row 2 is not CSV"),
        ("a,a\n1,2", "row 1 has two columns named 'a'"),
        ("1,2\n3,4", "row 1 has 1 for a column's name"),
        ("a,b\n", "holds no task"),
        (b"a\ncaf\xe9", "line 2 is not UTF-8"),
        (b"\xd0\xcf\x11\xe0", "is a workbook"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(content, message, tmp_path):
    with pytest.raises(UsageError, match=f"tasks.csv {message}"):
        chosen(saved(tmp_path, content))


def test_a_meta_cell_that_is_not_json_is_left_out(tmp_path):
    path = saved(tmp_path, '{"a": NaN, "b": [NaN], "c": null}\n{"a": 1}', "tasks.jsonl")
    assert list(chosen(path, meta=["a", "b"])) == [{"b": [None], "c": None}, {"a": 1}]
    task = {"day": datetime.date(2024, 1, 2), "image": b"\x89"}
    assert list(chosen([task], meta=["image"])) == [{"day": "2024-01-02"}]
    with pytest.raises(UsageError, match=r"item 1, column 'image' cannot be sent.*--meta"):
        chosen([task])


def test_meta_must_name_a_column():
    sparse = [{"seed": 1}, {"seed": 2, "topic": "a"}]
    assert chosen(sparse, episodes=1, meta=["topic"]).count == 1
    for tasks, split, columns in [
        (sparse, None, "seed, topic"),
        (None, None, "seed"),
        (None, "test", "split, index"),
    ]:
        with pytest.raises(UsageError, match=f"'topc'.* the columns are: {columns}$"):
            chosen(tasks, split=split, meta=["topc"])


def test_the_digest_that_stored_runs_resume_by_stays_the_same():
    expected = hashlib.sha256(b'{"a": null, "b": 1.0}{"c": "\\u00e9"}').hexdigest()
    assert chosen([{"b": 1.0, "a": None}, {"c": "é"}, {}]).digest(2) == expected


def test_a_sheet_has_the_digest_that_the_release_stored(tmp_path):
    text = "Tasks\n\nseed;id;weight;hard;par\n1.0;007;0,50;TRUE;7\n2.0;12;1,25;false;\nNA;3;;;5\n"
    stored = "a6c4ed9d86814357fbc21b2f415b1124f9a0457af0cb793f7c27832a6518df95"
    with pytest.warns(UserWarning, match="title"):
        assert chosen(saved(tmp_path, text), meta=["par"]).digest(3) == stored


LARGE = [{"seed": seed, "text": "é" + "x" * 4000} for seed in range(3000)]


@pytest.mark.parametrize("form", ["lines", "array", "csv"])
def test_a_large_pipe_takes_little_memory_and_has_many_readers(form, tmp_path):
    content = {
        "lines": "\n".join(map(json.dumps, LARGE)),
        "array": json.dumps(LARGE, indent=1),
        "csv": "seed,text\n" + "".join("{seed},{text}\n".format(**task) for task in LARGE),
    }[form].encode()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    tracemalloc.start()
    try:
        tasks = chosen(pipe)
        assert all(a == b == c for a, b, c in zip(tasks, tasks, LARGE, strict=True))
        assert tracemalloc.get_traced_memory()[1] < len(content) / 2
    finally:
        tracemalloc.stop()


def test_an_error_far_into_an_array_names_its_item(tmp_path):
    for indent in (None, 1):
        text = json.dumps(LARGE[:300], indent=indent).replace('"seed": 250', '"seed": ?')
        with pytest.raises(UsageError, match=r"item 251 is not JSON .*'\?'"):
            chosen(saved(tmp_path, text, "tasks.json"))


def test_a_file_past_a_limit_is_refused(tmp_path):
    for start, repeated, message in [
        ('{"a": "', "x", "line 1 is over 16 MiB"),
        ('[{"a": "', "xxx", "item 1 is over 16 MiB"),
        ("{}", "\n", "over 10,000,000 lines"),
    ]:
        with pytest.raises(UsageError, match=message):
            chosen(path := saved(tmp_path, start + repeated * 2**24, "tasks"))
    os.truncate(path, 2**30 + 1)
    with pytest.raises(UsageError, match="over 1,024 MiB"):
        chosen(path)


def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch):
    for module in ("pyarrow", "pyarrow.parquet", "datasets"):
        monkeypatch.setitem(sys.modules, module, None)
    for tasks in (saved(tmp_path, "PAR1", "tasks.parquet"), "hf:owner/name"):
        with pytest.raises(UsageError, match=r"pip install '\.\[data\]'"):
            chosen(tasks)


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
