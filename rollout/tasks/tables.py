"""Tasks from Parquet, a DataFrame or a Hugging Face dataset. Each library is imported late."""

import importlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from rollout_transports.errors import UsageError

from .user_files import reading
from .values import Rows, TableRow, check_names

HUB_NAME = re.compile(r"hf:(?P<name>.+?)(?::(?P<config>[^:@/]+))?(?:@(?P<split>[^@/]+))?")

_BATCH = 64


def read_table(table: Any) -> Rows | None:
    """None if it is not a table. Whoever made one has imported its library."""
    if _is(table, "pandas", "DataFrame"):
        return _numbered(_frame_rows(table))
    if _is(table, "pyarrow", "Table"):
        return _numbered(_arrow_rows(table.to_batches(_BATCH), "tasks"))
    if _is(table, "datasets", "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict"):
        return _numbered(_dataset_rows(_one_split(table, None, "tasks", "tasks[SPLIT]"), "tasks"))
    return None


def read_parquet(file: IO[bytes], path: Path) -> Rows:
    parquet = _library("pyarrow.parquet", str(path))
    with reading(path, "check that the file is whole, and is Parquet"):
        table = parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        yield from _numbered(_arrow_rows(table.iter_batches(_BATCH, use_threads=False), str(path)))


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return any(os.path.isfile(folder / mark) for mark in ("state.json", "dataset_dict.json"))


def read_dataset(source: str, name: str, config: str | None, split: str | None) -> Rows:
    """`name` is on the Hub, or is a folder: of data files, or from `save_to_disk`."""
    datasets = _library("datasets", source)
    with reading(source, "check it against hf:OWNER/NAME[:CONFIG][@SPLIT]"):
        if not is_saved(Path(name)):
            dataset, split = datasets.load_dataset(name, config, split=split), None
        elif config is None:
            dataset = datasets.load_from_disk(name)
        else:
            raise UsageError(f"{name} is a saved dataset, with no configs; leave out :{config}")
        chosen = _one_split(
            dataset, split, source, f"hf:{name}{f':{config}' if config else ''}@SPLIT"
        )
        yield from _numbered(_dataset_rows(chosen, source))


def _one_split(dataset: Any, split: str | None, source: str, example: str) -> Any:
    if not isinstance(dataset, Mapping):
        if split is not None:
            raise UsageError(f"{source} has no splits; leave out @{split}")
        return dataset
    if split in dataset or (split is None and len(dataset) == 1):
        return dataset[split or next(iter(dataset))]
    raise UsageError(f"{source} has the splits {', '.join(dataset)}; choose one, as in {example}")


def _dataset_rows(dataset: Any, source: str) -> Iterable[Mapping[str, Any]]:
    form = getattr(dataset, "format", {})
    if form.get("type") == "custom":  # with_transform
        return map(dict, dataset)
    if form.get("columns") and not form["output_all_columns"]:
        dataset = dataset.select_columns(form["columns"])
    return _arrow_rows(dataset.with_format("arrow").iter(_BATCH), source)  # decodes no image


def _arrow_rows(batches: Iterable[Any], source: str) -> Iterator[dict[str, Any]]:
    for batch in batches:
        check_names(batch.column_names, source)
        batch = batch.select([name for name in batch.column_names if name != "__index_level_0__"])
        as_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            yield row | {field.name: _parsed(row[field.name], field.type) for field in as_json}


def _parsed(value: Any, kind: Any) -> Any:
    """Arrow gives the parts whose type is JSON as text."""
    if isinstance(value, list):
        return [_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _parsed(value[field.name], field.type) for field in kind.fields}
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and value is not None else value


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    check_names(names := list(map(str, frame.columns)), "tasks")
    # pandas makes floats of whole numbers in a column that has a gap.
    columns = (
        column.convert_dtypes() if column.dtype.kind == "f" and column.hasnans else column
        for _, column in frame.items()
    )
    for row in zip(*columns, strict=True):
        yield dict(zip(names, row, strict=True))


def _numbered(rows: Iterable[Mapping[str, Any]]) -> Rows:
    return ((f"row {index} (from 0)", TableRow(row)) for index, row in enumerate(rows))


def _is(value: object, module: str, *classes: str) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)


def _library(module: str, source: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"reading {source} needs {error.name}; in a clone of rollout, run pip install '.[data]'"
        ) from None
