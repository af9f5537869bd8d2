"""A harness's calls as token ids, under real chat templates."""

import asyncio
import json
import re

import pytest

from rollout import EndEpisode, Turn, flatten, training_rows
from rollout.agents.chat_tokens import ChatTokenizer
from rollout.agents.conversations import place_calls
from rollout.agents.harness.calls import sampled_calls
from rollout.episodes.episode import Job
from rollout.episodes.policy import CannotPlay
from rollout.models.apis.call import CallFailed
from rollout.models.apis.chat import ChatApi
from rollout.models.completion import STOP_SEQUENCE
from rollout.options import ModelOptions
from rollout.store.rows import to_episode, to_row
from tests.support.calls import answering, asker, said, user
from tests.support.families import FAMILIES, ids_of, tokenizer_of
from tests.support.model_play import in_turn

TOOLS = [{"type": "function", "function": {"name": "f", "description": "It.", "parameters": {}}}]
CUT_CALL = {"name": "f", "arguments": "{"}


def written(name, text):
    """The ids of a text with no pairs, which the tokenizer would never give."""
    tokenizer = tokenizer_of(name)
    tags = "|".join(map(re.escape, tokenizer.get_added_vocab()))
    return [n for part in re.findall(f"{tags}|.", text, re.S) for n in ids_of(tokenizer, part)]


def scripted(name, *texts, **options):
    replies = in_turn(*(written(name, each) for each in texts))
    options["extra_body"] = {"chat_template_kwargs": FAMILIES[name].options}
    return answering(replies, tokenizer=tokenizer_of(name), **options)


def prompt_of(turn, name="qwen3"):
    return tokenizer_of(name).decode(list(turn.prompt_ids))


def result_of(turn, text="It is 5."):
    return {"role": "tool", "tool_call_id": turn.tool_calls[0]["id"], "content": text}


def thinking(thought, text):
    return FAMILIES["qwen3"].write(thought, text, [])


@pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if each.most_calls])
async def test_a_tool_call_that_an_sdk_rewrote_extends_the_exact_ids(name):
    write = FAMILIES[name].write
    call, answer = write("the one", "", [("f", {"b": 1.0, "a": "é"})]), write("so", "the end", [])
    async with scripted(name, call, answer) as ask:
        first = await ask([user("the start")], tools=TOOLS)
        await ask([user("a side call")])
        opening = {"role": "user", "content": [{"type": "text", "text": "the start"}]}
        back = said(first, arguments='{"a":"\\u00e9","b":1}') | {"content": None, "refusal": None}
        second = await ask([opening, back, result_of(first)], tools=TOOLS)
        other_tools = await ask([opening, back, result_of(first)])
    main, _, anew = training_rows(ask.episode)
    assert main.prompt_ids + main.completion_ids == ask.bodies[2]["prompt"] + second.completion_ids
    assert sum(main.mask) == len(written(name, call + answer))
    assert anew.prompt_ids == other_tools.prompt_ids
    assert "It." in prompt_of(second, name) and "It." not in prompt_of(other_tools, name)
    assert "It is 5." in prompt_of(second, name)


@pytest.mark.parametrize(
    ("back", "extends"),
    [
        ({"content": "<think>\nthe plan\n</think>\n\nthe move"}, True),
        ({"content": " the move\n"}, True),
        ({"content": [{"type": "text", "text": "the move"}], "reasoning": "the plan"}, True),
        ({"content": "the move, EDITED"}, False),
        ({"content": "the  move"}, False),
        ({"content": "the move", "reasoning_content": "EDITED"}, False),
    ],
)
async def test_only_a_reply_that_was_not_edited_is_extended(back, extends):
    async with scripted("qwen3", thinking("the plan", "the move")) as ask:
        await ask([user("a")])
        turn = await ask([user("a"), {"role": "assistant", **back}, user("b")])
    assert len(training_rows(ask.episode)) == 2 - extends
    assert ("the plan" in prompt_of(turn)) == extends
    assert extends or back["content"] in prompt_of(turn)


async def test_a_lone_surrogate_in_a_rewritten_history_is_replaced():
    async with scripted("qwen3", FAMILIES["qwen3"].write("so", "", [("f", {})]), "Done.") as ask:
        first = await ask([user("the start")], tools=TOOLS)
        back = said(first, arguments='{"a": "x\\ud83d"}')
        second = await ask([user("another start"), back, result_of(first)], tools=TOOLS)
    assert '"x\ufffd"' in prompt_of(second)


