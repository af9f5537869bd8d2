"""An agent that is a function gets its episode, the right outcome, and an end."""

import asyncio
import contextvars
import gc
import json
import pickle
import resource
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import aiohttp
import anyio
import openai
import pytest
from aiohttp import web

import rollout
from rollout import Harness, InvalidAction, UsageError
from rollout.agents.harness import attempt
from rollout.episodes.rules import Rules, is_cut, is_forfeit
from rollout.testing import FaultRelay
from tests.support.chat_server import chat_server, halving
from tests.support.harness_play import (
    agent_threads,
    ask,
    ask_async,
    halve,
    harnessed,
    play,
    win,
)
from tests.support.history import collect_all, is_genuine, seeds
from tests.support.mcp_server import mcp_url
from tests.support.model_play import in_turn
from tests.support.processes import free_port, until
from tests.support.scripted import observation, scripted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NOWHERE = "http://127.0.0.1:1/v1"


def failing(status, message="no", code=None):
    return web.json_response({"error": {"message": message, "code": code}}, status=status)


def too_long():
    return failing(400, "maximum context length exceeded", "context_length_exceeded")


async def call_step(context, action):
    call = {"id": 1, "method": "tools/call", "params": {"name": "step", "arguments": action}}
    async with aiohttp.request("POST", context.mcp_url, json=call, raise_for_status=True) as reply:
        return (await reply.json())["result"]["content"][0]["text"]


def chat_of(context):
    return [
        {"role": "system", "content": context.instructions},
        {"role": "user", "content": context.text},
    ]


def sync_agent(context):
    while not context.done:
        context.step(context.parse(ask(context, chat_of(context))))
    return "won"


async def async_agent(context):
    while not context.done:
        await context.step(context.parse(await ask_async(context, chat_of(context))))
    return "won"


@pytest.mark.parametrize("agent", [sync_agent, async_agent, lambda context: async_agent(context)])
async def test_a_short_agent_plays_an_env_and_every_call_is_a_turn(agent):
    episode, bodies = await play(agent)
    assert (episode.outcome, episode.reward, episode.answer) == ("done", 1, "won")
    assert [turn.step for turn in episode.turns] == list(range(len(episode.steps)))
    assert [list(turn.messages) for turn in episode.turns] == [each["messages"] for each in bodies]
    assert '"guess"' in bodies[0]["messages"][0]["content"]
    assert episode.timing["model"] > 0 and episode.timing["env"] > 0


async def test_the_context_holds_the_task_but_no_meta_and_its_repr_no_key():
    seen = []

    def agent(context):
        seen.extend([context, context.text, context.step(halve(context)), context.text])

    task, template = {"seed": 1, "solution": 18}, "Turn {{ turn }}: {{ observation.hint }}"
    await play(agent, task=task, playing={"meta": ["solution"]}, template=template)
    context, first, result, second = seen
    assert (context.task, context.prompt, context.tools) == ({"seed": 1}, [], [])
    assert (first, second) == ("Turn 1: guess the number", "Turn 2: lower")
    assert result == rollout.StepResult(context.observation, 0.0, False)
    assert context.api_key not in repr(context)


@pytest.mark.parametrize("in_threads", [False, True])
async def test_steps_at_once_are_played_in_turn_and_each_gets_its_own_result(
    openenv_url, in_threads
):
    actions = [{"add": number, "echo": number} for number in range(6)]

    def with_threads(context):
        with ThreadPoolExecutor(6) as threads:
            return [each.observation["echo"] for each in threads.map(context.step, actions)]

    async def with_tasks(context):
        results = await asyncio.gather(*map(context.step, actions))
        return [each.observation["echo"] for each in results]

    agent = with_threads if in_threads else with_tasks
    episode, _ = await play(agent, env=openenv_url, task={"seed": 1, "length": 6})
    assert episode.outcome == "done" and is_genuine(episode)
    assert json.loads(episode.answer) == list(range(6))


async def test_the_key_is_not_stored_if_the_agent_returns_or_raises_it(tmp_path):
    keys = []

    def agent(context):
        keys.append(context.api_key)
        if context.task["seed"]:
            raise KeyError(f"key_{context.api_key}")
        win(context)
        return {"url": context.mcp_url, "other": threading.Lock()}

    harness = Harness(agent, "m", base_url=NOWHERE)
    await rollout.run("builtin:guess", harness, tasks=seeds(2), out=tmp_path)
    stored = "".join(each.read_text() for each in tmp_path.rglob("*.json*"))
    assert "/***/mcp" in stored and "key_***" in stored and "<lock>" in stored
    assert len(set(keys)) == 2 and not any(key[3:] in stored for key in keys)


