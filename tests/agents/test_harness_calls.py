"""How a harness's calls are sent as messages, recorded, stored, exported and shown."""

import asyncio
import json
import random

import pytest

import rollout
from rollout import Episode, Step, Turn, UsageError, flatten, training_rows
from rollout.agents.chat import completion_messages
from rollout.agents.training_rows import turns_by_row
from rollout.agents.turn import mark_stale
from rollout.episodes.episode import Decision, Job
from rollout.reports.export import Export
from rollout.reports.transcripts import Transcript
from rollout.store.format import Row
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode, to_row
from tests.support.calls import answering, said, user
from tests.support.chat_server import chat_server, completion
from tests.support.model_play import calling, in_turn, tool
from tests.support.side_calls import ask as post


def stored(episode):
    episode.outcome = "done"
    return Row.model_validate_json(to_row("c", Job({}), episode).model_dump_json())


async def test_the_users_options_win_and_the_agents_other_fields_pass():
    options = {"temperature": 0.5, "max_tokens": 20, "system": "Be brief.", "seed": 1}
    async with answering(in_turn("Hi."), extra_body={"top_k": 3}, **options) as ask:
        chat = [{"role": "system", "content": [{"type": "text", "text": "Play."}]}, user("a")]
        await ask(chat, most=99, temperature=2, top_p=0.1, top_k=9, seed=7, stop=["x"])
        await ask(chat, most=5, seed=7)
    first, second = ask.bodies
    assert first.pop("seed") not in (second["seed"], 7)
    assert first == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief.\n\nPlay."}, user("a")],
        "temperature": 0.5,
        "top_p": 0.1,
        "max_tokens": 20,
        "top_k": 3,
        "stop": ["x"],
    }
    assert second["max_tokens"] == 5
    assert [each.by_harness for each in ask.episode.turns] == [True, True]


async def test_choices_differ_under_the_agents_own_seed():
    async with answering(in_turn("Hi.")) as ask:
        await asyncio.gather(*(ask([user("a")], choices=2, seed=7) for _ in range(2)))
    assert len({each["seed"] for each in ask.bodies}) == 2


async def test_each_call_sends_its_own_tools_even_if_only_their_order_differs():
    async with answering(in_turn("Hi.")) as ask:
        for names in ("ab", "ba"):
            schema = {"properties": {each: {} for each in names}}
            function = {"name": "f", "parameters": schema}
            await ask([user("a")], tools=[{"type": "function", "function": function}])
    sent = [each["tools"][0]["function"]["parameters"]["properties"] for each in ask.bodies]
    assert list(map("".join, sent)) == ["ab", "ba"]


async def test_what_the_provider_needs_back_is_restored_unless_the_call_was_edited():
    def signed(signature):
        reply = calling(("f", '{"a": 1.0}'), reasoning_content=f"So {signature}.")
        reply["choices"][0]["message"]["tool_calls"][0]["extra_content"] = signature
        return reply

    async with answering(in_turn(signed("one"), signed("two"), "Done.")) as ask:
        one, two = await ask([user("a")]), await ask([user("a")])
        await ask([user("a"), said(one, arguments='{"a":1}') | {"reasoning_content": None}])
        await ask([user("a"), said(two)])
        await ask([user("a"), edited := said(two, arguments='{"a": 2}')])
    sent = [each["messages"][1] for each in ask.bodies[2:]]
    assert [each["tool_calls"][0]["extra_content"] for each in sent[:2]] == ["one", "two"]
    assert [each["reasoning_content"] for each in sent[:2]] == ["So one.", "So two."]
    assert sent[2] == edited


async def test_episode_tokens_count_side_calls_and_a_cut_reply_forfeits():
    def answer(body):
        reply = completion("Hi.", choice={"finish_reason": "length"})
        return reply | {"usage": {"prompt_tokens": 50, "completion_tokens": body["max_tokens"]}}

    async with answering(answer, episode_tokens=25, forfeit_reward=-1) as ask:
        await ask([user("a")], most=10)
        await ask([user("b")], most=10)
        with pytest.raises(rollout.EndEpisode) as cut:
            await ask([user("c")], most=10)
        with pytest.raises(rollout.EndEpisode) as spent:
            await ask([user("d")], most=10)
    assert [each["max_tokens"] for each in ask.bodies] == [10, 10, 5]
    assert (cut.value.reward, spent.value.reward, len(ask.episode.turns)) == (-1, None, 3)


async def test_calls_at_once_are_not_given_more_than_episode_tokens():
    async with answering(in_turn("Hi."), episode_tokens=10, forfeit_reward=-1) as ask:
        calls = (ask([user("a")], most=3) for _ in range(8))
        ends = await asyncio.gather(*calls, return_exceptions=True)
    assert [each.usage["completion"] for each in ends if isinstance(each, Turn)] == [3, 3, 3]
    assert [each.reward for each in ends if not isinstance(each, Turn)] == [-1] * 5


