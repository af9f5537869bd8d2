"""Getting an action from a reply, asking again, and budgets."""

import json

import pytest
from aiohttp import web

import rollout
from rollout import Adapter, EndEpisode, InvalidAction, UsageError
from rollout.testing import FaultRelay
from rollout_envs.adapters.model_text import code_action
from rollout_envs.adapters.tools import CallTool
from rollout_envs.builtin.cue import CueAdapter
from tests.support import runs
from tests.support.chat_server import chat_server, completion, halving
from tests.support.hosts import DICE
from tests.support.mcp_server import mcp_url
from tests.support.model_play import SAY, calling, in_turn, play, shown, tool

GUESS = '{"guess": 50}'


@pytest.mark.parametrize(
    "text",
    [
        '<think>Perhaps {"guess": 3}? No.</think>I pick fifty.',
        '<think>Perhaps {"guess": 3}? No',
        'Perhaps {"guess": 3}? No.</think>I pick fifty.',
        '[THINK]{"guess": 3}[/THINK]',
        'First {"guess": 3}, but better {"guess": 5',
        'First {"guess": 3}, but better {"guess": five}',
        "First {\"guess\": 3}, but better {'guess': 5}",
        'First {"guess": 3}, but better {guess: 5}',
        'First {"guess": 3}, but better {',
        'First {"guess": 3}, but better {guess',
        'First {"guess": 3}, but better {\u201cguess\u201d: 5}',
        '{final: 50, rejected: {"guess": 3}}',
        '{"guess": 50, oops "tried": [1, {"guess": 3}]}',
    ],
)
async def test_a_draft_is_never_played(text):
    episode, _ = await play(in_turn(text), forfeit_reward=-1)
    assert (episode.steps, episode.reward, episode.turns[0].text) == ([], -1, text)
    with pytest.raises(InvalidAction):
        Adapter().parse(text)


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ('<think>{"a": 1}</think>{"a": 2}', {"a": 2}),
        ('{"a": 2}<think>or {"a": 1}', {"a": 2}),
        ('{"a": oops} I mean {"a": 2}. That is {x | x > 1}.', {"a": 2}),
        ('{"a": 2} That halves {x: 1 <= x <= 9}.', {"a": 2}),
        ('<think>so</think>So: {"a": "use <think> tags"}', {"a": "use <think> tags"}),
        ('{"a": "end with </think>"}', {"a": "end with </think>"}),
        (r'{"a": "\boxed{1}"} I mean {"a": "\\boxed{\\frac12}"}', {"a": r"\boxed{\frac12}"}),
        (r'{"a": "x\neq1 = 2\neq = 3\n\ttext = 4"}', {"a": "x\neq1 = 2\neq = 3\n\ttext = 4"}),
        (r'{"a": "if x:\n\tan = 1\n\t\times = 2"}', {"a": "if x:\n\tan = 1\n\t\times = 2"}),
    ],
)
def test_the_answer_is(text, action):
    assert Adapter().parse(text) == action


@pytest.mark.parametrize(
    "latex",
    [
        r"\boxed{\frac{1}{2}}",
        r"3 \times 4",
        r"\text{cm}",
        r"x \neq 0",
        r"\\left(1\right)",
        r"\pi",
        r"\tanh x",
        r"x\neq0",
    ],
)
def test_latex_with_single_backslashes_is_no_valid_action(latex):
    written = f'{{"answer": "{latex}"}}'
    with pytest.raises(InvalidAction):
        Adapter().parse(written)
    with pytest.raises(InvalidAction):
        CallTool.from_openai({"name": "submit", "arguments": written})
    assert Adapter().parse(json.dumps({"answer": latex})) == {"answer": latex}


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (completion(None, message={"reasoning_content": GUESS}), "only reasoning"),
        (completion("", choice={"finish_reason": "content_filter"}), "content_filter"),
        (
            completion("<think>so", choice={"finish_reason": "length"}),
            "max_tokens, in its reasoning",
        ),
    ],
)
async def test_a_forfeit_says_why(reply, words):
    episode, _ = await play(in_turn(reply), max_tokens=3)
    assert episode.outcome == "truncated" and words in str(episode.error)


