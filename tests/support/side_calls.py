"""Agents for the trainers' harness tests. They need no SDK, which a trainer's venv may lack."""

import asyncio
import json
import os
import sys
import urllib.request

import aiohttp


async def ask(context, messages, **fields):
    url, key = f"{context.base_url}/chat/completions", f"Bearer {context.api_key}"
    body = {"model": context.model, "messages": messages, **fields}
    async with aiohttp.request("POST", url, json=body, headers={"Authorization": key}) as reply:
        return (await reply.json())["choices"][0]["message"]["content"] if reply.ok else None


def user(text):
    return {"role": "user", "content": text}


async def with_side_calls(context):
    """Play the history env in one chat. Two side calls, sent at once, follow the first step."""
    chat = []
    while not context.done:
        chat.append(user("Add."))
        chat.append({"role": "assistant", "content": await ask(context, chat)})
        await context.step(json.loads(chat[-1]["content"]))
        if len(chat) == 2:
            await asyncio.gather(
                *(ask(context, [user(f"Aside {n}")], max_tokens=n) for n in (3, 5))
            )


async def with_pictures(context):
    """Play in one chat that holds each observation's image, with a side call that has none."""
    chat = []
    while not context.done:
        shown = [{"type": "image_url", "image_url": {"url": url}} for url in context.images]
        chat.append(user([{"type": "text", "text": "Look."}, *shown]))
        chat.append({"role": "assistant", "content": await ask(context, chat)})
        await context.step({"word": "red"})
    await ask(context, [user("Aside")])


async def odd_ones(context):
    """By its task's `kind`, it calls no model, crashes, or sends a side call that is too long."""
    kind = context.task["seed"] % 3
    if kind == 1:
        await ask(context, [user("Add.")])
        raise RuntimeError("the agent crashed")
    if kind == 2:
        await ask(context, [user("Add.")])
        await ask(context, [user(" a" * 850)])
    while not context.done:
        await context.step({"add": 1})


def assert_has_three_rows(episode, rows):
    """`rows` holds the ids that the trainer would train on, for each row of `with_side_calls`."""
    side = [turn for turn in episode.turns if "Aside" in turn.messages[0]["content"]]
    assert sorted(len(turn.completion_ids) for turn in side) == [3, 5]
    main = [turn for turn in episode.turns if turn.messages[0]["content"] == "Add."]
    assert len(main) == len(episode.steps) > 1
    expected = [[token for turn in main for token in turn.completion_ids]]
    assert sorted(rows) == sorted(expected + [list(turn.completion_ids) for turn in side])


if __name__ == "__main__":
    body = json.dumps({"model": "any", "messages": [user(sys.stdin.read())]}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as reply:
        print(json.load(reply)["choices"][0]["message"]["content"])
