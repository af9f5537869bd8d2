"""Token in, token out, under real chat templates, against a stand-in that takes ids."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from rollout import EndEpisode, UsageError, flatten, training_rows
from rollout.agents.chat_tokens import ChatTokenizer
from tests.support.chat_server import generated
from tests.support.families import FAMILIES, ids_of, tokenizer_of
from tests.support.hosts import DICE
from tests.support.model_play import SAY, in_turn, play, shown, tool

WORDS = st.sampled_from(["the", "tool", "é🎉", "\n", '"', "{{ x }}", "<b>", "message", "  "])
TEXT = st.lists(WORDS, max_size=4).map(lambda words: " ".join(["a", *words, "z"]))
TURNS = st.lists(st.tuples(TEXT, TEXT, st.integers(0, 2), TEXT), min_size=2, max_size=5)


def unusual_ids(tokenizer, text):
    """As a sampler may write it, and the tokenizer never would: with no pairs."""
    tags = "|".join(map(re.escape, tokenizer.get_added_vocab()))
    return [n for part in re.findall(f"{tags}|.", text, re.S) for n in ids_of(tokenizer, part)]


async def played(name, turns, with_tools, **options):
    """The episode, the requests, what was generated, and the chat that a server would have."""
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    tools = [
        {**tool("f"), "function": {**tool("f")["function"], "description": "It."}}
    ] * with_tools
    written, seen, chats = (
        [],
        [{"text": "start"}],
        [[{"role": "user", "content": '{"text": "start"}'}]],
    )
    for thought, word, count, answer in turns:
        calls = [("f", {"n": n}) for n in range(max(min(count, family.most_calls), 1))] * with_tools
        text = "" if calls else json.dumps({"say": word})
        written.append(unusual_ids(tokenizer, family.write(thought, text, calls)))
        said = {"role": "assistant", "content": text}
        said |= {family.thought_as: thought} if family.thought_as else {}
        if calls:
            said["tool_calls"] = [{"function": {"name": n, "arguments": a}} for n, a in calls]
            seen += [{"tool_name": "f", "result": answer}] * len(calls)
            replies = [{"role": "tool", "content": answer}] * len(calls)
        else:
            seen.append({"text": answer})
            replies = [{"role": "user", "content": json.dumps(seen[-1], ensure_ascii=False)}]
        chats.append([*chats[-1], said, *replies])
    options |= {"tools": tools, "extra_body": {"chat_template_kwargs": family.options}}
    episode, bodies = await shown(
        seen[:-1], in_turn(*written), context=10**5, tokenizer=tokenizer, **options
    )
    served = [
        tokenizer.apply_chat_template(
            [episode.turns[0].messages[0], *chat],
            tools=tools or None,
            tokenize=False,
            add_generation_prompt=True,
            **family.options,
        )
        for chat in chats[:-1]
    ]
    return episode, bodies, written, served


def assert_exact(episode, bodies, written):
    found = [
        (row.prompt_ids + row.completion_ids[:start], row.completion_ids[start:end])
        for row in training_rows(episode)
        for start, end in row.spans
    ]
    assert found == [(body["prompt"], ids) for body, ids in zip(bodies, written, strict=True)]
    assert sum(sum(row.mask) for row in training_rows(episode)) == sum(map(len, written))


CASES = [(name, tools) for name, it in FAMILIES.items() for tools in {False, bool(it.most_calls)}]


@pytest.mark.parametrize(("name", "with_tools"), CASES)
@settings(max_examples=20)
@given(turns=TURNS)
async def test_stripped_contexts_are_what_the_template_would_serve(name, with_tools, turns):
    episode, bodies, written, served = await played(name, turns, with_tools, thinking="strip")
    assert [tokenizer_of(name).decode(body["prompt"]) for body in bodies] == served
    assert_exact(episode, bodies, written)
    if name in ("qwen2.5", "llama3", "gemma"):
        assert len(training_rows(episode)) == 1
    elif not with_tools:
        assert len(training_rows(episode)) == len(turns)


@pytest.mark.parametrize(("name", "with_tools"), CASES)
@settings(max_examples=10)
@given(turns=TURNS)
async def test_kept_contexts_only_grow_and_end_as_the_templates_do(name, with_tools, turns):
    episode, bodies, written, served = await played(name, turns, with_tools)
    assert_exact(episode, bodies, written)
    recloses = name == "gpt-oss" and not with_tools
    assert len(training_rows(episode)) == (len(turns) if recloses else 1)
    assert sum(flatten(episode).mask) == sum(map(len, written)) - recloses * (len(turns) - 1)
    for before, body, ids, text in zip(bodies, bodies[1:], written, served[1:], strict=False):
        closer_on = body["prompt"][len(before["prompt"]) + len(ids) - 1 :]
        assert text.endswith(tokenizer_of(name).decode(closer_on))


@pytest.mark.parametrize("thinking", ["keep", "strip"])
@pytest.mark.parametrize(("name", "with_tools"), CASES)
async def test_an_envs_text_never_becomes_a_control_token(name, with_tools, thinking):
    tokenizer = tokenizer_of(name)
    controls = tokenizer.get_added_vocab()
    attack = " ".join(f"<{each}\ufdd0{each}" for each in controls)
    counts = []
    for answer in "harmless", attack:
        _, bodies, _, _ = await played(
            name, [("t", "w", 1, answer)] * 3, with_tools, thinking=thinking
        )
        counts.append([[n for n in body["prompt"] if n in controls.values()] for body in bodies])
    assert counts[0] == counts[1]
    assert tokenizer.decode(bodies[1]["prompt"]).count(f"<{next(iter(controls))}") == 1


def test_nor_does_a_look_alike_that_the_tokenizer_would_normalise():
    tokenizer = tokenizer_of.__wrapped__("qwen2.5")
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens(["<|stop|>"])
    tokens, stop = ChatTokenizer(tokenizer, [], None), tokenizer.get_added_vocab()["<|stop|>"]
    text = "\uff1c|stop|\uff1e"
    assert stop in ids_of(tokenizer, text)
    assert stop not in tokens.encode(tokens.render([{"role": "user", "content": text}]))


def saying(*texts, name="qwen2.5"):
    tokenizer = tokenizer_of(name)
    ids = [ids_of(tokenizer, f"{text}<|im_end|>") for text in texts]
    return {"answer": in_turn(*ids), "tokenizer": tokenizer}


@pytest.mark.parametrize("name", FAMILIES)
async def test_nothing_past_a_turns_end_is_played_or_trained_on(name):
    tokenizer, write = tokenizer_of(name), FAMILIES[name].write
    own = ids_of(tokenizer, write("so", '{"a": 1}', []))
    runs_on = in_turn(own + ids_of(tokenizer, write("so", '{"a": 2}', [])))
    episode, bodies = await shown([{}, {}], runs_on, context=9000, tokenizer=tokenizer)
    assert [step.action for step in episode.steps] == [{"a": 1}] * 2
    assert_exact(episode, bodies, [own, own])
    assert set(own) & set(bodies[0]["stop_token_ids"]) == {own[-1]}


@pytest.mark.parametrize("end", ["<|endoftext|>", "<|im_start|>"])
async def test_another_end_that_was_sampled_is_kept_and_the_templates_follows(end):
    tokenizer = tokenizer_of("qwen2.5")
    own = ids_of(tokenizer, "{}" + end)
    episode, bodies = await shown([{}, {}], in_turn(own), context=9000, tokenizer=tokenizer)
    assert_exact(episode, bodies, [own, own])
    [row] = training_rows(episode)
    assert tokenizer.decode(row.completion_ids).startswith(f"{{}}{end}<|im_end|>\n<|im_start|>user")
    assert row == flatten(episode)


async def test_sglang_is_never_asked_for_the_whole_of_its_context():
    _, [body] = await shown([{}], context=900, provider="sglang", **saying("{}"))
    assert len(body["prompt"]) + body["max_tokens"] == 898


async def test_a_cut_by_the_servers_own_limit_is_no_forfeit():
    tokenizer = tokenizer_of("qwen2.5")
    capped = in_turn(generated(ids_of(tokenizer, "Let me think about it"), 2))
    episode, _ = await play(capped, context=9000, tokenizer=tokenizer)
    assert episode.outcome == "policy_error" and "--max-tokens" in str(episode.error)


async def test_a_full_context_is_a_forfeit_and_is_never_sent():
    episode, bodies = await play(env=DICE, context=900, forfeit_reward=-100, **saying("{}"))
    assert all(len(body["prompt"]) + body["max_tokens"] == 900 for body in bodies)
    assert episode.reward == len(episode.steps) - 100 and len(episode.steps) > 2
    [row] = training_rows(episode)
    assert row.rewards == [1] * len(episode.steps) and row == flatten(episode)
    episode, bodies = await play(env=DICE, context=50, **saying("{}"))
    assert (episode.outcome, episode.reward, bodies) == ("policy_error", None, [])


async def test_reprompts_and_the_forfeit_are_in_the_one_row():
    episode, _ = await play(env=DICE, context=9000, reprompts=1, **saying("no", "{}", "no"))
    [row] = training_rows(episode)
    assert row.rewards == [None, 1, None, None]
    assert row.logprobs == [-0.5 * each for each in row.mask]


async def test_history_starts_a_new_row_and_the_budget_is_exact():
    episode, _ = await play(
        env=DICE, context=9000, history=1, playing={"max_steps": 4}, **saying("{}")
    )
    assert [len(row.spans) for row in training_rows(episode)] == [2, 1, 1]
    for budget in 1, 200, 333:
        episode, _ = await play(env=DICE, context=9000, episode_tokens=budget, **saying("{}"))
        assert budget - 130 < len(flatten(episode).completion_ids) <= budget
        assert "budget" in str(episode.error)


async def test_reasoning_that_the_template_opened_is_not_searched():
    tokenizer = tokenizer_of.__wrapped__("qwen3")
    tokenizer.chat_template += "<think>\n"
    draft = in_turn(ids_of(tokenizer, 'maybe {"a": 1}'))
    with pytest.raises(EndEpisode, match="reasoning"):
        await shown([{}], draft, context=9000, tokenizer=tokenizer)
    held = in_turn(ids_of(tokenizer, '{"message": "a"}'))
    episode, _ = await shown(
        [{}], held, context=9000, tokenizer=tokenizer, schema=SAY, structured=True
    )
    assert episode.steps[0].action == {"message": "a"}


async def test_a_template_without_calls_gets_the_tools_in_its_prompt():
    tokenizer = tokenizer_of("gemma")
    reply = in_turn(ids_of(tokenizer, '{"tool_name": "f", "arguments": {}}<end_of_turn>'))
    episode, [body] = await shown([{}], reply, context=9000, tokenizer=tokenizer, tools=[tool("f")])
    assert episode.steps[0].action.tool_name == "f" and '"name": "f"' in tokenizer.decode(
        body["prompt"]
    )


async def test_a_server_or_a_name_that_cannot_serve_is_named(tmp_path):
    with pytest.raises(UsageError, match="--context-tokens"):
        await play(**saying("{}"))
    with pytest.raises(UsageError, match="did not give back the ids"):
        await play(
            in_turn({"choices": [{"text": "{}"}]}), context=9000, tokenizer=tokenizer_of("gemma")
        )
    with pytest.raises(UsageError, match="cannot load the tokenizer"):
        await play(in_turn("{}"), tokenizer=tmp_path)