async def test_the_key_is_not_in_the_cause_of_an_error():
    def agent(context):
        raise ValueError("no tools") from OSError(context.mcp_url)

    episode, _ = await play(agent)
    logged = "".join(traceback.format_exception(episode.error))
    assert "no tools" in logged and "sk-" not in logged


def crashing(context):
    context.step(halve(context))
    raise KeyError("mine")


async def exiting(context):
    sys.exit(2)


async def cancelling(context):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("agent", "said"), [(crashing, "mine"), (exiting, "SystemExit"), (cancelling, "Cancelled")]
)
async def test_a_crash_leaves_the_episode_open(agent, said):
    episode, _ = await play(agent, playing={"penalty": -1})
    assert (episode.outcome, episode.reward) == ("policy_error", None)
    assert said in str(episode.error)


@pytest.mark.parametrize("steps", [0, 1])
async def test_returning_early_is_a_forfeit_that_keeps_the_answer(steps):
    def agent(context):
        for _ in range(steps):
            context.step(halve(context))
        return "I give up"

    episode, _ = await play(agent, forfeit_reward=-2)
    assert is_forfeit(episode) and (episode.reward, episode.answer) == (-2, "I give up")


@pytest.mark.parametrize(("steps", "answer"), [(0, "42"), (1, "42"), (1, None), (0, None)])
async def test_returning_is_the_final_answer_in_an_env_with_tools(steps, answer):
    def agent(context):
        assert "send" in [each["function"]["name"] for each in context.tools]
        for _ in range(steps):
            context.step({"tool_name": "send", "arguments": {"word": "hi"}})
        return answer

    episode, _ = await play(agent, env=f"{mcp_url()}/stock")
    if steps or answer:
        assert (episode.outcome, episode.answer) == ("done", answer or "")
    else:
        assert is_forfeit(episode)


@pytest.mark.parametrize(
    ("reprompts", "outcome"), [(0, "truncated"), (1, "truncated"), (2, "done")]
)
async def test_a_refused_action_is_a_forfeit_after_the_reprompts(reprompts, outcome):
    told = []

    def agent(context):
        while not context.done:
            for _ in range(2):
                try:
                    context.step({"guess": "many"})
                except InvalidAction as error:
                    told.append(str(error))
            context.step(halve(context))

    episode, _ = await play(agent, reprompts=reprompts)
    assert episode.outcome == outcome and is_forfeit(episode) == (outcome == "truncated")
    assert len(told) == reprompts * max(len(episode.steps), 1)
    assert all("the env refused the action" in each for each in told)


async def in_a_task_group(context):
    async with asyncio.TaskGroup() as group:
        group.create_task(async_agent(context))


@pytest.mark.parametrize("agent", [sync_agent, in_a_task_group])
async def test_a_reply_with_no_action_is_a_forfeit(agent):
    episode, _ = await play(agent, in_turn("I would rather not."))
    assert is_forfeit(episode) and "no valid action" in str(episode.error)


async def test_after_the_end_an_agent_may_call_the_model_but_not_step(openenv_url):
    def agent(context):
        results = [context.step({"add": 1}), context.step({"add": 1})]
        assert [(each.done, each.truncated) for each in results] == [(False, False), (True, True)]
        with pytest.raises(UsageError, match="over"):
            context.step({"add": 1})
        return ask(context)

    episode, _ = await play(agent, in_turn("Two."), openenv_url, playing={"max_steps": 2})
    assert (episode.outcome, len(episode.steps), episode.answer) == ("truncated", 2, "Two.")
    assert not is_forfeit(episode) and [turn.step for turn in episode.turns] == [2]


async def test_an_answer_does_not_hide_a_cut_at_the_default_limit():
    episode, _ = await play(lambda it: it.step(halve(it)).done, playing={"max_steps": 1})
    Rules(max_steps=1, max_steps_given=False).charge(episode)
    assert episode.answer == "true" and is_cut(episode)


def chattering(context):
    while True:
        with suppress(Exception):
            ask(context)


def stepping(context):
    while True:
        with suppress(Exception):
            context.step({"guess": 1})


