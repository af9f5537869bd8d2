"""The first prompt of an evaluation, for the trainers' tests to compare theirs with."""

import asyncio

import rollout
from tests.support.chat_server import chat_server

ENV, TASK = "builtin:guess", {"seed": 3}
OPTIONS = [
    {},
    {
        "system": "Be brief.",
        "template": "Turn {{ turn }}: {{ observation }}",
        "observations": "text",
    },
    {"system": "Be brief.", "system_role": "user"},
    {"instructions": ""},
]


def evaluated(tokenizer, env=ENV, **options):
    """The token ids that `run` sends a model server first."""

    async def first_request():
        async with chat_server(lambda body: [tokenizer.eos_token_id], context=10**5) as server:
            model = rollout.ModelPolicy("m", base_url=server.url, tokenizer=tokenizer, **options)
            await rollout.run(env, model, tasks=[TASK])
        return server.bodies[0]

    return asyncio.run(first_request())["prompt"]