@pytest.mark.parametrize("half", [b"\\ud83c", b"\xf0\x9f"])
async def test_half_an_emoji_plays(half):
    body = json.dumps(completion(f"HALF {GUESS}")).encode().replace(b"HALF", half)
    episode, bodies = await play(lambda _: web.Response(body=body), playing={"max_steps": 2})
    assert len(episode.steps) == 2 and bodies[1]["messages"][2]["content"].startswith("\ufffd")


async def test_plain_text_is_sent_as_it_is_if_asked_and_a_forfeit_says_so():
    said = '<think>hm</think> My guess is [10]. {"x": 1}'
    episode, [body] = await shown([{}], in_turn(said), schema=SAY, plain_text=True)
    assert episode.steps[0].action == {"message": 'My guess is [10]. {"x": 1}'}
    assert "JSON" not in body["messages"][0]["content"]
    with pytest.raises(EndEpisode, match="--plain-text"):
        await shown([{}], in_turn("My guess is [10]."), schema=SAY)
    with pytest.raises(EndEpisode, match="cut at max_tokens"):
        cut = completion("My gu", choice={"finish_reason": "length"})
        await shown([{}], in_turn(cut), schema=SAY, plain_text=True, max_tokens=3)
    with pytest.raises(UsageError, match="one string"):
        await play(halving, plain_text=True)


async def test_a_reprompt_gives_the_parsers_reason_and_the_envs():
    replies = in_turn("fifty", '{"guess": "fifty"}', GUESS, "no", "no", "no")
    episode, bodies = await play(replies, reprompts=2, seed=1, forfeit_reward=-1)
    assert [(turn.step, bool(turn.error)) for turn in episode.turns] == [
        *[(0, True), (0, True), (0, False)],
        *[(1, True)] * 3,
    ]
    assert "no JSON object" in bodies[1]["messages"][-1]["content"]
    assert "valid integer" in bodies[2]["messages"][-1]["content"]
    assert [turn.messages for turn in episode.turns] == [body["messages"] for body in bodies]
    assert bodies[3]["messages"][:6] == bodies[2]["messages"]
    assert len({body["seed"] for body in bodies}) == 6
    assert (len(episode.steps), episode.reward) == (1, -1)
    assert episode.usage == {"prompt": 60, "completion": 18}


async def test_a_broken_call_is_reprompted_in_a_chat_that_servers_take():
    replies = in_turn(calling(("f", "{oops")), calling(("f", "{}")))
    episode, bodies = await shown([{}], replies, tools=[tool("f")], reprompts=1)
    assert episode.steps[0].action.tool_name == "f"
    assert not any("tool_calls" in each for each in bodies[1]["messages"])


async def test_structured_sends_a_schema_that_cannot_run_on():
    _, [body, *_] = await play(halving, structured=True)
    asked = body["response_format"]["json_schema"]
    assert asked["strict"] and asked["schema"]["properties"]["guess"]["maximum"] < 2**53
    _, [body] = await shown([{}], schema=SAY, structured=True, max_chars=9)
    asked = body["response_format"]["json_schema"]
    assert asked["schema"]["properties"]["message"]["maxLength"] == 9 and not asked["strict"]
    _, [body] = await shown([{}], schema=SAY, structured=True, provider="deepseek")
    assert body["response_format"] == {"type": "json_object"}
    with pytest.raises(UsageError, match="schema"):
        await shown([{}], structured=True)