@pytest.mark.parametrize(
    ("then", "calls"), [(chattering, attempt.MAX_CALLS_AFTER_THE_END), (stepping, 0), (crashing, 0)]
)
async def test_what_an_agent_does_after_done_does_not_change_the_outcome(then, calls, monkeypatch):
    monkeypatch.setattr(attempt, "SECONDS_AFTER_THE_END", 0.1 if then is stepping else 60)
    episode, bodies = await play(lambda context: (win(context), then(context)))
    assert (episode.outcome, episode.reward, episode.error) == ("done", 1, None)
    assert len(episode.turns) == len(bodies) == calls and episode.steps[-1].done


async def test_an_agent_that_never_stops_calling_is_stopped(monkeypatch):
    monkeypatch.setattr(attempt, "MAX_CALLS_FOR_A_STEP", 4)
    episode, bodies = await play(chattering)
    assert episode.outcome == "policy_error" and "without a step" in str(episode.error)
    assert len(episode.turns) == len(bodies) == 4


async def test_the_token_budget_ends_the_episode_and_replaces_the_bound_on_calls(monkeypatch):
    monkeypatch.setattr(attempt, "MAX_CALLS_FOR_A_STEP", 2)
    episode, bodies = await play(chattering, episode_tokens=12)
    assert episode.outcome == "truncated" and "budget" in str(episode.error)
    assert len(episode.turns) == len(bodies) > 2


async def test_a_spent_run_stops_the_job_whatever_the_agent_does():
    with pytest.raises(UsageError, match="tokens is spent"):
        await play(chattering, run_tokens=20)


def spinning(context):
    while True:
        with suppress(Exception):
            time.sleep(0.01)


async def deaf(context):
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)


@pytest.mark.parametrize("agent", [spinning, deaf, "sleep 300"])
async def test_an_agent_that_hangs_times_out_and_is_ended(agent):
    episode, _ = await play(agent, agent_timeout=0.05)
    assert episode.outcome == "policy_error" and "--agent-timeout" in str(episode.error)


async def test_a_thread_that_is_blocked_in_c_does_not_hold_up_the_job():
    blocked, went_on = threading.Lock(), []
    blocked.acquire()

    def agent(context):
        blocked.acquire()
        went_on.append(True)

    async with harnessed(agent, agent_timeout=0.05) as (pool, harness, _):
        [episode] = await collect_all(pool, seeds(1), harness)
        assert [each.daemon for each in agent_threads()] == [True]
        blocked.release()
    assert episode.outcome == "policy_error" and not went_on


@pytest.mark.slow
async def test_time_in_a_call_or_a_step_is_not_the_agents(openenv_url):
    async def slow(body):
        await asyncio.sleep(3.1)
        return "Yes."

    async def agent(context):
        await asyncio.gather(ask_async(context), context.step({"sleep": 0.1}))
        await context.step({"sleep": 3.1})

    await play(lambda context: ask(context))  # the SDK imports much at its first call
    task = {"seed": 1, "length": 2}
    episode, _ = await play(agent, slow, openenv_url, task=task, agent_timeout=3)
    assert episode.outcome == "done"


@pytest.mark.slow
async def test_policy_timeout_counts_the_model_but_not_our_queue():
    limiter, released = anyio.Semaphore(1), asyncio.Event()

    async def agent(context):
        await limiter.acquire()
        calls = asyncio.gather(ask_async(context), ask_async(context))
        await until(lambda: limiter.statistics().tasks_waiting == 2)
        await context.step(halve(context))  # the waits go on into the policy's next call
        await asyncio.sleep(3.1)
        limiter.release()
        await calls
        await context.step(halve(context))
        await ask_async(context, [{"role": "user", "content": "hang"}])

    async def answer(body):
        if body["messages"][0]["content"] == "hang":
            await released.wait()
        return "Yes."

    async with harnessed(agent, answer, limiter=limiter) as (pool, harness, _):
        [episode] = await collect_all(pool, [{"seed": 1}], harness, policy_timeout=3)
        released.set()
    assert (episode.outcome, len(episode.steps), len(episode.turns)) == ("policy_error", 2, 2)
    assert "--policy-timeout" in str(episode.error)


def swallowing(context):
    with suppress(openai.OpenAIError):
        ask(context)
    win(context)


@pytest.mark.parametrize("status", [500, 401, 400])
async def test_a_failure_that_the_agent_swallows_leaves_the_episode_open(status):
    episode, bodies = await play(swallowing, lambda body: failing(status))
    assert (episode.outcome, episode.reward, episode.steps) == ("policy_error", None, [])
    assert f"HTTP {status}" in str(episode.error)
    assert len(bodies) == (3 if status == 500 else 1)  # our tries, and none of the SDK's


