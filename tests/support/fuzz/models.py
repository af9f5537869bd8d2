"""A model server's damaged replies, as far as the row that would store them."""

import json
from contextlib import asynccontextmanager

from aiohttp import web

from rollout import EndEpisode, Episode, ModelPolicy, RetryPolicy, RolloutError, Step, StepResult
from rollout.episodes.episode import Answered, Job
from rollout.store.rows import to_episode, to_row
from tests.support.chat_server import chat_server, completion
from tests.support.model_play import calling, tool

from .damage import spoilt_json

_PIECES = ['{"guess": 5}', "{", "}", '"', "<think>", "</think>", "```", "\n", "<tool_call>", "["]
_PIECES += ['{"name": "t", "arguments": {}}', "9" * 5000, '{"a":' * 1500, '{"a": NaN}', "\\", " "]
_LOGPROBS = {"logprobs": {"content": [{"logprob": -1.0, "id": 3}]}, "token_ids": [3]}
_ERROR = {"error": {"message": "maximum context length", "code": 400, "type": "bad"}}


def _reply(draw):
    text = "".join(draw.choices(_PIECES, k=draw.randrange(6)))
    seeds = [
        completion(text, message={"reasoning": text}, choice=_LOGPROBS, prompt_token_ids=[1, 2]),
        completion([{"type": "text", "text": text}]),
        calling(("t", text), ("t", "{}")),
        calling(("t", {"a": [1]})),
        _ERROR,
    ]
    body = spoilt_json(draw.choice(seeds), draw, 0.04, seeds)
    return web.Response(body=body, status=draw.choice([200] * 8 + [400, 429]))


@asynccontextmanager
async def fuzzer():
    draws = []
    options = {"api_key_env": None, "retry": RetryPolicy(attempts=1), "reprompts": 1}
    async with (
        chat_server(lambda body: _reply(draws[0])) as server,
        ModelPolicy("m", base_url=server.url, **options) as plain,
        ModelPolicy("m", base_url=server.url, tools=[tool("t")], **options) as with_tools,
    ):

        async def once(draw):
            draws[:], server.bodies, server.headers = [draw], [], []
            policy, outcome = draw.choice([plain, with_tools]), "Decision"
            episode = Episode({}, first=StepResult({}), outcome="truncated")
            try:
                for _ in range(2):  # the second request holds the first reply
                    decision = await policy(episode)
                    episode.steps.append(Step(decision.action, {}, 1.0, False, {}, decision))
            except (RolloutError, EndEpisode, Answered) as error:
                outcome = type(error).__name__
            row = to_row("run", Job({}, 0, 0), episode)
            json.dumps(row.model_dump(), allow_nan=False)
            assert len(to_episode(row).turns) == len(episode.turns)
            return outcome

        yield once
