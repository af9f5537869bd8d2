"""Whatever a server says of itself or replies, only a result or a typed error may come out."""

import json
from contextlib import asynccontextmanager

from rollout import RolloutError, Wire
from rollout_transports.dialects import HttpBodies, StatedFrames
from rollout_transports.messages import decode
from rollout_transports.wire.openapi import Api
from rollout_transports.wire.routes import Routes
from tests.support.by_hand import ACTIONS, REPLIES, SESSIONS, ByHand, Shape, covering, reply_in

from .damage import ODD, spoilt_json

_LOOP = [{"$ref": "#/components/schemas/Step"}, {"anyOf": [{"$ref": "#/components/schemas/Step"}]}]
_VALUES = [each for each in ODD if each == each and each != "\ud800"]  # those that JSON can hold
_WIRES = [Wire(), Wire(reward="reward.0", observation="observation", done="2"), Wire(info="info.a")]


@asynccontextmanager
async def description_fuzzer():
    shapes = covering(action=ACTIONS, session=SESSIONS)
    documents = [ByHand(Shape(**each)).app().openapi() for each in shapes]

    async def once(draw):
        try:
            document = spoilt_json(draw.choice(documents), draw, draw.choice([0.004, 0.04]), _LOOP)
            routes = Routes(Wire(), Api(decode(document)))
            json.dumps([routes.action_schema(), list(routes.cautions({"a": 1}, stateless=False))])
            _, proposed = routes.reset_request({"task": draw.choice(_VALUES), "seed": 1})
            ticket = routes.episode_keys(proposed, [{"env_id": draw.choice(_VALUES)}])
            step = routes.step_request(b'{"action": {"move": 1}}', ticket)
        except RolloutError as error:
            return type(error).__name__
        assert "/step" in step.path and "/.." not in step.path
        assert "\n" not in "".join([step.query, *step.headers.values()])
        return "Request"

    yield once


@asynccontextmanager
async def reply_fuzzer():
    async def once(draw):
        reply = spoilt_json(reply_in(draw.choice(REPLIES), {"moves": []}, 1.5, False), draw)
        dialect = draw.choice([HttpBodies, StatedFrames])(draw.choice(_WIRES))
        try:
            result = dialect.parse(draw.choice(["reset", "step"]), reply)
        except RolloutError as error:
            return type(error).__name__
        kinds = [type(each) for each in (result.observation, result.done, result.metadata)]
        assert kinds == [dict, bool, dict] and isinstance(result.reward, float | None)
        return "StepResult"

    yield once