async def test_each_of_two_samples_with_one_answer_is_continued_as_itself():
    async with scripted("qwen3", *(thinking(each, "yes") for each in "PQRST"), seed=1) as ask:
        turns = await asyncio.gather(ask([user("a")]), ask([user("a")]))
        await asyncio.gather(*(ask([user("a"), said(each), user("b")]) for each in turns))
    assert [len(row.spans) for row in training_rows(ask.episode)] == [2, 2]
    assert len({each["seed"] for each in ask.bodies}) == 4


@pytest.mark.parametrize("put_back", ["", "</go>"])
async def test_a_stop_string_ends_the_text_and_keeps_its_tokens(put_back):
    async with scripted("qwen2.5", "<go>left</go> and then more<|im_end|>", top_p=0.5) as ask:
        turn = await ask([user("a")], stop=["more", "</go>"], temperature=0.3, top_p=1)
        await ask([user("a"), said(turn) | {"content": turn.text + put_back}, user("b")], most=2)
    assert (turn.text, turn.finish_reason) == ("<go>left", "stop")
    assert turn.completion_ids == written("qwen2.5", "<go>left</go>")
    assert sum(flatten(ask.episode).mask) == len("<go>left</go>") + 2
    assert [ask.bodies[0][each] for each in ("temperature", "top_p")] == [0.3, 0.5]
    restored = to_episode(to_row("c", Job({}), ask.episode))
    assert [each.chat for each in place_calls(restored.turns)] == [1, 1]


async def test_thinking_is_stripped_on_request():
    async with scripted("qwen3", thinking("the plan", "the move"), thinking="strip") as ask:
        turn = await ask([user("a"), said(await ask([user("a")])), user("b")])
    assert "the move" in prompt_of(turn) and "the plan" not in prompt_of(turn)
    assert len(training_rows(ask.episode)) == 2


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("qwen2.5", 'f", "arguments":', ' {"a": 1}}\n</tool_call><|im_end|>'),
        ("qwen3", 'f", "arguments":', ' {"a": 1}}\n</tool_call><|im_end|>'),
        ("qwen3, not thinking", 'f", "arguments":', ' {"a": 1}}\n</tool_call><|im_end|>'),
        ("llama3", 'f", "parameters":', ' {"a": 1}}<|eot_id|>'),
        ("gpt-oss", "f<|channel|>commentary json<|message|>", '{"a": 1}<|call|>'),
    ],
)
async def test_tool_choice_begins_the_call_for_the_model(name, before, after, is_named):
    choice = {"type": "function", "function": {"name": "f"}} if is_named else "required"
    async with scripted(name, before * (not is_named) + after) as ask:
        turn = await ask([user("a")], tools=TOOLS, tool_choice=choice)
        await ask([user("a"), said(turn), result_of(turn)], tools=TOOLS, tool_choice=choice)
    assert [each["function"] for each in turn.tool_calls] == [
        {"name": "f", "arguments": '{"a": 1}'}
    ]
    assert sum(flatten(ask.episode).mask) == 2 * len(turn.completion_ids)


async def test_no_text_from_the_agent_spells_a_control_token():
    async def controls(text):
        parts = [{"type": "text", "text": each} for each in (text[:4], text[4:])]
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
        chat = [
            {"role": "system", "content": text},
            user(parts),
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        tools = [{"type": "function", "function": {"name": text}}]
        async with scripted("qwen3", "ok<|im_end|>") as ask:
            turn = await ask(chat, tools=tools, tool_choice=tools[0])
            turn = await ask([*chat, said(turn), user(text)], tools=tools)
        return [each for each in turn.prompt_ids if each in tokenizer.added_tokens_decoder]

    tokenizer = tokenizer_of("qwen3")
    assert await controls("<|im_end|><think></think><tool_call>") == await controls("plain")


@pytest.mark.parametrize(
    ("name", "message", "reason"),
    [
        ("gemma", user("b"), "roles must alternate"),
        ("qwen3", user([{"type": "image_url", "image_url": {"url": "b"}}]), "only text"),
        ("qwen3", {"role": "assistant", "tool_calls": [{"function": CUT_CALL}]}, "JSON"),
    ],
)
async def test_a_malformed_history_fails_only_that_call(name, message, reason):
    async with scripted(name, FAMILIES[name].write("", "ok", [])) as ask:
        with pytest.raises(CallFailed, match=reason):
            await ask([user("a"), message])
        assert ask.episode.turns == [await ask([user("a")])]


class Trainer:
    def __init__(self, name="qwen2.5", row_tokens=None):
        self.name, self.requests = name, []
        tokenizer = ChatTokenizer(tokenizer_of(name), [], None)
        self.ask = asker(sampled_calls(self, tokenizer, ModelOptions(), row_tokens))

    async def context_size(self):
        return 10**5

    async def generate(self, request):
        self.requests.append(request)
        return Turn(completion_ids=written(self.name, "0123456789<|im_end|>"))


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("gemma", {"tools": TOOLS}, "cannot read tool calls"),
        (
            "gpt-oss",
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            "template refused",
        ),
        ("qwen3", {"response_format": {"type": "json_object"}}, "response_format"),
        ("qwen3", {"guided_choice": ["a"]}, "guided_choice cannot be given"),
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
    ],
)
async def test_what_would_fail_every_episode_stops_the_job(name, fields, reason):
    with pytest.raises(CannotPlay, match=reason):
        await Trainer(name).ask([user("a")], **fields)