@pytest.mark.parametrize(("lingers", "reward"), [(False, 1), (True, None)])
async def test_a_score_that_may_need_the_answer_of_a_stopped_agent_is_unknown(
    lingers, reward, monkeypatch
):
    async def agent(context):
        while not context.done:
            await context.step(halve(context))
        if lingers:
            await asyncio.Event().wait()
        return "found"

    monkeypatch.setattr(attempt, "SECONDS_AFTER_THE_END", 0.1 if lingers else 60)
    scores = {"score": lambda episode: episode.answer == "found", "metrics": {"paid": "sum"}}
    episode, _ = await play(agent, playing=scores)
    assert (episode.outcome, episode.reward, episode.metrics) == ("done", reward, {"paid": 1})
    assert lingers == ("before it gave its answer" in str(episode.error))


@pytest.mark.parametrize(
    ("calls", "limits", "options", "remedy"),
    [
        (0, {"max_steps": 1}, {}, "--agent-timeout"),
        (6, {}, {"agent_timeout": 60}, "within 5 calls"),
        (4, {}, {"agent_timeout": 60, "episode_tokens": 5}, "--episode-tokens"),
        (6, {"max_steps": 1}, {"agent_timeout": 60}, None),
    ],
)
async def test_a_missing_answer_is_put_down_to_what_stopped_the_agent(
    calls, limits, options, remedy, monkeypatch
):
    async def agent(context):
        while not context.done:
            await context.step(halve(context))
        for _ in range(calls):
            await ask_async(context)
        await asyncio.Event().wait()

    monkeypatch.setattr(attempt, "SECONDS_AFTER_THE_END", 0.1)
    playing = {"score": lambda episode: episode.answer == "found", **limits}
    episode, _ = await play(agent, playing=playing, **options)
    assert episode.reward == (None if remedy else 0)
    assert remedy in str(episode.error) if remedy else not episode.score_errors


async def test_a_finished_episode_is_freed_without_the_garbage_collector():
    async def agent(context):
        await context.step({"guess": 0})

    gc.disable()
    try:
        kept = weakref.ref((await play(agent, playing={"max_steps": 1}))[0])
        assert kept() is None
    finally:
        gc.enable()


async def test_a_provider_that_fails_after_done_leaves_the_answer_and_the_episode_unknown():
    episode, _ = await play(lambda it: (win(it), swallowing(it)), lambda body: failing(500))
    assert (episode.outcome, episode.reward) == ("policy_error", None)


async def test_a_request_that_is_refused_after_done_leaves_the_episode_open():
    def agent(context):
        win(context)
        with suppress(openai.BadRequestError):
            return ask(context)
        return "a fallback"

    episode, _ = await play(agent, lambda body: failing(400))
    assert (episode.outcome, episode.reward) == ("policy_error", None)


async def test_a_wrong_key_that_the_agent_swallows_leaves_the_episode_open():
    def agent(context):
        context.api_key = "another"
        swallowing(context)

    episode, bodies = await play(agent)
    assert (episode.outcome, episode.reward, bodies) == ("policy_error", None, [])


@pytest.mark.parametrize("client", ["model", "mcp"])
async def test_a_client_from_an_earlier_episode_leaves_the_episode_open(client):
    contexts = []

    async def agent(context):
        contexts.append(context)
        with suppress(openai.OpenAIError, aiohttp.ClientError):
            await ask_async(contexts[0] if client == "model" else context)
            await call_step(contexts[0], {"guess": 50})
        while client == "model" and not context.done:
            await context.step(halve(context))

    async with harnessed(agent, pool={"size": 1}) as (pool, harness, _):
        first, second = await collect_all(pool, seeds(2), harness)
    assert first.reward is not None and (second.outcome, second.reward) == ("policy_error", None)
    assert "an earlier episode" in str(second.error)


