"""Actions for a check that was given none: drawn from the schema, and tried on the env."""

import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from rollout_envs.adapter import Adapter, action_schema
from rollout_envs.payloads import encode_action
from rollout_transports.errors import EnvError, InvalidAction, RolloutError

from ..episodes.random_actions import Unbounded, drawing
from .findings import CheckReport
from .probe import Probe

_MOST_DRAWS = 1000
_SPARE_TRIES = 10


class NoActions(Exception):
    """Why there are none to play."""


def draw_actions(adapter: Adapter, report: CheckReport) -> Iterator[bytes]:
    """The same ones in every check."""
    # Over HTTP the tools cannot be listed, so the schema is looked at too.
    if report.tools or any(word in str(report.schema) for word in ("tool_name", "call_tool")):
        raise NoActions("no tool is called unasked")
    if not adapter.replayable:
        raise NoActions("the adapter forbids repeating a step")
    try:
        if not (schema := action_schema(adapter, report.schema)):
            raise NoActions("there is no schema to draw from")
        if not isinstance(schema.get("properties", {}), dict):
            raise NoActions("the schema is malformed")
        draw, generator = drawing(schema, lenient=True), random.Random(1)
    except Unbounded as field:
        raise NoActions(f"the schema does not say what {str(field)[:100]} is") from None
    except (TypeError, ValueError, AttributeError, LookupError):
        raise NoActions("the schema is malformed") from None

    def bodies() -> Iterator[bytes]:
        for _ in range(_MOST_DRAWS):
            with suppress(InvalidAction):
                yield encode_action(adapter, draw(generator))

    return bodies()


async def those_taken(probe: Probe, drawn: Iterator[bytes], steps: int) -> list[bytes]:
    """Up to `steps` that the env takes. One that it refuses may end its session."""
    untried = list(islice(drawn, steps + _SPARE_TRIES))
    taken: list[bytes] = []
    refusal = "they do not fit the adapter"
    try:
        while untried:
            async with probe.session() as trial:
                await probe.reset(trial, 0)
                if trial.run.over:
                    raise NoActions("the episode is over at its reset")
                while untried and not trial.run.over:
                    await probe.step(trial, body := untried.pop(0))
                    if isinstance(reply := trial.run.replies[-1], EnvError):
                        refusal = reply.message
                        continue
                    if not probe.stateless:
                        taken.append(body)
                    if trial.run.over or len(taken) == steps:
                        untried.clear()
    except RolloutError as error:
        raise NoActions(f"a drawn action failed: {error.message[:300]}") from None
    if not taken:
        raise NoActions(f"the env took none that were drawn: {refusal[:300]}")
    return taken