@pytest.mark.parametrize("native", [True, False])
async def test_a_tool_episode_can_end_with_an_answer(native):
    call = calling(("lookup", "{}")) if native else '{"tool_name": "lookup", "arguments": {}}'
    scoring = {"metrics": {"right": lambda episode: episode.answer == "It is 42."}}
    replies = in_turn(call, "<think>so</think> It is 42.")
    episode, _ = await play(replies, f"{mcp_url()}/stock", native_tools=native, playing=scoring)
    assert (episode.outcome, episode.error, episode.bonus) == ("done", None, None)
    assert episode.metrics == {"right": 1}

    said = 'It is {"name": "Ada", "parameters": 3}.'
    episode, _ = await play(in_turn(said), f"{mcp_url()}/stock", native_tools=native)
    assert (episode.answer, episode.steps, episode.reward) == (said, [], None)
    cut = calling(("lookup", ""))
    cut["choices"][0]["finish_reason"] = "length"
    for broken in '<tool_call>{"name": "lo', "{'name': 'lookup', 'args': {}}", cut:
        episode, _ = await play(in_turn(broken), f"{mcp_url()}/stock", max_tokens=3)
        assert (episode.outcome, episode.answer, episode.steps) == ("truncated", None, [])


def growing(body):
    usage = {"prompt_tokens": 50 * len(body["messages"]), "completion_tokens": 20}
    return completion("{}", usage=usage)


@pytest.mark.parametrize(
    ("reply", "most"), [(growing, 11), (lambda _: completion("{}", usage=None), 60)]
)
async def test_episode_tokens_ends_an_env_that_is_never_done(reply, most):
    episode, bodies = await play(reply, DICE, episode_tokens=1000, forfeit_reward=-100)
    assert 10 < len(bodies) <= most and "budget" in str(episode.error)
    assert (episode.outcome, episode.reward) == ("truncated", len(bodies))


async def test_usage_counts_failed_requests_and_lost_attempts(openenv_url):
    broken = completion("", choice={"finish_reason": "error"})
    async with FaultRelay(f"{openenv_url}/unseeded") as relay:
        relay.plan(None, None, "after")
        episode, bodies = await play(in_turn(broken, "{}"), relay.url, task={"length": 2})
    assert (episode.attempts, len(episode.turns), len(bodies)) == (2, 2, 4)
    assert episode.usage == {"prompt": 40, "completion": 12}


async def test_run_tokens_stops_a_run_that_can_be_resumed(tmp_path):
    async with chat_server(halving) as server:
        policy = {"model": "m", "base_url": server.url, "run_tokens": 200}
        options = {"episodes": 5, "concurrency": 1, "out": tmp_path}
        [cell] = (await rollout.run(policy=policy, **options)).cells
        assert "200 tokens is spent" in cell.stopped and len(server.bodies) == 16
        assert 0 < cell.finished < 5 and not cell.failed
        [cell] = (await rollout.run(policy=policy | {"run_tokens": 10**6}, **options)).cells
    assert (cell.outcomes, cell.mean_reward, len(runs.rows(tmp_path))) == ({"done": 5}, 1, 5)


def test_code_keeps_the_tags_that_it_mentions():
    code = "def f(s):\n    return s.replace('<think>', '') + <thinking>"
    assert code_action(f"<think>so</think>\n```python\n{code}\n```", "code") == {"code": code}


async def test_a_reply_that_the_budget_cuts_is_a_forfeit():
    cut = completion("Let me", choice={"finish_reason": "length"})
    options = {"max_tokens": 4, "episode_tokens": 4, "reprompts": 1, "forfeit_reward": -5}
    episode, bodies = await play(in_turn(cut), **options)
    assert ([body["max_tokens"] for body in bodies], episode.reward) == ([4, 1], -5)


async def test_an_adapters_own_words_are_kept_or_the_option_is_refused():
    _, [body, *_] = await play(in_turn('{"word": "go"}'), "builtin:cue", structured=True)
    assert body["messages"][0]["content"].startswith(CueAdapter().instructions())
    with pytest.raises(UsageError, match="itself"):
        await play(halving, "builtin:cue", plain_text=True)


@pytest.mark.parametrize(
    ("end", "fix"), [('"so so', "--max-chars"), ("\n\n", "disable_any_whitespace")]
)
async def test_a_structured_reply_that_runs_on_names_its_fix(end, fix):
    cut = completion(f'{{"message": {end}', choice={"finish_reason": "length"})
    with pytest.raises(EndEpisode, match=fix):
        await shown([{}], in_turn(cut), schema=SAY, structured=True, max_tokens=3)
