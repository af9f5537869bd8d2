"""What a model is shown, and how its turns are stored."""

import json
import pickle

import anyio
import pytest

import rollout
from rollout import Adapter, ModelPolicy, UsageError
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode, to_row
from tests.support import runs
from tests.support.chat_server import chat_server, completion, halving
from tests.support.hosts import DICE
from tests.support.model_play import PNG, calling, in_turn, play, shown, tool


def contents(body):
    return [each["content"] for each in body["messages"][1:]]


async def first_shown(observation, **options):
    return contents((await shown([observation], **options))[1][0])[0]


async def test_a_template_has_the_task_and_the_envs_text_stays_text():
    template = (
        "{{ turn }} {{ task.seed }} {{ meta.question }} {{ observation.items }} {{ observation }}"
    )
    _, bodies = await shown(
        [{"items": "{{ 7*7 }}"}, {"items": 2}], template=template, system="{{ x }}"
    )
    assert contents(bodies[1])[::2] == [
        '1 1 Why? {{ 7*7 }} {"items": "{{ 7*7 }}"}',
        '2 1 Why? 2 {"items": 2}',
    ]
    assert bodies[0]["messages"][0]["content"].startswith("{{ x }}")
    assert (
        await first_shown({"a": 5}, template=lambda turn, observation: f"{turn}{observation['a']}")
        == "15"
    )


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ observation", "line 1 is not Jinja"),
        ("{{ question }}", "the template uses question"),
        ("prompt.jinja", "--template-file"),
        (lambda episode: "", "takes episode"),
        ("{{ task.question }}", r"turn 1 .*a meta with question"),
        ("{{ task.__class__.__mro__ }}", "unsafe"),
    ],
)
async def test_a_bad_template_names_its_fault(template, words):
    with pytest.raises(UsageError, match=words):
        await shown([{}], template=template)


async def test_metadata_is_hidden_unless_asked_for_or_all_there_is():
    seen = {"text": "hi", "metadata": {"solution": 42}}
    for hiding in (
        {},
        {"observations": "text"},
        {"template": "{{ observation }}{{ observation|tojson }}"},
    ):
        assert "42" not in await first_shown(seen, **hiding)
    for asking in {"show_metadata": True}, {"template": "{{ observation.metadata.solution }}"}:
        assert "42" in await first_shown(seen, **asking)
    assert "42" in await first_shown({"metadata": seen["metadata"], "done": False})


async def test_an_empty_observation_does_not_show_its_metadata():
    empty = {"text": "", "metadata": {"solution": 42}}
    _, bodies = await shown([{"text": "hi"}, empty])
    assert bodies[1]["messages"][-1]["content"] == '{"text": ""}'
    with pytest.raises(UsageError, match="--show-metadata"):
        await shown([empty])
    assert "42" in await first_shown(empty, show_metadata=True)


async def test_an_adapter_that_only_instructs_does_not_let_a_model_play_blind():
    class Instructing(Adapter):
        def instructions(self, schema=None):
            return "Answer."

    with pytest.raises(UsageError, match="--show-metadata"):
        await shown([{"text": "", "metadata": {"question": "Why?"}}], adapter=Instructing())


async def test_an_observation_as_text():
    seen = {"board": "x o\no x", "legal": [1, 2], "log": [{"who": "é", "n": None}], "me": {"hp": 3}}
    expected = "board:\nx o\no x\nlegal: [1, 2]\nlog:\n  -\n    who: é\n    n: null\nme:\n  hp: 3"
    assert await first_shown(seen, observations="text") == expected


@pytest.mark.parametrize(
    ("history", "last"), [(0, ["3"]), (1, ["2", "{}", "3"]), (9, ["1", "{}", "2", "{}", "3"])]
)
async def test_history_keeps_the_last_turns(history, last):
    _, bodies = await shown([1, 2, 3], history=history)
    assert contents(bodies[-1]) == last and bodies[-1]["messages"][0]["role"] == "system"


