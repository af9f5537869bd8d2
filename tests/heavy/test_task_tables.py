"""Tasks from Parquet, pandas and Hugging Face datasets, with the Hub offline."""

import datetime
import decimal
import gzip
import json

import datasets
import huggingface_hub.constants
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout import UsageError, run, sweep
from rollout.options import TaskOptions
from rollout.tasks.task_set import choose_tasks
from tests.support.runs import rows

COLUMNS = {
    "seed": [1, 2],
    "id": ["007", None],
    "weight": [0.5, float("nan")],
    "day": [datetime.date(2024, 1, 2), None],
    "at": [datetime.datetime(2024, 1, 2, 3, 4), None],
    "tags": [[1, 2], []],
}
TASKS = [
    {
        "seed": 1,
        "id": "007",
        "weight": 0.5,
        "day": "2024-01-02",
        "at": "2024-01-02T03:04:00",
        "tags": [1, 2],
    },
    {"seed": 2, "tags": []},
]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def read(tasks, meta=()):
    return list(choose_tasks(TaskOptions(tasks=tasks), meta))


def test_every_kind_of_table_gives_the_same_tasks(tmp_path):
    dataset = datasets.Dataset.from_dict(COLUMNS)
    dataset.save_to_disk(tmp_path / "saved")
    pq.write_table(pa.table(COLUMNS), tmp_path / "tasks.parquet")
    pd.DataFrame(COLUMNS, index=[7, 3]).to_parquet(tmp_path / "unnamed")
    (tmp_path / "packed").write_bytes(gzip.compress((tmp_path / "unnamed").read_bytes()))
    for source in [
        tmp_path / "packed",
        pa.table(COLUMNS),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).set_index("seed"),
        pd.read_parquet(tmp_path / "tasks.parquet"),
        dataset,
        dataset.with_format("numpy"),
        dataset.to_iterable_dataset(),
        datasets.DatasetDict(test=dataset),
        tmp_path / "saved",
        tmp_path / "tasks.parquet",
        tmp_path / "unnamed",
    ]:
        assert json.dumps(read(source)) == json.dumps(TASKS)


def test_values_become_plain():
    frame = pd.DataFrame(
        {
            "seed": [1, None],
            "small": [np.float32(0.5), np.nan],
            "price": [decimal.Decimal("1.50"), None],
            "long": [decimal.Decimal("0.12345678901234567891"), None],
            "took": [pd.Timedelta(seconds=90), None],
            "days": [np.array(["2024-01-02", "NaT"], "datetime64[ns]"), None],
        }
    )
    plain = {
        "seed": 1,
        "small": 0.5,
        "price": 1.5,
        "long": "0.12345678901234567891",
        "took": "PT1M30S",
    }
    assert repr(read(frame)) == repr([plain | {"days": ["2024-01-02T00:00:00", None]}, {}])


def test_a_dataset_is_read_as_its_owner_sees_it():
    dataset = datasets.Dataset.from_dict({"seed": [1, 2, 3], "other": [0, 0, 0]})
    assert read(dataset.select([2]).with_format(columns=["seed"])) == [{"seed": 3}]
    doubled = dataset.with_transform(lambda batch: {"seed": [2 * n for n in batch["seed"]]})
    assert read(doubled) == [{"seed": 2}, {"seed": 4}, {"seed": 6}]
    task = {"a": {"x": 1}, "b": [{"c": [1, "two"]}]}
    features = datasets.Features(a=datasets.Json(), b=datasets.List({"c": datasets.Json()}))
    assert read(datasets.Dataset.from_list([task], features)) == [task]


def test_an_image_is_named_unless_it_is_meta(tmp_path):
    table = pa.table({"seed": [1, 2], "image": [None, {"bytes": b"\x89PNG", "path": None}]})
    pq.write_table(table, path := tmp_path / "tasks.parquet")
    dataset = datasets.Dataset(table).cast_column("image", datasets.Image())
    for source in (path, dataset, table.to_pandas()):
        with pytest.raises(UsageError, match=r"row 1 \(from 0\), column 'image'.*bytes.*--meta"):
            read(source)
        assert read(source, meta=["image"]) == [{"seed": 1}, {"seed": 2}]


async def test_a_dataset_by_name_takes_a_config_and_a_split(tmp_path):
    (folder := tmp_path / "owner/name").mkdir(parents=True)
    (folder / "train.jsonl").write_text('{"seed": 1}')
    (folder / "test.jsonl").write_text('{"seed": 2}\n{"seed": 3}')
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    card = {"configs": [{"config_name": "hard", "data_files": files}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    assert read(f"hf:{folder}:hard@test[:1]") == [{"seed": 2}]
    for name, message in [
        (f"hf:{folder}", "has the splits train, test; choose one"),
        (f"hf:{folder}@tset", "tset.*train"),
        (f"hf:{folder}:easy@test", "easy.*hard"),
        ("hf:owner/absent", "cannot read hf:owner/absent"),
        (folder, "is a folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(name)
    (path := tmp_path / "sweep.toml").write_text(
        'tasks = "hf:owner/name:hard@test"\nenvs.g = "builtin:guess"\npolicies.best = "best"'
    )
    await sweep(path, out=tmp_path / "out")
    assert sorted(row["task"]["seed"] for row in rows(tmp_path / "out")) == [2, 3]


def test_a_saved_dataset_with_several_splits_needs_one(tmp_path):
    one, two = (datasets.Dataset.from_list([{"seed": seed}]) for seed in (1, 2))
    (both := datasets.DatasetDict(train=one, test=two)).save_to_disk(tmp_path / "saved")
    assert read(f"hf:{tmp_path}/saved@test") == [{"seed": 2}]
    for source in (both, tmp_path / "saved"):
        with pytest.raises(UsageError, match="has the splits train, test"):
            read(source)


def test_a_damaged_parquet_file_is_named(tmp_path):
    pq.write_table(pa.table(COLUMNS), path := tmp_path / "tasks.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match=r"cannot read .*tasks\.parquet"):
        read(path)


async def test_a_run_of_a_frame_resumes_from_the_same_tasks_in_a_list(tmp_path):
    await run(tasks=pd.DataFrame({"seed": [4, 5]}), out=tmp_path / "out")
    assert (await run(tasks=[{"seed": 4}, {"seed": 5}], out=tmp_path / "out")).cells[0].resumed == 2