async def test_only_a_stop_string_of_the_agents_is_recorded():
    replies = (completion("Hi.", choice={"matched_stop": each}) for each in ("x", "<|eot|>", 2))
    async with answering(in_turn(*replies)) as ask:
        for _ in range(3):
            await ask([user("a")], stop=["x"])
    assert [each.get("stop") for each in stored(ask.episode).turns] == ["x", None, None]


@pytest.mark.parametrize("system_changes", [False, True])
async def test_interleaved_chats_are_held_and_stored_once(system_changes):
    async def size_of(rounds):
        async with answering(lambda body: f"Reply {len(ask.bodies)}.") as ask:
            chats = [[user("a")], [user("b")]]
            for number in range(rounds):
                for name, chat in enumerate(chats):
                    system = {"role": "system", "content": f"At {number * system_changes}."}
                    turn = await ask([system, *chat], tools=[tool(f"f{name}")])
                    chat += [said(turn), user(f"Go on, {name}.")]
        turns = ask.episode.turns
        assert len({id(each) for turn in turns for each in turn.messages}) <= 3 * rounds + 4
        row = stored(ask.episode)
        assert to_episode(row).turns == turns
        return len(row.model_dump_json())

    assert await size_of(80) < 4.2 * await size_of(20)


def random_calls(draw):
    """Calls that begin anew, continue any earlier one, repeat one, or keep only part of one."""
    episode, parents = Episode({}, outcome="done", reward=1.0), set()
    for number in range(draw.randint(1, 30)):
        kind = draw.choice(["new", "next", "next", "next", "again", "part"]) if number else "new"
        at = draw.randrange(number) if number else 0
        prompt = [0, *draw.choices([1, 2], k=draw.randint(0, 2))]
        if kind == "next":
            parents.add(at)
            prompt = [*episode.turns[at].prompt_ids, *episode.turns[at].completion_ids, *prompt]
        elif kind != "new":  # its last finished turn is still the same one
            prompt = episode.turns[at].prompt_ids + prompt * (kind == "part")
        written = [1000 + 10 * number + each for each in range(draw.randint(1, 3))]
        tokens = {"prompt_ids": prompt, "completion_ids": written, "policy_version": number}
        logprobs, step = [-each for each in written], len(episode.steps)
        episode.turns.append(Turn(by_harness=True, step=step, logprobs=logprobs, **tokens))
        episode.steps += [Step({}, {}, 1.0, False)] * draw.randint(0, 2)
    return episode, len(episode.turns) - len(parents)


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_random_call_trees_train_on_each_token_once_in_its_context(seed):
    draw = random.Random(seed)
    for _ in range(100):
        episode, leaves = random_calls(draw)
        assert len(training_rows(episode)) == leaves
        mark_stale(episode, oldest := draw.choice([0, draw.randrange(30)]))
        rows, trained = training_rows(episode), []
        for row, turns in zip(rows, turns_by_row(episode), strict=True):
            ids, start = row.prompt_ids + row.completion_ids, len(row.prompt_ids)
            spans = [(ids[: start + a], row.completion_ids[a:b]) for a, b in row.spans]
            assert spans == [(each.prompt_ids, each.completion_ids) for each in turns]
            scored = zip(row.completion_ids, row.logprobs, row.mask, strict=True)
            trained += (own := [(token, score) for token, score, on in scored if on])
            assert row.policy_version == (own[0][0] - 1000) // 10 >= oldest
        fresh = episode.turns[oldest:]
        assert sorted(trained) == [(n, -n) for turn in fresh for n in turn.completion_ids]
        row = stored(episode)
        assert training_rows(to_episode(row)) == rows
        assert sum(len(each["prompt_added"]) for each in row.turns) <= 3 * len(row.turns)


def test_flatten_says_that_there_are_several_rows():
    turns = [Turn(by_harness=True, prompt_ids=[n], completion_ids=[9]) for n in (1, 2)]
    with pytest.raises(UsageError, match=r"call 2 .* several rows; use training_rows"):
        flatten(Episode({}, turns=turns))


def test_stale_decisions_are_masked_without_turns():
    episode = Episode({}, outcome="done", reward=1.0)
    for version, prompt in enumerate([[1], [1, 9, 2]]):
        decision = Decision({}, prompt_ids=prompt, completion_ids=[9], policy_version=version)
        episode.steps.append(Step({}, {}, 0, False, decision=decision))
    mark_stale(episode, 1)
    for each in (episode, to_episode(stored(episode))):
        assert (flatten(each).mask, flatten(each).policy_version) == ([0, 0, 1], 1)


