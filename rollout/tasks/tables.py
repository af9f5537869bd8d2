"""Reads tasks from Parquet, a DataFrame or a Hugging Face dataset, importing each on demand."""

import importlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from rollout_transports.errors import UsageError

from .user_files import explain_read_errors
from .values import Rows, TableRow, require_unique_names

HUB_NAME = re.compile(r"hf:(?P<name>.+?)(?::(?P<config>[^:@/]+))?(?:@(?P<split>[^@/]+))?")

_BATCH_SIZE = 64
_DATASET_CLASSES = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")


def read_table(table: Any) -> Rows | None:
    """Return the rows of a pandas, Arrow or Hugging Face table, or `None` for anything else."""
    if _is_instance(table, "pandas", "DataFrame"):
        return _numbered(_frame_rows(table))
    if _is_instance(table, "pyarrow", "Table"):
        return _numbered(_arrow_rows(table.to_batches(_BATCH_SIZE), "tasks"))
    if _is_instance(table, "datasets", *_DATASET_CLASSES):
        return _numbered(_dataset_rows(_one_split(table, None, "tasks", "tasks[SPLIT]"), "tasks"))
    return None


def read_parquet(file: IO[bytes], path: Path) -> Rows:
    parquet = _import_reader("pyarrow.parquet", str(path))
    with explain_read_errors(path, "check that the file is whole, and is Parquet"):
        table = parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        batches = table.iter_batches(_BATCH_SIZE, use_threads=False)
        yield from _numbered(_arrow_rows(batches, str(path)))


def is_saved_dataset(folder: Path) -> bool:
    """Return whether a dataset's `save_to_disk` wrote the folder."""
    return any(os.path.isfile(folder / mark) for mark in ("state.json", "dataset_dict.json"))


def read_dataset(source: str, name: str, config: str | None, split: str | None) -> Rows:
    """Yield the rows of the dataset `name`, a Hub id or a folder. Errors quote `source`."""
    datasets = _import_reader("datasets", source)
    with explain_read_errors(source, "check it against hf:OWNER/NAME[:CONFIG][@SPLIT]"):
        if not is_saved_dataset(Path(name)):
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
    formatting = getattr(dataset, "format", {})
    if formatting.get("type") == "custom":  # with_transform
        return map(dict, dataset)
    if formatting.get("columns") and not formatting["output_all_columns"]:
        dataset = dataset.select_columns(formatting["columns"])
    return _arrow_rows(dataset.with_format("arrow").iter(_BATCH_SIZE), source)  # decodes no image


def _arrow_rows(batches: Iterable[Any], source: str) -> Iterator[dict[str, Any]]:
    for batch in batches:
        require_unique_names(batch.column_names, source)
        batch = batch.select([name for name in batch.column_names if name != "__index_level_0__"])
        json_fields = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            yield row | {each.name: _parse_json(row[each.name], each.type) for each in json_fields}


def _parse_json(value: Any, kind: Any) -> Any:
    """Parse the parts of a cell whose Arrow type is JSON, which Arrow returns as text."""
    if isinstance(value, list):
        return [_parse_json(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _parse_json(value[field.name], field.type) for field in kind.fields}
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and value is not None else value


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    require_unique_names(names := list(map(str, frame.columns)), "tasks")
    # pandas makes floats of whole numbers in a column that has a gap.
    columns = (
        column.convert_dtypes() if column.dtype.kind == "f" and column.hasnans else column
        for _, column in frame.items()
    )
    for row in zip(*columns, strict=True):
        yield dict(zip(names, row, strict=True))


def _numbered(rows: Iterable[Mapping[str, Any]]) -> Rows:
    return ((f"row {index} (from 0)", TableRow(row)) for index, row in enumerate(rows))


def _is_instance(value: object, module: str, *classes: str) -> bool:
    """Check the type without an import: whoever made such a value has imported its module."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)


def _import_reader(module: str, source: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"reading {source} needs {error.name}; in a clone of rollout, run pip install '.[data]'"
        ) from None
