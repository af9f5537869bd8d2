"""The agent's own CPU a turn, against a stand-in for a model that answers at once."""

import asyncio
import json
import time
from typing import Any

import rollout
from tests.support.model_server import MODEL
from tests.support.processes import Server

from .table import at_most, show

REPLY = 'I will halve the range, which leaves the fewest numbers. {"guess": 50}'
SEEN = {"hint": "the number is higher than that", "low": 1, "high": 100, "turns_left": 7}


def stand_in() -> Any:
    # Here, or the measured process would pay to collect garbage among its many objects.
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).encode(f"{REPLY}<|im_end|>")
    scores = {"token_logprobs": [-0.5] * len(ids)}
    replies = {
        "/v1/models": {"data": [{"max_model_len": 10**6}]},
        "/v1/completions": {"choices": [{"token_ids": ids, "logprobs": scores}]},
        "/v1/chat/completions": {
            "choices": [{"message": {"content": REPLY}}],
            "usage": {"prompt_tokens": 100, "completion_tokens": len(ids)},
        },
    }

    async def app(scope: Any, receive: Any, send: Any) -> None:
        while scope["type"] == "http" and (await receive()).get("more_body"):
            pass
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            body = json.dumps(replies.get(scope["path"], {})).encode()
            await send({"type": "http.response.body", "body": body})

    return app


async def seconds_a_turn(url: str, episodes: int, turns: int, **options: Any) -> float:
    async def play(policy: rollout.ModelPolicy, length: int) -> None:
        episode = rollout.Episode({}, first=rollout.StepResult(SEEN))
        for _ in range(length):
            decision = await policy(episode)
            episode.steps.append(rollout.Step(decision.action, SEEN, 0.0, False, {}, decision))

    async with rollout.ModelPolicy("m", base_url=url, concurrency=episodes, **options) as policy:
        await asyncio.gather(*(play(policy, 1) for _ in range(episodes)))
        began = time.process_time()
        await asyncio.gather(*(play(policy, turns) for _ in range(episodes)))
        return (time.process_time() - began) / episodes / turns


def main() -> None:
    modes = {
        "messages": {},
        "token ids": {"tokenizer": MODEL},
        "token ids, thinking stripped": {"tokenizer": MODEL, "thinking": "strip"},
    }
    rows = []
    with Server("benchmarks.agent_cost:stand_in", "--backlog", "4096") as server:
        for name, options in modes.items():
            short, long = (
                asyncio.run(seconds_a_turn(server.url, 256, turns, **options))
                for turns in (10, 100)
            )
            ratio = 10 * long / short
            verdict = f"{at_most(short * 1000, 1, ' ms')}; {at_most(ratio, 15)}"
            rows.append([name, f"{short * 1e3:.2f}", f"{long * 1e3:.2f}", f"{ratio:.1f}x", verdict])
    header = ["the model is sent", "ms a turn, of 10", "of 100", "100 turns over 10", ""]
    show("The agent's CPU, at 256 episodes", header, rows)


if __name__ == "__main__":
    main()