async def test_an_agent_that_never_calls_the_model_has_no_rows(tmp_path):
    def agent(context):
        context.step({"guess": 1})

    harness = rollout.Harness(agent, "m", base_url="http://127.0.0.1:1/v1")
    await rollout.run("builtin:guess", harness, episodes=1, out=tmp_path)
    [episode] = map(to_episode, read_rows(tmp_path))
    assert (len(episode.steps), training_rows(episode)) == (1, [])


@pytest.fixture
async def row(tmp_path):
    """The stored episode of an agent that makes a side call, and then compacts its history."""
    from openai import AsyncOpenAI

    async def agent(context):
        async def ask(messages, **more):
            reply = await client.chat.completions.create(model="m", messages=messages, **more)
            return reply.choices[0].message.model_dump(exclude={"reasoning", "reasoning_content"})

        async with AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            chat = [user("Play.")]
            chat += [reply := await ask(chat, tools=[tool("f")])]
            await context.step({"guess": 0})
            await ask([user("Name this game.")])
            chat += [
                {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "No"}
            ]
            await ask(chat, tools=[tool("f")])
            await context.step({"guess": 0})
            await ask([chat[0], {"role": "assistant", "content": "I tried."}, user("Sum up.")])
        return "It was hard."

    script = in_turn(calling(("f", '{"a": 1}'), reasoning="Hm."), "Guess.", "Again.", "Lost.")
    async with chat_server(script) as server:
        harness = rollout.Harness(agent, "m", base_url=server.url)
        await rollout.run("builtin:guess", harness, episodes=1, max_steps=2, out=tmp_path)
    return next(read_rows(tmp_path))


async def test_each_chat_is_exported_with_its_own_tools(row, tmp_path):
    Export([tmp_path], None).write_chats(path := tmp_path / "chats.out")
    main, side, last = map(json.loads, path.read_text().splitlines())
    call = {"type": "function", "id": "c0", "function": {"name": "f", "arguments": {"a": 1}}}
    assert main["messages"] == [
        user("Play."),
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c0", "content": "No"},
        {"role": "assistant", "content": "Again."},
    ]
    assert (json.loads(main["tools"]), side["tools"]) == ([tool("f")], None)
    assert [each["content"] for each in side["messages"]] == ["Name this game.", "Guess."]
    assert [each["content"] for each in last["messages"]][1:] == ["I tried.", "Sum up.", "Lost."]
    logged = [each["content"] for each in completion_messages(to_episode(row))]
    assert logged == ["", "Name this game.", "Guess.", "No", "Again.", "Sum up.", "Lost."]


async def test_an_export_trains_on_each_whole_reply_once_and_on_nothing_else(tmp_path):
    async def agent(context):
        chat = [user("Say A."), {"role": "assistant", "content": "A."}, user("Say B.")]
        chat += [{"role": "assistant", "content": await post(context, chat)}, user("Again.")]
        for _ in range(3):
            await post(context, chat)

    cut = completion("E is", choice={"finish_reason": "length"})
    async with chat_server(in_turn("B.", "C.", "D.", cut)) as server:
        harness = rollout.Harness(agent, "m", base_url=server.url, max_tokens=3, forfeit_reward=0)
        await rollout.run("builtin:guess", harness, episodes=1, out=tmp_path)
    Export([tmp_path], None).write_chats(path := tmp_path / "chats.out")
    chats = [json.loads(line)["messages"][1::2] for line in path.read_text().splitlines()]
    assert [[(each["content"], each.get("weight", 1)) for each in chat] for chat in chats] == [
        [("A.", 0), ("B.", 1), ("C.", 1)],
        [("A.", 0), ("B.", 0), ("D.", 1)],
    ]


async def test_a_transcript_has_every_call_among_the_steps_and_then_the_answer(row):
    row.reasons, row.cost = {"reward": "It never won."}, 0.0125
    transcript = Transcript(row, 1000, 0)
    _, first, second, last = [transcript.section(each) for each in transcript.numbers]
    kinds = ["call", "tools", "user", "reasoning", "tool call", "action", "observation"]
    assert [kind for kind, _ in first["parts"]][:7] == kinds
    assert second["parts"][:6] == [
        ("side call", "2 · chat 2 · new chat · 10 in, 3 out"),
        ("user", "Name this game."),
        ("model", "Guess."),
        ("call", "3 · chat 1 · continues call 1 · 10 in, 3 out"),
        ("tool result", "No"),
        ("model", "Again."),
    ]
    assert last["parts"][1:] == [
        ("note", "1 message from earlier calls"),
        *[("assistant", "I tried."), ("user", "Sum up."), ("model", "Lost.")],
        ("answer", "It was hard."),
    ]
    notes = dict(transcript.notes())
    assert "model" in notes.pop("time")
    assert notes == {
        "judge": "reward: It never won.",
        "tokens": "40 in, 12 out",
        "cost": "$0.0125",
    }
