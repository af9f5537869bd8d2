import json
import random
import shutil

import pytest

from benchmarks.fuzz_runs import SEED_RUN, damage, exercise
from rollout import UsageError
from rollout.store.reader import EpisodeSet, read_manifest, read_rows


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SEED_RUN, tmp_path / "run")


def test_only_typed_errors_come_out_of_a_damaged_directory(folder):
    verdicts = set()
    for seed in range(250):
        damage(folder, random.Random(seed))
        verdicts.add(exercise(folder))
    assert verdicts == {"read", "refused"}


def test_a_directory_that_an_editor_has_saved_reads_the_same(folder):
    clean = read_manifest(folder), list(read_rows(folder))
    for name in ("run.json", "episodes.jsonl"):
        text = (folder / name).read_bytes().replace(b"\n", b"\r\n\r\n")
        (folder / name).write_bytes(b"\xef\xbb\xbf\r\n" + text)
    assert (read_manifest(folder), list(read_rows(folder))) == clean


def test_a_doubled_line_counts_once_and_later_fields_are_ignored(folder):
    [first, *_] = read_rows(folder)
    lines = [{**first.model_dump(), "reward": reward, "new": 1} for reward in (5, 6)]
    (folder / "episodes.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert [row.reward for row in read_rows(folder)] == [5]


def test_an_observation_as_deep_as_a_reply_may_be_is_read(folder):
    [first, *_] = read_rows(folder)
    first.steps[0]["observation"] = json.loads('{"a":' * 199 + "1" + "}" * 199)
    (folder / "episodes.jsonl").write_text(json.dumps(vars(first)) + "\n")
    assert list(read_rows(folder)) == [first]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 2}', "has format 2.*upgrade"),
        (b'{"format": true, "kind": "run", "cells": []}', "damaged"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\xff", "damaged"),
    ],
    ids=["newer", "boolean", "deep", "binary"],
)
def test_a_manifest_that_cannot_be_read_says_why(content, message, folder):
    (folder / "run.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_manifest(folder)


def test_the_ledger_agrees_with_a_set():
    ledger, seen, draw = EpisodeSet(), set(), random.Random(0)
    for _ in range(20_000):
        key = (draw.choice("ab"), draw.randrange(100), draw.randrange(100))
        assert ledger.has(*key) == (key in seen)
        assert ledger.add(*key) == (key not in seen)
        seen.add(key)