async def test_history_never_leaves_a_result_without_its_call():
    _, bodies = await shown([1, 2, 3], in_turn(calling(("f", "{}"))), tools=[tool("f")], history=1)
    assert [each["role"] for each in bodies[-1]["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]


async def test_images_go_as_parts_from_observations_and_tools(caplog):
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    assert await first_shown({"screen": PNG}, images=True) == [
        {"type": "text", "text": '{"screen": "[image]"}'},
        part,
    ]
    result = {"tool_name": "f", "result": {"content": [{"type": "image", "data": PNG}]}}
    _, bodies = await shown(
        [{}, result], in_turn(calling(("f", "{}"))), tools=[tool("f")], images=True
    )
    answer, pictures = bodies[1]["messages"][-2:]
    assert (answer["role"], answer["content"], pictures["content"][1]) == ("tool", "[image]", part)
    assert PNG in await first_shown({"screen": PNG}) and "--images" in caplog.text


async def test_calls_go_back_with_their_reasoning_as_text_and_under_safe_names():
    tools = [tool("fs.read"), tool("fs_read"), tool("é" * 80)]
    why = {"reasoning_content": "hm", "reasoning_details": [{"type": "reasoning.encrypted"}]}
    reply = calling(("fs_read_2", {"path": "a"}), ("fs_read", "{}"), **why)
    episode, bodies = await shown([{}, {}, {}], in_turn(reply), tools=tools)
    assert [each["function"]["name"] for each in bodies[0]["tools"]] == [
        "fs_read_2",
        "fs_read",
        "_" * 64,
    ]
    assert [step.action.tool_name for step in episode.steps[:2]] == ["fs.read", "fs_read"]
    said = bodies[1]["messages"][2]
    assert said.items() >= why.items()
    assert said["tool_calls"][0]["function"] == {"name": "fs_read_2", "arguments": '{"path": "a"}'}


async def test_a_policy_that_picks_among_replies_goes_on_from_its_pick():
    prompts = {1: [0], 2: [0], 3: [0, 1, 0], 4: [0, 1, 0]}
    replies = in_turn(
        *(
            completion(json.dumps({"guess": n}), choice={"token_ids": [n]}, prompt_token_ids=ids)
            for n, ids in prompts.items()
        )
    )
    async with chat_server(replies) as server, rollout.Pool("builtin:guess", size=1) as pool:
        model = await ModelPolicy.for_pool(pool, "m", base_url=server.url)

        async def first_of_two(episode):
            return [await model(episode), await model(episode)][0]

        async with model, rollout.collect(pool, first_of_two, [{"seed": 1}], max_steps=2) as groups:
            [episode] = (await anext(groups)).episodes
    assert rollout.flatten(episode).completion_ids == [1, 0, 3]
    assert contents(server.bodies[2])[1::2] == contents(server.bodies[3])[1::2] == ['{"guess": 1}']


def with_ids(body):
    count = len(body["messages"])
    ids = {"token_ids": [count] * 20, "logprobs": {"content": [{"logprob": -1}] * 20}}
    prompt = [n // 20 * 2 for n in range(20, count * 10 + 10)]
    return completion("{}" if count % 8 else "oops", choice=ids, prompt_token_ids=prompt)


@pytest.mark.parametrize("history", [None, 2])
async def test_a_row_grows_linearly_and_gives_the_turns_back(history):
    sizes = []
    for length in 20, 200:
        seen = [{"text": f"seen {n} " * 9} for n in range(length)]
        episode, _ = await shown(seen, with_ids, reprompts=1, history=history, system="ONCE")
        episode.outcome = "done"
        row = to_row("run", episode, episode)
        sizes.append(len(text := row.model_dump_json()))
        again = to_episode(type(row).model_validate_json(text))
        assert again.turns == episode.turns == pickle.loads(pickle.dumps(episode)).turns
        assert rollout.training_rows(again) == rollout.training_rows(episode)
        assert (text.count("ONCE"), text.count(seen[3]["text"])) == (1, 2)
    assert sizes[1] < 11 * sizes[0]


async def test_show_prompt_sends_nothing_and_a_template_may_be_a_file(tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ meta.q }}\r\n{{ observation.low }}\r\n")
    (tmp_path / "tasks.csv").write_text("seed,q\n3,\x1b[31mWhich?\n")
    async with chat_server(halving) as server:
        command = ["run", "--model", "m", "--base-url", server.url, "--show-prompt", "--out", "out"]
        command += ["--tasks", "tasks.csv", "--meta", "q", "--template-file", "t.jinja"]
        done = await anyio.to_thread.run_sync(lambda: runs.rollout(*command, cwd=tmp_path))
        as_json = await anyio.to_thread.run_sync(
            lambda: runs.rollout(*command, "--json", cwd=tmp_path)
        )
    assert "[user]\n\\x1b[31mWhich?\n1\n" in done.stdout
    assert contents(json.loads(as_json.stdout)) == ["\x1b[31mWhich?\n1"]
    assert not server.bodies and not (tmp_path / "out").exists()


async def test_a_resume_holds_the_prompt_to_what_it_was_and_refuses_older_rules(tmp_path):
    async with chat_server(halving) as server:
        policy = {"model": "m", "base_url": server.url, "template": "{{ observation }}"}
        await rollout.run(policy=policy, episodes=1, out=tmp_path)
        assert (
            to_episode(next(iter(read_rows(tmp_path)))).turns[0].messages
            == server.bodies[0]["messages"]
        )
        with pytest.raises(UsageError, match="history was unset"):
            await rollout.run(policy=policy | {"history": 1}, episodes=2, out=tmp_path)
        manifest = json.loads((tmp_path / "run.json").read_text())
        del manifest["cells"][0]["keeps_turns"]
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        with pytest.raises(UsageError, match="older rules"):
            await rollout.run(policy=policy, episodes=2, out=tmp_path)


async def test_a_policy_that_keeps_only_the_action_still_has_a_budget_and_a_linear_row():
    async with chat_server(in_turn("{}")) as server, rollout.Pool(DICE, size=1) as pool:
        model = await ModelPolicy.for_pool(pool, "m", base_url=server.url, episode_tokens=30)

        async def bare(episode):
            return (await model(episode)).action

        async with model, rollout.collect(pool, bare, [{}], max_steps=50) as groups:
            [episode] = (await anext(groups)).episodes
    assert (len(episode.steps), len(to_row("", episode, episode).messages)) == (10, 20)


async def test_two_tries_with_no_text_are_stored_apart():
    replies = (completion("", message={"reasoning": each}, usage=None) for each in ("one", "two"))
    episode, _ = await play(in_turn(*replies), reprompts=1)
    assert to_episode(to_row("", episode, episode)).turns == episode.turns


async def test_several_results_at_the_edge_of_history_are_one_message():
    reply = in_turn(calling(("f", "{}"), ("f", "{}")))
    _, bodies = await shown([*range(7)], reply, tools=[tool("f")], history=1)
    assert contents(bodies[-1]) == ["3\n\n4", "", "5", "6"]
