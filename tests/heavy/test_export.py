import json
import re

import anyio
import datasets
import pytest
from trl import SFTConfig, SFTTrainer

from examples.grpo_tiny import tiny_model
from rollout import Local, ModelPolicy, Pool, Tree, collect, run
from tests.support import runs
from tests.support.chat_server import chat_server
from tests.support.mcp_server import mcp_url, working
from tests.support.processes import ROOT
from tests.support.run_folders import row, write_run
from tests.support.tree_envs import Cliff
from tests.support.trl_rigs import chat_tokenizer, tools_shown


def exported(directory, form, out):
    assert runs.rollout("export", directory, "--format", form, "--out", out).returncode == 0
    kind = "json" if form == "chat" else form
    return datasets.load_dataset(kind, data_files=str(out), cache_dir=out.parent / "c")["train"]


def test_sft_takes_a_step_on_the_chats_that_were_sent(tmp_path):
    async def play():
        async with chat_server(working) as server:
            policy = ModelPolicy("m", base_url=server.url)
            await run(f"{mcp_url()}/stock", policy, episodes=2, out=tmp_path)
        return max(server.bodies, key=lambda body: len(body["messages"]))

    sent, tokenizer = anyio.run(play), chat_tokenizer()
    settings = {"max_steps": 1, "max_length": None, "use_cpu": True, "bf16": False}
    trainer = SFTTrainer(
        tiny_model(tokenizer),
        SFTConfig(str(tmp_path / "sft"), report_to="none", save_strategy="no", **settings),
        train_dataset=exported(tmp_path, "chat", tmp_path / "chats.jsonl"),
        processing_class=tokenizer,
    )
    assert trainer.train().training_loss > 0
    text = tokenizer.decode(trainer.train_dataset[0]["input_ids"])
    assert tools_shown(text) == {
        each["function"]["name"]: each["function"] for each in sent["tools"]
    }
    calls = [
        json.loads(each.split("\n</")[0]) for each in text.split("assistant\n<tool_call>\n")[1:]
    ]
    made = [call["function"] for each in sent["messages"] for call in each.get("tool_calls", ())]
    assert len(calls) == len(made) + 1
    assert calls[:-1] == [{**each, "arguments": json.loads(each["arguments"])} for each in made]


def test_a_released_run_loads_as_a_table(tmp_path):
    old = ROOT / "tests/fixtures/format1"
    table = exported(old, "parquet", tmp_path / "old.parquet")
    stored = list(map(json.loads, runs.stored(old).split(b"\n")[:-1]))  # the last is torn
    assert list(table["reward"]) == [each["reward"] for each in stored]
    assert list(map(json.loads, table["steps"])) == [each["steps"] for each in stored]


def test_a_table_has_the_cost_and_the_calls_of_a_harness(tmp_path):
    [played] = exported(ROOT / "tests/fixtures/every_field/harness", "parquet", tmp_path / "t")
    assert [each["by_harness"] for each in json.loads(played["turns"])] == [True] * 3
    assert (played["cost"], played["cached_tokens"]) == (pytest.approx(48e-6), None)
    assert json.loads(played["requests"])["sent"] == 3


def test_a_table_keeps_a_lost_episode_empty_and_odd_text_as_text(tmp_path):
    rows = [row("a", 0, 0, None, error="x\ud800"), row("a", 1, 0, 1, metrics={"m": 2.0})]
    rows[1] |= {"tokens": {"prompt": 3, "completion": 4}, "redrawn": True}
    write_run(tmp_path, rows, a={"settings": {"metrics": {"m": "max"}}})
    lost, won = exported(tmp_path, "parquet", tmp_path / "t.parquet")
    assert (lost["reward"], lost["error"], lost["metrics.m"]) == (None, "x\\ud800", None)
    assert (won["reward"], won["metrics.m"], won["completion_tokens"]) == (1, 2, 4)
    assert (lost["redrawn"], won["redrawn"]) == (None, True)


def test_sft_trains_once_on_a_turn_that_leaves_share(tmp_path):
    async def play():
        async with chat_server(lambda _: f'<{len(server.bodies)}> {{"by": 1}}') as server:
            policy = ModelPolicy("m", base_url=server.url, system="Climb.")
            options = {"episodes": 1, "group_size": 4, "tree": Tree([1, 3]), "out": tmp_path}
            async with Pool(Local(Cliff), size=1) as pool, collect(pool, policy, **options) as all_:
                assert len([group async for group in all_]) == 1
        return len(server.bodies)

    turns, tokenizer = anyio.run(play), chat_tokenizer()
    trainer = SFTTrainer(
        tiny_model(tokenizer),
        SFTConfig(str(tmp_path), report_to="none", max_length=None, use_cpu=True, bf16=False),
        train_dataset=exported(tmp_path, "chat", tmp_path / "chats.jsonl"),
        processing_class=tokenizer,
    )
    labels = trainer.data_collator(list(trainer.train_dataset))["labels"]
    trained = tokenizer.decode(labels[labels != -100])
    assert sorted(map(int, re.findall(r"<(\d+)>", trained))) == list(range(1, turns + 1))