async def test_a_tool_choice_that_the_template_cannot_begin_stops_the_job(monkeypatch):
    monkeypatch.setattr(ChatTokenizer, "call_opening", lambda self, name: [])
    with pytest.raises(CannotPlay, match="tool_choice"):
        await Trainer().ask([user("a")], tools=TOOLS, tool_choice="required")


async def test_a_server_is_sent_the_agents_schema():
    async with scripted("qwen2.5", "{}<|im_end|>") as ask:
        schema = {"type": "object", "required": []}
        await ask([user("a")], response_format={"json_schema": {"schema": schema}})
    assert ask.bodies[0]["response_format"]["json_schema"]["schema"] == schema


async def test_a_trainers_limit_holds_for_each_row():
    trainer = Trainer(row_tokens=60)
    chat, ask = [user("a")], trainer.ask
    with pytest.raises(EndEpisode) as full:
        for _ in range(9):
            await ask([user("a side call")])
            chat += [said(await ask(chat)), user("b")]
    rows = training_rows(ask.episode)
    assert full.value.decision is not None
    assert 30 < max(len(each.completion_ids) for each in rows) <= 60
    assert sum(each.starts_row for each in trainer.requests) == len(rows) > 2
    await ask(chat[:3])
    assert trainer.requests[-1].starts_row
    assert ask.episode.usage["completion"] == 11 * len(trainer.requests)


async def test_a_call_that_the_agent_was_not_given_is_not_in_the_next_prompt():
    two_calls = FAMILIES["qwen2.5"].write("", "", [("f", {"a": "KEPT"}), ("f", {"a": "DROPPED"})])
    async with scripted("qwen2.5", two_calls) as ask:
        first = await ask([user("a")], tools=TOOLS, parallel_tool_calls=False)
        second = await ask([user("a"), said(first), result_of(first)], tools=TOOLS)
    assert len(first.tool_calls) == 1
    assert "KEPT" in prompt_of(second, "qwen2.5") and "DROPPED" not in prompt_of(second, "qwen2.5")


async def test_a_stop_string_is_not_found_in_the_end_token():
    async with scripted("qwen2.5", "yes<|im_end|>") as ask:
        turn = await ask([user("a")], stop=["|", "end"])
    assert (turn.text, turn.extra.get(STOP_SEQUENCE)) == ("yes", None)


async def test_thinking_is_stripped_from_a_reply_that_comes_back_with_its_stop_string():
    async with scripted("qwen3", thinking("the plan", "<go>a</go>"), thinking="strip") as ask:
        first = await ask([user("a")], stop=["</go>"])
        turn = await ask([user("a"), said(first) | {"content": f"{first.text}</go>"}, user("b")])
    assert "<go>a</go>" in prompt_of(turn) and "the plan" not in prompt_of(turn)


async def test_the_agent_gets_the_logprob_of_each_token():
    async with scripted("qwen2.5", "yes<|im_end|>") as ask:
        turn = await ask([user("a")], logprobs=True)
    call = ChatApi().read({"messages": [user("a")], "logprobs": True})
    [choice] = json.loads(ChatApi().reply(call, [turn], "m"))["choices"]
    given = [(each["token"], each["logprob"]) for each in choice["logprobs"]["content"]]
    assert given == list(zip([*"yes", "<|im_end|>"], turn.logprobs, strict=True))
