"""The host's shortcut for an openenv observation gives what openenv's own code does."""

from typing import Any

import pytest
from openenv.core.env_server import Action, Environment, Observation, State
from openenv.core.env_server.serialization import serialize_observation
from pydantic import Field, computed_field, field_serializer

from rollout_host.env_factory import EnvFactory
from rollout_host.event_loop import LazyLoop
from rollout_host.settings import HostSettings


class Plain(Observation):
    value: Any = None


class Aliased(Observation):
    value: Any = Field(None, serialization_alias="other")

    @field_serializer("value")
    def doubled(self, value):
        return [value, value]


class Computed(Plain):
    hidden: int = Field(1, exclude=True)

    @computed_field
    def more(self) -> int:
        return 2


class Overridden(Plain):
    def model_dump(self, **options):
        return super().model_dump(**options) | {"value": "replaced"}


class Pick(Action):
    number: int

    @classmethod
    def model_validate(cls, fields, **options):
        return super().model_validate({"number": fields["name"]}, **options)


@pytest.mark.parametrize("kind", [Plain, Aliased, Computed, Overridden])
def test_every_step_is_serialised_as_openenv_would(kind):
    replies = [
        kind(value=1),
        kind(value={"nested": (1, 2)}, reward=0.5),
        kind(metadata={"late": True}, reward=True),
        Computed(value="another class"),
        kind(reward=2, done=True),
        kind(reward=float("inf")),
    ]

    class Replies(Environment):
        state = State()

        def reset(self):
            return kind()

        def step(self, action: Pick):
            return replies[action.number]

    loop = LazyLoop()
    env = EnvFactory(Replies, HostSettings(spec="test"), lambda: None).build(loop, None)
    try:
        *finite, last = (env.step({"name": number})["data"] for number in range(len(replies)))
    finally:
        loop.close()
        loop.loop.close()
    assert finite == list(map(serialize_observation, replies[:-1]))
    assert last["metadata"] == {"non_finite_reward": "inf"}