@pytest.mark.parametrize("first", ["is hung up", "is left waiting", "is parallel"])
async def test_an_mcp_call_that_is_sent_again_is_one_step(openenv_url, monkeypatch, first):
    monkeypatch.setattr(attempt, "_RESENT_AFTER", 0 if first == "is left waiting" else 60)
    calls, released, act = [], asyncio.Event(), attempt.Attempt.act

    async def counting(self, action):
        calls.append(action)
        return await act(self, action)

    async def agent(context):
        sent = [asyncio.create_task(call_step(context, {"add": 1}))]
        await until(lambda: calls)
        if first == "is hung up":
            sent.pop().cancel()
            await until(lambda: context._episode.redrawn)
        sent.append(asyncio.create_task(call_step(context, {"add": 1})))
        await until(lambda: len(calls) == 2)
        released.set()
        results = await asyncio.gather(*sent)
        await call_step(context, {"add": 1})
        return len(set(results))

    async def slow(episode):
        decision = await harness(episode)
        await released.wait()
        return decision

    monkeypatch.setattr(attempt.Attempt, "act", counting)
    async with harnessed(agent, env=openenv_url) as (pool, harness, _), harness:
        [episode] = await collect_all(pool, seeds(1, length=9), slow)
    expected = (3, "2", False) if first == "is parallel" else (2, "1", True)
    assert (len(episode.steps), episode.answer, episode.redrawn) == expected


async def test_mcp_shows_neither_the_reward_nor_the_metadata():
    hidden = {"metadata": {"solution": "hidden"}}
    last = observation({"hint": "last", **hidden}, reward=0.375, done=True, **hidden)

    async def agent(context):
        return context.text + await call_step(context, {"reply": last})

    async with scripted() as env:
        episode, _ = await play(agent, env=env.url, task={"hint": "first", **hidden})
    assert episode.reward == 0.375 and "first" in episode.answer and "last" in episode.answer
    assert "hidden" not in episode.answer and "375" not in episode.answer


