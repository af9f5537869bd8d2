"""A feeder's state as plain JSON."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError

from rollout_transports.errors import UsageError, describe

from .source import Order
from .sources import Sources
from .task_stream import Place


class _Env(Place):
    weight: FiniteFloat
    first_weight: FiniteFloat
    """The one that its mix was made with."""
    credit: FiniteFloat


class State(BaseModel, strict=True):
    version: int
    put_back: NonNegativeInt
    recorded: NonNegativeInt | None
    """How many groups its record held."""
    envs: dict[str, _Env]
    """By their names in the mix. A lone pool's is empty."""


def save(
    sources: Sources, owed: Sequence[Order], version: int, put_back: int, recorded: int | None
) -> dict[str, Any]:
    envs = {
        each.name: {
            **each.tasks.state(order.drawn for order in owed if order.source is each),
            "weight": sources.weights[each.name],
            "first_weight": sources.first_weights[each.name],
            "credit": each.credit,
        }
        for each in sources.all
    }
    recorded = recorded if sources.record.directory else None
    return {"version": int(version), "put_back": put_back, "recorded": recorded, "envs": envs}


def load(sources: Sources, given: Any) -> State:
    """An env that is new to the mix starts from its first task."""
    try:
        state = State.model_validate(given)
    except ValidationError as error:
        raise UsageError(
            f"that is not a feeder's state ({describe(error)}); give what state_dict returned"
        ) from None
    if gone := state.envs.keys() - sources.weights.keys():
        was = f"a mix with the env {min(gone)}" if min(gone) else "one pool, with no mix"
        raise UsageError(
            f"the state is of {was}; give this feeder the same. To retire an env, give it weight 0"
        )
    if sources.mix:
        given = sources.first_weights  # one that the user has changed since is what they want
        same = {name: e.weight for name, e in state.envs.items() if e.first_weight == given[name]}
        sources.mix.set_weights(same)
    owed = []
    for source in sources.all:
        if env := state.envs.get(source.name):
            source.credit, tasks = env.credit, source.tasks.skip_to(env)
            owed += [((at + 0.5) / len(tasks), Order(source, e)) for at, e in enumerate(tasks)]
    sources.again.extend(order for _, order in sorted(owed, key=lambda each: each[0]))  # in turns
    return state
