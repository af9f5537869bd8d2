import random

import pytest

from rollout.episodes.episode import Job
from rollout.store.rows import to_row
from tests.support.chat_server import completion
from tests.support.fuzz import FUZZERS
from tests.support.model_play import play, tool

CALL = {"id": "c", "function": {"name": "t", "arguments": "{}"}}
CASES = {
    "frames": (5000, {"StepResult", "dict", "EnvError", "ServerFull", "ProtocolError", "LinkLost"}),
    "the host's frames": (80, {"101", "400"}),
    "openapi.json": (800, {"Request", "ProtocolError"}),
    "replies under a Wire": (3000, {"StepResult", "ProtocolError", "WrongWire"}),
    "model replies": (400, {"Decision", "EndEpisode", "Answered", "ProtocolError"}),
    "replies of Responses": (3000, {"Turn", "ValidationError"}),
    "an agent's requests": (6000, {"ChatApi", "ResponsesApi", "MessagesApi", "CallFailed"}),
    "task files": (1000, {"tasks", "UsageError"}),
}


@pytest.mark.parametrize("name", FUZZERS)
async def test_damaged_input_gives_a_result_or_a_typed_error(name):
    count, expected = CASES[name]
    async with FUZZERS[name]() as once:
        assert {await once(random.Random(seed)) for seed in range(count)} >= expected


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (completion('{"guess": 1}', usage={"prompt_tokens": 10**30}), "policy_error"),
        (
            completion(None, message={"tool_calls": [{**CALL, "index": float("nan")}]}),
            "truncated",
        ),
    ],
)
async def test_a_models_odd_number_is_neither_stored_nor_sent_back(reply, outcome):
    options = {"tools": [tool("t")], "playing": {"max_steps": 2}}
    episode, _ = await play(lambda body: reply, "local:tests.support.fuzz.host:Quiet", **options)
    assert to_row("run", Job({}, 0, 0), episode).outcome == outcome