async def test_a_harness_raises_a_low_limit_on_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        episode, _ = await play(lambda _: resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert int(episode.answer) > min(0.8 * hard, 10_000)


async def test_a_refused_request_is_forgiven_once_a_later_one_succeeds():
    def agent(context):
        with pytest.raises(openai.BadRequestError, match="no such field"):
            ask(context)
        return sync_agent(context)

    first = [failing(400, "no such field")]
    episode, _ = await play(agent, lambda body: first.pop() if first else halving(body))
    assert (episode.outcome, episode.reward) == ("done", 1)


async def test_a_request_that_the_proxy_refuses_leaves_the_episode_open_too():
    def agent(context):
        with suppress(openai.BadRequestError):
            ask(context, messages="not a list")

    episode, bodies = await play(agent)
    assert (episode.outcome, bodies) == ("policy_error", [])


@pytest.mark.parametrize("then", ["raise", "return", "step"])
async def test_a_full_context_is_a_forfeit_if_the_agent_ends_on_it(then):
    def agent(context):
        ask(context)
        with pytest.raises(openai.BadRequestError) as raised:
            ask(context)
        assert raised.value.code == "context_length_exceeded"
        if then == "raise":
            raise raised.value
        return win(context) if then == "step" else None

    episode, _ = await play(agent, in_turn("Yes.", too_long()), forfeit_reward=-1)
    assert (is_forfeit(episode), episode.reward) == ((False, 1) if then == "step" else (True, -1))


async def test_a_first_prompt_that_is_too_long_is_not_the_models_fault():
    episode, _ = await play(ask, lambda body: too_long())
    assert episode.outcome == "policy_error"


async def test_a_call_that_the_client_gives_up_is_recorded_and_redraws_the_episode():
    arrived, released = asyncio.Event(), asyncio.Event()

    async def answer(body):
        arrived.set()
        await released.wait()
        return "Late."

    async def agent(context):
        call = asyncio.create_task(ask_async(context))
        await arrived.wait()
        call.cancel()
        await until(lambda: context._episode.redrawn)
        while not context.done:
            await context.step(halve(context))
        asyncio.get_running_loop().call_later(0.05, released.set)

    episode, _ = await play(agent, answer)
    assert (episode.outcome, episode.redrawn) == ("done", True)
    assert [turn.text for turn in episode.turns] == ["Late."]


@pytest.mark.parametrize(("status", "outcome"), [(200, "truncated"), (401, "policy_error")])
async def test_an_agent_that_quits_on_its_own_timeout_is_not_simply_a_forfeit(status, outcome):
    arrived, contexts = asyncio.Event(), []

    async def answer(body):
        arrived.set()
        await until(lambda: contexts[0].done)
        return "Late." if status == 200 else failing(status)

    async def agent(context):
        contexts.append(context)
        call = asyncio.create_task(ask_async(context))
        await arrived.wait()
        call.cancel()

    episode, _ = await play(agent, answer)
    assert (episode.outcome, episode.redrawn) == (outcome, True)


async def test_a_lost_episode_gets_a_new_agent_and_the_old_key_is_dead(openenv_url):
    contexts = []

    async def agent(context):
        contexts.append(context)
        await ask_async(context)
        if len(contexts) == 1:
            relay.plan("after")
        else:
            with pytest.raises(openai.AuthenticationError):
                await ask_async(contexts[0])
        while not context.done:
            await context.step({"add": 1})

    with FaultRelay(openenv_url) as relay:
        pool = {"adapter": rollout.Adapter(replayable=False), "size": 1}
        episode, _ = await play(agent, env=relay.url, pool=pool)
    assert (episode.outcome, episode.attempts, len(episode.turns)) == ("done", 2, 1)
    assert is_genuine(episode) and episode.usage["completion"] == 2 * 3


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("phase", ["own work", "call", "step", "after done"])
async def test_cancelling_the_job_in_any_phase_leaves_nothing(openenv_url, phase, is_async):
    reached, released = [], asyncio.Event()
    action = {"sleep": 0.5 if phase == "step" else 0}

    async def answer(body):
        reached.append(True)
        await released.wait()
        return "Late."

    def plain(context):
        reached.append(True) if phase in ("own work", "step") else None
        context.step(action) if phase in ("step", "after done") else None
        spinning(context) if phase == "own work" else ask(context)

    async def awaiting(context):
        reached.append(True) if phase in ("own work", "step") else None
        await context.step(action) if phase in ("step", "after done") else None
        await (asyncio.Event().wait() if phase == "own work" else ask_async(context))

    agent = awaiting if is_async else plain
    async with harnessed(agent, answer, openenv_url) as (pool, harness, _):
        job = asyncio.create_task(collect_all(pool, seeds(3, length=1), harness))
        await until(lambda: len(reached) >= 3)
        job.cancel()
        with pytest.raises(asyncio.CancelledError):
            await job
        released.set()


async def test_a_blocking_client_in_an_async_agent_stops_the_job_at_once():
    async def agent(context):
        assert await asyncio.to_thread(ask, context)
        await asyncio.to_thread(context.step, halve(context))
        with suppress(BaseException):
            ask(context)

    with pytest.raises(UsageError, match="AsyncOpenAI"):
        await play(agent)


async def test_an_agent_has_the_jobs_context_variables_and_bypasses_an_http_proxy(monkeypatch):
    name = contextvars.ContextVar("name")
    name.set("mine")
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("no_proxy", "")
    episode, _ = await play(lambda context: sync_agent(context) and name.get())
    assert (episode.outcome, episode.answer) == ("done", "mine")


async def test_another_policy_can_wrap_a_harness_and_one_played_by_hand_is_ended():
    async with harnessed(sync_agent) as (pool, _, server):
        async with await Harness.for_pool(pool, sync_agent, "m", base_url=server.url) as harness:

            async def wrapper(episode):
                return await harness(episode)

            [episode] = await collect_all(pool, seeds(1), wrapper)
            assert (await harness(rollout.Episode({}, first=episode.first))).action == {"guess": 50}
            assert agent_threads()
        assert not agent_threads()
    assert (episode.outcome, episode.answer) == ("done", "won")


async def test_a_copy_for_a_worker_pickles_and_plays():
    async with chat_server(halving) as server, rollout.Pool("builtin:guess", size=1) as pool:
        harness = Harness(sync_agent, "m", base_url=server.url, concurrency=2)
        copied = pickle.loads(pickle.dumps(harness.copy_for_worker(None, 2)))
        [episode] = await collect_all(pool, seeds(1), copied)
    assert episode.reward == 1 and repr(copied).startswith("Harness(sync_agent, 'm'")


@pytest.mark.parametrize(
    ("agent", "options", "said"),
    [
        (win, {"history": 2}, "history does not apply.*its own chat"),
        (win, {"structured": True}, "structured does not apply"),
        (win, {"agent_env": "A"}, "agent_env does not apply"),
        ("cat", {"plain_text": True}, "MCP"),
        ("", {}, "starts with a program"),
        ("A=1 cat", {}, "starts with a program"),
        ("cat 'a", {}, "quotes"),
        (None, {}, "a function of its context"),
    ],
)
def test_a_bad_agent_or_an_option_that_it_cannot_use_is_refused(agent, options, said):
    with pytest.raises(UsageError, match=said):
        Harness(agent, "m", base_url=NOWHERE, **options)
